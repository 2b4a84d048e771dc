"""A gradient as dense leaves and outer products, which norms, kernels and selection all read."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from jaxgrad._gradients.jaxpr import evaluate
from jaxgrad._types import PyTree


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Factors:
    """Each leaf of a gradient is one of `vectors`, or the outer product of two.

    A vector that serves several leaves, as a layer's error serves its kernel and its bias, is
    held once. Axes before the last are rows.
    """

    vectors: tuple[jax.Array, ...]
    terms: tuple[tuple[int, ...], ...] = dataclasses.field(metadata={"static": True})
    """The vectors of each leaf."""

    def squared_norms(self) -> list[jax.Array]:
        """Of each leaf: |a d^T|^2 = |a|^2 |d|^2."""
        return self._by_leaf([_total((v * v.conj()).real) for v in self.vectors])

    def squared_norm(self) -> jax.Array:
        return functools.reduce(operator.add, self.squared_norms())

    def norms(self, *, careful: bool) -> tuple[list[jax.Array], jax.Array]:
        """Of each leaf, and of them all. `careful` is slower, but squares nothing out of range."""
        if not careful:
            squares = self.squared_norms()
            return list(map(jnp.sqrt, squares)), jnp.sqrt(functools.reduce(operator.add, squares))
        each = self._by_leaf([_scaled_norm(vector) for vector in self.vectors])
        return each, _scaled_norm(jnp.stack(jnp.broadcast_arrays(*each), axis=-1))

    def inner(self, other: "Factors") -> jax.Array:
        """Between these rows and the other's, a last axis: <a d^T, b e^T> = <a, b> <d, e>."""
        pairs = zip(self.vectors, other.vectors, strict=True)
        return functools.reduce(operator.add, self._by_leaf([jnp.inner(a, b) for a, b in pairs]))

    def _by_leaf(self, values: Sequence[jax.Array]) -> list[jax.Array]:
        return [functools.reduce(operator.mul, (values[i] for i in term)) for term in self.terms]


def factorize(function: Callable[[], tuple[PyTree, PyTree]]) -> tuple[PyTree, Factors]:
    """For a function that returns a value and a gradient, the value and the gradient's factors."""
    value, gradient = evaluate(function)
    leaves = jax.tree.leaves(gradient)
    distinct = {id(factor): factor for leaf in leaves for factor in leaf.factors}
    number = {key: i for i, key in enumerate(distinct)}
    vectors = [jnp.ravel(factor) for factor in distinct.values()]
    factors = Factors(
        tuple(v.astype(jnp.promote_types(v.dtype, jnp.float32)) for v in vectors),
        tuple(tuple(number[id(factor)] for factor in leaf.factors) for leaf in leaves),
    )
    return jax.tree.map(lambda each: each.array, value), factors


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


def root(square: jax.Array) -> jax.Array:
    """A square root whose own derivative at 0 is 0, not NaN."""
    is_zero = square == 0
    return jnp.where(is_zero, 0, jnp.sqrt(jnp.where(is_zero, 1, square)))


def _scaled_norm(vector: jax.Array) -> jax.Array:
    """The norm over the last axis, as its largest entry times the norm of what is left."""
    sizes = jnp.abs(vector)
    largest = sizes.max(axis=-1, initial=0, keepdims=True)
    return largest[..., 0] * jnp.sqrt(
        _total(jnp.square(sizes / jnp.where(largest > 0, largest, 1)))
    )


def _total(values: jax.Array) -> jax.Array:
    """The sum over the last axis. As a product it is quicker, but a long one would round more."""
    if values.shape[-1] > 1024:
        return values.sum(axis=-1)
    return jnp.dot(values, jnp.ones(values.shape[-1], values.dtype), precision="highest")


def _is_inexact(leaf: object) -> bool:
    if hasattr(leaf, "dtype"):
        return jnp.issubdtype(leaf.dtype, jnp.inexact)
    return isinstance(leaf, float)
