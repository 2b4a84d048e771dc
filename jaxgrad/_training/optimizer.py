"""The default Adam, or any optax optimizer, with a key for the compile cache."""

import dataclasses
import functools
import traceback
from collections.abc import Callable, Hashable
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxgrad._engine import fingerprint
from jaxgrad._engine.programs import signature
from jaxgrad._models.structure import with_keys, without_keys
from jaxgrad._types import Array, Leaves, Params, PyTree

_SCHEDULE_STEPS = 512


Objective = Callable[[Params], jax.Array]
"""A batch's loss as a function of the parameters, for optimizers that search along a line."""


class Update(Protocol):
    """Gives the updates and the next state. The updates are then multiplied by the step's rate."""

    def __call__(
        self,
        gradients: Params,
        state: Leaves,
        params: Params,
        value: jax.Array,
        value_fn: Objective,
    ) -> tuple[Params, list[Array]]: ...


@dataclasses.dataclass(frozen=True)
class Optimizer:
    key: Hashable
    start: list[Array]
    """The first state, as plain arrays."""
    update: Update


def make_optimizer(given: optax.GradientTransformation | None, params: Params) -> Optimizer:
    if given is None:
        return _adam(params)
    if not (hasattr(given, "init") and hasattr(given, "update")):
        raise TypeError(
            f"optimizer must be an optax optimizer, such as optax.adamw(1e-3), but got {given!r}."
        )
    try:
        optimizer = _flattened(None, optax.with_extra_args_support(given), given.init(params))
        return dataclasses.replace(optimizer, key=_traced_key(optimizer, params))
    except Exception as error:
        raise ValueError(
            f"fit cannot drive the optimizer {_culprit(given, error)}: {error}. It calls "
            "update(grads, state, params, value=, grad=, value_fn=), where params is a dict of "
            "arrays by path."
        ) from error


class Rates:
    """Each step's learning rate. They are data, so a new rate or schedule compiles nothing."""

    def __init__(self, rate: float | optax.Schedule, decay: str | None, total: int) -> None:
        self._rate, self._decay, self.total = rate, decay, total
        self.take(0, 1)

    def take(self, first: int, count: int) -> np.ndarray:
        steps = np.arange(first, first + count)
        if callable(self._rate):
            starts = range(0, count, _SCHEDULE_STEPS)
            rates = np.concatenate([self._scheduled(steps[i:][:_SCHEDULE_STEPS]) for i in starts])
        else:
            rates = np.full(count, self._rate)
        if self._decay == "cosine":
            return rates * 0.5 * (1 + np.cos(np.pi * steps / self.total))
        return rates

    def _scheduled(self, steps: np.ndarray) -> np.ndarray:
        schedule: Any = self._rate
        try:
            padded = jnp.asarray(np.resize(steps, _SCHEDULE_STEPS).astype(np.int32))
            rates = np.asarray(jax.vmap(schedule)(padded), np.float64)[: len(steps)]
        except (TypeError, IndexError):  # It is plain Python, with an `if` or from `math`.
            rates = np.array([schedule(int(step)) for step in steps], np.float64)
        if rates.shape != steps.shape or not np.all(np.isfinite(rates) & (rates >= 0)):
            raise ValueError(
                "The learning_rate schedule must give one finite number, not negative, for each "
                f"step, but from step {steps[0]} it gives {rates}."
            )
        return rates


def _adam(params: Params) -> Optimizer:
    """Shares one array of zeros a shape: optax's `init` takes longer than a short run's steps."""
    shared = functools.cache(np.zeros)
    zeros = {path: shared(value.shape, value.dtype) for path, value in params.items()}
    state = optax.ScaleByAdamState(np.zeros((), np.int32), zeros, zeros), optax.EmptyState()
    return _flattened("adam", optax.chain(optax.scale_by_adam(), optax.scale(-1.0)), state)


def _flattened(
    key: Hashable, transformation: optax.GradientTransformationExtraArgs, first_state: PyTree
) -> Optimizer:
    leaves, treedef = jax.tree.flatten(first_state)
    start, kinds = without_keys(leaves)

    def update(
        gradients: Params, state: Leaves, params: Params, value: jax.Array, value_fn: Objective
    ) -> tuple[Params, list[Array]]:
        nested = jax.tree.unflatten(treedef, with_keys(state, kinds))
        updates, nested = transformation.update(
            gradients, nested, params, value=value, grad=gradients, value_fn=value_fn
        )
        after = without_keys(jax.tree.leaves(nested))[0]
        return updates, [jnp.asarray(b, a.dtype) for a, b in zip(state, after, strict=True)]

    return Optimizer(key, start, update)


def _traced_key(optimizer: Optimizer, params: Params) -> Hashable:
    """Each `optax.adam(...)` is a new object, so only a trace shows that two are the same."""

    def stand_in(params: Params) -> jax.Array:
        return jnp.sum(jnp.sin(next(iter(params.values()))))

    def step(gradients: Params, state: Leaves, params: Params) -> PyTree:
        return optimizer.update(gradients, state, params, stand_in(gradients), stand_in)

    closed = jax.make_jaxpr(step)(params, optimizer.start, params)
    consts = fingerprint.digest(*closed.consts)
    return fingerprint.of_jaxpr(closed), consts, signature(optimizer.start)


def _culprit(given: optax.GradientTransformation, error: Exception) -> str:
    """The name of the optimizer that raised, even inside a chain."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    names = [f.f_code.co_qualname for f in frames if f.f_globals["__name__"].startswith("optax.")]
    names = [getattr(given.update, "__qualname__", type(given).__name__), *names]
    if ".<locals>" in str(error).partition("(")[0]:  # A call that lacked an argument.
        names.append(str(error))
    makers = [name.partition(".")[0] for name in names if ".<locals>" in name] or names
    named = [name for name in makers if name not in ("chain", "with_extra_args_support")]
    return repr((named or makers)[-1])
