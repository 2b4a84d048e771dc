"""A gradient as a list of typed terms, which norms, kernels and selection all read."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Hashable, Iterable, Sequence

import jax
import jax.numpy as jnp

from jaxgrad._base.types import PyTree
from jaxgrad._gradients.jaxpr import Traced, evaluate
from jaxgrad._gradients.terms import (
    Dense,
    OrthogonalSum,
    Outer,
    OuterSum,
    ScatteredRows,
    Term,
    root,
    scaled_norm,
)

_WORTH_ORTHOGONALIZING = 16
"""From this saving on, a QR decomposition is quicker than forming a sum of outer products."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Factors:
    """A term for each leaf of a gradient. Leading axes count rows.

    An array that serves several leaves, as a layer's errors serve its kernel and its bias, is held
    once, and is the same object in each of their terms.
    """

    arrays: tuple[jax.Array, ...]
    places: tuple[int, ...] = dataclasses.field(metadata={"static": True})
    """Where each array of the terms is in `arrays`."""
    structure: jax.tree_util.PyTreeDef = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, terms: Sequence[Term]) -> "Factors":
        arrays, structure = jax.tree.flatten(list(terms))
        distinct = {id(array): array for array in arrays}
        place = {key: i for i, key in enumerate(distinct)}
        return cls(tuple(distinct.values()), tuple(place[id(each)] for each in arrays), structure)

    @property
    def terms(self) -> list[Term]:
        return jax.tree.unflatten(self.structure, [self.arrays[i] for i in self.places])

    def squared_norm(self) -> jax.Array:
        return _sum(term.squared_norm() for term in self.terms)

    def norms(self, *, careful: bool) -> tuple[list[jax.Array], jax.Array]:
        """Of each leaf, and of them all. `careful` is slower, but squares nothing out of range.

        Unlike `squared_norm`, this is not meant to be differentiated.
        """
        if careful:
            each = [term.careful_norm() for term in self.terms]
            return each, scaled_norm(jnp.stack(jnp.broadcast_arrays(*each), axis=-1))
        squares = [_quickest(term).squared_norm() for term in self.terms]
        return list(map(jnp.sqrt, squares)), jnp.sqrt(_sum(squares))

    def inner(self, other: "Factors") -> jax.Array:
        """Between these rows and the other's, on a last axis. For many, `compact` both first."""
        return _sum(a.inner(b) for a, b in zip(self.terms, other.terms, strict=True))

    def sketch(self, key: jax.Array, d: int) -> jax.Array:
        """`d` numbers per row, whose inner products estimate the gradients' without bias.

        The error falls as 1 / sqrt(d). Each leaf has signs of its own, which depend on `key` and
        on the form of its term, so a sketch before `compact` does not go with one after it.
        """
        keys = jax.random.split(key, len(self.terms))
        return _sum(term.sketch(each, d) for term, each in zip(self.terms, keys, strict=True))

    def compact(self) -> "Factors":
        """The same gradients, with each term in the form that is best to keep."""
        return Factors.of([term.compact() for term in self.terms])

    def expanded(self) -> "Factors":
        """With the sums formed that are quicker so in `inner`, at a cost in memory."""
        sums = OuterSum, OrthogonalSum
        terms = [t.dense() if isinstance(t, sums) and t.has_many_steps else t for t in self.terms]
        return Factors.of(terms)


def factorize(function: Callable[[], tuple[PyTree, PyTree]]) -> tuple[PyTree, Factors]:
    """For a function that returns a value and a gradient, the value and the gradient's terms."""
    value, gradient = evaluate(function)
    held: dict[Hashable, jax.Array] = {}
    terms = [_term(leaf, held) for leaf in jax.tree.leaves(gradient)]
    return jax.tree.map(lambda each: each.array, value), Factors.of(terms)


def _term(leaf: Traced, held: dict[Hashable, jax.Array]) -> Term:
    """`held` has the arrays of the terms so far, by what they were made from."""

    def hold(key: Hashable, array: jax.Array) -> jax.Array:
        return held.setdefault(key, array.astype(jnp.promote_types(array.dtype, jnp.float32)))

    def vector(origin: jax.Array) -> jax.Array:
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


def _quickest(term: Term) -> Term:
    is_thin = isinstance(term, OuterSum) and term.saving >= _WORTH_ORTHOGONALIZING
    return term.compact() if is_thin else term


def _sum(arrays: Iterable[jax.Array]) -> jax.Array:
    return functools.reduce(operator.add, arrays)


def value_and_grad_norm(
    fun: Callable[..., jax.Array],
) -> Callable[..., tuple[jax.Array, jax.Array]]:
    """Like `jax.value_and_grad(fun)`, but with the gradient's Euclidean norm in its place.

    The norm is that of the whole gradient, for any function. It is fast because the gradient of
    a dense layer's weight is never formed. Write `fun` for one example, then apply `jax.vmap`
    and `jax.jit`.

    Args:
        fun: `fun(params, *example)` returns a scalar. `params` is any pytree, such as a dict or
            a Linen or Equinox model. Leaves that are not floating-point arrays are held fixed.

    Example:
        >>> def loss(params, x, y):
        ...     return jnp.sum((x @ params["w"] - y) ** 2)
        >>> score = jax.jit(jax.vmap(jg.value_and_grad_norm(loss), in_axes=(None, 0, 0)))
        >>> value, norm = score({"w": jnp.zeros((2, 1))}, jnp.array([[3.0, 4.0]]), jnp.ones(1))
        >>> print(value, norm)
        [1.] [10.]
    """
    if not callable(fun):
        raise TypeError(f"fun must be a function fun(params, *example), but got {fun!r}.")

    def value_and_norm(
        params: PyTree, *args: PyTree, **kwargs: PyTree
    ) -> tuple[jax.Array, jax.Array]:
        leaves, treedef = jax.tree.flatten(params)
        varying = {i: leaf for i, leaf in enumerate(leaves) if _is_inexact(leaf)}
        if not varying:
            raise TypeError("params holds no floating-point array to take the gradient by.")

        def scalar(varying: dict[int, jax.Array]) -> jax.Array:
            merged = [varying.get(i, leaf) for i, leaf in enumerate(leaves)]
            return fun(jax.tree.unflatten(treedef, merged), *args, **kwargs)

        value, factors = factorize(lambda: jax.value_and_grad(scalar)(varying))
        return value, root(factors.squared_norm())

    return value_and_norm


def _is_inexact(leaf: object) -> bool:
    if hasattr(leaf, "dtype"):
        return jnp.issubdtype(leaf.dtype, jnp.inexact)
    return isinstance(leaf, float)
