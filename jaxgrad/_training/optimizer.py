"""The default Adam, or any optax optimizer, with a key for the compile cache."""

import dataclasses
import functools
import traceback
from collections.abc import Callable, Hashable
from typing import Protocol

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.extend import core

from jaxgrad._base.cache import Cache
from jaxgrad._base.settings import settings, signature
from jaxgrad._data.memory import nbytes
from jaxgrad._data.tables import library_of
from jaxgrad._engine import fingerprint
from jaxgrad._engine.placement import Placement
from jaxgrad._models.structure import with_keys, without_keys
from jaxgrad._types import Array, Leaves, Params, PyTree

Objective = Callable[[Params], jax.Array]
"""A batch's loss as a function of the parameters, for optimizers that search along a line."""

_MOST_KEPT_BYTES = 2**20
_SMALL_ADAMS = Cache(8)
"""Every run starts from the same zeros. Sending them takes as long as a short run's steps."""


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
    nested: Callable[[Leaves], PyTree]
    """From plain arrays to the state as optax has it."""
    trace: core.ClosedJaxpr | None = None
    """For an optimizer of the user's, that of `trial_update`."""
    init: Callable[[Params], PyTree] | None = None
    """For an optimizer of the user's, whose first state may depend on the parameters' values."""

    def start_at(self, params: Params) -> list[Array]:
        """The first state for any parameters of the shapes that it was made for."""
        if self.init is None:
            return self.start
        return without_keys(jax.tree.leaves(self.init(params)))[0]


def default_optimizer(params: Params, placement: Placement) -> Optimizer:
    """Adam, with its first state on the devices."""

    def make() -> Optimizer:
        adam = _adam(params)
        return dataclasses.replace(adam, start=placement.replicate(adam.start))

    if nbytes(params) > _MOST_KEPT_BYTES:
        return make()
    return _SMALL_ADAMS.get((signature(params), placement, settings()), make)


def require_optax(given: object) -> None:
    if not (hasattr(given, "init") and hasattr(given, "update")):
        found = f"PyTorch's {type(given).__name__}" if library_of(given) == "torch" else repr(given)
        raise TypeError(
            f"optimizer must be an optax optimizer, such as optax.adamw(1e-3), but got {found}."
        )


def make_optimizer(given: optax.GradientTransformation, params: Params) -> Optimizer:
    try:
        optimizer = _flattened(None, optax.with_extra_args_support(given), given.init(params))
        # Each `optax.adam(...)` is a new object, so only a trace shows that two are the same.
        trial = functools.partial(trial_update, optimizer)
        trace = jax.make_jaxpr(trial)(params, optimizer.start, params)
    except Exception as error:
        raise ValueError(
            f"fit cannot drive the optimizer {_culprit(given, error)}: {error}. It calls "
            "update(grads, state, params, value=, grad=, value_fn=), where params is a dict of "
            "arrays by path."
        ) from error
    consts = fingerprint.of_constants(*trace.consts)
    key = fingerprint.of_jaxpr(trace), consts, signature(optimizer.start)
    return dataclasses.replace(optimizer, key=key, trace=trace, init=given.init)


def _adam(params: Params) -> Optimizer:
    """Shares one array of zeros a shape: optax's `init` takes longer than a short run's steps."""
    shared = functools.cache(np.zeros)
    zeros = {path: shared(value.shape, value.dtype) for path, value in params.items()}
    state = optax.ScaleByAdamState(np.zeros((), np.int32), zeros, zeros), optax.EmptyState()
    return _flattened("adam", optax.chain(optax.scale_by_adam(), optax.scale(-1.0)), state)


def rescaled_adam(state: Leaves, factor: float) -> list[np.ndarray]:
    """The default Adam's state, as if every gradient so far had been `factor` times as large."""
    count, *moments = map(np.asarray, state)
    powers = [1] * (len(moments) // 2) + [2] * (len(moments) // 2)  # The means, then the squares.
    pairs = zip(moments, powers, strict=True)
    return [count, *((each * np.float64(factor) ** n).astype(each.dtype) for each, n in pairs)]


def _flattened(
    key: Hashable, transformation: optax.GradientTransformationExtraArgs, first_state: PyTree
) -> Optimizer:
    leaves, treedef = jax.tree.flatten(first_state)
    start, kinds = without_keys(leaves)

    def nested(state: Leaves) -> PyTree:
        return jax.tree.unflatten(treedef, with_keys(state, kinds))

    def update(
        gradients: Params, state: Leaves, params: Params, value: jax.Array, value_fn: Objective
    ) -> tuple[Params, list[Array]]:
        updates, next_state = transformation.update(
            gradients, nested(state), params, value=value, grad=gradients, value_fn=value_fn
        )
        after = without_keys(jax.tree.leaves(next_state))[0]
        return updates, [jnp.asarray(b, a.dtype) for a, b in zip(state, after, strict=True)]

    return Optimizer(key, start, update, nested)


def trial_update(
    optimizer: Optimizer, gradients: Params, state: Leaves, params: Params
) -> tuple[Params, list[Array]]:
    """One update, with a stand-in for the loss."""

    def stand_in(params: Params) -> jax.Array:
        return jnp.sum(jnp.sin(next(iter(params.values()))))

    return optimizer.update(gradients, state, params, stand_in(gradients), stand_in)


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
