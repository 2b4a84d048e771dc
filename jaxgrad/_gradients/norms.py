"""Norms of the vectors along an array's last axis, and a basis for them."""

import jax
import jax.numpy as jnp


def sum_of_squares(vector: jax.Array) -> jax.Array:
    return _total((vector * vector.conj()).real)


def scaled_norm(vector: jax.Array) -> jax.Array:
    """The norm as the largest entry times the norm of what is left, which stays in range."""
    sizes = jnp.abs(vector)
    largest = sizes.max(axis=-1, initial=0, keepdims=True)
    return largest[..., 0] * jnp.sqrt(sum_of_squares(sizes / jnp.where(largest > 0, largest, 1)))


def orthonormalized(vectors: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Q and R such that `vectors` is R^T Q, by modified Gram-Schmidt.

    Its R is as exact as that of any QR decomposition, even for vectors that are nearly parallel.
    `jnp.linalg.qr` will not do: on a CPU, batches of it that run side by side can deadlock.
    """

    def take_out(rest: jax.Array, step: jax.Array) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
        vector = jax.lax.dynamic_index_in_dim(rest, step, rest.ndim - 2)
        length = scaled_norm(vector)[..., None]
        unit = vector / jnp.where(length > 0, length, 1)
        shares = jnp.sum(rest * unit.conj(), axis=-1, keepdims=True)
        return rest - shares * unit, (unit[..., 0, :], shares[..., 0])

    steps = jnp.arange(vectors.shape[-2])
    units, shares = jax.lax.scan(take_out, vectors, steps)[1]
    return jnp.moveaxis(units, 0, -2), jnp.moveaxis(shares, 0, -2)


def root(square: jax.Array) -> jax.Array:
    """A square root whose own derivative at 0 is 0, not NaN."""
    is_zero = square == 0
    return jnp.where(is_zero, 0, jnp.sqrt(jnp.where(is_zero, 1, square)))


def _total(values: jax.Array) -> jax.Array:
    """The sum over the last axis. As a product it is quicker, but a long one would round more."""
    if values.shape[-1] > 1024:
        return values.sum(axis=-1)
    return jnp.dot(values, jnp.ones(values.shape[-1], values.dtype), precision="highest")
