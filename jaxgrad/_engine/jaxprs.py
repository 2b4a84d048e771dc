"""What the trace of a function shows, before anything is compiled."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jaxgrad._base.interpreter import AnyJaxpr, Atom, callee, interpret, jaxpr_of
from jaxgrad._base.types import Array, PyTree

T = TypeVar("T")
_Fact = TypeVar("_Fact", bool, "_Footprint")
"""Something known of an array. None stands for nothing, and of two facts the larger holds."""

_MOVES = ("slice", "dynamic_slice", "gather", "squeeze", "reshape", "transpose", "rev", "split")
"""The result of these holds entries of their first operand, which the others only point to."""
_NO_LARGER = ("add", "sub", "max", "neg", "abs", "select_n", "concatenate", "broadcast_in_dim")
"""The result of these is about as large as their largest operand, at most."""
_FUSED = ("broadcast_in_dim", "iota")
"""XLA makes the results of these only as they are used."""


def fresh_trace(function: Callable[..., PyTree], *args: PyTree) -> tuple[core.ClosedJaxpr, PyTree]:
    """What a function computes now, and the shapes of its results."""
    # JAX remembers a trace by the function's identity. A new lambda makes it trace afresh.
    return jax.make_jaxpr(lambda *each: function(*each), return_shape=True)(*args)


def shape_of(var: Atom) -> tuple[int, ...]:
    return getattr(var.aval, "shape", ())


def dtype_of(var: Atom) -> Any:
    """A token has none, and counts as a boolean."""
    return getattr(var.aval, "dtype", np.bool_)


class Scan(NamedTuple):
    """A `scan` equation. Its operands are constants, the carry, and what it scans over."""

    eqn: core.JaxprEqn
    body: AnyJaxpr
    constants: int
    carried: int

    @classmethod
    def read(cls, eqn: core.JaxprEqn) -> "Scan | None":
        """Versions of JAX count the operands in different ways, but the shapes tell in all."""
        if eqn.primitive.name != "scan" or eqn.effects or eqn.params["length"] == 0:
            return None
        body = jaxpr_of(eqn.params["jaxpr"])
        if (len(eqn.invars), len(eqn.outvars)) != (len(body.invars), len(body.outvars)):
            return None
        # What is scanned over, or stacked, has one more axis outside the body than inside.
        whole, carried = _unstacked(eqn.invars, body.invars), _unstacked(eqn.outvars, body.outvars)
        return cls(eqn, eqn.params["jaxpr"], whole - carried, carried)

    def split(self, operands: Sequence[T]) -> tuple[list[T], list[T], list[T]]:
        middle, end = self.constants, self.constants + self.carried
        return list(operands[:middle]), list(operands[middle:end]), list(operands[end:])

    def run(
        self, step: Callable[[PyTree, PyTree], tuple[PyTree, PyTree]], carry: PyTree, xs: PyTree
    ) -> tuple[PyTree, PyTree]:
        """A scan like this one, with another body."""
        options = {name: self.eqn.params[name] for name in ("length", "reverse", "unroll")}
        return jax.lax.scan(step, carry, xs, **options)


def _unstacked(outside: Sequence[Atom], inside: Sequence[Atom]) -> int:
    return sum(shape_of(a) == shape_of(b) for a, b in zip(outside, inside, strict=True))


def coarsest_rounding(jaxpr: core.Jaxpr) -> float:
    """The machine epsilon of the narrowest float that a function computes, or 0 without any."""
    dtypes = {dtype_of(var) for eqn in jaxpr.eqns for var in eqn.outvars}
    own = [float(jnp.finfo(each).eps) for each in dtypes if jnp.issubdtype(each, jnp.inexact)]
    inner = [coarsest_rounding(f) for eqn in jaxpr.eqns for f in core.jaxprs_in_params(eqn.params)]
    return max(own + inner, default=0.0)


# How much memory a function takes.


def working_bytes(function: AnyJaxpr) -> int:
    """The most that a traced function holds at a time. XLA's own figure is mostly within 2x."""
    jaxpr = jaxpr_of(function)
    return _peak(jaxpr, [var for var in jaxpr.outvars if isinstance(var, core.Var)])


