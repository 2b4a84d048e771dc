"""What each primitive means for a gradient that is held as a product of two factors.

A `Maker` starts a product, and a `Move` keeps one. A rule returns None for a case that it does not
know. That array is then computed in full, as is the result of every primitive without a rule. So
a rule only ever saves work. For a new one, add its primitive to `_RULES` at the end of this file.
"""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from jaxgrad._base.types import Shape
from jaxgrad._engine.jaxprs import dtype_of, shape_of
from jaxgrad._engine.patches import patches, patches_fit
from jaxgrad._gradients.rows import Layout, Rearrangement

_MOST_PADDING = 4
"""A sum over steps multiplies its zeros too, so it may only grow so many times as large."""


class Maker(NamedTuple):
    """The rule of a primitive that multiplies."""

    make: Callable[[core.JaxprEqn, Sequence["Factor"]], "Product | None"]
    """It is given the equation's operands."""
    accumulates: bool = False
    """Whether the result is the first operand plus the product."""


class Move(NamedTuple):
    """The rule of a primitive whose results hold only zeros and its operands' entries."""

    move: Callable[[core.JaxprEqn, "Product", int], "Product | None"]
    """It is given one operand's product, and which operand or result of several that is."""
    rearranges: bool = False
    """Whether the rule holds only where the result has exactly the one operand's entries."""


def rule_for(eqn: core.JaxprEqn) -> Maker | Move | None:
    rule = _RULES.get(eqn.primitive.name)
    if isinstance(rule, Move) and rule.rearranges and not _keeps_entries(eqn):
        return None
    return rule


def _keeps_entries(eqn: core.JaxprEqn) -> bool:
    if len(eqn.invars) != 1:
        return False
    (operand,), result = eqn.invars, eqn.outvars[0]
    if eqn.primitive.name == "convert_element_type":
        are_floats = all(jnp.issubdtype(dtype_of(v), jnp.floating) for v in (operand, result))
        # A narrower cast rounds the product too much to ignore.
        return are_floats and dtype_of(result).itemsize >= 4
    return math.prod(shape_of(operand)) == math.prod(shape_of(result))


# Products, and what can be done to one without forming it.


@dataclasses.dataclass(frozen=True, eq=False)
class Factor:
    """`array` is `source` after `moves`. Factors with one source can share their memory."""

    array: jax.Array
    source: jax.Array
    origin: jax.Array
    """An earlier array with the same entries, in any order."""
    moves: tuple[Rearrangement, ...] = ()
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
        return self._moved(Rearrangement(jnp.transpose, tuple(axes)), tuple(map(self.rank, axes)))

    def reshape(self, shape: Sequence[int]) -> "Factor":
        if tuple(shape) == self.array.shape:
            return self
        reshaped = self._moved(Rearrangement(jnp.reshape, tuple(shape)), None)
        # Ids count the entries in the order that they were made in, which only `ranks` recalls.
        ranks = [self.rank(axis) for axis, size in enumerate(self.array.shape) if size > 1]
        return reshaped if ranks == sorted(ranks) else dataclasses.replace(reshaped, ids=None)

    def over_turns(self, stack_of: Callable[[jax.Array], jax.Array]) -> "Factor":
        """From one turn of a scan to all of them, given the stack of any array of its body."""
        ids = None if self.ids is None else stack_of(self.ids).ravel()
        whole = Factor.of(stack_of(self.source), ids)
        turns = len(whole.array)
        # Only the source is stacked, so its moves are made again behind the axis of turns.
        for function, argument in self.moves:
            if function is jnp.transpose:
                whole = whole.transpose((0, *(axis + 1 for axis in argument)))
            else:
                whole = whole.reshape((turns, *argument))
        return whole.reshape((-1, *self.array.shape[1:]))

    def _moved(self, move: Rearrangement, ranks: Shape | None) -> "Factor":
        array = move.function(self.array, move.argument)
        return dataclasses.replace(self, array=array, moves=(*self.moves, move), ranks=ranks)


