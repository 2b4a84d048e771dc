"""Reads a traced gradient, to hold each of its leaves as a term.

For one example, a kernel's gradient is made by one product, convolution or scatter for each use
of the kernel, and then only moved about and added up. The operands of those equations say all
there is to say about it. A leaf that is made in any other way is left dense. So the result is
exact for every function, and there is no forward graph to recognise.
"""

import functools
import math
from collections.abc import Callable, Hashable, Iterable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jaxgrad._base.interpreter import AnyJaxpr, bind, callee, interpret, jaxpr_of
from jaxgrad._base.types import PyTree
from jaxgrad._engine.jaxprs import Scan, fresh_trace
from jaxgrad._gradients.rows import Layout, Rearrangement, RowGradients
from jaxgrad._gradients.rules import Factor, Maker, Move, Product, rule_for, total
from jaxgrad._gradients.terms import Dense, Factors, Outer, OuterSum, ScatteredRows, Term
from jaxgrad._models.layers import widened

_SUMS = ("add_any", "add")
_LONGEST_CHAIN = 64
"""Of moves that are followed back from a leaf. Python's stack is not deep."""


def factorize(function: Callable[[], tuple[PyTree, PyTree]]) -> tuple[PyTree, Factors]:
    """For a function that returns a value and a gradient, the value and the gradient's terms.

    The whole gradient is still traced. Under `jit`, XLA drops the arrays that no term holds.
    """
    value, gradient = _read(function)
    held: dict[Hashable, jax.Array] = {}
    return value, Factors.of([_term(leaf, held) for leaf in jax.tree.leaves(gradient)])


def row_gradient(function: Callable[[], tuple[PyTree, PyTree]]) -> tuple[PyTree, RowGradients]:
    """`factorize`, with terms that know where their entries belong, for sums over rows."""
    value, gradient = _read(function)
    leaves, structure = jax.tree.flatten(gradient)
    terms, layouts = zip(*map(_placed_term, leaves), strict=True)
    return value, RowGradients(Factors.of(terms), layouts, structure)


def _read(function: Callable[[], tuple[PyTree, PyTree]]) -> tuple[PyTree, PyTree]:
    """The value, and the gradient with a `_Traced` for each leaf."""
    closed, shapes = fresh_trace(function)
    value, gradient = jax.tree.unflatten(jax.tree.structure(shapes), _run(closed, []))
    return jax.tree.map(lambda each: each.array, value), gradient


def _term(leaf: "_Traced", held: dict[Hashable, jax.Array]) -> Term:
    """`held` has the arrays of the terms so far, by what they were made from."""

    def hold(key: Hashable, array: jax.Array) -> jax.Array:
        return held.setdefault(key, widened(array))

    def vector(origin: jax.Array) -> jax.Array:
        # The order of the entries is free, so leaves that rearrange one array can share it.
        return hold(id(origin), jnp.ravel(origin))

    if leaf.product is None:
        return Dense(vector(leaf.origin.array))
    errors, inputs = leaf.product.matrices()
    groups, steps, m = inputs.array.shape
    if groups == 1 and inputs.ids is not None:
        return ScatteredRows.summing(inputs.ids, hold(errors.key, errors.array)[0], m)
    if groups == 1 and steps == 1:
        return Outer(vector(inputs.origin), vector(errors.origin))
    return OuterSum(hold(inputs.key, inputs.array), hold(errors.key, errors.array))


def _placed_term(leaf: "_Traced") -> tuple[Term, Layout]:
    """Unlike `_term`, this may not reorder entries to share them. Nor are these terms kept."""
    if leaf.product is None:
        vector = widened(jnp.ravel(leaf.array))
        layout = Layout((Rearrangement(jnp.reshape, jnp.shape(leaf.array)),))
        if leaf.is_zero and len(vector):  # An unused leaf is a table with one entry, of 0.
            zero = jnp.zeros((1, 1), vector.dtype)
            return ScatteredRows(jnp.zeros(1, jnp.int32), zero, len(vector)), layout
        return Dense(vector), layout

    errors, inputs = leaf.product.matrices()
    e, a = widened(errors.array), widened(inputs.array)
    groups, steps, m = a.shape
    if groups == 1 and inputs.ids is not None:
        layout = leaf.product.layout_of_matrices(errors_first=False)
        return ScatteredRows.summing(inputs.ids, e[0], m), layout
    layout = leaf.product.layout_of_matrices(errors_first=e.shape[-1] < m)
    narrow, wide = (e, a) if e.shape[-1] < m else (a, e)
    if groups == 1 and steps == 1:
        return Outer(narrow.ravel(), wide.ravel()), layout
    return OuterSum(narrow, wide), layout


class _Traced:
    """An array of the traced program, and how it was made.

    Products are worked out backwards from the leaves, so activations cost nothing to read.
    """

    def __init__(
        self,
        array: jax.Array,
        *,
        addends: Sequence["_Traced"] = (),
        make: Callable[[], Product | None] = lambda: None,
        is_zero: bool = False,
        depth: int = 0,
    ) -> None:
        self.array, self.is_zero = array, is_zero
        self.addends = addends
        """The values that this one is the sum of, if it is a sum."""
        self.depth = depth
        """The longest chain of moves that leads here."""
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

    def parts(self) -> list["_Traced"]:
        """The values that add up to this one. A loop that was unrolled makes a long chain."""
        parts, pending = [], list(self.addends)
        while pending:
            value = pending.pop()
            if value.addends and not value.is_needed:
                pending.extend(value.addends)
            elif not value.is_zero:
                parts.append(value)
        return parts


