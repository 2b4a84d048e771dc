"""Norms over the last axis of an array."""

import jax
import jax.numpy as jnp


def sum_of_squares(vector: jax.Array) -> jax.Array:
    return _total((vector * vector.conj()).real)


def scaled_norm(vector: jax.Array) -> jax.Array:
    """The norm as the largest entry times the norm of what is left, which stays in range."""
    sizes = jnp.abs(vector)
    largest = sizes.max(axis=-1, initial=0, keepdims=True)
    return largest[..., 0] * jnp.sqrt(sum_of_squares(sizes / jnp.where(largest > 0, largest, 1)))


def root(square: jax.Array) -> jax.Array:
    """A square root whose own derivative at 0 is 0, not NaN."""
    is_zero = square == 0
    return jnp.where(is_zero, 0, jnp.sqrt(jnp.where(is_zero, 1, square)))


def _total(values: jax.Array) -> jax.Array:
    """The sum over the last axis. As a product it is quicker, but a long one would round more."""
    if values.shape[-1] > 1024:
        return values.sum(axis=-1)
    return jnp.dot(values, jnp.ones(values.shape[-1], values.dtype), precision="highest")
