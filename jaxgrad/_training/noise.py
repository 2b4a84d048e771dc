"""Gaussian noise from a key of 128 bits, as one loop that XLA fuses and vectorizes.

JAX's own keys have 64 bits, which can be searched, and on a CPU its draws for a wide network take
as long as the rest of the step. Here Threefry is unrolled, which is over twice as fast.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgrad._base.types import Params

_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
_PARITY = np.uint32(0x1BD11BDA)


def normal_like(params: Params, key: jax.Array, step: jax.Array) -> Params:
    """Independent standard normals, of at least float32. `key` is four words."""
    dtype = jnp.result_type(jnp.float32, *params.values())
    ends = np.cumsum([each.size for each in params.values()])
    # One draw for all the parameters, since each takes a while to compile.
    places = lax.iota(jnp.uint32, int(ends[-1]))
    first, second = threefry(key[:2], places + key[2], step + key[3])
    # The method of Box and Muller. A radius from 32 bits reaches 6.7 deviations.
    radius = jnp.sqrt(-2 * jnp.log((first.astype(dtype) + 0.5) * 2.0**-32))
    angle = lax.bitcast_convert_type(second, jnp.int32).astype(dtype) * (math.pi * 2.0**-32)
    parts = jnp.split(radius * _sine(angle), ends)
    return {
        path: part.reshape(each.shape).astype(jnp.promote_types(each.dtype, jnp.float32))
        for (path, each), part in zip(params.items(), parts, strict=False)
    }


def threefry(key: jax.Array, a: jax.Array, b: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Threefry-2x32 with 20 rounds, which is JAX's generator too, of the counters `a` and `b`."""
    words = key[0], key[1], key[0] ^ key[1] ^ _PARITY
    a, b = a + words[0], b + words[1]
    for group in range(1, 6):
        for bits in _ROTATIONS[(group - 1) % 2]:
            a = a + b
            b = (b << bits | b >> 32 - bits) ^ a
        a, b = a + words[group % 3], b + (words[(group + 1) % 3] + group)
    return a, b


def _sine(angle: jax.Array) -> jax.Array:
    """Within a quarter turn of 0, to 1e-7, by Taylor's series. XLA's own is not vectorized."""
    square, factor = angle * angle, jnp.ones_like(angle)
    for n in range(10, 0, -2):
        factor = 1 - factor * square * (1 / (n * (n + 1)))
    return angle * factor
