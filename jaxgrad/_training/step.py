"""Training steps, many to a compiled call."""

import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from jaxgrad._data.memory import nbytes
from jaxgrad._engine.job import Job
from jaxgrad._engine.network import ParamSet
from jaxgrad._engine.programs import PROGRAMS, compile_now
from jaxgrad._engine.progress import Bar
from jaxgrad._training.batches import Batches
from jaxgrad._training.optimizer import Optimizer, Rates
from jaxgrad._types import Array, Params

_MOST_STEPS = 512
_SECONDS_A_CALL = 0.25
"""Calls are kept about this short, so that Ctrl-C and the bar stay responsive."""
_LARGE_BATCH = 2048
_LARGE_MODEL_BYTES = 2**20
"""From either size on, a step's activations or updates are worth sharing among threads."""


class State(NamedTuple):
    leaves: list[Array]
    optimizer: list[Array]


class Stepper:
    """Runs any range of steps. The result does not depend on how it is cut into calls."""

    def __init__(
        self,
        job: Job,
        wrt: ParamSet,
        optimizer: Optimizer,
        batches: Batches,
        rates: Rates,
        seed: int,
        loss_scale: float,
    ) -> None:
        self._job, self._batches, self._rates, self._scale = job, batches, rates, loss_scale
        self._seed = np.random.SeedSequence(seed).generate_state(2)
        self._real = jnp.promote_types(job.output.dtype, np.float32)
        batch_bytes = batches.size * (4 + nbytes(job.rows.read(job.rows.positions(slice(1)))))
        self._capacity = min(max(job.placement.block_bytes // batch_bytes, 1), _MOST_STEPS)
        self._key = "fit", job.key, wrt, optimizer.key, batches.size
        self._function = _steps(job, wrt, optimizer, batches.size)
        self._program: Any = None
        self.pace = min(32, self._capacity)
        """The steps that the next call will take."""

    def run(
        self, state: State, steps: range, bar: Bar, cancelled: threading.Event
    ) -> tuple[State, np.ndarray] | None:
        """The state after `steps` and each one's loss, or None if something is not finite."""
        placement, losses, step = self._job.placement, [], steps.start
        while step < steps.stop:
            if cancelled.is_set():
                raise KeyboardInterrupt
            count, arguments = self._arguments(step, min(self.pace, steps.stop - step))
            program = self._compiled(state, *arguments)
            started = time.perf_counter()
            state, *report = program(state, *arguments)
            values, is_finite = placement.fetch(report)
            if not (is_finite and np.isfinite(values).all()):
                return None
            self._keep_pace((time.perf_counter() - started) / count)
            losses.append(values[:count].astype(np.float64) / self._scale)
            bar.advance(count, loss=losses[-1].mean())
            step += count
        return state, np.concatenate(losses)

    def _arguments(self, first: int, most: int) -> tuple[int, tuple[Any, ...]]:
        job = self._job
        positions, weights = self._batches.take(first, most)
        count, payload = len(positions), job.rows.read(positions.reshape(-1))
        payload = jax.tree.map(lambda a: a.reshape(*positions.shape, *a.shape[1:]), payload)
        block = job.stage((payload, (weights * self._scale).astype(self._real)), self._capacity)
        rates = np.zeros(self._capacity, self._real)
        rates[:count] = self._rates.take(first, count)
        return count, (*job.operands, block, rates, self._seed, np.array([first, count], np.uint32))

    def _compiled(self, *arguments: Any) -> Any:
        if self._program is None:
            job = self._job
            is_large = (
                self._batches.size >= _LARGE_BATCH or nbytes(job.leaves) >= _LARGE_MODEL_BYTES
            )
            self._program = PROGRAMS.get(
                self._key,
                lambda: compile_now(
                    self._function, *arguments, out=job.placement.whole, split_loops=is_large
                ),
            )
        return self._program

    def _keep_pace(self, seconds_a_step: float) -> None:
        pace = min(max(int(_SECONDS_A_CALL / seconds_a_step), 1), self._capacity)
        self.pace = int(
            self._job.placement.processes.share(b"%d" % pace)[0]
        )  # Processes keep step.


def _steps(job: Job, wrt: ParamSet, optimizer: Optimizer, size: int) -> Callable[..., Any]:
    network = job.network

    def program(
        state: State, consts: Any, source: Any, block: Any, rates: Any, seed: Any, span: Any
    ) -> tuple[State, jax.Array, jax.Array]:
        first, count = span
        loss, root = job.loss.bind(consts), jax.random.wrap_key_data(seed, impl="threefry2x32")

        def step(i: jax.Array, carry: tuple[State, jax.Array]) -> tuple[State, jax.Array]:
            state, losses = carry
            # Indexed first: slicing off the padding first would gather the block on each device.
            payload, weights = jax.tree.map(lambda a: a[i][:size], block)
            x, y = job.gather(source, payload)

            def objective(params: Params) -> tuple[jax.Array, list[Array]]:
                leaves = wrt.set(state.leaves, params)
                outputs, leaves = network.train(leaves, x, jax.random.fold_in(root, first + i))
                each = jax.vmap(loss)(outputs.reshape(size, *job.output.shape), y)
                return jnp.sum(weights * each), leaves

            params = wrt.get(state.leaves)
            (value, leaves), gradients = jax.value_and_grad(objective, has_aux=True)(params)
            updates, moments = optimizer.update(
                gradients, state.optimizer, params, value, lambda params: objective(params)[0]
            )
            params = optax.apply_updates(params, jax.tree.map(lambda u: rates[i] * u, updates))
            return State(wrt.set(leaves, params), moments), losses.at[i].set(value)

        state, losses = jax.lax.fori_loop(
            jnp.uint32(0), count, step, (state, jnp.zeros_like(rates))
        )
        trained = [*wrt.indices, *network.indices(nnx.BatchStat)]
        flat = jnp.concatenate([state.leaves[i].reshape(-1) for i in trained])
        return state, losses, jnp.isfinite(flat).all()

    return program