def _run(function: AnyJaxpr, arguments: Sequence[_Traced]) -> list[_Traced]:
    return interpret(function, arguments, _apply, _constant)


def _constant(array: jax.Array) -> _Traced:
    # Only a literal can be known to be 0. An array's value may be traced, or on a device.
    is_number = not isinstance(array, jax.Array) and np.ndim(array) == 0
    return _Traced(array, is_zero=is_number and bool(np.asarray(array) == 0))


def _apply(eqn: core.JaxprEqn, operands: list[_Traced]) -> list[_Traced]:
    """The equation's own results, with a note of how each could be held as a product."""
    if (inner := callee(eqn)) is not None:
        return _run(inner, operands)  # Inlined, so that a product is followed through the call.
    if (scan := Scan.read(eqn)) and _accumulates(scan):
        return _scan(scan, operands)

    name, arrays = eqn.primitive.name, bind(eqn, [each.array for each in operands])
    depth = max((each.depth for each in operands), default=0)
    # JAX starts a scatter or a sum from an array of zeros, which must not make it dense.
    if name in ("broadcast_in_dim", "convert_element_type") and operands[0].is_zero:
        return [_Traced(arrays[0], is_zero=True)]
    # A sum that broadcasts repeats its smaller operand, so it is no sum of products.
    if name in _SUMS and all(jnp.shape(each.array) == arrays[0].shape for each in operands):
        return [_Traced(arrays[0], addends=operands, depth=depth)]
    rule = rule_for(eqn)
    if isinstance(rule, Move):
        values = [
            _Traced(array, make=functools.partial(_moved, rule, eqn, operands, i), depth=depth + 1)
            for i, array in enumerate(arrays)
        ]
        if rule.rearranges:
            values[0].origin, values[0].is_zero = operands[0].origin, operands[0].is_zero
        return values

    # Anything else computes with its operands' entries, but for one that is only added to.
    accumulates = rule is not None and rule.accumulates
    for each in operands[1:] if accumulates else operands:
        each.origin.is_needed = True
    if rule is None or not jnp.issubdtype(arrays[0].dtype, jnp.inexact):
        return [_Traced(array) for array in arrays]
    made = _Traced(arrays[0], make=functools.partial(_made, rule, eqn, operands))
    return [_Traced(arrays[0], addends=[operands[0], made], depth=depth) if accumulates else made]


def _made(rule: Maker, eqn: core.JaxprEqn, operands: Sequence[_Traced]) -> Product | None:
    if any(jnp.size(each.array) == 0 for each in operands):
        return None
    # A bias is a rearrangement of its layer's errors, and the two leaves then share them.
    factors = [Factor(jnp.asarray(v.array), v.array, v.origin.array) for v in operands]
    return rule.make(eqn, factors)


def _moved(
    rule: Move, eqn: core.JaxprEqn, operands: Sequence[_Traced], result: int
) -> Product | None:
    """A move is linear, so its result is the sum of what each operand gives alone."""

    def alone(number: int, operand: _Traced) -> Product | None:
        if operand.product is None:
            return None
        # No move has both several operands and several results.
        return rule.move(eqn, operand.product, number if len(operands) > 1 else result)

    return _total(alone(i, each) for i, each in enumerate(operands) if not each.is_zero)


def _sum_of(values: Sequence[_Traced]) -> Product | None:
    return _total(each.product for each in values)


def _total(products: Iterable[Product | None]) -> Product | None:
    """It stops at the first None, so the later products are never worked out."""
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


def _scan(scan: Scan, operands: list[_Traced]) -> list[_Traced]:
    """Where each turn adds a product to the carry, the scan also stacks the factors."""
    constants, starts, xs = scan.split(operands)
    added: dict[int, Product] = {}
    stacked: list[jax.Array] = []  # Arrays of the body: those that go in, then those that come out.

    def turn(carry: list[jax.Array], x: list[jax.Array]) -> tuple[list[jax.Array], list[jax.Array]]:
        before = [_Traced(array) for array in carry]
        # New values, since how they were made lies outside the body's trace.
        fixed = [_Traced(each.array) for each in constants]
        after = _run(scan.body, [*fixed, *before, *map(_Traced, x)])
        added.clear()  # JAX may trace the body twice.
        for i, (old, new) in enumerate(zip(before, after, strict=False)):
            if product := _increase(old, new):
                added[i] = product
        # A factor that the scan reads or gives anyway is not stacked a second time.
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

    results = [_Traced(array) for array in (*carry, *ys)]
    del results[len(scan.eqn.outvars) :]  # The stacked factors, which the caller does not expect.
    for i, each in added.items():
        increase = _Traced(carry[i], make=functools.partial(over_turns, each))
        results[i] = _Traced(carry[i], addends=[starts[i], increase], depth=starts[i].depth + 1)
    # The body was read with new values, so it could not mark the ones that it computes with.
    for value in (*constants, *xs, *(v for i, v in enumerate(starts) if i not in added)):
        value.origin.is_needed = True
    return results


def _increase(old: _Traced, new: _Traced) -> Product | None:
    """What one turn of a scan adds to a part of the carry, if that is all that it does with it."""
    parts = new.parts()
    # The old carry must pass through once and unread, as in `carry + product`.
    if parts.count(old) != 1 or old.is_needed:
        return None
    product = _sum_of([each for each in parts if each is not old])
    return product if product and product.is_aligned and _is_worth_stacking(product) else None


def _is_worth_stacking(product: Product) -> bool:
    """Whether a step's factors are no larger than their product, give or take a small layer."""
    held = sum(f.array.size for f in (product.errors, product.inputs) if f.ids is None)
    return product.steps == 1 or held <= math.prod(product.shape)
