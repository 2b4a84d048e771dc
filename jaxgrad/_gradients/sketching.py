"""Random linear maps that keep inner products on average. Each acts on the last axis."""

import jax
import jax.numpy as jnp

_MOST_SIGNS = 2**22


def signs(key: jax.Array, rows: int, d: int, dtype: jnp.dtype) -> jax.Array:
    """A matrix of independent signs. One random word gives 32 of them."""
    words = jax.random.bits(key, (rows, -(-d // 32), 1), jnp.uint32)
    bits = (words >> jnp.arange(32, dtype=jnp.uint32).reshape(1, 1, 32)) & 1
    return 1 - 2 * bits.reshape(rows, -1)[:, :d].astype(dtype)


def hashed(key: jax.Array, values: jax.Array, d: int) -> jax.Array:
    """A count sketch: each entry is added to one of `d` sums, with a random sign."""
    words = jax.random.bits(key, values.shape[-1:], jnp.uint32)
    buckets = ((words >> 1) % d).astype(jnp.int32)
    flips = jnp.broadcast_to((words & 1) == 1, values.shape)
    sums = jnp.zeros((*values.shape[:-1], d), values.dtype)
    return sums.at[..., buckets].add(jnp.where(flips, -values, values))


def projected(key: jax.Array, values: jax.Array, d: int) -> jax.Array:
    """`d` signed sums of all the entries. The product of two rows' sums estimates theirs."""
    width = values.shape[-1]
    if width > d and width * d > _MOST_SIGNS:
        key, other = jax.random.split(key)
        values, width = hashed(other, values, d), d
    return values @ signs(key, width, d, values.dtype)
