"""Functions of each element: arithmetic, comparisons and activations.

Each comparison is strict or not so as to give PyTorch's slope at the kink. All that is in this file
is trusted to keep the rows of a batch apart, so what works along an axis belongs elsewhere.
"""

from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy import special

from jaxgrad._aten.ops.dtypes import Operand, as_floats, cast, is_float, promoted
from jaxgrad._aten.ops.floats import settled, with_slope
from jaxgrad._aten.ops.table import operation
from jaxgrad._models import layers

_Elementwise = Callable[..., jax.Array]
_Promotion = Callable[..., list[jax.Array]]


def _unary(function: _Elementwise, promote: _Promotion) -> _Elementwise:
    def apply(input: jax.Array) -> jax.Array:
        return function(*promote(input))

    return apply


def _binary(function: _Elementwise, promote: _Promotion) -> _Elementwise:
    def apply(input: Operand, other: Operand) -> jax.Array:
        return function(*promote(input, other))

    return apply


def absolute(x: jax.Array) -> jax.Array:
    is_real = jnp.issubdtype(x.dtype, jnp.floating)
    return x * jnp.sign(x) if is_real else jnp.abs(x)  # At 0, JAX's own has slope 1.


def _floor_divide(x: jax.Array, y: jax.Array) -> jax.Array:
    quotient = jnp.floor_divide(x, y)
    if is_float(x.dtype):  # JAX's own gives NaN for the infinities.
        quotient = jnp.where(y == 0, x / y, quotient)
    return lax.stop_gradient(quotient)


@jax.custom_jvp
def _divide(x: jax.Array, y: jax.Array) -> jax.Array:
    return x / y


@_divide.defjvp
def _divide_jvp(
    primals: tuple[jax.Array, jax.Array], tangents: tuple[jax.Array, jax.Array]
) -> tuple[jax.Array, jax.Array]:
    """JAX's own squares y. That overflows from 2e19 on, and gives e / (1 + e) a slope of 1 / e."""
    (x, y), (dx, dy) = primals, tangents
    quotient = _divide(x, y)
    return quotient, dx / y - dy * (settled(quotient) / y)


def _times_log(log: _Elementwise, pole: int) -> _Elementwise:
    def apply(x: jax.Array, y: jax.Array) -> jax.Array:
        # A weight of 0 hides a logarithm that is not finite, from the gradient too.
        return x * log(jnp.where((x == 0) & ((y <= pole) | (y == jnp.inf)), pole + 1, y))

    return apply


def _digamma(x: jax.Array) -> jax.Array:
    """By reflection, since JAX's own has a wrong slope below about -10."""
    is_reflected = x <= 0
    left = jnp.where(is_reflected, x, 0.5)
    cotangent = 1 / jnp.tan(jnp.pi * (left - jnp.round(left)))
    y = lax.digamma(jnp.where(is_reflected, 1 - x, x))
    y = jnp.where(is_reflected, y - jnp.pi * cotangent, y)
    return with_slope(jnp.where(x == 0, -1 / x, lax.digamma(x)), y)


def atan2(y: jax.Array, x: jax.Array) -> jax.Array:
    at_origin = (x == 0) & (y == 0)  # Its gradient there is 0, and not 0 / 0.
    angle = jnp.arctan2(y, jnp.where(at_origin, 1, x))
    return jnp.where(at_origin, lax.stop_gradient(jnp.arctan2(y, x)), angle)


def _copysign(x: jax.Array, y: jax.Array) -> jax.Array:
    return jnp.where(jnp.signbit(y), -absolute(x), absolute(x))


