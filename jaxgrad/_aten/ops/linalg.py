"""Linear algebra on batches of matrices, and Fourier transforms.

Where PyTorch raises for a singular matrix, these give infinity or NaN.
"""

import math
from typing import Literal, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax

from jaxgrad._aten.ops.dtypes import DType, Ints, as_named, promoted
from jaxgrad._aten.ops.pointwise import atan2, times
from jaxgrad._aten.ops.table import operation

_MOST_HALVINGS = 20


def _symmetric(x: jax.Array, *, upper: bool) -> jax.Array:
    """PyTorch reads one triangle of a symmetric matrix, and gives both the same gradient."""
    if jnp.iscomplexobj(x):
        raise TypeError("It takes real matrices.")
    triangle = jnp.tril(x.mT if upper else x)
    return lax.stop_gradient(triangle + jnp.tril(triangle, -1).mT - x) + x


def _with_same_batch(a: jax.Array, b: jax.Array) -> list[jax.Array]:
    batch = jnp.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    return [jnp.broadcast_to(x, batch + x.shape[-2:]) for x in (a, b)]


@operation("linalg_inv")
def inverse(A: jax.Array) -> jax.Array:
    return jnp.linalg.inv(A)


@operation("linalg_det")
def determinant(A: jax.Array) -> jax.Array:
    return jnp.linalg.det(A)


@operation("linalg_slogdet")
def log_determinant(A: jax.Array) -> tuple[jax.Array, ...]:
    return tuple(jnp.linalg.slogdet(A))


@operation("logdet")
def logdet(input: jax.Array) -> jax.Array:
    sign, size = log_determinant(input)
    return jnp.where(sign < 0, jnp.nan, size)


@operation("linalg_solve")
def solve(A: jax.Array, B: jax.Array, left: bool = True) -> jax.Array:
    if not left:
        return jnp.linalg.solve(*_with_same_batch(A.mT, B.mT)).mT
    # PyTorch then takes B for a vector, or for a batch of vectors.
    if B.ndim == 1 or B.shape == A.shape[:-1]:
        return jnp.linalg.solve(*_with_same_batch(A, B[..., None]))[..., 0]
    return jnp.linalg.solve(*_with_same_batch(A, B))


@operation("linalg_solve_triangular")
def solve_triangular(
    input: jax.Array, B: jax.Array, upper: bool, left: bool = True, unitriangular: bool = False
) -> jax.Array:
    a, b = _with_same_batch(input, B)
    return lax.linalg.triangular_solve(
        a, b, left_side=left, lower=not upper, unit_diagonal=unitriangular
    )


@operation("linalg_cholesky")
def cholesky(input: jax.Array, upper: bool = False) -> jax.Array:
    return jnp.linalg.cholesky(_symmetric(input, upper=upper), upper=upper)


@operation("linalg_eigvalsh")
def eigenvalues(input: jax.Array, UPLO: Literal["L", "U"] = "L") -> jax.Array:
    return jnp.linalg.eigvalsh(_symmetric(input, upper=UPLO == "U"))


@operation("linalg_svdvals")
def singular_values(A: jax.Array, driver: None = None) -> jax.Array:
    return jnp.linalg.svdvals(A)


@operation("linalg_matrix_exp", "matrix_exp")
def exponential(input: jax.Array) -> jax.Array:
    """JAX's own halves a large matrix too few times, and loses digits in 32 bits."""
    norm = jnp.abs(lax.stop_gradient(input)).sum(-2, keepdims=True).max(-1, keepdims=True)
    halvings = jnp.ceil(jnp.log2(jnp.maximum(norm, 1)))

    # exp(A) is exp(A / 2^k) squared k times. A scan of fixed length can be differentiated.
    def square(y: jax.Array, count: jax.Array) -> tuple[jax.Array, None]:
        return jnp.where(count < halvings, y @ y, y), None

    start = jax.scipy.linalg.expm(input / 2**halvings)
    y, _ = lax.scan(square, start, jnp.arange(_MOST_HALVINGS))
    return jnp.where(halvings <= _MOST_HALVINGS, y, jnp.nan)


@operation("linalg_householder_product")
def householder_product(input: jax.Array, tau: jax.Array) -> jax.Array:
    """By a scan over the reflections, because JAX's own has no gradient."""
    identity = jnp.broadcast_to(
        jnp.eye(input.shape[-2], input.shape[-1], dtype=input.dtype), input.shape
    )
    vectors = (jnp.tril(input, -1) + identity)[..., : tau.shape[-1]]

    def reflect(product: jax.Array, step: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
        vector, scale = step[0][..., None], step[1][..., None, None]
        return product - scale * vector * (vector.mT.conj() @ product), None

    steps = jnp.moveaxis(vectors, -1, 0), jnp.moveaxis(tau, -1, 0)
    return lax.scan(reflect, identity, steps, reverse=True)[0]


# Fourier transforms, and the complex arrays that they give.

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
    # norm="forward" leaves an inverse transform undivided.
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
