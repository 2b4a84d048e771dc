"""A convolution as a product of matrices: the patches of its image, times its filter.

A kernel's gradient is itself a convolution, of the layer's input with its errors. There the errors
are the filter, the input's channels are the batch, the batch is summed over as if it were
channels, and the places of the result are those of the kernel.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from jaxgrad._base.types import Array, PyTree

# Questions about a traced function that are answered by following its inputs through it.

Fact = TypeVar("Fact", bool, "_Footprint")
"""Something known of an array. None stands for nothing, and of two facts the larger holds."""

_CALLS = ("jit", "remat2", "checkpoint", "closed_call")
_MOVES = ("slice", "dynamic_slice", "gather", "squeeze", "reshape", "transpose", "rev", "split")
"""The result of these holds entries of their first operand, which the others only point to."""
_NO_LARGER = ("add", "sub", "max", "neg", "abs", "select_n", "concatenate", "broadcast_in_dim")
"""The result of these is about as large as their largest operand, at most."""


def callee(eqn: core.JaxprEqn) -> core.ClosedJaxpr | core.Jaxpr | None:
    """The function that an equation does nothing but call."""
    if eqn.primitive.name not in _CALLS:
        return None
    return eqn.params.get("jaxpr", eqn.params.get("call_jaxpr"))


def shape_of(var: core.Var | core.Literal) -> tuple[int, ...]:
    return getattr(var.aval, "shape", ())


def propagate(
    function: core.ClosedJaxpr | core.Jaxpr,
    inputs: Sequence[Fact | None],
    rule: Callable[[core.JaxprEqn, list[Fact | None]], Fact | None],
    of_literal: Callable[[core.Literal], Fact | None] = lambda literal: None,
) -> list[Fact | None]:
    """What is known of the outputs. `rule` gives an equation's fact from those of its operands."""
    jaxpr = getattr(function, "jaxpr", function)
    facts = dict(zip(jaxpr.invars, inputs, strict=True))

    def read(var: core.Var | core.Literal) -> Fact | None:
        return of_literal(var) if isinstance(var, core.Literal) else facts.get(var)

    for eqn in jaxpr.eqns:
        operands = [read(var) for var in eqn.invars]
        if not any(operands):
            continue
        if (inner := callee(eqn)) is not None:
            results = propagate(inner, operands, rule, of_literal)
        elif eqn.primitive.name == "cond":
            branches = [
                propagate(b, operands[1:], rule, of_literal) for b in eqn.params["branches"]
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
    return IntegerUse(casts, any(propagate(function, [*others, True], rule)))


class _Footprint(NamedTuple):
    largest: float
    is_from_input: bool


def may_overflow(function: core.ClosedJaxpr, bounds: Sequence[float | None]) -> bool:
    """Whether a product, power or long sum of integers can wrap, for inputs up to these sizes."""
    overflows = []

    def of_literal(literal: core.Literal) -> _Footprint | None:
        return (
            _Footprint(float(np.abs(literal.val).max(initial=0)), False)
            if _is_integer(literal)
            else None
        )

    def rule(eqn: core.JaxprEqn, operands: list[_Footprint | None]) -> _Footprint | None:
        if not eqn.outvars or not _is_integer(eqn.outvars[0]):
            return None
        name, known = eqn.primitive.name, [each for each in operands if each]
        sizes, is_from_input = [each.largest for each in known], any(e.is_from_input for e in known)
        if name in ("mul", "square", "integer_pow", "dot_general", "reduce_sum", "cumsum"):
            power = 2 if name == "square" else eqn.params.get("y", 1)
            largest = math.prod(sizes * power) * _terms(eqn)
            overflows.append(is_from_input and largest > np.iinfo(dtype_of(eqn.outvars[0])).max)
        elif name in ("min", "rem"):
            largest = min(sizes)
        elif name == "div" and operands[0]:
            divisor = operands[1].largest if operands[1] and not operands[1].is_from_input else 1
            largest = sizes[0] / max(divisor, 1)
        elif name in _NO_LARGER or name in ("convert_element_type", "stop_gradient"):
            largest = max(sizes)
        else:
            return None
        return _Footprint(largest, is_from_input)

    inputs = [None if bound is None else _Footprint(float(bound), True) for bound in bounds]
    propagate(function, inputs, rule, of_literal)
    return any(overflows)


def _terms(eqn: core.JaxprEqn) -> int:
    """How many entries of the first operand are added up into one."""
    if eqn.primitive.name == "dot_general":
        (axes, _), _ = eqn.params["dimension_numbers"]
    else:
        axes = [eqn.params["axis"]] if "axis" in eqn.params else eqn.params.get("axes", ())
    shape = shape_of(eqn.invars[0])
    return math.prod(shape[axis] for axis in axes)


def dtype_of(var: core.Var | core.Literal) -> Any:
    """A token has none, and counts as a boolean."""
    return getattr(var.aval, "dtype", np.bool_)


def _is_integer(var: core.Var | core.Literal) -> bool:
    return jnp.issubdtype(dtype_of(var), jnp.integer)


def last_used(function: Callable[[list[Array]], jax.Array], arrays: list[Array]) -> int | None:
    """Which of `arrays` is the last to enter the computation of `function`'s result."""
    jaxpr = jax.make_jaxpr(lambda each: function(each))(arrays).jaxpr
    order = _uses(jaxpr, {var: i for i, var in enumerate(jaxpr.invars)})
    return order[-1] if order else None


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


# Runs a jaxpr an equation at a time, so that each can be read or replaced on the way.

T = TypeVar("T")
Atom = core.Var | core.Literal
AnyJaxpr = core.ClosedJaxpr | core.Jaxpr


def trace(function: Callable[[], PyTree]) -> tuple[core.ClosedJaxpr, jax.tree_util.PyTreeDef]:
    # JAX remembers a trace by the function's identity. A new lambda makes it trace afresh.
    closed, shapes = jax.make_jaxpr(lambda: function(), return_shape=True)()
    return closed, jax.tree.structure(shapes)


def jaxpr_of(function: AnyJaxpr) -> core.Jaxpr:
    return function.jaxpr if isinstance(function, core.ClosedJaxpr) else function


def interpret(
    function: AnyJaxpr,
    arguments: Sequence[T],
    apply: Callable[[core.JaxprEqn, list[T]], Sequence[T]],
    constant: Callable[[jax.Array], T],
) -> list[T]:
    """The outputs, where `apply` gives an equation's results from its operands."""
    jaxpr = jaxpr_of(function)
    consts = map(constant, getattr(function, "consts", ()))
    values = dict(zip(jaxpr.constvars, consts, strict=True))
    values.update(zip(jaxpr.invars, arguments, strict=True))

    def read(var: Atom) -> T:
        return constant(var.val) if isinstance(var, core.Literal) else values[var]

    for eqn in jaxpr.eqns:
        values.update(zip(eqn.outvars, apply(eqn, [read(var) for var in eqn.invars]), strict=True))
    return [read(var) for var in jaxpr.outvars]


def bind(eqn: core.JaxprEqn, operands: Sequence[jax.Array]) -> list[jax.Array]:
    """The equation's own results."""
    with eqn.ctx.manager:
        result = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params))
    return result if eqn.primitive.multiple_results else [result]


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


