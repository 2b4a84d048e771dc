"""The sum of a batch's clipped gradients, for any function and any pytree."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxgrad._base import checks
from jaxgrad._base.types import PyTree
from jaxgrad._gradients.jaxpr import row_gradient
from jaxgrad._gradients.norms import by_floats, require_function


def value_and_clipped_grad(
    fun: Callable[..., jax.Array], clip: float | jax.Array
) -> Callable[..., tuple[jax.Array, PyTree]]:
    """Like `jax.value_and_grad(fun)` over a batch, with each example's gradient clipped.

    The result takes `(params, *batch)`, where every array of `batch` has the examples on its first
    axis. It gives each example's value, and the sum of their gradients, each first scaled to a norm
    of at most `clip`. An example whose gradient is not finite adds nothing. No dense layer's
    gradient is formed for one example. Apply `jax.jit` to it.

    Args:
        fun: `fun(params, *example)` returns a scalar, as for `value_and_grad_norm`. The sum has
            None for the leaves of `params` that are not floating-point arrays. For dropout, pass
            a key for each example as a part of the batch.
        clip: The largest norm. It may be traced, and the sum is then NaN if it is negative or NaN.

    Examples:
        >>> def loss(params, x, y):
        ...     return jnp.sum((x @ params["w"] - y) ** 2)
        >>> step = jax.jit(jg.value_and_clipped_grad(loss, clip=5.0))
        >>> x, y = jnp.array([[3.0, 4.0], [1.0, 0.0]]), jnp.ones(2)
        >>> values, total = step({"w": jnp.zeros(2)}, x, y)
        >>> print(values, total["w"])
        [1. 1.] [-5. -4.]
    """
    require_function(fun)
    if not isinstance(clip, jax.core.Tracer) and checks.number("clip", clip) == 0:
        raise ValueError("clip must be above 0.")

    def values_and_sum(params: PyTree, *args: PyTree, **kwargs: PyTree) -> tuple[jax.Array, PyTree]:
        shapes = [jnp.shape(each) for each in jax.tree.leaves((args, kwargs))]
        if len({shape[:1] for shape in shapes}) != 1 or () in shapes:
            raise ValueError(
                "After params, every array must have the batch's examples on its first axis, but "
                f"the shapes are {shapes}. Let fun close over what all examples share."
            )

        def one(args: PyTree, kwargs: PyTree) -> PyTree:
            return row_gradient(by_floats(lambda params: fun(params, *args, **kwargs), params))

        values, held = jax.vmap(one)(args, kwargs)
        total, _ = held.clipped_sum(jnp.where(clip >= 0, clip, jnp.nan), jnp.ones(len(values)))
        leaves, treedef = jax.tree.flatten(params)
        sums = [
            total[i].astype(jnp.result_type(leaf)) if i in total else None
            for i, leaf in enumerate(leaves)
        ]
        return values, jax.tree.unflatten(treedef, sums)

    return values_and_sum
