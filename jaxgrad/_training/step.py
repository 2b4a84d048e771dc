"""Training steps as a pure function. Staging, pacing and compiling them is done elsewhere."""

from collections.abc import Callable
from typing import NamedTuple, Protocol, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from jaxgrad._base.types import Array, Leaves, Params
from jaxgrad._data.rows import Payload
from jaxgrad._engine.job import Job, Operands
from jaxgrad._engine.network import ParamSet
from jaxgrad._training.optimizer import Optimizer

T = TypeVar("T")


class State(NamedTuple):
    """All that one step hands to the next."""

    leaves: list[Array]
    optimizer: list[Array]
    masters: Params
    """A float32 copy of each trained parameter of 16 bits or fewer, which is what is updated.

    A step is too small for such a parameter itself to register.
    """


class StateLike(Protocol):
    """A `State`, or a network's place in a stack, which is copied out only when it is read."""

    @property
    def leaves(self) -> list[Array]: ...

    @property
    def optimizer(self) -> list[Array]: ...

    @property
    def masters(self) -> Params: ...


def state_of(like: StateLike) -> State:
    return State(like.leaves, like.optimizer, like.masters)


def masters_of(params: Params) -> Params:
    return {
        path: each.astype(np.float32) for path, each in params.items() if each.dtype.itemsize < 4
    }


class Steps(NamedTuple):
    """The inputs of consecutive steps. The first four have room for a fixed number of them."""

    payload: Payload
    weights: Array
    """What each row's loss is multiplied by."""
    sizes: Array
    """The rows that count in each step. The rest top the batch up, and only BatchNorm sees them."""
    rates: Array
    seed: Array
    """The bits of the run's random key."""
    span: Array
    """The number of the first step in the run, and the count of steps to take."""


class Report(NamedTuple):
    losses: Array
    """Each step's loss, and 0 for the steps that were not taken."""
    is_finite: Array
    """Whether the losses and the trained arrays all are."""


class Stepper(Protocol):
    """Advances some steps. The result does not depend on how a run is cut into calls."""

    def __call__(self, state: State, operands: Operands, steps: Steps) -> tuple[State, Report]: ...


StepFunction = Callable[[State, Operands, Steps, jax.Array], tuple[State, Array]]
"""Takes the step that has a given place in `Steps`. Gives the next state, and the loss."""


def network_step(job: Job, wrt: ParamSet, optimizer: Optimizer, batch_size: int) -> StepFunction:
    network = job.network

    def step(state: State, operands: Operands, steps: Steps, i: jax.Array) -> tuple[State, Array]:
        # Indexed first: slicing off the padding first would gather the block on each device.
        payload, weights = jax.tree.map(lambda a: a[i][:batch_size], (steps.payload, steps.weights))
        weights = jnp.where(jnp.arange(batch_size) < steps.sizes[i], weights, 0)
        x, y = job.gather(operands.source, payload)
        gain = steps.sizes[i] if job.loss.is_summed else None
        root = jax.random.wrap_key_data(jnp.asarray(steps.seed), impl="threefry2x32")
        key = jax.random.fold_in(root, steps.span[0] + i)

        def with_params(leaves: Leaves, params: Params) -> list[Array]:
            own = wrt.get(leaves)
            return wrt.set(leaves, {path: params[path].astype(own[path].dtype) for path in own})

        def objective(params: Params) -> tuple[jax.Array, list[Array]]:
            outputs, leaves = network.train(with_params(state.leaves, params), x, key)
            loss = job.loss.weighted(
                operands.loss, job.for_loss(x, outputs), jnp.asarray(y), weights
            )
            return loss if gain is None else gain * loss, leaves

        params = wrt.get(state.leaves) | state.masters
        (value, leaves), gradients = jax.value_and_grad(objective, has_aux=True)(params)
        updates, moments = optimizer.update(
            gradients, state.optimizer, params, value, lambda params: objective(params)[0]
        )
        params = optax.apply_updates(params, jax.tree.map(lambda u: steps.rates[i] * u, updates))
        masters = {path: params[path] for path in state.masters}
        mean = value if gain is None else value / gain
        return State(with_params(leaves, params), moments, masters), mean

    return step


def network_stepper(job: Job, wrt: ParamSet, optimizer: Optimizer, batch_size: int) -> Stepper:
    """The stepper of one network."""
    step = network_step(job, wrt, optimizer, batch_size)

    def advance(state: State, operands: Operands, steps: Steps) -> tuple[State, Report]:
        def body(i: jax.Array, carry: tuple[State, jax.Array]) -> tuple[State, jax.Array]:
            state, losses = carry
            state, loss = step(state, operands, steps, i)
            return state, losses.at[i].set(loss)

        start = state, jnp.zeros_like(steps.rates)
        state, losses = looped(body, start, steps.span[1], most=len(steps.rates))
        return state, report_on(job, wrt, state, losses)

    return advance


def looped(
    body: Callable[[jax.Array, T], T], start: T, count: Array | np.uint32, *, most: int
) -> T:
    """`count` is traced, so that one program takes any. With room for one there is no loop."""
    if most == 1:
        return body(jnp.uint32(0), start)
    return jax.lax.fori_loop(jnp.uint32(0), count, body, start)


def report_on(job: Job, wrt: ParamSet, state: State, losses: jax.Array) -> Report:
    trained = [state.leaves[i] for i in (*wrt.indices, *job.network.indices(nnx.BatchStat))]
    watched = jnp.concatenate([jnp.isfinite(array).reshape(-1) for array in (losses, *trained)])
    return Report(losses, watched.all())