def _peak(jaxpr: core.Jaxpr, wanted: list[core.Var]) -> int:
    """It walks backwards, and so passes over what XLA will drop, such as the dense gradients."""
    live, peak = set(wanted), 0
    sizes = {v: _size(v) for e in jaxpr.eqns if e.primitive.name not in _FUSED for v in e.outvars}
    held = sum(sizes.get(var, 0) for var in live)
    for eqn in reversed(jaxpr.eqns):
        if live.isdisjoint(eqn.outvars):
            continue
        for var in {v for v in eqn.invars if isinstance(v, core.Var)} - live:
            live.add(var)
            held += sizes.get(var, 0)
        inner = 0
        for each in core.jaxprs_in_params(eqn.params):
            results = zip(eqn.outvars, each.outvars, strict=False)
            used = [v for outer, v in results if outer in live and isinstance(v, core.Var)]
            inner = max(inner, _peak(each, used))
        # An inner function's peak already counts the results that it hands out.
        made = sum(sizes.get(var, 0) for var in eqn.outvars if var in live)
        peak = max(peak, held, held - made + inner)
        held -= made
    return peak


def _size(var: core.Var) -> int:
    return math.prod(shape_of(var)) * dtype_of(var).itemsize if shape_of(var) else 0


def layer_bytes(jaxpr: core.Jaxpr, steps: int = 1) -> int:
    """The size of the products along sequences and over images, if it runs `steps` times."""
    total = 0
    for eqn in jaxpr.eqns:
        if eqn.primitive.name in ("dot_general", "conv_general_dilated"):
            shape, dtype = shape_of(eqn.outvars[0]), dtype_of(eqn.outvars[0])
            if steps > 1 or len(shape) > 2:  # Otherwise it is a dense layer's (rows, features).
                total += steps * math.prod(shape) * dtype.itemsize
        turns = eqn.params["length"] if eqn.primitive.name == "scan" else 1
        total += sum(layer_bytes(f, steps * turns) for f in core.jaxprs_in_params(eqn.params))
    return total


# What becomes of a function's inputs.


class IntegerUse(NamedTuple):
    """Whether a function makes integers of floats from its input, as it would of ids."""

    casts: set[np.dtype]
    """The integer types that it casts them to."""
    reaches_output: bool
    """Whether the input also gets to the output by another way than those casts."""


def integer_use(function: core.ClosedJaxpr) -> IntegerUse:
    """What a function does with its last argument."""
    casts = set()

    def rule(eqn: core.JaxprEqn, operands: list[bool | None]) -> bool | None:
        if not eqn.outvars or dtype_of(eqn.outvars[0]) == np.bool_:  # A mask keeps no digits.
            return None
        is_cast = eqn.primitive.name == "convert_element_type" and _is_integer(eqn.outvars[0])
        if is_cast and jnp.issubdtype(dtype_of(eqn.invars[0]), jnp.floating):
            casts.add(np.dtype(dtype_of(eqn.outvars[0])))
            return None
        return True

    others: list[bool | None] = [None] * (len(function.jaxpr.invars) - 1)
    return IntegerUse(casts, any(_propagate(function, [*others, True], rule)))


class _Footprint(NamedTuple):
    largest: float
    is_from_input: bool


def may_overflow(function: core.ClosedJaxpr, bounds: Sequence[float | None]) -> bool:
    """Whether a product, power or long sum of integers can wrap, for inputs up to these sizes."""
    overflows = []

    def of_literal(literal: core.Literal) -> _Footprint | None:
        if not _is_integer(literal):
            return None
        return _Footprint(float(np.abs(literal.val).max(initial=0)), is_from_input=False)

    def rule(eqn: core.JaxprEqn, operands: list[_Footprint | None]) -> _Footprint | None:
        if not eqn.outvars or not _is_integer(eqn.outvars[0]):
            return None
        name, known = eqn.primitive.name, [each for each in operands if each]
        sizes = [each.largest for each in known]
        is_from_input = any(each.is_from_input for each in known)
        if name in ("mul", "square", "integer_pow", "dot_general", "reduce_sum", "cumsum"):
            power = 2 if name == "square" else eqn.params.get("y", 1)
            # The list is repeated, since a product of floats can be infinite where `**` raises.
            largest = math.prod(sizes * power) * _terms(eqn)
            overflows.append(is_from_input and largest > np.iinfo(dtype_of(eqn.outvars[0])).max)
        elif name in ("min", "rem"):
            largest = min(sizes)
        elif name == "div" and operands[0]:
            # Only a constant is known to be as large as its bound. An input may be 1.
            divisor = operands[1].largest if operands[1] and not operands[1].is_from_input else 1
            largest = sizes[0] / max(divisor, 1)
        elif name in _NO_LARGER or name in ("convert_element_type", "stop_gradient"):
            largest = max(sizes)
        else:  # Nothing is known of any other result, so it raises no alarm.
            return None
        return _Footprint(largest, is_from_input)

    inputs = [None if bound is None else _Footprint(float(bound), True) for bound in bounds]
    _propagate(function, inputs, rule, of_literal)
    return any(overflows)


