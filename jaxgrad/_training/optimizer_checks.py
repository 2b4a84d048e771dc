"""Optimizers that `fit` can call, but that would not do what their name says."""

from typing import TypeVar

import jax
import jax.numpy as jnp
import optax

from jaxgrad._base import checks
from jaxgrad._engine.dataflow import may_overflow
from jaxgrad._engine.programs import FACTS
from jaxgrad._training.optimizer import Optimizer, trial_update
from jaxgrad._types import Params, PyTree

S = TypeVar("S")


def check_optimizer(optimizer: Optimizer, params: Params, steps: int, per_epoch: int) -> None:
    """For an optimizer of the user's, in a run of `steps`."""
    if optimizer.trace is None:
        return
    state = optimizer.nested(optimizer.start)
    update_shapes = [aval.shape for aval in optimizer.trace.out_avals[: len(params)]]
    lost_axis = update_shapes == [each.shape[1:] for each in jax.tree.leaves(params)] and any(
        each.ndim > 1 for each in params.values()
    )
    if lost_axis or _states(state, optax.contrib.DifferentiallyPrivateAggregateState):
        raise ValueError(
            "This optimizer takes a gradient for each example, as optax.contrib.dpsgd does, but "
            "fit gives it the batch's. It would take a weight's first axis for the examples, and "
            "give no privacy. Write that loop yourself, with jaxgrad.grads for the gradients."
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
        after = optimizer.nested(trial_update(optimizer, params, state, params)[1])
        return jnp.isfinite(jnp.stack([each.best_value for each in _states(after, plateau)])).any()

    key = "plateau", optimizer.key, tuple(params)
    return FACTS.get(key, lambda: bool(has_judged(params, optimizer.start)))


def _overflows(optimizer: Optimizer, params: Params, steps: int) -> bool:
    assert optimizer.trace is not None
    counts = [steps if a.shape == () and a.dtype == jnp.int32 else None for a in optimizer.start]
    unknown = [None] * len(params)
    return may_overflow(optimizer.trace, [*unknown, *counts, *unknown])
