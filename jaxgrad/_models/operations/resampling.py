"""Resizing, and sampling at a grid of points."""

import functools
import itertools
from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp
from jax import lax

from jaxgrad._models.operations.activations import hardtanh
from jaxgrad._models.operations.dtypes import Ints, is_float
from jaxgrad._models.operations.table import operation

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
            input = resize(
                input, axis, size, 1 / factor if factor else length / size, align_corners
            )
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
        unit = (grid[..., -1 - axis] + 1) / 2
        places = unit * (size - 1) if align_corners else unit * size - 0.5
        bound = functools.partial(
            _bounded, size=size, padding_mode=padding_mode, align_corners=align_corners
        )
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