def _terms(eqn: core.JaxprEqn) -> int:
    """How many entries of the first operand are added up into one."""
    if eqn.primitive.name == "dot_general":
        (axes, _), _ = eqn.params["dimension_numbers"]
    else:
        axes = [eqn.params["axis"]] if "axis" in eqn.params else eqn.params.get("axes", ())
    shape = shape_of(eqn.invars[0])
    return math.prod(shape[axis] for axis in axes)


def _propagate(
    function: AnyJaxpr,
    inputs: Sequence[_Fact | None],
    rule: Callable[[core.JaxprEqn, list[_Fact | None]], _Fact | None],
    of_literal: Callable[[core.Literal], _Fact | None] = lambda literal: None,
) -> list[_Fact | None]:
    """What is known of the outputs. `rule` gives an equation's fact from those of its operands."""
    jaxpr = jaxpr_of(function)
    facts = dict(zip(jaxpr.invars, inputs, strict=True))

    def read(var: Atom) -> _Fact | None:
        return of_literal(var) if isinstance(var, core.Literal) else facts.get(var)

    for eqn in jaxpr.eqns:
        operands = [read(var) for var in eqn.invars]
        if not any(operands):
            continue
        if (inner := callee(eqn)) is not None:
            results = _propagate(inner, operands, rule, of_literal)
        elif eqn.primitive.name == "cond":  # Its first operand only chooses the branch.
            branches = [
                _propagate(b, operands[1:], rule, of_literal) for b in eqn.params["branches"]
            ]
            results = [
                max(filter(None, each), default=None) for each in zip(*branches, strict=True)
            ]
        elif eqn.primitive.name in _MOVES:
            results = [operands[0]] * len(eqn.outvars)
        else:
            results = [rule(eqn, operands)] * len(eqn.outvars)
        facts.update(zip(eqn.outvars, results, strict=True))
    return [read(var) for var in jaxpr.outvars]


def _is_integer(var: Atom) -> bool:
    return jnp.issubdtype(dtype_of(var), jnp.integer)


def depends_on_last(function: Callable[..., PyTree], *arguments: PyTree) -> list[bool]:
    """For each array that a function returns, whether its last argument may enter it."""

    def apply(eqn: core.JaxprEqn, operands: list[bool]) -> list[bool]:
        if (inner := callee(eqn)) is not None:
            return interpret(inner, operands, apply, lambda _: False)
        return [any(operands)] * len(eqn.outvars)

    closed, _ = fresh_trace(function, *arguments)
    others, last = (len(jax.tree.leaves(each)) for each in (arguments[:-1], arguments[-1]))
    return interpret(closed, [False] * others + [True] * last, apply, lambda _: False)


def last_used(function: Callable[[list[Array]], jax.Array], arrays: list[Array]) -> int | None:
    """Which of `arrays` is the last to enter the computation of `function`'s result."""
    jaxpr = fresh_trace(function, arrays)[0].jaxpr
    order = _uses(jaxpr, {var: i for i, var in enumerate(jaxpr.invars)})
    return order[-1] if order else None


def inputs_used(jaxpr: core.Jaxpr) -> list[set[int]]:
    """For each result, the indices of the inputs that it depends on."""
    indices = {var: i for i, var in enumerate(jaxpr.invars)}
    return [
        set(_uses(jaxpr.replace(outvars=[result]), indices))
        | {i for var, i in indices.items() if var is result}
        for result in jaxpr.outvars
    ]


def _uses(jaxpr: core.Jaxpr, indices: dict[core.Var, int]) -> list[int]:
    """The indices of the given variables, in the order in which live equations read them."""
    # Backwards first, to leave out the equations that the result does not depend on.
    live, equations = {v for v in jaxpr.outvars if isinstance(v, core.Var)}, []
    for eqn in reversed(jaxpr.eqns):
        if live.intersection(eqn.outvars):
            live.update(var for var in eqn.invars if isinstance(var, core.Var))
            equations.append(eqn)

    order: list[int] = []
    for eqn in reversed(equations):
        found = [indices.get(var) if isinstance(var, core.Var) else None for var in eqn.invars]
        if (inner := callee(eqn)) is not None:
            body = jaxpr_of(inner)
            passed = {var: i for var, i in zip(body.invars, found, strict=True) if i is not None}
            order += _uses(body, passed)
        else:
            order += [index for index in found if index is not None]
    return order
