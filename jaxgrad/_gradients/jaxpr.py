"""Reads a traced gradient to find the leaves that are sums of products.

For one example, a kernel's gradient is made by one product, convolution or scatter for each use
of the kernel, and then only moved about and added up. The operands of those equations say all
there is to say about it. A leaf that is made in any other way is left dense. So the result is
exact for every function, and there is no forward graph to recognise.
"""

import functools
import math
from collections.abc import Callable, Iterable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jaxgrad._base.types import PyTree
from jaxgrad._engine.jaxprs import AnyJaxpr, Scan, bind, callee, interpret, jaxpr_of, trace
from jaxgrad._gradients.rules import MAKERS, Factor, Product, move_of, only_rearranges, total

_SUMS = ("add_any", "add")
_LONGEST_CHAIN = 64
"""Of moves that are followed back from a leaf. Python's stack is not deep."""


class Traced:
    """An array of the traced program, and how it was made.

    Products are worked out backwards from the leaves, so activations cost nothing to read.
    """

    def __init__(
        self,
        array: jax.Array,
        *,
        addends: Sequence["Traced"] = (),
        make: Callable[[], Product | None] = lambda: None,
        is_zero: bool = False,
        depth: int = 0,
    ) -> None:
        self.array, self.addends, self.is_zero, self.depth = array, addends, is_zero, depth
        self._make = make
        self.origin = self
        """The value that this one is a rearrangement of."""
        self.is_needed = False
        """Whether the program computes with its entries, so that factors would save nothing."""

    @functools.cached_property
    def product(self) -> Product | None:
        if self.origin.is_needed or self.depth > _LONGEST_CHAIN or jnp.size(self.array) == 0:
            return None
        return _sum_of(self.parts()) if self.addends else self._make()

    def parts(self) -> list["Traced"]:
        """The values that add up to this one. A loop that was unrolled makes a long chain."""
        parts, pending = [], list(self.addends)
        while pending:
            value = pending.pop()
            if value.addends and not value.is_needed:
                pending.extend(value.addends)
            elif not value.is_zero:
                parts.append(value)
        return parts


def evaluate(function: Callable[[], PyTree]) -> PyTree:
    """`function()`, with a `Traced` for each array. Under `jit`, XLA drops the unused arrays."""
    closed, structure = trace(function)
    return jax.tree.unflatten(structure, _run(closed, []))


def _run(function: AnyJaxpr, arguments: Sequence[Traced]) -> list[Traced]:
    return interpret(function, arguments, _apply, _constant)


def _constant(array: jax.Array) -> Traced:
    is_number = not isinstance(array, jax.Array) and np.ndim(array) == 0
    return Traced(array, is_zero=is_number and bool(np.asarray(array) == 0))


def _apply(eqn: core.JaxprEqn, operands: list[Traced]) -> list[Traced]:
    if (inner := callee(eqn)) is not None:
        return _run(inner, operands)
    if (scan := Scan.read(eqn)) and _accumulates(scan):
        return _scan(scan, operands)

    name, arrays = eqn.primitive.name, bind(eqn, [each.array for each in operands])
    depth = max((each.depth for each in operands), default=0)
    if name in ("broadcast_in_dim", "convert_element_type") and operands[0].is_zero:
        return [Traced(arrays[0], is_zero=True)]
    if name in _SUMS and all(jnp.shape(each.array) == arrays[0].shape for each in operands):
        return [Traced(arrays[0], addends=operands, depth=depth)]
    if move_of(eqn):
        values = [
            Traced(array, make=functools.partial(_moved, eqn, operands, i), depth=depth + 1)
            for i, array in enumerate(arrays)
        ]
        if only_rearranges(eqn):
            values[0].origin, values[0].is_zero = operands[0].origin, operands[0].is_zero
        return values

    is_scatter = name == "scatter-add"
    for each in operands[1:] if is_scatter else operands:
        each.origin.is_needed = True
    if name not in MAKERS or not jnp.issubdtype(arrays[0].dtype, jnp.inexact):
        return [Traced(array) for array in arrays]
    made = Traced(arrays[0], make=lambda: _made(eqn, operands))
    return [Traced(arrays[0], addends=[operands[0], made], depth=depth) if is_scatter else made]


