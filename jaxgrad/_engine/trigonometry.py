"""The sine, cosine and arctangent in float32, made of operations that a CPU runs on whole vectors.

XLA calls the C library for each element, which takes several times as long. These take no branch,
and for any finite input they are off by less than 2e-7.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

# Minimax polynomials P, highest power first, on [-1, 1]:
_SINE = 2.69519305e-06, -0.00019836192, 0.00833331652, -0.166666665
"""sin(x) = x + x^3 P(x^2)"""
_COSINE = 2.41369361e-05, -0.00138833177, 0.0416664823, -0.499999981
"""cos(x) = 1 + x^2 P(x^2)"""
_ARCTANGENT = (
    *(0.00296089864, -0.0165308089, 0.0434789273, -0.0757489175),
    *(0.106765789, -0.142136901, 0.199940838, -0.333331651),
)
"""atan(x) = x + x^3 P(x^2)"""

_TURNS_PER_RADIAN = np.array(
    [0x00000051, 0x7CC1B727, 0x220A94FE, 0x13ABE8FA, 0x9A6EE06D, 0xB14ACC9E], np.uint32
)
"""The digits of 2^9 / (2 pi), in base 2^32. The point comes after the first."""
_QUARTER_TURN = np.uint32(2**30)
_SIGN = np.uint32(2**31)


def sin(x: jax.Array) -> jax.Array:
    return _finished(_flipped(_turned_sine(jnp.abs(x), quarters=0), _bits(x)), x)


def cos(x: jax.Array) -> jax.Array:
    return _finished(_turned_sine(jnp.abs(x), quarters=1), x)


def atan(x: jax.Array) -> jax.Array:
    is_steep = jnp.abs(x) > 1
    slope = jnp.where(is_steep, 1 / jnp.abs(x), jnp.abs(x))
    angle = slope + slope**3 * _polynomial(_ARCTANGENT, slope**2)
    return _flipped(jnp.where(is_steep, np.pi / 2 - angle, angle), _bits(x))


def _turned_sine(x: jax.Array, quarters: int) -> jax.Array:
    """sin(x + quarters * pi / 2), for an `x` that is not negative."""
    # A small angle is taken as it is, so that its sine keeps all its digits.
    is_small = x < 1
    phase = jnp.where(is_small, 0, _phase(x))
    nearest = (phase + _QUARTER_TURN // 2) & (3 * _QUARTER_TURN)
    rest = (phase - nearest).astype(jnp.int32).astype(x.dtype) * (2 * np.pi / 2**32)
    rest = jnp.where(is_small, x, rest)

    square, quadrant = rest**2, nearest + quarters * _QUARTER_TURN
    sine = rest + rest * square * _polynomial(_SINE, square)
    cosine = 1 + square * _polynomial(_COSINE, square)
    return _flipped(jnp.where(quadrant & _QUARTER_TURN, cosine, sine), quadrant)


def _finished(value: jax.Array, x: jax.Array) -> jax.Array:
    """NaN where `x` is not finite.

    XLA takes a division to be costly, and keeps its result. Any other formula it would work out
    anew for each of its uses.
    """
    return value / jnp.where(jnp.isfinite(x), jnp.ones_like(x), np.nan)


def _phase(x: jax.Array) -> jax.Array:
    """How far through a turn an angle of 1 or more is, in units of 2^-32 of a turn.

    This is Payne and Hanek's reduction. With x = m 2^(e - 23), it is m times 2^(e + 9) / (2 pi).
    Whole turns overflow and are gone, so only two digits of that factor count, whatever e is.
    """
    mantissa, exponent = (_bits(x) & 0x7FFFFF) | 0x800000, (_bits(x) >> 23) - 127
    digits, bits = exponent >> 5, exponent & 31

    def digit(place: int) -> jax.Array:
        """Chosen by comparisons, since a lookup in a table would not run on vectors."""
        a, b, c, d = _TURNS_PER_RADIAN[place : place + 4]
        return jnp.where(digits < 2, jnp.where(digits == 0, a, b), jnp.where(digits == 2, c, d))

    whole, fraction = ((digit(i) << bits) | (digit(i + 1) >> (32 - bits)) for i in (0, 1))
    # The fraction adds less than 2^24, so floats hold its product to within a unit or two.
    carry = _to_float(mantissa) * _to_float(fraction >> 8) * 2.0**-24
    return mantissa * whole + carry.astype(jnp.int32).astype(jnp.uint32)


def _polynomial(coefficients: Sequence[float], x: jax.Array) -> jax.Array:
    total = jnp.full_like(x, coefficients[0])
    for each in coefficients[1:]:
        total = total * x + each
    return total


def _flipped(x: jax.Array, bits: jax.Array) -> jax.Array:
    """Negated where the highest of `bits` is set."""
    return lax.bitcast_convert_type(_bits(x) ^ (bits & _SIGN), x.dtype)


def _bits(x: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(x, jnp.uint32)


def _to_float(x: jax.Array) -> jax.Array:
    """Only AVX-512 converts unsigned integers."""
    return x.astype(jnp.int32).astype(jnp.float32)
