"""Shapes: arithmetic on sizes, and moves of elements to places known in advance."""

import functools
import math
import operator
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jaxgrad._aten.ops.dtypes import Ints, Scalar, cast, missing, promoted
from jaxgrad._aten.ops.table import operation

# Python's own operations: on sizes, which are numbers while tracing, and on several results.

_LARGEST = 2**63


@operation("getitem")
def getitem(input: jax.Array, index: int) -> jax.Array:
    if not isinstance(input, tuple):
        raise TypeError("It takes the results of an operation that has several.")
    return input[index]


@operation("sym_size")
def sym_size(input: jax.Array, dim: int) -> int:
    return input.shape[dim]


@operation("sym_numel")
def sym_numel(input: jax.Array) -> int:
    return input.size


def _checked(size: float) -> float:
    """Python's integers have no bound, and a file could ask for one that fills the memory."""
    if not isinstance(size, int | float) or abs(size) > _LARGEST:
        raise ValueError(f"A size must be a number that fits in 64 bits, not {size!r:.40}.")
    return size


def _power(base: float, exponent: float) -> float:
    # In floats first, where too large a power fails at once.
    _checked(math.pow(base, exponent))
    return base**exponent


def _of_one(function: Callable[[float], float]) -> Callable[..., float]:
    def apply(input: float) -> float:
        return function(_checked(input))

    return apply


def _of_two(function: Callable[[float, float], float]) -> Callable[..., float]:
    def apply(input: float, other: float) -> float:
        return _checked(function(_checked(input), _checked(other)))

    return apply


_UNARY: dict[str, Callable[[float], float]] = {
    "neg": operator.neg,
    "float": float,
    "floor": math.floor,
    "ceil": math.ceil,
    "trunc": math.trunc,
    "sqrt": math.sqrt,
}
_BINARY: dict[str, Callable[[float, float], float]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "floordiv": operator.floordiv,
    "truediv": operator.truediv,
    "mod": operator.mod,
    "pow": _power,
    "max": max,
    "min": min,
}
for _name, _unary in _UNARY.items():
    operation(f"size_{_name}")(_of_one(_unary))
for _name, _binary in _BINARY.items():
    operation(f"size_{_name}")(_of_two(_binary))


# Views, and their inverses for writing through them.


def axis_of(dim: int, ndim: int) -> int:
    if not -ndim <= dim < ndim:
        raise ValueError(f"An array of {ndim} axes has no axis {dim}.")
    return dim % ndim


def along(x: jax.Array, dim: int, index: slice | int | jax.Array) -> tuple[object, ...]:
    """The subscript that applies `index` to one axis of `x`."""
    return *[slice(None)] * axis_of(dim, x.ndim), index


@operation("view", "_unsafe_view")
def view(input: jax.Array, size: Ints) -> jax.Array:
    return input.reshape(size)


@operation("permute")
def permute(input: jax.Array, dims: Ints) -> jax.Array:
    return jnp.transpose(input, dims)


@operation("expand")
def expand(input: jax.Array, size: Ints) -> jax.Array:
    old = lax.broadcast_to_rank(input, len(size)).shape
    shape = [kept if new == -1 else new for kept, new in zip(old, size, strict=True)]
    return jnp.broadcast_to(input, shape)


@operation("squeeze")
def squeeze(input: jax.Array, dim: int | Ints | None = None) -> jax.Array:
    if dim is None or input.ndim == 0:
        return jnp.squeeze(input)
    dims = dim if isinstance(dim, tuple) else (dim,)
    return jnp.squeeze(input, [axis for axis in dims if input.shape[axis] == 1])


@operation("unsqueeze")
def unsqueeze(input: jax.Array, dim: int) -> jax.Array:
    return jnp.expand_dims(input, dim)


@operation("flip")
def flip(input: jax.Array, dims: Ints) -> jax.Array:
    return jnp.flip(input, dims)


@operation("roll")
def roll(input: jax.Array, shifts: Ints, dims: Ints = ()) -> jax.Array:
    return jnp.roll(input, shifts, dims or None)


@operation("repeat")
def repeat(input: jax.Array, repeats: Ints) -> jax.Array:
    return jnp.tile(input, repeats)


@operation("cat")
def cat(tensors: tuple[jax.Array, ...], dim: int = 0) -> jax.Array:
    # PyTorch lets an empty vector join arrays of any shape.
    return jnp.concatenate(promoted(*[x for x in tensors if x.shape != (0,)] or tensors), dim)


@operation("split_with_sizes")
def split_with_sizes(input: jax.Array, split_sizes: Ints, dim: int = 0) -> tuple[jax.Array, ...]:
    return tuple(lax.split(input, split_sizes, axis_of(dim, input.ndim)))


