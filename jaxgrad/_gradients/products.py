"""An array held as a sum of products of two factors, and what can be done to it in that form.

Both factors have an axis of steps, and then one for each axis of the array, so that

    array = sum over t of errors[t] * inputs[t]

by broadcasting. An axis of the array belongs to one factor, and has size 1 in the other. An axis
of groups, as in a block-diagonal kernel, belongs to both.
"""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxgrad._types import Shape


class _Rearrangement(NamedTuple):
    function: Callable[[jax.Array, Shape], jax.Array]
    argument: Shape


@dataclasses.dataclass(frozen=True, eq=False)
class Factor:
    """`array` is `source` after `moves`. Factors with one source can share their memory."""

    array: jax.Array
    source: jax.Array
    origin: jax.Array
    """An earlier array with the same entries, in any order."""
    moves: tuple[_Rearrangement, ...] = ()
    ids: jax.Array | None = None
    """Where each step has its 1, if `array` is one-hot. It then need never be computed."""
    ranks: Shape | None = None
    """Where each axis was before the latest transposes."""

    @classmethod
    def of(cls, array: jax.Array, ids: jax.Array | None = None) -> "Factor":
        return cls(array, array, array, ids=ids)

    @property
    def key(self) -> Hashable:
        """Equal for factors that are known to be equal."""
        return id(self.source), self.moves

    def rank(self, axis: int) -> int:
        return axis if self.ranks is None else self.ranks[axis]

    def transpose(self, axes: Sequence[int]) -> "Factor":
        if list(axes) == sorted(axes):
            return self
        return self._moved(_Rearrangement(jnp.transpose, tuple(axes)), tuple(map(self.rank, axes)))

    def reshape(self, shape: Sequence[int]) -> "Factor":
        if tuple(shape) == self.array.shape:
            return self
        return self._moved(_Rearrangement(jnp.reshape, tuple(shape)), None)

    def over_turns(self, stack_of: Callable[[jax.Array], jax.Array]) -> "Factor":
        """From one turn of a scan to all of them, given the stack of any array of its body."""
        ids = None if self.ids is None else stack_of(self.ids).ravel()
        whole = Factor.of(stack_of(self.source), ids)
        turns = len(whole.array)
        for function, argument in self.moves:
            if function is jnp.transpose:
                whole = whole.transpose((0, *(axis + 1 for axis in argument)))
            else:
                whole = whole.reshape((turns, *argument))
        return whole.reshape((-1, *self.array.shape[1:]))

    def _moved(self, move: _Rearrangement, ranks: Shape | None) -> "Factor":
        array = move.function(self.array, move.argument)
        return dataclasses.replace(self, array=array, moves=(*self.moves, move), ranks=ranks)


@dataclasses.dataclass(frozen=True, eq=False)
class Product:
    errors: Factor
    inputs: Factor
    is_aligned: bool = True
    """False once a reshape has mixed the factors' axes. The entries are then in another order than
    the array's, but the same one for every example, so norms and inner products still agree."""

    @property
    def steps(self) -> int:
        return len(self.errors.array)

    @property
    def shape(self) -> Shape:
        return jnp.broadcast_shapes(self.errors.array.shape[1:], self.inputs.array.shape[1:])

    @property
    def layout(self) -> tuple[Shape, Shape]:
        return self.errors.array.shape[1:], self.inputs.array.shape[1:]

    def transpose(self, permutation: Sequence[int]) -> "Product":
        if not self.is_aligned:
            return self
        axes = [0, *(axis + 1 for axis in permutation)]
        return Product(self.errors.transpose(axes), self.inputs.transpose(axes))

    def reshape(self, shape: Shape) -> "Product":
        if not self.is_aligned:
            return self
        errors, inputs = (_reshaped(own, self.shape, shape) for own in self.layout)
        if errors is None or inputs is None:
            return dataclasses.replace(self, is_aligned=False)
        return Product(
            self.errors.reshape((self.steps, *errors)), self.inputs.reshape((self.steps, *inputs))
        )

    def along(self, axis: int, function: Callable[[jax.Array, int], jax.Array]) -> "Product":
        """Applies `function(array, axis)`, which picks entries along an axis or pads with zeros."""
        size = self.shape[axis]

        def apply(factor: Factor) -> Factor:
            return Factor.of(function(factor.array, axis + 1))

        # An axis of size 1 could belong to either, and is given to the errors.
        in_errors, in_inputs = (own[axis] == size for own in self.layout)
        return Product(
            apply(self.errors) if in_errors else self.errors,
            apply(self.inputs) if in_inputs and size > 1 else self.inputs,
        )

    def matrices(self) -> tuple[Factor, Factor]:
        """The errors and the inputs, each with shape (groups, steps, features)."""
        sizes = list(enumerate(zip(*self.layout, strict=True), start=1))
        groups = [axis for axis, (one, other) in sizes if one > 1 and other > 1]
        others = [axis for axis, _ in sizes if axis not in groups]
        shape = math.prod(self.errors.array.shape[axis] for axis in groups), self.steps, -1

        def matrix(factor: Factor) -> Factor:
            # The features may be in any order, and the one that they were made in costs no copy.
            return factor.transpose([*groups, 0, *sorted(others, key=factor.rank)]).reshape(shape)

        return matrix(self.errors), matrix(self.inputs)


def total(products: Sequence[Product]) -> Product | None:
    """The sum as one product, if the same axes go together in all of them."""
    if len(products) == 1:
        return products[0]
    if not all(each.is_aligned for each in products):
        return None
    layout = products[0].layout
    # An embedding's inputs are words, but for the head that is tied to it, words are the errors.
    products = [p if p.layout == layout else Product(p.inputs, p.errors) for p in products]
    if any(each.layout != layout for each in products):
        return None

    # The parts of a packed kernel often have one input, and then need no more steps than one part.
    by_input: dict[Hashable, list[Product]] = {}
    for each in products:
        by_input.setdefault(each.inputs.key, []).append(each)
    errors = [_added([each.errors for each in same]) for same in by_input.values()]
    return Product(_joined(errors), _joined([same[0].inputs for same in by_input.values()]))


def _added(factors: Sequence[Factor]) -> Factor:
    if len(factors) == 1:
        return factors[0]
    return Factor.of(functools.reduce(operator.add, (each.array for each in factors)))


def _joined(factors: Sequence[Factor]) -> Factor:
    """All their steps, one after another."""
    if len(factors) == 1:
        return factors[0]
    array = jnp.concatenate([each.array for each in factors])
    ids = [each.ids for each in factors if each.ids is not None]
    # Over several axes, the same id may have been moved to different places.
    is_one_hot = len(ids) == len(factors) and max(array.shape[1:]) == array[0].size
    return Factor.of(array, jnp.concatenate(ids) if is_one_hot else None)


def _reshaped(own: Shape, old: Shape, new: Shape) -> Shape | None:
    """A factor's shape after the array's goes from `old` to `new`, unless an axis is then mixed."""
    # The runs of neighbouring axes that the factor has, and of those that it lacks.
    runs: list[tuple[bool, int]] = []
    for mine, size in zip(own, old, strict=True):
        if size > 1:
            has = mine > 1
            before = runs.pop()[1] if runs and runs[-1][0] == has else 1
            runs.append((has, before * size))

    result = []
    for size in new:
        has, left = runs.pop(0) if size > 1 else (False, 1)
        if left % size:
            return None
        if left > size:
            runs.insert(0, (has, left // size))
        result.append(size if has else 1)
    return tuple(result)
