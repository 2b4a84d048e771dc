"""Operations that move elements to places known in advance."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from jaxgrad._models.operations.dtypes import Ints, cast, missing, promoted
from jaxgrad._models.operations.table import operation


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
    patches = input.reshape(*input.shape[:-2], -1, *rows.shape)
    image = jnp.zeros((*patches.shape[:-4], *output_size), input.dtype)
    return image.at[..., rows, columns].add(patches, mode="drop", wrap_negative_indices=False)
