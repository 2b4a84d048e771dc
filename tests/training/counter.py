"""A model and a loss whose weights count the steps that were taken."""

import jax.numpy as jnp
from flax import nnx


class Counter(nnx.Module):
    """Row i of the identity matrix moves only entry i, so the weights add up each row's share."""

    def __init__(self, rows):
        self.w = nnx.Param(jnp.zeros(rows))

    def __call__(self, x):
        return x @ self.w[...]


def downhill(prediction, target):
    return -prediction