def _made(eqn: core.JaxprEqn, operands: Sequence[Traced]) -> Product | None:
    if any(jnp.size(each.array) == 0 for each in operands):
        return None
    # A bias is a rearrangement of its layer's errors, and the two leaves then share them.
    factors = [Factor(jnp.asarray(v.array), v.array, v.origin.array) for v in operands]
    return MAKERS[eqn.primitive.name](eqn, factors)


def _moved(eqn: core.JaxprEqn, operands: Sequence[Traced], result: int) -> Product | None:
    move, name = move_of(eqn), eqn.primitive.name
    if move is None or (name == "pad" and not operands[1].is_zero):
        return None
    if name != "concatenate":
        return operands[0].product and move(eqn, operands[0].product, result)
    return _total(
        each.product and move(eqn, each.product, i)
        for i, each in enumerate(operands)
        if not each.is_zero
    )


def _sum_of(values: Sequence[Traced]) -> Product | None:
    return _total(each.product for each in values)


def _total(products: Iterable[Product | None]) -> Product | None:
    known = []
    for each in products:
        if each is None:
            return None
        known.append(each)
    return total(known) if known else None


def _accumulates(scan: Scan) -> bool:
    """Whether a scan may be adding up a gradient in its carry."""
    body = jaxpr_of(scan.body)
    sums = {eqn.outvars[0] for eqn in body.eqns if eqn.primitive.name == "add_any"}
    return any(isinstance(var, core.Var) and var in sums for var in body.outvars[: scan.carried])


def _scan(scan: Scan, operands: list[Traced]) -> list[Traced]:
    """Where each turn adds a product to the carry, the scan also stacks the factors."""
    constants, starts, xs = scan.split(operands)
    added: dict[int, Product] = {}
    stacked: list[jax.Array] = []  # Arrays of the body: those that go in, then those that come out.

    def turn(carry: list[jax.Array], x: list[jax.Array]) -> tuple[list[jax.Array], list[jax.Array]]:
        before = [Traced(array) for array in carry]
        fixed = [Traced(each.array) for each in constants]
        after = _run(scan.body, [*fixed, *before, *map(Traced, x)])
        added.clear()  # JAX may trace the body twice.
        for i, (old, new) in enumerate(zip(before, after, strict=False)):
            if product := _increase(old, new):
                added[i] = product
        stacked[:] = *x, *(each.array for each in after[scan.carried :])
        for factor in (f for each in added.values() for f in (each.errors, each.inputs)):
            for array in (factor.source, factor.ids):
                if array is not None and not any(array is each for each in stacked):
                    stacked.append(array)
        return [each.array for each in after[: scan.carried]], stacked[len(x) :]

    given = [each.array for each in xs]
    carry, ys = scan.run(turn, [each.array for each in starts], given)
    stacks = dict(zip(map(id, stacked), [*given, *ys], strict=True))

    def stack_of(array: jax.Array) -> jax.Array:
        return jnp.asarray(stacks[id(array)])

    def over_turns(product: Product) -> Product:
        return Product(product.errors.over_turns(stack_of), product.inputs.over_turns(stack_of))

    results = [Traced(array) for array in (*carry, *ys)][: len(scan.eqn.outvars)]
    for i, each in added.items():
        increase = Traced(carry[i], make=functools.partial(over_turns, each))
        results[i] = Traced(carry[i], addends=[starts[i], increase], depth=starts[i].depth + 1)
    for value in (*constants, *xs, *(v for i, v in enumerate(starts) if i not in added)):
        value.origin.is_needed = True
    return results


def _increase(old: Traced, new: Traced) -> Product | None:
    """What one turn of a scan adds to a part of the carry, if that is all that it does with it."""
    parts = new.parts()
    if parts.count(old) != 1 or old.is_needed:
        return None
    product = _sum_of([each for each in parts if each is not old])
    return product if product and product.is_aligned and _is_worth_stacking(product) else None


def _is_worth_stacking(product: Product) -> bool:
    """Whether a step's factors are no larger than their product, give or take a small layer."""
    held = sum(f.array.size for f in (product.errors, product.inputs) if f.ids is None)
    return product.steps == 1 or held <= math.prod(product.shape)