@dataclasses.dataclass(frozen=True, eq=False)
class Product:
    """An array held as the sum over t of `errors[t] * inputs[t]`, by broadcasting.

    Both factors have an axis of steps, and then one for each axis of the array. An axis of the
    array belongs to one factor, and has size 1 in the other. An axis of groups, as in a
    block-diagonal kernel, belongs to both.
    """

    errors: Factor
    inputs: Factor
    pending: tuple[Rearrangement, ...] = ()
    """Once a reshape has mixed the factors' axes, the moves that still lead to the array. The
    entries are then in another order than the array's, but the same one for every example, so norms
    and inner products still agree."""

    @property
    def is_aligned(self) -> bool:
        return not self.pending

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
            return self.then(jnp.transpose, permutation)
        axes = [0, *(axis + 1 for axis in permutation)]
        return Product(self.errors.transpose(axes), self.inputs.transpose(axes))

    def reshape(self, shape: Shape) -> "Product":
        if not self.is_aligned:
            return self.then(jnp.reshape, shape)
        errors, inputs = (_reshaped(own, self.shape, shape) for own in self.layout)
        if errors is None or inputs is None:
            return self.then(jnp.reshape, shape)
        return Product(
            self.errors.reshape((self.steps, *errors)), self.inputs.reshape((self.steps, *inputs))
        )

    def then(
        self, function: Callable[[jax.Array, Shape], jax.Array], argument: Sequence[int]
    ) -> "Product":
        """With a move that the factors cannot follow."""
        move = Rearrangement(function, tuple(argument))
        return dataclasses.replace(self, pending=(*self.pending, move))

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
        groups, others = self._axes()
        shape = math.prod(self.errors.array.shape[axis] for axis in groups), self.steps, -1

        def matrix(factor: Factor) -> Factor:
            # The features may be in any order, and the one that they were made in costs no copy.
            return factor.transpose([*groups, 0, *sorted(others, key=factor.rank)]).reshape(shape)

        return matrix(self.errors), matrix(self.inputs)

    def layout_of_matrices(self, *, errors_first: bool) -> Layout:
        """For the product of `matrices`: the groups, one factor's features, then the other's."""
        axes, others = self._axes()
        for factor in (self.errors, self.inputs) if errors_first else (self.inputs, self.errors):
            axes += [a for a in sorted(others, key=factor.rank) if factor.array.shape[a] > 1]
        axes += [axis for axis in others if axis not in axes]  # Those of size 1.
        split = Rearrangement(jnp.reshape, tuple(self.shape[axis - 1] for axis in axes))
        ordered = Rearrangement(jnp.transpose, tuple(map(axes.index, sorted(axes))))
        return Layout((split, ordered, *self.pending))

    def _axes(self) -> tuple[list[int], list[int]]:
        """The factors' axes of groups, and their others but for the steps."""
        sizes = list(enumerate(zip(*self.layout, strict=True), start=1))
        groups = [axis for axis, (one, other) in sizes if one > 1 and other > 1]
        return groups, [axis for axis, _ in sizes if axis not in groups]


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
    # For those with one input, a e^T + a f^T = a (e + f)^T.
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

    # Each new axis must divide the run that it starts in, or it would span both kinds.
    result = []
    for size in new:
        has, left = runs.pop(0) if size > 1 else (False, 1)
        if left % size:
            return None
        if left > size:
            runs.insert(0, (has, left // size))
        result.append(size if has else 1)
    return tuple(result)


# The makers.


def _dot(eqn: core.JaxprEqn, operands: Sequence[Factor]) -> Product | None:
    """A dense kernel's gradient. JAX puts the errors first."""
    summed, groups = eqn.params["dimension_numbers"]
    shape = shape_of(eqn.outvars[0])
    # The result's axes are the groups, then the first operand's free axes, then the second's.
    factors, start = [], len(groups[0])
    for operand, own_summed, own_groups in zip(operands, summed, groups, strict=True):
        sizes = operand.array.shape
        free = [axis for axis in range(len(sizes)) if axis not in (*own_summed, *own_groups)]
        own = [*range(len(own_groups)), *range(start, start + len(free))]
        start += len(free)
        steps = math.prod(sizes[axis] for axis in own_summed)
        if steps > 1 and operand.array.size == steps:
            return None  # A vector, such as the errors that a bias gets from the next layer.
        spread = [size if axis in own else 1 for axis, size in enumerate(shape)]
        factors.append(
            operand.transpose([*own_summed, *own_groups, *free]).reshape([steps, *spread])
        )
    return Product(errors=factors[0], inputs=factors[1])


def _convolution(eqn: core.JaxprEqn, operands: Sequence[Factor]) -> Product | None:
    """A kernel's gradient, with a step for each place of the errors."""
    params, (input_axes, error_axes, result_axes) = eqn.params, eqn.params["dimension_numbers"]
    channels, features, *kernel = (shape_of(eqn.outvars[0])[axis] for axis in result_axes)
    if params["feature_group_count"] > 1 or not patches_fit(eqn):
        return None
    groups, ones = params["batch_group_count"], [1] * len(kernel)
    errors = operands[1].transpose([*error_axes[1:], error_axes[0]])
    image = jnp.transpose(operands[0].array, [*input_axes[1:], input_axes[0]])
    windows = patches(eqn, image)
    if groups > 1:  # The kernel has its groups inside the axis of features, not on their own.
        inputs = Factor.of(windows.reshape(-1, *kernel, groups, channels, 1))
        errors = errors.reshape([-1, *ones, groups, 1, features // groups])
        sides = len(kernel)
        product = Product(errors, inputs).transpose([*range(sides), sides + 1, sides, sides + 2])
        product = product.then(jnp.reshape, (*kernel, channels, features))
    else:
        inputs = Factor.of(windows.reshape(-1, *kernel, channels, 1))
        product = Product(errors.reshape([-1, *ones, 1, features]), inputs)
    # The product is (*kernel, channels, features), and goes to the equation's own layout.
    held = [*result_axes[2:], *result_axes[:2]]
    return product.transpose([held.index(axis) for axis in range(len(held))])


def _scatter(eqn: core.JaxprEqn, operands: Sequence[Factor]) -> Product | None:
    """What the gradient of a lookup adds to the first operand: whole rows, at the ids."""
    numbers, shape = eqn.params["dimension_numbers"], shape_of(eqn.outvars[0])
    _, indices, updates = operands
    if len(numbers.scatter_dims_to_operand_dims) != 1 or numbers.operand_batching_dims:
        return None
    (axis,), window = numbers.scatter_dims_to_operand_dims, numbers.update_window_dims
    row = [1 if each == axis else size for each, size in enumerate(shape)]
    kept = [size for each, size in enumerate(row) if each not in numbers.inserted_window_dims]
    sizes, count = updates.array.shape, shape[axis]
    if [sizes[each] for each in window] != kept or math.prod(kept) != math.prod(row):
        return None  # The lookup takes only a part of each row.

    ids = indices.array.ravel()
    if ids.dtype.itemsize < 4:  # `count` may not fit in their own type.
        ids = ids.astype(jnp.int32)
    if eqn.params["mode"] == lax.GatherScatterMode.CLIP:
        ids = jnp.clip(ids, 0, count - 1)
    is_inside = (ids >= 0) & (ids < count)  # A scatter drops the others.
    ids = jnp.where(is_inside, ids, 0).astype(jnp.int32)
    steps = [each for each in range(len(sizes)) if each not in window]
    rows = jnp.transpose(updates.array, [*steps, *window]).reshape(len(ids), -1)
    errors = jnp.where(is_inside[:, None], rows, 0).reshape(-1, *row)
    # XLA drops this array unless the table is also used in a product, as a tied head uses it.
    one_hot = jax.nn.one_hot(ids, count, dtype=errors.dtype)
    one_hot = one_hot.reshape(-1, *(count if each == axis else 1 for each in range(len(shape))))
    return Product(Factor.of(errors), Factor.of(one_hot, ids))


# The moves.


def _transpose(eqn: core.JaxprEqn, product: Product, _: int) -> Product:
    return product.transpose(eqn.params["permutation"])


def _reshape(eqn: core.JaxprEqn, product: Product, _: int) -> Product:
    if eqn.params.get("dimensions") is not None and eqn.primitive.name == "reshape":
        product = product.transpose(eqn.params["dimensions"])
    return product.reshape(shape_of(eqn.outvars[0]))


def _reverse(eqn: core.JaxprEqn, product: Product, _: int) -> Product:
    if not product.is_aligned:
        return product.then(jnp.flip, eqn.params["dimensions"])
    for axis in eqn.params["dimensions"]:
        product = product.along(axis, jnp.flip)
    return product


def _slice(eqn: core.JaxprEqn, product: Product, _: int) -> Product | None:
    starts, limits = eqn.params["start_indices"], eqn.params["limit_indices"]
    strides = eqn.params["strides"] or [1] * len(starts)
    if not product.is_aligned:
        return None
    for axis, part in enumerate(zip(starts, limits, strides, strict=True)):
        if part != (0, product.shape[axis], 1):
            product = product.along(axis, functools.partial(_sliced, part))
    return product


def _split(eqn: core.JaxprEqn, product: Product, index: int) -> Product | None:
    sizes = eqn.params["sizes"]
    if not product.is_aligned:
        return None
    part = sum(sizes[:index]), sum(sizes[: index + 1]), 1
    return product.along(eqn.params["axis"], functools.partial(_sliced, part))


def _pad(eqn: core.JaxprEqn, product: Product, index: int) -> Product | None:
    # The second operand is the value to pad with. It only gets here if it is not 0.
    if index == 1 or not _may_pad(eqn, product):
        return None
    for axis, widths in enumerate(eqn.params["padding_config"]):
        if any(widths):
            product = product.along(axis, functools.partial(_padded, widths))
    return product


def _concatenate(eqn: core.JaxprEqn, product: Product, index: int) -> Product | None:
    """One operand in its place, with zeros for the others."""
    axis = eqn.params["dimension"]
    sizes = [shape_of(var)[axis] for var in eqn.invars]
    if not _may_pad(eqn, product):
        return None
    widths = sum(sizes[:index]), sum(sizes[index + 1 :]), 0
    return product.along(axis, functools.partial(_padded, widths))


def _may_pad(eqn: core.JaxprEqn, product: Product) -> bool:
    growth = math.prod(shape_of(eqn.outvars[0])) / math.prod(product.shape)
    return product.is_aligned and (product.steps == 1 or growth <= _MOST_PADDING)


def _sliced(part: tuple[int, int, int], array: jax.Array, axis: int) -> jax.Array:
    return lax.slice_in_dim(array, *part, axis=axis)


def _padded(widths: tuple[int, int, int], array: jax.Array, axis: int) -> jax.Array:
    config = [widths if each == axis else (0, 0, 0) for each in range(array.ndim)]
    return lax.pad(array, jnp.zeros((), array.dtype), config)


_RULES: dict[str, Maker | Move] = {
    "dot_general": Maker(_dot),
    "conv_general_dilated": Maker(_convolution),
    "scatter-add": Maker(_scatter, accumulates=True),
    "transpose": Move(_transpose, rearranges=True),
    "rev": Move(_reverse, rearranges=True),
    "reshape": Move(_reshape, rearranges=True),
    "squeeze": Move(_reshape, rearranges=True),
    "broadcast_in_dim": Move(_reshape, rearranges=True),
    "reduce_sum": Move(_reshape, rearranges=True),
    "copy": Move(_reshape, rearranges=True),
    "convert_element_type": Move(_reshape, rearranges=True),
    "slice": Move(_slice),
    "split": Move(_split),
    "pad": Move(_pad),
    "concatenate": Move(_concatenate),
}
