"""Padding from an array's own elements, upsampling, and sampling at a grid of points."""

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
from jaxgrad._models.operations.views import pairs_by_axis, slice_

_Function = Callable[..., jax.Array]
_Taps = list[tuple[jax.Array, jax.Array]]
"""An interpolated value is the sum of the elements at these indices, times these weights."""


def _mirrored(x: jax.Array, axis: int, amount: int) -> jax.Array:
    if amount >= x.shape[axis]:
        raise ValueError(f"An axis of {x.shape[axis]} elements cannot be reflected by {amount}.")
    return jnp.flip(slice_(x, axis, 1, amount + 1), axis)


def _repeated(x: jax.Array, axis: int, amount: int) -> jax.Array:
    return jnp.repeat(slice_(x, axis, 0, 1), amount, axis)


def _padding(margin_before: _Function) -> _Function:
    def apply(input: jax.Array, padding: Ints) -> jax.Array:
        for axis, (before, after) in enumerate(pairs_by_axis(padding, input.ndim)):
            if before or after:
                first = margin_before(input, axis, max(before, 0))
                last = jnp.flip(margin_before(jnp.flip(input, axis), axis, max(after, 0)), axis)
                input = jnp.concatenate([first, input, last], axis)
                input = slice_(input, axis, max(-before, 0), after if after < 0 else None)
        return input

    return apply


def _linear_taps(places: jax.Array) -> _Taps:
    below = jnp.floor(places)
    return [(below, 1 - (places - below)), (below + 1, places - below)]


def _cubic_taps(places: jax.Array) -> _Taps:
    """Keys' cubic convolution, with PyTorch's a = -0.75."""
    below, a = jnp.floor(places), -0.75
    t = places - below
    near = lambda d: ((a + 2) * d - (a + 3)) * d * d + 1
    far = lambda d: ((a * d - 5 * a) * d + 8 * a) * d - 4 * a
    weights = far(1 + t), near(t), near(1 - t), far(2 - t)
    return [(below + offset, weight) for offset, weight in enumerate(weights, start=-1)]


def _nearest(offset: float) -> _Function:
    def resize(x: jax.Array, axis: int, size: int, step: float, align_corners: bool) -> jax.Array:
        if size % x.shape[axis] == 0 and step == x.shape[axis] / size:
            return jnp.repeat(x, size // x.shape[axis], axis)
        if offset == 0 and x.shape[axis] > 1 and size in (x.shape[axis], 2 * x.shape[axis]):
            raise ValueError(
                f"A factor of {1 / step:g} takes {x.shape[axis]} elements to {size}, and PyTorch's "
                "own kernels then disagree on the neighbours. Pass size= in place of scale_factor=."
            )
        # PyTorch finds the neighbour in 32 bits, whatever the dtype.
        places = (lax.iota(jnp.float32, size) + offset) * step
        return jnp.take(x, places.astype(int), axis, mode="clip")

    return resize


def _interpolating(taps: Callable[[jax.Array], _Taps]) -> _Function:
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


def _upsampling(resize: _Function) -> _Function:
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
    operation(f"reflection_pad{_ndim}d")(_padding(_mirrored))
    operation(f"replication_pad{_ndim}d")(_padding(_repeated))
    operation(f"upsample_nearest{_ndim}d")(_upsampling(_nearest(0.0)))
    operation(f"_upsample_nearest_exact{_ndim}d")(_upsampling(_nearest(0.5)))
    operation(f"upsample_{_linear}{_ndim}d")(_upsampling(_interpolating(_linear_taps)))
operation("upsample_bicubic2d")(_upsampling(_interpolating(_cubic_taps)))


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
