"""The gradients of a batch's rows, as terms that know their leaves, and sums over those rows.

`Factors` is enough to compare rows with each other. A sum has the shape of the parameters, so here
each term also has a `Layout`.
"""

import dataclasses
from collections.abc import Callable, Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxgrad._base.types import PyTree, Shape
from jaxgrad._gradients.terms import Factors, Outer, OuterSum, Term, by_row

_LARGEST_SQUARE = 1e16
_SMALLEST_CLIP = 1e-6
"""Between these two, no square overflows, and those that vanish are far below the clip."""
_MOST_CANCELLING = 256
"""Factors up to this many times the clip are rounded by far less than it."""


class Rearrangement(NamedTuple):
    """A reshape, a transposition or a flip."""

    function: Callable[[jax.Array, Shape], jax.Array]
    argument: Shape


class Layout(NamedTuple):
    """How a term's entries, as one vector, become its leaf."""

    moves: tuple[Rearrangement, ...]

    def to_leaf(self, vector: jax.Array) -> jax.Array:
        for function, argument in self.moves:
            vector = function(vector, argument)
        return vector

    def to_vector(self, leaf: jax.Array) -> jax.Array:
        # The inverse of a permutation is its transpose.
        vector = jax.ShapeDtypeStruct((leaf.size,), leaf.dtype)
        return jax.linear_transpose(self.to_leaf, vector)(leaf)[0]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class RowGradients:
    """`row_gradient` makes one row's, and `vmap` gives it the axis of rows that the sums take.

    A sum is a pytree like the gradient, of at least float32.
    """

    factors: Factors
    layouts: tuple[Layout, ...] = dataclasses.field(metadata={"static": True})
    structure: jax.tree_util.PyTreeDef = dataclasses.field(metadata={"static": True})

    def weighted_sum(self, weights: jax.Array) -> PyTree:
        """A row that is not finite may spoil it, even with a weight of 0."""
        terms = self.factors.terms
        return unfused(lambda: self._as_leaves(t.weighted_sum(weights) for t in terms), weights)

    def clipped_sum(self, clip: jax.Array | float, weights: jax.Array) -> tuple[PyTree, jax.Array]:
        """The sum of weight * `clipping_scale` * gradient, and each row's norm before clipping.

        Whatever a row holds, it moves the sum by at most its weight times `clip`, up to the sum's
        own rounding. One whose norm is not finite adds nothing.
        """
        # The norms and the sum read the same arrays, so what is measured is what is added.
        factors = Factors.of([term.measurable() for term in self.factors.terms])
        norms = jnp.sqrt(factors.squared_norm())
        scales = clipping_scale(norms, clip)

        def quickly() -> tuple[PyTree, jax.Array]:
            return self._as_leaves(t.weighted_sum(weights * scales) for t in factors.terms), norms

        def carefully() -> tuple[PyTree, jax.Array]:
            norms = factors.norms(careful=True)[1]
            # A huge row's scale would vanish, so it is applied in two parts. The first is exact.
            first = jnp.where(norms * 2.0**-60 > clip, 2.0**-60, 1).astype(norms.dtype)
            scales = weights * clipping_scale(norms * first, clip)
            finite = _zeroed(factors, ~jnp.isfinite(norms)).terms
            terms = [_scaled(t.balanced() if isinstance(t, Outer) else t, first) for t in finite]
            sums = [
                t.careful_sum(scales) if isinstance(t, OuterSum) else t.weighted_sum(scales)
                for t in terms
            ]
            return self._as_leaves(sums), norms

        is_ordinary = jnp.isfinite(norms) & (clip >= _SMALLEST_CLIP)
        for term in factors.terms:
            is_ordinary &= term.largest_square() <= _LARGEST_SQUARE
            if isinstance(term, OuterSum):
                is_ordinary &= scales * term.bound() <= _MOST_CANCELLING * clip
        return jax.lax.cond(is_ordinary.all(), quickly, carefully)

    def moments(self, weights: jax.Array) -> tuple[PyTree, PyTree]:
        """The weighted sums of the gradients, and of their entries' squares."""

        def both() -> tuple[PyTree, PyTree]:
            sums, squares = zip(*(t.moments(weights) for t in self.factors.terms), strict=True)
            return self._as_leaves(sums), self._as_leaves(squares)

        return unfused(both, weights)

    def dot(self, direction: PyTree) -> jax.Array:
        """Of one row's gradient, with a pytree like it."""
        leaves = zip(self.layouts, self.structure.flatten_up_to(direction), strict=True)
        vectors = [layout.to_vector(leaf) for layout, leaf in leaves]
        dots = [term.dot(vector) for term, vector in zip(self.factors.terms, vectors, strict=True)]
        return jnp.stack(dots).sum().real

    def _as_leaves(self, vectors: Iterable[jax.Array]) -> PyTree:
        pairs = zip(self.layouts, vectors, strict=True)
        return jax.tree.unflatten(self.structure, [layout.to_leaf(v) for layout, v in pairs])


def clipping_scale(norms: jax.Array, clip: jax.Array | float) -> jax.Array:
    """min(1, clip / norm), which is 1 for a norm of 0. It is 0 for a norm that is not finite."""
    return jnp.where(jnp.isfinite(norms), jnp.where(norms <= clip, 1, clip / norms), 0)


def unfused(weighted_sum: Callable[[], PyTree], weights: jax.Array) -> PyTree:
    """The sum, in a branch of its own. XLA fuses across a barrier, but not into a branch.

    It would compute each factor again in everything that reads it, which is slow. And it would add
    each row straight to a running total, which over a block costs three digits.
    """
    total = jax.jit(weighted_sum)  # So that it is traced once.
    zeros = lambda: jax.tree.map(jnp.zeros_like, jax.eval_shape(total))
    return jax.lax.cond(weights.any(), total, zeros)


def _zeroed(factors: Factors, where: jax.Array) -> Factors:
    return jax.tree.map(lambda a: jnp.where(by_row(where, a), 0, a), factors)


def _scaled(term: Term, scales: jax.Array) -> Term:
    """Every term is linear in its last array."""
    (*others, last), structure = jax.tree.flatten(term)
    return jax.tree.unflatten(structure, [*others, last * by_row(scales, last).astype(last.dtype)])