@operation("slice")
def slice_(
    input: jax.Array, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> jax.Array:
    start, end, step = slice(start, end, step).indices(input.shape[dim])
    return lax.slice_in_dim(input, start, max(start, end), step, axis_of(dim, input.ndim))


@operation("select")
def select(input: jax.Array, dim: int, index: int) -> jax.Array:
    return lax.index_in_dim(input, index, axis_of(dim, input.ndim), keepdims=False)


@operation("slice_scatter")
def slice_scatter(
    input: jax.Array,
    src: jax.Array,
    dim: int = 0,
    start: int | None = None,
    end: int | None = None,
    step: int = 1,
) -> jax.Array:
    part = slice(*slice(start, end, step).indices(input.shape[dim]))
    return input.at[along(input, dim, part)].set(cast(src, input.dtype))


@operation("select_scatter")
def select_scatter(input: jax.Array, src: jax.Array, dim: int, index: int) -> jax.Array:
    # A range counts a negative index from the end, and refuses one that is out of range.
    start = range(input.shape[dim])[index]
    return slice_scatter(input, jnp.expand_dims(src, dim), dim, start, start + 1)


@operation("diagonal")
def diagonal(input: jax.Array, offset: int = 0, dim1: int = 0, dim2: int = 1) -> jax.Array:
    matrices = jnp.moveaxis(input, (dim1, dim2), (-2, -1))
    return matrices[_diagonal_of(matrices, offset)]


@operation("diagonal_scatter")
def diagonal_scatter(
    input: jax.Array, src: jax.Array, offset: int = 0, dim1: int = 0, dim2: int = 1
) -> jax.Array:
    matrices = jnp.moveaxis(input, (dim1, dim2), (-2, -1))
    matrices = matrices.at[_diagonal_of(matrices, offset)].set(cast(src, input.dtype))
    return jnp.moveaxis(matrices, (-2, -1), (dim1, dim2))


def _diagonal_of(matrices: jax.Array, offset: int) -> tuple[object, ...]:
    row, column = max(-offset, 0), max(offset, 0)
    steps = jnp.arange(max(min(matrices.shape[-2] - row, matrices.shape[-1] - column), 0))
    return ..., row + steps, column + steps


@operation("unfold")
def unfold(input: jax.Array, dimension: int, size: int, step: int) -> jax.Array:
    axis = axis_of(dimension, input.ndim)
    starts = step * jnp.arange((input.shape[axis] - size) // step + 1)
    windows = input[along(input, axis, starts[:, None] + jnp.arange(size)[None])]
    return jnp.moveaxis(windows, axis + 1, -1)


@operation("as_strided")
def as_strided(
    input: jax.Array, size: Ints, stride: Ints, storage_offset: int | None = None
) -> jax.Array:
    """For a contiguous `input`. An array has no strides here, so only a trial can tell."""
    places = input.reshape(-1).at[_places(size, stride, storage_offset)]
    return places.get(mode="fill", fill_value=missing(input.dtype))


@operation("as_strided_scatter")
def as_strided_scatter(
    input: jax.Array, src: jax.Array, size: Ints, stride: Ints, storage_offset: int | None = None
) -> jax.Array:
    places = input.reshape(-1).at[_places(size, stride, storage_offset)]
    return places.set(cast(src, input.dtype)).reshape(input.shape)


def _places(size: Ints, stride: Ints, offset: int | None) -> jax.Array:
    moves = [step * lax.broadcasted_iota(int, size, axis) for axis, step in enumerate(stride)]
    return functools.reduce(jnp.add, moves, jnp.full(size, offset or 0))


@operation("col2im")
def col2im(
    input: jax.Array,
    output_size: Ints,
    kernel_size: Ints,
    dilation: Ints,
    padding: Ints,
    stride: Ints,
) -> jax.Array:
    places = []
    for length, size, gap, pad, step in zip(
        output_size, kernel_size, dilation, padding, stride, strict=True
    ):
        offsets, starts = jnp.indices((size, (length + 2 * pad - gap * (size - 1) - 1) // step + 1))
        places.append(offsets * gap + starts * step - pad)
    rows, columns = jnp.broadcast_arrays(places[0][:, None, :, None], places[1][None, :, None, :])
    # Each element of each patch is added at its place. Those in the padding are dropped.
    patches = input.reshape(*input.shape[:-2], -1, *rows.shape)
    image = jnp.zeros((*patches.shape[:-4], *output_size), input.dtype)
    return image.at[..., rows, columns].add(patches, mode="drop", wrap_negative_indices=False)


# Padding with a constant, or with an array's own elements. A negative amount crops.

_Padder = Callable[..., jax.Array]


def _pairs_by_axis(padding: Ints, ndim: int) -> list[tuple[int, int]]:
    """PyTorch lists the amounts before and after each axis, from the last axis back."""
    pairs = list(zip(padding[::2], padding[1::2], strict=True))
    return [(0, 0)] * (ndim - len(pairs)) + pairs[::-1]


@operation("constant_pad_nd")
def constant_pad(input: jax.Array, pad: Ints, value: Scalar = 0) -> jax.Array:
    amounts = [(*pair, 0) for pair in _pairs_by_axis(pad, input.ndim)]
    return lax.pad(input, cast(value, input.dtype), amounts)


def _mirrored(x: jax.Array, axis: int, amount: int) -> jax.Array:
    if amount >= x.shape[axis]:
        raise ValueError(f"An axis of {x.shape[axis]} elements cannot be reflected by {amount}.")
    return jnp.flip(slice_(x, axis, 1, amount + 1), axis)


def _repeated(x: jax.Array, axis: int, amount: int) -> jax.Array:
    return jnp.repeat(slice_(x, axis, 0, 1), amount, axis)


def _padding(margin_before: _Padder) -> _Padder:
    def apply(input: jax.Array, padding: Ints) -> jax.Array:
        for axis, (before, after) in enumerate(_pairs_by_axis(padding, input.ndim)):
            if before or after:
                first = margin_before(input, axis, max(before, 0))
                # The margin after an axis is the one before its mirror image.
                last = jnp.flip(margin_before(jnp.flip(input, axis), axis, max(after, 0)), axis)
                input = jnp.concatenate([first, input, last], axis)
                input = slice_(input, axis, max(-before, 0), after if after < 0 else None)
        return input

    return apply


for _ndim in (1, 2, 3):
    operation(f"reflection_pad{_ndim}d")(_padding(_mirrored))
    operation(f"replication_pad{_ndim}d")(_padding(_repeated))