# A convolution as a product of matrices: the patches of its image, times its filter.

_MOST_ENTRIES = 2**26


def sides_of(eqn: core.JaxprEqn) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Those of the filter, and those of the result."""
    _, filter_axes, result_axes = eqn.params["dimension_numbers"]
    return (
        tuple(shape_of(eqn.invars[1])[axis] for axis in filter_axes[2:]),
        tuple(shape_of(eqn.outvars[0])[axis] for axis in result_axes[2:]),
    )


def patches_fit(eqn: core.JaxprEqn) -> bool:
    """Whether one image's patches may be made. They repeat it for each place of the kernel."""
    entries, places = sides_of(eqn)
    batch = shape_of(eqn.invars[0])[eqn.params["dimension_numbers"].lhs_spec[0]]
    return math.prod(entries + places) * batch <= _MOST_ENTRIES


def patches(eqn: core.JaxprEqn, image: jax.Array) -> jax.Array:
    """What each entry of the filter meets in `image`, at each place of the result.

    `image` has shape (summed, *sides, batch), which for a kernel's gradient is channels last. The
    patches have shape (summed, *the filter's sides, *the result's sides, batch).
    """
    params, (entries, places) = eqn.params, sides_of(eqn)
    image = padded(eqn, image)

    # A gather of whole pixels at constant places is several times as quick as slices.
    grid, sides = np.indices(entries + places, sparse=True), len(places)
    along = [
        grid[side] * params["rhs_dilation"][side] + grid[sides + side] * stride
        for side, stride in enumerate(params["window_strides"])
    ]
    at = np.ravel_multi_index(tuple(along), image.shape[1:-1]).astype(np.int32)
    numbers = lax.GatherDimensionNumbers((0, 2), collapsed_slice_dims=(1,), start_index_map=(1,))
    sizes = len(image), 1, image.shape[-1]
    pixels = lax.collapse(image, 1, -1)
    windows = lax.gather(pixels, at.reshape(-1, 1), numbers, sizes, mode="promise_in_bounds")
    return windows.reshape(len(image), *at.shape, -1)


def padded(eqn: core.JaxprEqn, image: jax.Array) -> jax.Array:
    """With the zeros that the convolution puts around and between the pixels of its middle axes."""
    gaps = zip(eqn.params["padding"], eqn.params["lhs_dilation"], strict=True)
    config = [(0, 0, 0), *((low, high, gap - 1) for (low, high), gap in gaps), (0, 0, 0)]
    return lax.pad(image, jnp.zeros((), image.dtype), config)
