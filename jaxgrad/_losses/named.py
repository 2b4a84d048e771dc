"""The named losses, each of one example."""

import jax
import jax.numpy as jnp


def mse(prediction: jax.Array, target: jax.Array) -> jax.Array:
    return jnp.mean(jnp.square(prediction - target))


def mae(prediction: jax.Array, target: jax.Array) -> jax.Array:
    error = prediction - target
    return jnp.mean(error * jnp.sign(error))  # Unlike `abs`, it has PyTorch's slope of 0 at 0.


def huber(prediction: jax.Array, target: jax.Array) -> jax.Array:
    error = jnp.abs(prediction - target)
    return jnp.mean(jnp.where(error < 1, 0.5 * jnp.square(error), error - 0.5))


def cross_entropy(logits: jax.Array, target: jax.Array) -> jax.Array:
    if target.shape != logits.shape:
        target = jax.nn.one_hot(target, logits.shape[-1], dtype=logits.dtype)
    terms = jnp.where(target > 0, target * jax.nn.log_softmax(logits), 0)  # Logits may be -inf.
    return -jnp.mean(jnp.sum(terms, axis=-1))


def binary_cross_entropy(logits: jax.Array, target: jax.Array) -> jax.Array:
    return jnp.mean(target * jax.nn.softplus(-logits) + (1 - target) * jax.nn.softplus(logits))


NAMED = {
    "mse": mse,
    "mae": mae,
    "huber": huber,
    "cross_entropy": cross_entropy,
    "binary_cross_entropy": binary_cross_entropy,
}
