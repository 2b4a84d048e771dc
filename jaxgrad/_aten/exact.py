"""Arithmetic to the last bit, for the few nodes whose last bit decides a result.

XLA multiplies by a reciprocal in place of dividing, fuses a product into a sum, and merges
constants. On a GPU it also approximates quotients and roots. That moves a value by an ulp, which
is harmless until it is rounded or compared: `ceil(21 / 7)` is then 4.
"""

import functools
import math
import re
from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from jaxgrad._aten.ir import DERIVATIVE, OpNode, Ref
from jaxgrad._aten.ops import OPERATIONS, linalg, norms, products, views
from jaxgrad._aten.ops.dtypes import as_floats
from jaxgrad._aten.ops.floats import settled, with_slope
from jaxgrad._aten.ops.table import Value
from jaxgrad._base.interpreter import bind, callee, interpret

_STEPS = frozenset(
    "ceil floor trunc round floor_divide fmod remainder sign signbit threshold eq ne lt le gt ge "
    "logical_and logical_or logical_xor logical_not any all bucketize searchsorted argmax argmin "
    "sort topk kthvalue".split()
)
"""Operations whose result jumps."""
_CHOICES = re.compile(r"(cum)?(max|min)|median|.*max_pool.*")
"""Their second result is a place, which jumps."""
_BOUNDED = frozenset("sqrt rsqrt log log2 log10 xlogy acos asin acosh atanh".split())
"""Functions whose domain has an edge, beyond which they are NaN."""
_WIDE = (None, "float32", "float64", "complex64", "complex128")
_COPIES = ("alias", "clone", "detach", "_to_copy", "neg")
_LONG_SUMS = (linalg.__name__, norms.__name__, products.__name__)
"""These add up in another order than PyTorch does, so no care before them can give its bits."""
_MERGED = frozenset("add sub mul div square integer_pow pow sqrt rsqrt exp log".split())
"""The primitives that XLA merges with their neighbours."""


def exact_nodes(nodes: Sequence[OpNode]) -> set[str]:
    """The names of those that must be computed just as they are written."""
    exact = set()
    stepped: set[Ref] = set()  # The values that lead to a step.
    shifted: set[Ref] = set()  # The values that a number is added to.
    bounded: set[Ref] = set()  # The values that must stay within a domain.
    choices = {Ref(node.name) for node in nodes if _CHOICES.fullmatch(node.op)}
    for node in reversed([each for each in nodes if each.op != DERIVATIVE]):
        ref, operation = Ref(node.name), OPERATIONS[node.op]
        family = operation.function.__module__
        is_view, is_sum = family == views.__name__, node.op in ("add", "sub")
        if _is_bounded(node):
            bounded.update(node.refs)
        # A difference may be just on the edge, as in sqrt(1 - x / 10).
        is_on_edge = ref in bounded and node.op == "sub"
        is_place = (
            node.op == "getitem" and node.given["index"] == 1 and node.given["input"] in choices
        )
        if (
            ref in stepped or _is_step(node) or is_place or is_on_edge
        ) and family not in _LONG_SUMS:
            stepped.update(node.refs)
            if not (is_view or operation.key_name):
                exact.add(node.name)
        # XLA makes (1 + 1e-8) - p of 1 - p + 1e-8, and so loses what keeps a logarithm finite.
        if ref in shifted and is_sum:
            exact.add(node.name)
        is_moved = ref in shifted and (is_view or node.op in _COPIES)
        if is_moved or (is_sum and len(node.refs) == 1):
            shifted.update(node.refs)
    return exact


def _is_step(node: OpNode) -> bool:
    if node.op == "_to_copy":
        return node.given.get("dtype") not in _WIDE
    return node.op in _STEPS or node.given.get("rounding_mode") is not None


def _is_bounded(node: OpNode) -> bool:
    exponent = node.given["exponent"] if node.op == "pow" else None
    return node.op in _BOUNDED or (isinstance(exponent, float) and not exponent.is_integer())


