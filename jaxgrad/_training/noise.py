"""Gaussian noise from a key of 128 bits, in loops that XLA vectorizes.

JAX's own keys have 64 bits, which can be searched, and on a CPU its draws for a wide network take
as long as the rest of the step. Here Threefry is unrolled, and each block of it gives two numbers.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgrad._base.types import Params

_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
_PARITY = np.uint32(0x1BD11BDA)


def noise_like(params: Params, deviation: jax.Array, key: jax.Array, step: jax.Array) -> Params:
    """Independent normals of at least float32, by Box and Muller's method. `key` is four words."""
    dtype = jnp.result_type(jnp.float32, *params.values())
    # One draw for all the parameters, since each takes a while to compile.
    ends = np.cumsum([each.size for each in params.values()])

    def once(make: Callable[[], jax.Array]) -> jax.Array:
        """XLA would compute it again for each reader. It fuses past a barrier, but not a branch."""
        return lax.cond(deviation == 0, lambda: jnp.zeros_like(jax.eval_shape(make)), make)

    def uniform_pairs() -> jax.Array:
        """As complex numbers, since a loop on a CPU fills only one array."""
        places = lax.iota(jnp.uint32, -(-int(ends[-1]) // 2))
        first, second = threefry(key[:2], places + key[2], step + key[3])
        signed = lax.bitcast_convert_type(second, jnp.int32)
        return lax.complex(first.astype(dtype), signed.astype(dtype))

    def normals() -> jax.Array:
        # A radius from 32 bits reaches 6.7 deviations.
        radius = deviation.astype(dtype) * jnp.sqrt(-2 * jnp.log((pairs.real + 0.5) * 2.0**-32))
        angle = pairs.imag * (math.pi * 2.0**-31)
        for_cosine = math.pi / 2 - jnp.abs(angle)
        for_sine = jnp.copysign(math.pi / 2 - jnp.abs(for_cosine), angle)
        # A `stack` would not be vectorized.
        is_first = jnp.arange(2)[:, None] == 0
        return radius[None] * _sine(jnp.where(is_first, for_cosine[None], for_sine[None]))

    pairs = once(uniform_pairs)
    parts = jnp.split(once(normals).ravel(), ends)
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
