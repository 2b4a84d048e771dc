"""Reads a traced gradient to find the leaves that are outer products.

For one example, a dense kernel's gradient is a `dot_general` that sums over nothing, followed at
most by steps that only move its entries. Its two operands say all there is to say about it. Any
leaf that is made in another way, such as the sum for a tied weight, is left dense. So the result
is exact for every function, and there is no forward graph to recognise.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from jaxgrad._engine.dataflow import callee
from jaxgrad._types import Array, PyTree

_MOVES = ("transpose", "reshape", "squeeze", "broadcast_in_dim", "reduce_sum", "copy", "split")
"""These only move entries, if their result is as large as their input."""


@dataclasses.dataclass(frozen=True)
class Value:
    """An array of the traced program, and the factors whose outer product has its entries.

    The product may hold them in another order, but it is the same order for every example, so
    norms and inner products agree. Rearrangements of one array share its factors.
    """

    array: jax.Array
    factors: tuple[jax.Array, ...]


def evaluate(function: Callable[[], PyTree]) -> PyTree:
    """`function()`, with a `Value` for each array. Under `jit`, XLA drops the unused products."""
    # JAX remembers a trace by the function's identity. A new lambda makes it trace afresh.
    closed, shapes = jax.make_jaxpr(lambda: function(), return_shape=True)()
    return jax.tree.unflatten(jax.tree.structure(shapes), _run(closed, []))


def last_used(function: Callable[[list[Array]], jax.Array], arrays: list[Array]) -> int | None:
    """Which of `arrays` is the last to enter the computation of `function`'s result."""
    jaxpr = jax.make_jaxpr(lambda each: function(each))(arrays).jaxpr
    order = _uses(jaxpr, {var: i for i, var in enumerate(jaxpr.invars)})
    return order[-1] if order else None


def _run(closed: Any, arguments: Sequence[Value]) -> list[Value]:
    jaxpr = getattr(closed, "jaxpr", closed)
    values = dict(zip(jaxpr.constvars, map(_dense, getattr(closed, "consts", ())), strict=True))
    values.update(zip(jaxpr.invars, arguments, strict=True))

    def read(var: core.Var | core.Literal) -> Value:
        return _dense(var.val) if isinstance(var, core.Literal) else values[var]

    for eqn in jaxpr.eqns:
        inputs = [read(var) for var in eqn.invars]
        if (inner := callee(eqn)) is not None:
            outputs = _run(inner, inputs)
        else:
            params = eqn.primitive.get_bind_params(eqn.params)
            with eqn.ctx.manager:
                result = eqn.primitive.bind(*(each.array for each in inputs), **params)
            arrays = result if eqn.primitive.multiple_results else [result]
            outputs = [_follow(eqn, inputs, array) for array in arrays]
        values.update(zip(eqn.outvars, outputs, strict=True))
    return [read(var) for var in jaxpr.outvars]


def _follow(eqn: core.JaxprEqn, inputs: list[Value], array: jax.Array) -> Value:
    """What is known of `array`, the result of `eqn`."""
    name = eqn.primitive.name
    if name == "dot_general":
        (summed, _), (batched, _) = eqn.params["dimension_numbers"]
        if math.prod(jnp.shape(inputs[0].array)[axis] for axis in (*summed, *batched)) == 1:
            return Value(array, inputs[0].factors + inputs[1].factors)
    elif name in _MOVES and array.size == jnp.size(inputs[0].array):
        return Value(array, inputs[0].factors)
    elif name == "convert_element_type" and _is_real(array) and _is_real(inputs[0].array):
        if array.dtype.itemsize >= 4:  # A narrower cast rounds the product too much to ignore.
            return Value(array, inputs[0].factors)
    return _dense(array)


def _uses(jaxpr: core.Jaxpr, indices: dict[core.Var, int]) -> list[int]:
    """The indices of the given variables, in the order in which live equations read them."""
    live, equations = {v for v in jaxpr.outvars if isinstance(v, core.Var)}, []
    for eqn in reversed(jaxpr.eqns):
        if live.intersection(eqn.outvars):
            live.update(var for var in eqn.invars if isinstance(var, core.Var))
            equations.append(eqn)

    order: list[int] = []
    for eqn in reversed(equations):
        found = [indices.get(var) if isinstance(var, core.Var) else None for var in eqn.invars]
        if (inner := callee(eqn)) is not None:
            body: Any = getattr(inner, "jaxpr", inner)
            passed = {var: i for var, i in zip(body.invars, found, strict=True) if i is not None}
            order += _uses(body, passed)
        else:
            order += [index for index in found if index is not None]
    return order


def _dense(array: jax.Array) -> Value:
    return Value(array, (array,))


def _is_real(array: jax.Array) -> bool:
    return hasattr(array, "dtype") and jnp.issubdtype(array.dtype, jnp.floating)
