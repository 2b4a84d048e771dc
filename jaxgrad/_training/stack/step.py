"""The stepper of a stack: `vmap` of one network's step, with each network at a step of its own."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgrad._base.types import Array, Params, PyTree
from jaxgrad._engine.job import Operands
from jaxgrad._training.plan import Plan
from jaxgrad._training.stack.layout import StackLayout
from jaxgrad._training.step import Report, State, Steps, looped, network_step, report_on

# Puts networks into the slots of a stack, and takes them out again.
#
# Either is one call for a network, where indexing would be one for each of its arrays.


def stacked(trees: Sequence[PyTree | None], layout: StackLayout) -> PyTree:
    """A slot with no tree gets a copy of another, so that it computes nothing unusual."""
    given = {slot: tree for slot, tree in enumerate(trees) if tree is not None}
    first = next(iter(given.values()))
    if layout.placement.on_host:  # NumPy reads a CPU's arrays in place, and compiles nothing.
        every = [given.get(slot, first) for slot in range(layout.slots)]
        return jax.device_put(jax.tree.map(lambda *parts: np.stack(parts), *every), layout.by_slots)
    whole = _repeated(first, layout.slots)
    for slot, tree in given.items():
        whole = _put(whole, tree, np.int32(slot))
    return layout.shard(whole)


class Stack:
    """A stack's state after a call. A part leaves a mesh at most once, and only if it is read."""

    def __init__(self, state: State, layout: StackLayout) -> None:
        self._state, self._placement = state, layout.placement
        self._released: dict[str, PyTree] = {}

    def take(self, part: str, slot: int) -> PyTree:
        if part not in self._released:
            self._released[part] = self._placement.release(getattr(self._state, part))
        whole = self._released[part]
        return _take(whole, np.int32(slot)) if whole else whole


class SlotState:
    """One network's `StateLike`. It keeps its stack alive, but what is read from it does not."""

    def __init__(self, stack: Stack, slot: int) -> None:
        self._stack, self._slot = stack, slot

    @functools.cached_property
    def leaves(self) -> list[Array]:
        return self._stack.take("leaves", self._slot)

    @property
    def optimizer(self) -> list[Array]:
        return self._stack.take("optimizer", self._slot)

    @property
    def masters(self) -> Params:
        return self._stack.take("masters", self._slot)


@functools.partial(jax.jit, static_argnames="count")
def _repeated(tree: PyTree, count: int) -> PyTree:
    return jax.tree.map(lambda a: jnp.full((count, *a.shape), a, a.dtype), tree)


@functools.partial(jax.jit, donate_argnums=0)
def _put(whole: PyTree, tree: PyTree, slot: jax.Array) -> PyTree:
    return jax.tree.map(
        lambda a, b: jax.lax.dynamic_update_index_in_dim(a, b, slot, 0), whole, tree
    )


@jax.jit
def _take(whole: PyTree, slot: jax.Array) -> PyTree:
    return jax.tree.map(lambda a: jax.lax.dynamic_index_in_dim(a, slot, keepdims=False), whole)


# The stepper of a stack: `vmap` of one network's step, with each network at a step of its own.

OWN_LOSS = Operands(loss=0, source=None)  # type: ignore[arg-type]
"""For `vmap`: each network has its own loss's arrays, such as class weights, and all one source."""


class Turn(NamedTuple):
    """The part of a block of steps that one call takes."""

    first: Array
    """For each network, the place in the block of its first step."""
    counts: Array
    """The steps that each takes. It is 0 for one that waits, is finished, or is padding."""


StackStepper = Callable[[State, Operands, Steps, Turn, Array], tuple[State, Report]]
"""The last argument is the largest count. Given apart, it leaves devices nothing to exchange."""


def stack_stepper(plan: Plan) -> StackStepper:
    step = network_step(plan.step_job, plan.wrt, plan.optimizer, plan.batches.size)
    report = functools.partial(report_on, plan.step_job, plan.wrt)

    @functools.partial(jax.vmap, in_axes=(0, OWN_LOSS, 0, 0, None))
    def step_or_wait(
        state: State, operands: Operands, steps: Steps, turn: Turn, i: jax.Array
    ) -> tuple[State, jax.Array]:
        is_taken = i < turn.counts
        after, loss = step(state, operands, steps, jnp.where(is_taken, turn.first + i, 0))
        # Selected, because a step that is not taken may well be NaN, and 0 * NaN is too.
        state = jax.tree.map(lambda new, old: jnp.where(is_taken, new, old), after, state)
        return state, jnp.where(is_taken, loss, 0)

    def advance(
        state: State, operands: Operands, steps: Steps, turn: Turn, count: Array
    ) -> tuple[State, Report]:
        def body(i: jax.Array, carry: tuple[State, jax.Array]) -> tuple[State, jax.Array]:
            state, losses = carry
            state, loss = step_or_wait(state, operands, steps, turn, i)
            return state, losses.at[:, i].set(loss)

        start = state, jnp.zeros_like(steps.rates)
        state, losses = looped(body, start, count, most=steps.rates.shape[1])
        return state, jax.vmap(report)(state, losses)

    return advance
