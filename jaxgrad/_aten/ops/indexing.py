"""Reading and writing at indices that are data.

PyTorch raises for an index out of range. A compiled program cannot, and JAX would clamp the index,
so here it reads and writes `missing`, which shows as NaN. Where no float is read, `run`
marks the row.
"""

from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp
from jax import lax

from jaxgrad._aten.ops.dtypes import Operand, cast, default_int, is_float, missing, promoted
from jaxgrad._aten.ops.floats import with_slope
from jaxgrad._aten.ops.pointwise import times
from jaxgrad._aten.ops.table import Value, operation
from jaxgrad._aten.ops.views import along, axis_of, slice_

_Subscript = tuple[object, ...]


def _read(x: jax.Array, subscript: _Subscript, *, wrap: bool = False) -> jax.Array:
    return x.at[subscript].get(mode="fill", fill_value=missing(x.dtype), wrap_negative_indices=wrap)


def _is_within(index: jax.Array, size: int) -> jax.Array:
    return (index >= 0) & (index < size)


def _or_missing(is_valid: jax.Array, x: jax.Array) -> jax.Array:
    return jnp.where(is_valid, x, missing(x.dtype))


@operation("embedding")
def embedding(
    weight: jax.Array,
    indices: jax.Array,
    padding_idx: int = -1,
    scale_grad_by_freq: Literal[False] = False,
    sparse: bool = False,
) -> jax.Array:
    rows = _read(weight, (indices,))
    if padding_idx < 0:
        return rows
    # The padding's row is read like any other, but gets no gradient.
    return jnp.where((indices == padding_idx)[..., None], lax.stop_gradient(rows), rows)