_SAME_NAME = "acos acosh asin asinh atan atanh cos cosh sin sinh tan tanh exp expm1 log log2"
_OF_A_FLOAT: dict[str, _Elementwise] = {
    **{name: getattr(jnp, name) for name in _SAME_NAME.split()},
    "exp2": lambda x: 2**x,  # JAX's own is not exact at whole numbers.
    "log10": jnp.log10,
    "log1p": jnp.log1p,
    "sqrt": jnp.sqrt,
    "rsqrt": lax.rsqrt,
    "reciprocal": jnp.reciprocal,
    "sigmoid": jax.nn.sigmoid,
    "erf": lax.erf,
    "erfc": lax.erfc,
    "erfinv": lax.erf_inv,
    "lgamma": lax.lgamma,
    "digamma": _digamma,
    "sinc": jnp.sinc,
    "i0": lambda x: special.i0e(x) * jnp.exp(absolute(x)),
    "special_i0e": special.i0e,
    "special_i1e": special.i1e,
    "special_ndtri": special.ndtri,
    "special_log_ndtr": special.log_ndtr,
}
_OF_ONE: dict[str, _Elementwise] = {
    "abs": absolute,
    **dict.fromkeys(["neg", "_neg_view"], jnp.negative),
    "sign": lambda x: x if x.dtype == bool else jnp.where(jnp.isnan(x), 0, jnp.sign(x)),
    "ceil": jnp.ceil,
    "floor": jnp.floor,
    "trunc": jnp.trunc,
    "isinf": jnp.isinf,
    "isnan": jnp.isnan,
    "signbit": jnp.signbit,
    "logical_not": jnp.logical_not,
    "bitwise_not": jnp.bitwise_not,
}
_OF_TWO_FLOATS: dict[str, _Elementwise] = {
    "atan2": atan2,
    "copysign": _copysign,
    "hypot": jnp.hypot,
    "logaddexp": jnp.logaddexp,
    "xlogy": _times_log(jnp.log, pole=0),
    "special_xlog1py": _times_log(jnp.log1p, pole=-1),
}
_OF_TWO: dict[str, _Elementwise] = {
    "mul": jnp.multiply,
    "floor_divide": _floor_divide,
    "fmod": jnp.fmod,
    "remainder": jnp.remainder,
    "maximum": jnp.maximum,
    "minimum": jnp.minimum,
    "fmax": lambda x, y: jnp.where((x >= y) | jnp.isnan(y), x, y),
    "fmin": lambda x, y: jnp.where((x <= y) | jnp.isnan(y), x, y),
    "eq": jnp.equal,
    "ne": jnp.not_equal,
    "lt": jnp.less,
    "le": jnp.less_equal,
    "gt": jnp.greater,
    "ge": jnp.greater_equal,
    "logical_and": jnp.logical_and,
    "logical_or": jnp.logical_or,
    "logical_xor": jnp.logical_xor,
    "bitwise_and": jnp.bitwise_and,
    "bitwise_or": jnp.bitwise_or,
    "bitwise_xor": jnp.bitwise_xor,
    **dict.fromkeys(["bitwise_left_shift", "__lshift__"], jnp.left_shift),
    **dict.fromkeys(["bitwise_right_shift", "__rshift__"], jnp.right_shift),
}
for _functions, _wrap, _promote in (
    (_OF_A_FLOAT, _unary, as_floats),
    (_OF_ONE, _unary, promoted),
    (_OF_TWO_FLOATS, _binary, as_floats),
    (_OF_TWO, _binary, promoted),
):
    for _name, _function in _functions.items():
        operation(_name)(_wrap(_function, _promote))


def times(factor: float, x: jax.Array) -> jax.Array:
    """Most factors are a schema's default of 1, and would only lengthen the program."""
    return x if factor == 1 else cast(factor, x.dtype) * x


@operation("add")
def add(input: Operand, other: Operand, alpha: float = 1) -> jax.Array:
    x, y = promoted(input, other)
    return x + times(alpha, y)


@operation("sub")
def sub(input: Operand, other: Operand, alpha: float = 1) -> jax.Array:
    x, y = promoted(input, other)
    return x - times(alpha, y)


@operation("div")
def div(
    input: Operand, other: Operand, rounding_mode: Literal["floor", "trunc", None] = None
) -> jax.Array:
    if rounding_mode is None:
        divide = _divide if isinstance(other, jax.Array) else jnp.divide
        return divide(*as_floats(input, other))
    x, y = promoted(input, other)
    if rounding_mode == "floor":
        return _floor_divide(x, y)
    # On integers, `lax.div` rounds towards zero.
    return jnp.trunc(x / y) if is_float(x.dtype) else lax.div(x, y)


