"""Runs a jaxpr an equation at a time, so that each can be read or replaced on the way."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import jax
from jax.extend import core

from jaxgrad._engine.dataflow import shape_of
from jaxgrad._types import PyTree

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
