"""Pooling, resizing, and sampling at a grid of points."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Literal

import jax
import jax.numpy as jnp
from jax import lax

from jaxgrad._aten.ops.dtypes import Ints, Scalar, is_float
from jaxgrad._aten.ops.pointwise import hardtanh
from jaxgrad._aten.ops.products import per_axis
from jaxgrad._aten.ops.table import OPERATIONS, operation
from jaxgrad._aten.ops.views import along, axis_of
from jaxgrad._models.layers import widened

# Pooling, one axis at a time and by strided slices.
#
# The gradient of XLA's own `reduce_window` is many times slower on a CPU. It is used only for the
# maxima of small windows, which the engine rewrites there and an accelerator has a kernel for.

_MOST_SLICES = 8
"""A longer window is gathered, so that the program does not grow with it."""
_LARGEST_PLAIN_WINDOW = 27

_Maxima = tuple[jax.Array, jax.Array]
"""Values, and their places among the pooled axes when those are flattened."""


@dataclasses.dataclass(frozen=True)
class _PoolAxis:
    """Along one axis."""

    axis: int
    count: int
    size: int
    stride: int
    padding: int = 0
    dilation: int = 1

    def margins(self, x: jax.Array) -> tuple[int, int]:
        """The padding before and after the axis that the windows reach into."""
        reach = (self.count - 1) * self.stride + (self.size - 1) * self.dilation + 1
        return self.padding, max(reach - self.padding - x.shape[self.axis], 0)

    def elements(self, x: jax.Array, fill: Scalar) -> list[jax.Array]:
        """The windows' elements, in parts that are stacked along a new first axis."""
        span = (self.count - 1) * self.stride + 1
        if any(self.margins(x)):
            amounts = [(0, 0, 0)] * x.ndim
            amounts[self.axis] = (*self.margins(x), 0)
            x = lax.pad(x, jnp.asarray(fill, x.dtype), amounts)
        if self.size > _MOST_SLICES:
            offsets, starts = jnp.indices((self.size, self.count))
            return [_gathered(x, self.axis, offsets * self.dilation + starts * self.stride)]
        offsets = range(0, self.size * self.dilation, self.dilation)
        return [lax.slice_in_dim(x, i, i + span, self.stride, self.axis)[None] for i in offsets]


