"""A step's update rule: the default Adam, or any optax optimizer.

A step, a stack and a checkpoint see an `Optimizer`'s state as a plain list of arrays, so none of
them depends on what kind of optimizer it is. PyTorch's are made in `loan`.
"""

import dataclasses
import functools
import traceback
from collections.abc import Callable, Hashable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.extend import core

from jaxgrad._base import checks
from jaxgrad._base.cache import Cache
from jaxgrad._base.machine import nbytes
from jaxgrad._base.settings import settings, signature
from jaxgrad._base.types import Array, Leaves, Params, PyTree
from jaxgrad._engine import keys
from jaxgrad._engine.jaxprs import may_overflow
from jaxgrad._engine.placement import Placement
from jaxgrad._engine.programs import FACTS
from jaxgrad._models.structure import with_keys, without_keys

_MOST_KEPT_BYTES = 2**20
_SMALL_ADAMS = Cache(8)
"""Every run starts from the same zeros. Sending them takes as long as a short run's steps."""


class Slope(NamedTuple):
    """What a gradient function finds on a batch."""

    gradients: Params
    leaves: list[Array]
    """The model's after its forward pass, which moves its statistics and counters."""
    loss: jax.Array
    """What the history reports."""
    value: jax.Array
    """What was differentiated, for optimizers that read it."""
    value_fn: Callable[[Params], jax.Array]
    """The same at other parameters, for optimizers that search along a line."""


Update = Callable[[Slope, Leaves, Params, Array | None], tuple[Params, list[Array]]]
"""From the state, the parameters and the step's rates, to the updates and the next state.

Without rates, the rate is 1.
"""


@dataclasses.dataclass(frozen=True)
class Optimizer:
    key: Hashable
    """Its part in the key of a compiled step. It must tell `update` from every other."""
    start: list[Array]
    """The first state, as plain arrays."""
    update: Update
    nested: Callable[[Leaves], PyTree]
    """From plain arrays to the state as optax has it."""
    trace: core.ClosedJaxpr | None = None
    """For an optimizer of the user's, that of `_trial_update`."""
    init: Callable[[Params], PyTree] | None = None
    """For an optimizer of the user's, whose first state may depend on the parameters' values."""

    def start_at(self, params: Params) -> list[Array]:
        """The first state for any parameters of the shapes that it was made for."""
        if self.init is None:
            return self.start
        return without_keys(jax.tree.leaves(self.init(params)))[0]


def default_optimizer(params: Params, placement: Placement, *, decays: bool) -> Optimizer:
    """Adam, or if it `decays` AdamW, with its first state on the devices."""

    def make() -> Optimizer:
        adam = _with_decay(_adam(params)) if decays else _adam(params)
        return dataclasses.replace(adam, start=placement.replicate(adam.start))

    if nbytes(params) > _MOST_KEPT_BYTES:
        return make()
    return _SMALL_ADAMS.get((signature(params), placement, settings(), decays), make)


def require_optax(given: object) -> None:
    if type(given) in (list, tuple):
        raise TypeError(
            f"optimizer takes one optimizer, but got a {type(given).__name__}. Give one several "
            "parameter groups, and pass a scheduler as scheduler=."
        )
    if not (hasattr(given, "init") and hasattr(given, "update")):
        raise TypeError(
            "optimizer must be an optax optimizer, such as optax.adamw(1e-3), or one of PyTorch's, "
            f"such as torch.optim.AdamW(model.parameters()), but got {given!r}."
        )


def make_optimizer(given: optax.GradientTransformation, params: Params) -> Optimizer:
    try:
        optimizer = _flattened(None, optax.with_extra_args_support(given), given.init(params))
        # Each `optax.adam(...)` is a new object, so only a trace shows that two are the same.
        trial = functools.partial(_trial_update, optimizer)
        trace = jax.make_jaxpr(trial)(params, optimizer.start, params)
    except Exception as error:
        raise ValueError(
            f"fit cannot drive the optimizer {_culprit(given, error)}: {error}. It calls "
            "update(grads, state, params, value=, grad=, value_fn=), where params is a dict of "
            "arrays by path."
        ) from error
    consts = keys.of_constants(*trace.consts)
    key = keys.of_jaxpr(trace), consts, signature(optimizer.start)
    return dataclasses.replace(optimizer, key=key, trace=trace, init=given.init)