def exactly(op: str, arguments: Mapping[str, Value]) -> Value:
    """The operation's result, with each primitive rounded by itself. Its gradient is the usual."""
    usual = functools.partial(OPERATIONS[op], arguments)
    function = functools.partial(_LOGS[op], **arguments) if op in _LOGS else usual
    closed, shapes = jax.make_jaxpr(function, return_shape=True)()
    values = interpret(closed, [], _apply, lax.stop_gradient)

    def joined(value: jax.Array, plain: jax.Array) -> jax.Array:
        return with_slope(value, plain) if jnp.issubdtype(value.dtype, jnp.inexact) else value

    return jax.tree.map(joined, jax.tree.unflatten(jax.tree.structure(shapes), values), usual())


def _apply(eqn: core.JaxprEqn, operands: list[jax.Array]) -> list[jax.Array]:
    name = eqn.primitive.name
    inner = eqn.params["call_jaxpr"] if name == "custom_jvp_call" else callee(eqn)
    if inner is not None:
        return interpret(inner, operands, _apply, lax.stop_gradient)
    if name not in _MERGED or not jnp.issubdtype(jnp.result_type(*operands), jnp.floating):
        return bind(eqn, operands)
    if name == "div":
        return [_quotient(*operands)]
    if name == "sqrt":
        return [_root(*operands)]
    if name == "log" and jnp.result_type(*operands).itemsize > 2:
        return [_natural_log(*operands)]
    one = jnp.ones_like(operands[0])
    if name == "rsqrt":
        return [_quotient(one, _root(*operands))]
    if name == "integer_pow" and eqn.params["y"] < 0:
        return [_quotient(one, lax.integer_pow(operands[0], -eqn.params["y"]))]
    return [settled(*bind(eqn, operands))]


def _quotient(x: jax.Array, y: jax.Array) -> jax.Array:
    # The divisor must depend on x. A constant one is inverted, and so is one that `vmap` repeats.
    y = jnp.where(jnp.isnan(x), x, y)
    return _refined(x / y, x, y, slope=y)


def _root(x: jax.Array) -> jax.Array:
    root = jnp.sqrt(x)
    return _refined(root, x, root, slope=2 * root)


def _refined(guess: jax.Array, x: jax.Array, factor: jax.Array, slope: jax.Array) -> jax.Array:
    """One step of Newton's method for guess * factor = x. A GPU's float32 is off by two ulps."""
    if guess.dtype != np.float32:
        return settled(guess)
    # Products of halves of 12 bits are exact (Dekker), unless they leave float32's range.
    (a, b), (c, d) = _halves(settled(guess)), _halves(factor)
    step = (x - a * c - a * d - b * c - b * d) / slope
    is_in_range = jnp.isfinite(step) & (jnp.abs(x) > 2.0**-78)
    return jnp.where(is_in_range, guess + step, guess)


def _halves(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    high = lax.reduce_precision(x, exponent_bits=8, mantissa_bits=11)
    return high, x - high


def _natural_log(x: jax.Array) -> jax.Array:
    """As log(m) + n log(2), which is the nearest float at each power of 2, and at most others."""
    m, n = jnp.frexp(x)
    is_low = m < math.sqrt(0.5)  # Or the two terms would cancel just above 1.
    m, n = jnp.where(is_low, 2 * m, m), (n - is_low).astype(x.dtype)
    high, low = 0.693145751953125, 1.4286068203094173e-06  # log(2), where n * high is exact.
    return settled(n * high + settled(jnp.log(m) + n * low))


def _logarithm(log: Callable[[jax.Array], jax.Array], base: int, input: jax.Array) -> jax.Array:
    """From the nearest power of the base. JAX's own is 12.999999 for 2 ** 13."""
    (x,) = as_floats(input)
    largest = int(math.log(jnp.finfo(x.dtype).max, base)) - 1
    whole = jnp.clip(jnp.round(log(x)), -largest, largest)
    return whole + log(x / base**whole)


_LOGS = {
    "log2": functools.partial(_logarithm, jnp.log2, 2),
    "log10": functools.partial(_logarithm, jnp.log10, 10),
}