@operation("pow")
def power(input: Operand, exponent: Operand) -> jax.Array:
    x, y = promoted(input, exponent)
    # A small whole power is a few products, which are quicker and also work on integers.
    if isinstance(exponent, int | float) and 0 <= exponent <= 64 and exponent == int(exponent):
        return lax.integer_pow(x, int(exponent))
    if not is_float(x.dtype):  # A negative power is a fraction, and so 0, unless of 1 or -1.
        return jnp.where((y < 0) & (jnp.abs(x) != 1), 0, x ** jnp.abs(y))
    return jnp.where((x == 0) & (y == 0), 1, x) ** y  # The gradient of 0 ** 0 is 0.


@operation("round")
def round_(input: jax.Array, decimals: int = 0) -> jax.Array:
    if abs(decimals) > 300:
        raise ValueError(f"No float has {decimals} decimals.")
    return jnp.round(input, decimals)


@operation("clamp")
def clamp(input: jax.Array, min: Operand | None = None, max: Operand | None = None) -> jax.Array:
    """On a bound the gradient goes to `input`, as up to torch 2.13. `jnp.clip` would halve it."""
    # The upper bound goes last, so it wins where the two cross, as in PyTorch.
    for bound, is_beyond in ((min, jnp.less), (max, jnp.greater)):
        if bound is not None:
            input, bound = promoted(input, bound)
            input = jnp.where(is_beyond(input, bound) | jnp.isnan(bound), bound, input)
    return input


@operation("where")
def where(condition: jax.Array, input: Operand, other: Operand) -> jax.Array:
    x, y = promoted(input, other)
    return jnp.where(condition, x, y)


@operation("masked_fill")
def masked_fill(input: jax.Array, mask: jax.Array, value: Operand) -> jax.Array:
    return jnp.where(mask, cast(value, input.dtype), input)


@operation("relu")
def relu(input: jax.Array) -> jax.Array:
    return jax.nn.relu(input)


@operation("leaky_relu")
def leaky_relu(input: jax.Array, negative_slope: float = 0.01) -> jax.Array:
    return layers.leaky_relu(input, negative_slope)


@operation("rrelu")
def rrelu(
    input: jax.Array,
    lower: float = 1 / 8,
    upper: float = 1 / 3,
    training: Literal[False] = False,
    generator: None = None,
) -> jax.Array:
    return leaky_relu(input, (lower + upper) / 2)


@operation("_prelu_kernel")
def prelu(input: jax.Array, weight: jax.Array) -> jax.Array:
    return jnp.where(input > 0, input, jnp.broadcast_to(weight, input.shape) * input)


@operation("hardtanh")
def hardtanh(input: jax.Array, min_val: float = -1, max_val: float = 1) -> jax.Array:
    low, high = cast(min_val, input.dtype), cast(max_val, input.dtype)
    return jnp.where(input <= low, low, jnp.where(input >= high, high, input))


@operation("hardsigmoid")
def hardsigmoid(input: jax.Array) -> jax.Array:
    return (hardtanh(input, -3, 3) + 3) / 6


@operation("hardswish")
def hardswish(input: jax.Array) -> jax.Array:
    return input * hardsigmoid(input)


@operation("threshold")
def threshold(input: jax.Array, threshold: float, value: float) -> jax.Array:
    return jnp.where(input <= threshold, cast(value, input.dtype), input)


@operation("elu")
def elu(input: jax.Array, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> jax.Array:
    below = jnp.expm1(times(input_scale, jnp.where(input > 0, 0, input)))  # It must not overflow.
    return times(scale, jnp.where(input > 0, input, times(alpha, below)))


@operation("celu")
def celu(input: jax.Array, alpha: float = 1) -> jax.Array:
    return elu(input, alpha, input_scale=1 / alpha)


@operation("gelu")
def gelu(input: jax.Array, approximate: Literal["none", "tanh"] = "none") -> jax.Array:
    return layers.gelu(input, approximate)


@operation("silu")
def silu(input: jax.Array) -> jax.Array:
    return jax.nn.silu(input)


@operation("mish")
def mish(input: jax.Array) -> jax.Array:
    return jax.nn.mish(input)


@operation("softplus")
def softplus(input: jax.Array, beta: float = 1, threshold: float = 20) -> jax.Array:
    return layers.softplus(input, beta, threshold)


@operation("log_sigmoid")
def log_sigmoid(input: jax.Array) -> jax.Array:
    return jax.nn.log_sigmoid(input)
