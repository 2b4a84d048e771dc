"""Linear algebra on batches of matrices.

Where PyTorch raises for a singular matrix, these give infinity or NaN.
"""

from typing import Literal

import jax
import jax.numpy as jnp
from jax import lax

from jaxgrad._models.operations.table import operation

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
