"""Random keys of one kind, so that JAX's default kind decides no mask, draw or sketch."""

import jax
import numpy as np

from jaxgrad._base.types import Array

_KIND = "threefry2x32"


def bits_of_seed(seed: int) -> np.ndarray:
    """Programs take these as data, so that a new seed compiles nothing."""
    return np.random.SeedSequence(seed).generate_state(2)


def key_of_bits(bits: Array) -> jax.Array:
    return jax.random.wrap_key_data(bits, impl=_KIND)  # type: ignore[arg-type]


def fixed_key(number: int | jax.Array = 0) -> jax.Array:
    """For draws that no seed of the user's decides, as in a trace or a probe."""
    return jax.random.key(number, impl=_KIND)
