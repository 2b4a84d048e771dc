"""Fourier transforms, and the complex arrays that they give."""

import math
from typing import Literal, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax

from jaxgrad._models.operations.dtypes import DType, Ints, as_named, promoted
from jaxgrad._models.operations.pointwise import atan2, times
from jaxgrad._models.operations.table import operation

_Normalization: TypeAlias = Literal[0, 1, 2]
"""The result is divided by the square root of the signal's length this many times."""


def _normalized(y: jax.Array, signal: jax.Array, dim: Ints, normalization: int) -> jax.Array:
    return times(math.prod(signal.shape[axis] for axis in dim) ** (-normalization / 2), y)


@operation("_fft_r2c")
def from_real(
    input: jax.Array, dim: Ints, normalization: _Normalization, onesided: bool
) -> jax.Array:
    y = (jnp.fft.rfftn if onesided else jnp.fft.fftn)(input, axes=dim)
    return _normalized(y, input, dim, normalization)


@operation("_fft_c2c")
def between_complex(
    input: jax.Array, dim: Ints, normalization: _Normalization, forward: bool
) -> jax.Array:
    y = jnp.fft.fftn(input, axes=dim) if forward else jnp.fft.ifftn(input, axes=dim, norm="forward")
    return _normalized(y, input, dim, normalization)


@operation("_fft_c2r")
def to_real(
    input: jax.Array, dim: Ints, normalization: _Normalization, last_dim_size: int
) -> jax.Array:
    lengths = [*(input.shape[axis] for axis in dim[:-1]), last_dim_size]
    y = jnp.fft.irfftn(input, lengths, dim, norm="forward")
    return _normalized(y, y, dim, normalization)


@operation("view_as_real")
def view_as_real(input: jax.Array) -> jax.Array:
    return jnp.stack([input.real, input.imag], axis=-1)


@operation("view_as_complex")
def view_as_complex(input: jax.Array) -> jax.Array:
    return lax.complex(input[..., 0], input[..., 1])


@operation("complex")
def complex_(real: jax.Array, imag: jax.Array) -> jax.Array:
    return lax.complex(*promoted(real, imag))


@operation("polar")
def polar(abs: jax.Array, angle: jax.Array) -> jax.Array:
    radius, angle = promoted(abs, angle)
    return lax.complex(radius * jnp.cos(angle), radius * jnp.sin(angle))


@operation("_conj", "_conj_physical")
def conjugate(input: jax.Array) -> jax.Array:
    return jnp.conj(input)


@operation("angle")
def angle(input: jax.Array) -> jax.Array:
    return atan2(input.imag, input.real)


@operation("fft_fftfreq")
def frequencies(n: int, d: float = 1.0, dtype: DType | None = None) -> jax.Array:
    return as_named(((jnp.arange(n) + n // 2) % n - n // 2) / (n * d), dtype)


@operation("fft_rfftfreq")
def positive_frequencies(n: int, d: float = 1.0, dtype: DType | None = None) -> jax.Array:
    return as_named(jnp.arange(n // 2 + 1) / (n * d), dtype)
