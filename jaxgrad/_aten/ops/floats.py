"""Two ways to keep XLA and autodiff from rearranging float arithmetic."""

import jax
import jax.numpy as jnp


def settled(x: jax.Array) -> jax.Array:
    """`x`, rounded to its dtype here, since XLA merges nothing across a select.

    A barrier would not do. It costs a pass over memory, and JAX 0.10 still fuses a product into
    the sum behind it.
    """
    return jnp.where(jnp.isnan(x), jnp.nan, x)


@jax.custom_jvp
def with_slope(value: jax.Array, of: jax.Array) -> jax.Array:
    """`value`, with the derivatives of `of`. `of + stop_gradient(value - of)` would round."""
    return value


@with_slope.defjvp
def _with_slope_jvp(
    primals: tuple[jax.Array, jax.Array], tangents: tuple[jax.Array, jax.Array]
) -> tuple[jax.Array, jax.Array]:
    return with_slope(*primals), tangents[1]
