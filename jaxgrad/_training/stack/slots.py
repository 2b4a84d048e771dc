"""Puts networks into the slots of a stack, and takes them out again.

Either is one call for a network, where indexing would be one for each of its arrays.
"""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxgrad._training.stack.layout import StackLayout
from jaxgrad._training.stepper import State
from jaxgrad._types import Array, Params, PyTree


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