@dataclasses.dataclass(frozen=True)
class _UnevenWindows:
    """Those of adaptive pooling, where the count does not divide the axis."""

    axis: int
    count: int

    def elements(self, x: jax.Array, fill: Scalar) -> list[jax.Array]:
        length = x.shape[self.axis]
        # Window i runs from floor(i L / n) to ceil((i + 1) L / n). Its other slots get `fill`.
        offsets, windows = jnp.indices((length // self.count + 2, self.count))
        places = windows * length // self.count + offsets
        is_inside = places * self.count < (windows + 1) * length
        return [_gathered(x, self.axis, jnp.where(is_inside, places, length), fill)]


_AnyWindows = _PoolAxis | _UnevenWindows


def _gathered(x: jax.Array, axis: int, places: jax.Array, fill: Scalar = 0) -> jax.Array:
    return jnp.moveaxis(x.at[along(x, axis, places)].get(mode="fill", fill_value=fill), axis, 0)


def _sliding(
    x: jax.Array,
    ndim: int,
    size: Ints,
    stride: Ints,
    padding: int | Ints,
    dilation: int | Ints,
    ceil: bool,
) -> list[_PoolAxis]:
    options = [per_axis(each, ndim) for each in (size, stride or size, padding, dilation)]
    windows = []
    for dim, (width, step, pad, gap) in enumerate(zip(*options, strict=True), start=-ndim):
        room = x.shape[dim] + 2 * pad - gap * (width - 1) - 1
        count = (room + (step - 1 if ceil else 0)) // step + 1
        if ceil and (count - 1) * step >= x.shape[dim] + pad:
            count -= 1  # No window starts in the padding at the end.
        if min(count, width, step, gap) < 1 or pad < 0:
            raise ValueError(f"No window of size {size} fits in an array of shape {x.shape}.")
        windows.append(_PoolAxis(axis_of(dim, x.ndim), count, width, step, pad, gap))
    return windows


def _adaptive(x: jax.Array, counts: Ints) -> list[_AnyWindows]:
    windows: list[_AnyWindows] = []
    for dim, count in enumerate(counts, start=-len(counts)):
        if count < 1:
            raise ValueError(f"{counts} is no size of an output.")
        axis, (size, rest) = axis_of(dim, x.ndim), divmod(x.shape[dim], count)
        windows.append(_UnevenWindows(axis, count) if rest else _PoolAxis(axis, count, size, size))
    return windows


def _sums(x: jax.Array, windows: Sequence[_AnyWindows]) -> jax.Array:
    for each in windows:
        length = x.shape[each.axis]
        # One window over the whole axis, as in global pooling.
        if each == _PoolAxis(each.axis, count=1, size=length, stride=length):
            x = x.sum(each.axis, keepdims=True)
        else:
            first, *rest = (part.sum(0) for part in each.elements(x, 0))
            x = sum(rest, first)
    return x


def _maxima(x: jax.Array, windows: Sequence[_AnyWindows]) -> _Maxima:
    """The last axis goes first, so that a tie goes to the first element in PyTorch's order."""
    pooled = x.shape[windows[0].axis :]
    places = jnp.broadcast_to(jnp.arange(math.prod(pooled)).reshape(pooled), x.shape)
    lowest = -jnp.inf if is_float(x.dtype) else int(jnp.iinfo(x.dtype).min)
    for each in reversed(windows):
        parts = map(_first_maximum, each.elements(x, lowest), each.elements(places, -1))
        x, places = next(parts)
        for later, later_places in parts:
            # Strictly greater, so that a tie stays with the earlier element, if that is no padding.
            wins = (later > x) | jnp.isnan(later) | (places < 0)
            x, places = jnp.where(wins, later, x), jnp.where(wins, later_places, places)
    return x, places


def _plain_maxima(x: jax.Array, windows: list[_PoolAxis]) -> jax.Array:
    every = [*(_PoolAxis(axis, x.shape[axis], 1, 1) for axis in range(windows[0].axis)), *windows]
    sizes, strides = [each.size for each in every], [each.stride for each in every]
    padding = [each.margins(x) for each in every]
    return lax.reduce_window(x, -math.inf, lax.max, sizes, strides, padding)


def _first_maximum(values: jax.Array, places: jax.Array) -> _Maxima:
    if len(values) == 1:
        return values[0], places[0]
    is_largest = ((values == values.max(0, keepdims=True)) | jnp.isnan(values)) & (places >= 0)
    is_first = lax.broadcasted_iota(int, values.shape, 0) == is_largest.argmax(0, keepdims=True)
    return values.sum(0, values.dtype, where=is_first), places.sum(0, where=is_first)


def _max_pool(ndim: int, *, with_indices: bool) -> Callable[..., jax.Array | _Maxima]:
    def apply(
        input: jax.Array,
        kernel_size: Ints,
        stride: Ints = (),
        padding: int | Ints = 0,
        dilation: int | Ints = 1,
        ceil_mode: bool = False,
    ) -> jax.Array | _Maxima:
        windows = _sliding(input, ndim, kernel_size, stride, padding, dilation, ceil_mode)
        if with_indices:
            return _maxima(input, windows)
        is_small = math.prod(each.size for each in windows) <= _LARGEST_PLAIN_WINDOW
        if is_small and is_float(input.dtype) and all(each.dilation == 1 for each in windows):
            return _plain_maxima(input, windows)
        return _maxima(input, windows)[0]

    return apply


def _enter(ndim: int) -> None:
    operation(f"max_pool{ndim}d")(_max_pool(ndim, with_indices=False))
    operation(f"max_pool{ndim}d_with_indices")(_max_pool(ndim, with_indices=True))

    @operation(f"avg_pool{ndim}d")
    def avg_pool(
        input: jax.Array,
        kernel_size: Ints,
        stride: Ints = (),
        padding: int | Ints = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> jax.Array:
        windows = _sliding(input, ndim, kernel_size, stride, padding, (1,), ceil_mode)
        if divisor_override is not None:
            return _sums(input, windows) / divisor_override
        sizes = []
        for each in windows:
            # What a window overhangs beyond the padding, with ceil_mode, never counts.
            starts = jnp.arange(each.count) * each.stride - each.padding
            margin = each.padding if count_include_pad else 0
            ends = jnp.minimum(starts + each.size, input.shape[each.axis] + margin)
            sizes.append(ends - jnp.maximum(starts, -margin))
        return _means(input, windows, sizes)

    @operation(f"adaptive_avg_pool{ndim}d")
    def adaptive_avg_pool(input: jax.Array, output_size: Ints) -> jax.Array:
        windows = _adaptive(input, per_axis(output_size, ndim))
        # Pooling ones counts the elements of each window.
        sizes = [
            _sums(jnp.ones(input.shape[each.axis]), [dataclasses.replace(each, axis=0)])
            for each in windows
        ]
        return _means(input, windows, sizes)

    @operation(f"adaptive_max_pool{ndim}d")
    def adaptive_max_pool(input: jax.Array, output_size: Ints) -> _Maxima:
        return _maxima(input, _adaptive(input, per_axis(output_size, ndim)))


def _means(x: jax.Array, windows: Sequence[_AnyWindows], sizes: list[jax.Array]) -> jax.Array:
    """By one division. One for each axis would round, and so miss a mean that is a whole number."""
    sums = _sums(widened(x), windows)
    counts = functools.reduce(jnp.multiply, jnp.meshgrid(*sizes, indexing="ij"))
    return (sums / jnp.broadcast_to(counts.astype(sums.dtype), sums.shape)).astype(x.dtype)


for _ndim in (1, 2, 3):
    _enter(_ndim)
for _name in ("adaptive_avg_pool2d", "adaptive_avg_pool3d"):
    OPERATIONS[f"_{_name}"] = OPERATIONS[_name]


# Resizing, and sampling at a grid of points.

_Resizer = Callable[..., jax.Array]
_Taps = list[tuple[jax.Array, jax.Array]]
"""An interpolated value is the sum of the elements at these indices, times these weights."""


def _linear_taps(places: jax.Array) -> _Taps:
    below = jnp.floor(places)
    return [(below, 1 - (places - below)), (below + 1, places - below)]


def _cubic(distance: jax.Array, a: float) -> jax.Array:
    """The kernel of Keys' cubic convolution."""
    d = jnp.minimum(jnp.abs(distance), 2)
    near = ((a + 2) * d - (a + 3)) * d * d + 1
    return jnp.where(d <= 1, near, ((a * d - 5 * a) * d + 8 * a) * d - 4 * a)


def _cubic_taps(places: jax.Array) -> _Taps:
    indices = [jnp.floor(places) + offset for offset in (-1, 0, 1, 2)]
    return [(index, _cubic(places - index, a=-0.75)) for index in indices]


def _disagreement(length: int, size: int, step: float) -> ValueError:
    """Some kernels then ignore the factor, so PyTorch's gradient is not that of its output."""
    return ValueError(
        f"A factor of {1 / step:g} takes {length} elements to {size}, and PyTorch's own kernels "
        "then disagree on the neighbours. Pass size= in place of scale_factor=."
    )


def _nearest(offset: float) -> _Resizer:
    def resize(x: jax.Array, axis: int, size: int, step: float, align_corners: bool) -> jax.Array:
        if size % x.shape[axis] == 0 and step == x.shape[axis] / size:
            return jnp.repeat(x, size // x.shape[axis], axis)
        if offset == 0 and x.shape[axis] > 1 and size in (x.shape[axis], 2 * x.shape[axis]):
            raise _disagreement(x.shape[axis], size, step)
        # Rounding decides between two neighbours, so this is in 32 bits, as PyTorch's is.
        places = (lax.iota(jnp.float32, size) + offset) * step
        return jnp.take(x, places.astype(int), axis, mode="clip")

    return resize


def _interpolating(taps: Callable[[jax.Array], _Taps]) -> _Resizer:
    def resize(x: jax.Array, axis: int, size: int, step: float, align_corners: bool) -> jax.Array:
        if not is_float(x.dtype):
            raise TypeError(f"It interpolates floats, not {x.dtype}.")
        places = lax.iota(jnp.promote_types(x.dtype, jnp.float32), size)
        if align_corners:
            places *= (x.shape[axis] - 1) / max(size - 1, 1)
        elif size != x.shape[axis] or taps is _cubic_taps:
            # An element sits at the centre of its cell.
            places = (places + 0.5) * step - 0.5
        terms = []
        for indices, weights in taps(places):
            values = jnp.take(x, jnp.maximum(indices.astype(int), 0), axis, mode="clip")
            terms.append(values * lax.broadcast_in_dim(weights, values.shape, (axis,)))
        return sum(terms[1:], terms[0]).astype(x.dtype)

    return resize


def _antialiased(kernel: _Resizer) -> _Resizer:
    """When it shrinks an axis, it widens the kernel to match."""

    def resize(x: jax.Array, axis: int, size: int, step: float, align_corners: bool) -> jax.Array:
        if not is_float(x.dtype) or align_corners:
            raise TypeError("With antialiasing, it takes floats and align_corners=False.")
        if size == x.shape[axis] and step != 1:
            raise _disagreement(size, size, step)
        new, old = jnp.indices((size, x.shape[axis])) + 0.5
        weights = kernel((old - new * step) / max(step, 1))
        weights = (weights / weights.sum(1, keepdims=True)).astype(x.dtype)
        return jnp.moveaxis(jnp.tensordot(x, weights, (axis, 1)), -1, axis)

    return resize


def _upsampling(resize: _Resizer) -> _Resizer:
    def apply(
        input: jax.Array,
        output_size: Ints | None,
        align_corners: bool = False,
        scale_factors: tuple[float, ...] | None = None,
        scales: float | None = None,
        scales_d: float | None = None,
        scales_h: float | None = None,
        scales_w: float | None = None,
    ) -> jax.Array:
        factors = scale_factors or (scales_d, scales_h, scales_w or scales)[2 - input.ndim :]
        for axis, factor in zip(range(2, input.ndim), factors, strict=True):
            length = input.shape[axis]
            size = output_size[axis - 2] if output_size else int(length * (factor or 1))
            # A factor that is given sets the step, even where the size was rounded down.
            step = 1 / factor if factor else length / size
            input = resize(input, axis, size, step, align_corners)
        return input

    return apply


for _ndim, _linear in enumerate(("linear", "bilinear", "trilinear"), start=1):
    operation(f"upsample_nearest{_ndim}d")(_upsampling(_nearest(0.0)))
    operation(f"_upsample_nearest_exact{_ndim}d")(_upsampling(_nearest(0.5)))
    operation(f"upsample_{_linear}{_ndim}d")(_upsampling(_interpolating(_linear_taps)))
operation("upsample_bicubic2d")(_upsampling(_interpolating(_cubic_taps)))
operation("_upsample_bilinear2d_aa")(_upsampling(_antialiased(lambda d: jax.nn.relu(1 - abs(d)))))
operation("_upsample_bicubic2d_aa")(_upsampling(_antialiased(lambda d: _cubic(d, a=-0.5))))


def _nearest_taps(places: jax.Array) -> _Taps:
    return [(jnp.round(places), jnp.ones_like(places))]


def _bounded(places: jax.Array, size: int, padding_mode: int, align_corners: bool) -> jax.Array:
    """Modes 0, 1 and 2 leave places outside, move them to the border, and reflect them."""
    if padding_mode == 2:
        start, span = (0.0, size - 1) if align_corners else (-0.5, size)
        phase = jnp.abs(places - start) % max(2 * span, 1)
        places = start + jnp.where(phase < span, phase, 2 * span - phase)
    # Unlike `clamp`, this has no slope on the border itself, and nor has PyTorch's sampler.
    return hardtanh(places, 0, size - 1) if padding_mode else places


@operation("grid_sampler_2d", "grid_sampler_3d")
def grid_sampler(
    input: jax.Array,
    grid: jax.Array,
    interpolation_mode: Literal[0, 1, 2],
    padding_mode: Literal[0, 1, 2],
    align_corners: bool,
) -> jax.Array:
    if input.ndim not in (4, 5):
        raise ValueError(f"It takes a batch of images or volumes, not an array of {input.shape}.")
    by_axis = []
    for axis, size in enumerate(input.shape[2:]):
        # A grid has x before y, the reverse of the axes, and runs from -1 to 1.
        unit = (grid[..., -1 - axis] + 1) / 2
        places = unit * (size - 1) if align_corners else unit * size - 0.5
        bound = functools.partial(
            _bounded, size=size, padding_mode=padding_mode, align_corners=align_corners
        )
        # Modes 0, 1 and 2 are linear, nearest and cubic. The last bounds each tap by itself.
        if interpolation_mode == 2:
            by_axis.append([(bound(index), weight) for index, weight in _cubic_taps(places)])
        else:
            by_axis.append((_nearest_taps if interpolation_mode else _linear_taps)(bound(places)))
    rows = lax.broadcasted_iota(int, grid.shape[:-1], 0)
    terms = []
    for taps in itertools.product(*by_axis):
        corner = input.at[rows, :, *(index.astype(int) for index, _ in taps)]
        values = corner.get(mode="fill", fill_value=0, wrap_negative_indices=False)
        terms.append(values * functools.reduce(jnp.multiply, [w for _, w in taps])[..., None])
    return jnp.moveaxis(sum(terms[1:], terms[0]), -1, 1)