def rescaled_adam(state: Leaves, factor: float) -> list[np.ndarray]:
    """The default Adam's state, as if every gradient so far had been `factor` times as large."""
    count, *moments = map(np.asarray, state)
    powers = [1] * (len(moments) // 2) + [2] * (len(moments) // 2)  # The means, then the squares.
    pairs = zip(moments, powers, strict=True)
    return [count, *((each * np.float64(factor) ** n).astype(each.dtype) for each, n in pairs)]


def _adam(params: Params) -> Optimizer:
    """Shares one array of zeros a shape: optax's `init` takes longer than a short run's steps."""
    shared = functools.cache(np.zeros)
    zeros = {path: shared(value.shape, value.dtype) for path, value in params.items()}
    state = optax.ScaleByAdamState(np.zeros((), np.int32), zeros, zeros), optax.EmptyState()
    # It has no rate of its own: the step multiplies by one that is data.
    return _flattened("adam", optax.chain(optax.scale_by_adam(), optax.scale(-1.0)), state)


def _with_decay(adam: Optimizer) -> Optimizer:
    """AdamW. A step's rates are its learning rate and its weight decay."""

    def update(
        slope: Slope, state: Leaves, params: Params, rates: Array | None
    ) -> tuple[Params, list[Array]]:
        assert rates is not None
        rate, decay = rates
        updates, after = adam.update(slope, state, params, None)
        return {path: rate * (updates[path] - decay * params[path]) for path in params}, after

    return dataclasses.replace(adam, key="adamw", update=update)


def _flattened(
    key: Hashable, transformation: optax.GradientTransformationExtraArgs, first_state: PyTree
) -> Optimizer:
    leaves, treedef = jax.tree.flatten(first_state)
    start, kinds = without_keys(leaves)

    def nested(state: Leaves) -> PyTree:
        return jax.tree.unflatten(treedef, with_keys(state, kinds))

    def update(
        slope: Slope, state: Leaves, params: Params, rates: Array | None
    ) -> tuple[Params, list[Array]]:
        extras = {"value": slope.value, "grad": slope.gradients, "value_fn": slope.value_fn}
        updates, next_state = transformation.update(
            slope.gradients, nested(state), params, **extras
        )
        if rates is not None:
            updates = jax.tree.map(lambda each: rates * each, updates)
        after = without_keys(jax.tree.leaves(next_state))[0]
        # The state is carried through a loop, so it must keep the dtypes that it began with.
        return updates, [jnp.asarray(b, a.dtype) for a, b in zip(state, after, strict=True)]

    return Optimizer(key, start, update, nested)


def _trial_update(
    optimizer: Optimizer, gradients: Params, state: Leaves, params: Params
) -> tuple[Params, list[Array]]:
    """One update, with a stand-in for the loss."""

    def stand_in(params: Params) -> jax.Array:
        return jnp.sum(jnp.sin(next(iter(params.values()))))

    value = stand_in(gradients)
    return optimizer.update(Slope(gradients, [], value, value, stand_in), state, params, None)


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


# Optimizers that `fit` can call, but that would not do what their name says.

S = TypeVar("S")


def check_optimizer(optimizer: Optimizer, params: Params, steps: int, per_epoch: int) -> None:
    """For an optimizer of the user's, in a run of `steps`."""
    if optimizer.trace is None:
        return
    state = optimizer.nested(optimizer.start)
    update_shapes = [aval.shape for aval in optimizer.trace.out_avals[: len(params)]]
    # An optimizer that averages over examples gives updates without the gradients' first axis.
    lost_axis = update_shapes == [each.shape[1:] for each in jax.tree.leaves(params)] and any(
        each.ndim > 1 for each in params.values()
    )
    if lost_axis or _states(state, optax.contrib.DifferentiallyPrivateAggregateState):
        raise ValueError(
            "This optimizer takes a gradient for each example, as optax.contrib.dpsgd does, but "
            "fit gives it the batch's. It would take a weight's first axis for the examples, and "
            "give no privacy. Pass a plain optimizer, and privacy=Privacy(...)."
        )
    if _states(state, optax.contrib.ScheduleFreeState):
        checks.warn(
            "A schedule-free optimizer must be evaluated at schedule_free_eval_params, but fit "
            "validates and returns the weights that it steps from. Use the default Adam with "
            'decay="cosine", or an optimizer with a schedule.'
        )
    if per_epoch > 1 and _judges_each_batch(optimizer, params):
        checks.warn(
            "reduce_on_plateau is given each batch's loss, and will take its noise for a plateau "
            f"and stop the training. Pass it accumulation_size={per_epoch}, the steps in an epoch, "
            "so that it judges each epoch's mean and counts its patience in epochs."
        )
    if _overflows(optimizer, params, steps):
        checks.warn(
            f"The optimizer multiplies or raises its step count, an int32, past 2**31 within this "
            f"run's {steps:,} steps. In its schedule write step * 1.0 for step, or pass the "
            "schedule as learning_rate, which is exact."
        )


def _states(state: PyTree, kind: type[S]) -> list[S]:
    """The parts of an optimizer's state that are of one class."""
    parts = jax.tree.leaves(state, is_leaf=lambda part: isinstance(part, kind))
    return [part for part in parts if isinstance(part, kind)]


def _judges_each_batch(optimizer: Optimizer, params: Params) -> bool:
    """`accumulation_size` is hidden in a closure. If it is 1, one update sets a best value."""
    plateau = optax.contrib.ReduceLROnPlateauState
    if not _states(optimizer.nested(optimizer.start), plateau):
        return False

    @jax.jit
    def has_judged(params: Params, state: PyTree) -> jax.Array:
        after = optimizer.nested(_trial_update(optimizer, params, state, params)[1])
        return jnp.isfinite(jnp.stack([each.best_value for each in _states(after, plateau)])).any()

    key = "plateau", optimizer.key, tuple(params)
    return FACTS.get(key, lambda: bool(has_judged(params, optimizer.start)))


def _overflows(optimizer: Optimizer, params: Params, steps: int) -> bool:
    assert optimizer.trace is not None
    # Any int32 scalar of the state is taken for a count of steps.
    counts = [steps if a.shape == () and a.dtype == jnp.int32 else None for a in optimizer.start]
    unknown = [None] * len(params)
    return may_overflow(optimizer.trace, [*unknown, *counts, *unknown])