@operation("embedding_bag", "_embedding_bag", "_embedding_bag_forward_only")
def embedding_bag(
    weight: jax.Array,
    indices: jax.Array,
    offsets: jax.Array,
    scale_grad_by_freq: Literal[False] = False,
    mode: Literal[0, 1, 2] = 0,
    sparse: bool = False,
    per_sample_weights: jax.Array | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> tuple[jax.Array]:
    """The sum, mean or maximum of each bag. PyTorch's other results serve its backward pass."""
    count = len(offsets) - 1 if include_last_offset else len(offsets)
    places = jnp.arange(len(indices))
    # Each id belongs to the last bag that starts at or before it.
    bags = jnp.searchsorted(offsets, places, side="right") - 1
    if padding_idx is not None and padding_idx >= 0:
        bags = jnp.where(indices == padding_idx, count, bags)  # Past the end, so it is dropped.
    rows = embedding(weight, indices)
    if per_sample_weights is not None:
        rows *= per_sample_weights[:, None]
    if mode == 2:
        # The first of a tie takes the gradient. An empty bag has no first, and gives zeros.
        largest = jax.ops.segment_max(lax.stop_gradient(rows), bags, count)
        wins = (rows == largest[bags]) | jnp.isnan(rows)
        first = jax.ops.segment_min(jnp.where(wins, places[:, None], len(rows)), bags, count)
        first = jnp.minimum(first, len(rows))  # JAX 0.12 would narrow the largest int64 to -1.
        return (jnp.take_along_axis(rows, first, 0, mode="fill", fill_value=0),)
    sums = jax.ops.segment_sum(rows, bags, count)
    sizes = jax.ops.segment_sum(jnp.ones_like(rows[:, :1]), bags, count)
    return (sums / jnp.maximum(sizes, 1) if mode == 1 else sums,)


@operation("one_hot")
def one_hot(input: jax.Array, num_classes: int) -> jax.Array:
    if num_classes < 1:
        raise ValueError("The number of classes depends on the data. Pass num_classes.")
    codes = jax.nn.one_hot(input, num_classes, dtype=default_int())
    return _or_missing(_is_within(input, num_classes)[..., None], codes)


@operation("index_select")
def index_select(input: jax.Array, dim: int, index: jax.Array) -> jax.Array:
    return _read(input, along(input, dim, index.reshape(-1)))


@operation("gather")
def gather(input: jax.Array, dim: int, index: jax.Array, sparse_grad: bool = False) -> jax.Array:
    return _read(input, _elements(index, dim))


@operation("take_along_dim")
def take_along_dim(input: jax.Array, indices: jax.Array, dim: int | None = None) -> jax.Array:
    if dim is None:
        input, indices, dim = input.reshape(-1), indices.reshape(-1), 0
    return jnp.take_along_axis(input, indices, dim, mode="fill", fill_value=missing(input.dtype))


def _elements(index: jax.Array, dim: int) -> _Subscript:
    """Each element's own place, but for `index` along `dim`."""
    places = list(jnp.indices(index.shape))
    places[axis_of(dim, index.ndim)] = index
    return tuple(places)


@operation("index", "_unsafe_index")
def index(input: jax.Array, indices: tuple[jax.Array | None, ...]) -> jax.Array:
    return _read(input, _subscript(indices), wrap=True)


def _subscript(indices: tuple[jax.Array | None, ...]) -> _Subscript:
    if any(map(_is_mask, indices)):
        raise ValueError("A mask selects a number of elements that depends on the data.")
    return tuple(slice(None) if each is None else each for each in indices)


def _is_mask(index: jax.Array | None) -> bool:
    return index is not None and index.dtype in (bool, jnp.uint8)


@operation("index_put", "_unsafe_index_put")
def index_put(
    input: jax.Array,
    indices: tuple[jax.Array | None, ...],
    values: jax.Array,
    accumulate: bool = False,
) -> jax.Array:
    values = cast(values, input.dtype)
    *before, last = indices
    # `x[mask] = value` is the one use of a mask in which no shape depends on the data.
    if last is not None and _is_mask(last) and values.size == 1 and all(i is None for i in before):
        after = input.ndim - len(before) - last.ndim
        mask, value = last.astype(bool).reshape(last.shape + (1,) * after), values.reshape(())
        return jnp.where(mask, input + value if accumulate else value, input)
    subscript = _subscript(indices)
    # A write out of range lands on the edge as `missing`, where JAX would silently drop it.
    is_valid = _read(jnp.ones(input.shape, bool), subscript, wrap=True)
    places, values = input.at[subscript], _or_missing(is_valid, values)
    return places.add(values, mode="clip") if accumulate else places.set(values, mode="clip")


@operation("index_add")
def index_add(
    input: jax.Array, dim: int, index: jax.Array, source: jax.Array, alpha: float = 1
) -> jax.Array:
    # Here a negative index is out of range, where `index_put` would count it from the end.
    index = jnp.where(index < 0, input.shape[dim], index).reshape(-1)
    indices = *[None] * axis_of(dim, input.ndim), index
    return index_put(input, indices, times(alpha, source), accumulate=True)


def _writes(
    input: jax.Array, dim: int, index: jax.Array, src: Operand
) -> tuple[_Subscript, jax.Array]:
    """Where a scatter writes, and what."""
    values = cast(src, input.dtype)
    if values.ndim:
        # `src` may be larger than `index`, and then only its first corner is used.
        values = lax.slice(values, (0,) * values.ndim, index.shape)
    size = input.shape[dim]
    places = _elements(jnp.clip(index, 0, size - 1), dim)
    return places, _or_missing(_is_within(index, size), values)


@operation("scatter")
def scatter(
    input: jax.Array,
    dim: int,
    index: jax.Array,
    src: jax.Array | None = None,
    value: Operand = 0,
    reduce: Literal["add", None] = None,
) -> jax.Array:
    places, values = _writes(input, dim, index, value if src is None else src)
    return input.at[places].add(values) if reduce else input.at[places].set(values)


@operation("scatter_add")
def scatter_add(input: jax.Array, dim: int, index: jax.Array, src: jax.Array) -> jax.Array:
    return scatter(input, dim, index, src, reduce="add")


@operation("scatter_reduce")
def scatter_reduce(
    input: jax.Array,
    dim: int,
    index: jax.Array,
    src: jax.Array,
    reduce: Literal["sum", "mean", "amax", "amin"],
    include_self: bool = True,
) -> jax.Array:
    places, values = _writes(input, dim, index, src)
    counts = jnp.zeros(input.shape, int).at[places].add(1)
    if reduce in ("amax", "amin"):
        # Without `input`, any one of the values that a place receives will do as its start.
        start = input if include_self else input.at[places].set(lax.stop_gradient(values))
        best = start.at[places].max(values) if reduce == "amax" else start.at[places].min(values)
        return _shared_by_ties(lax.stop_gradient(best), input, places, values, counts, include_self)
    start = input if include_self else jnp.where(counts > 0, 0, input)
    sums, counts = start.at[places].add(values), jnp.maximum(counts + include_self, 1)
    if reduce == "sum":
        return sums
    return sums / counts if is_float(sums.dtype) else sums // counts


def _shared_by_ties(
    best: jax.Array,
    input: jax.Array,
    places: _Subscript,
    values: jax.Array,
    counts: jax.Array,
    include_self: bool,
) -> jax.Array:
    """`best`, with its gradient shared evenly by the elements that equal it."""
    if not is_float(best.dtype):
        return best
    input_ties, values_tie = input == best, values == best[places]
    ties = input_ties.astype(best.dtype).at[places].add(values_tie.astype(best.dtype))
    own = jnp.where(input_ties & (include_self | (counts == 0)), input, 0)
    mean = own.at[places].add(jnp.where(values_tie, values, 0)) / jnp.maximum(ties, 1)
    return with_slope(best, mean)


@operation("masked_scatter")
def masked_scatter(input: jax.Array, mask: jax.Array, source: jax.Array) -> jax.Array:
    input, mask = jnp.broadcast_arrays(input, mask)
    # The k-th true place takes the k-th element of `source`.
    places = jnp.cumsum(mask).reshape(mask.shape) - 1
    return jnp.where(mask, _read(source.reshape(-1), (places,)), input)


# Operations that choose elements by their order, and give their indices too.

_Pick = Callable[..., jax.Array]
_Chosen = tuple[jax.Array, jax.Array]
"""Values, and their indices along the axis."""


def _taken(x: jax.Array, indices: jax.Array, dim: int, keepdim: bool = True) -> _Chosen:
    """Taking the values by index sends the gradient of a tie to one element."""
    values = jnp.take_along_axis(x, indices, dim)
    return (values, indices) if keepdim else (values.squeeze(dim), indices.squeeze(dim))


def _extreme(reduce: _Pick, find: _Pick, of_two: _Pick) -> Callable[..., Value]:
    def apply(
        input: jax.Array,
        dim: int | None = None,
        keepdim: bool = False,
        other: jax.Array | None = None,
    ) -> Value:
        if other is not None:
            return of_two(*promoted(input, other))
        if dim is None:
            return reduce(input)
        return _taken(input, find(input, dim, keepdims=True), dim, keepdim)

    return apply


def _running(scan: _Pick) -> Callable[..., _Chosen]:
    def apply(input: jax.Array, dim: int) -> _Chosen:
        axis = axis_of(dim, input.ndim)
        # Each place takes the latest element that equals the extreme so far.
        is_record = (input == scan(lax.stop_gradient(input), axis)) | jnp.isnan(input)
        places = lax.broadcasted_iota(int, input.shape, axis)
        return _taken(input, lax.cummax(jnp.where(is_record, places, 0), axis), axis)

    return apply


operation("max")(_extreme(jnp.max, jnp.argmax, jnp.maximum))
operation("min")(_extreme(jnp.min, jnp.argmin, jnp.minimum))
operation("cummax")(_running(lax.cummax))
operation("cummin")(_running(lax.cummin))


def _order(x: jax.Array, dim: int, descending: bool = False) -> jax.Array:
    return jnp.argsort(lax.stop_gradient(x), dim, stable=True, descending=descending)


@operation("sort")
def sort(
    input: jax.Array, dim: int = -1, descending: bool = False, stable: bool | None = None
) -> _Chosen:
    return _taken(input, _order(input, dim, descending), dim)


@operation("topk")
def topk(
    input: jax.Array, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> _Chosen:
    if not 0 <= k <= input.shape[dim]:
        raise ValueError(f"There are not {k} elements among {input.shape[dim]}.")
    return _taken(input, slice_(_order(input, dim, largest), dim, 0, k), dim)


@operation("kthvalue")
def kthvalue(input: jax.Array, k: int, dim: int = -1, keepdim: bool = False) -> _Chosen:
    return _taken(input, slice_(_order(input, dim), dim, k - 1, k), dim, keepdim)


@operation("median")
def median(input: jax.Array, dim: int | None = None, keepdim: bool = False) -> Value:
    """The lower of two middle values, or NaN if there is one."""
    if dim is None:  # Its gradient is shared by all the elements that equal it.
        middle = _median(input.reshape(-1), 0, False)[0]
        return jnp.where((input == middle) | jnp.isnan(input), input, input.min() - 1).max()
    return _median(input, dim, keepdim)


def _median(x: jax.Array, dim: int, keepdim: bool) -> _Chosen:
    middle, is_nan = kthvalue(x, (x.shape[dim] + 1) // 2, dim, True)[1], jnp.isnan(x)
    first_nan = is_nan.argmax(dim, keepdims=True)
    return _taken(x, jnp.where(is_nan.any(dim, keepdims=True), first_nan, middle), dim, keepdim)


@operation("searchsorted")
def searchsorted(
    sorted_sequence: jax.Array,
    input: Operand,
    out_int32: bool = False,
    right: bool = False,
    side: Literal["left", "right", None] = None,
    sorter: None = None,
) -> jax.Array:
    sequence, values = promoted(sorted_sequence, input)
    side = "right" if right else side or "left"
    search = lambda sequence, values: jnp.searchsorted(sequence, values, side, method="compare_all")
    if sorted_sequence.ndim == 1:
        sequence, values = sequence.reshape(-1), values.reshape(jnp.shape(input))
    for _ in range(sorted_sequence.ndim - 1):
        search = jax.vmap(search)
    return search(sequence, values).astype(default_int())


@operation("bucketize")
def bucketize(
    input: Operand, boundaries: jax.Array, out_int32: bool = False, right: bool = False
) -> jax.Array:
    return searchsorted(boundaries, input, right=right)
