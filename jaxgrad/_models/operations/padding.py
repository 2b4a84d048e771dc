"""Padding with a constant, or with an array's own elements. A negative amount crops."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jaxgrad._models.operations.dtypes import Ints, Scalar, cast
from jaxgrad._models.operations.table import operation
from jaxgrad._models.operations.views import slice_

_Padder = Callable[..., jax.Array]


def _pairs_by_axis(padding: Ints, ndim: int) -> list[tuple[int, int]]:
    """PyTorch lists the amounts before and after each axis, from the last axis back."""
    pairs = list(zip(padding[::2], padding[1::2], strict=True))
    return [(0, 0)] * (ndim - len(pairs)) + pairs[::-1]


@operation("constant_pad_nd")
def constant_pad(input: jax.Array, pad: Ints, value: Scalar = 0) -> jax.Array:
    amounts = [(*pair, 0) for pair in _pairs_by_axis(pad, input.ndim)]
    return lax.pad(input, cast(value, input.dtype), amounts)


def _mirrored(x: jax.Array, axis: int, amount: int) -> jax.Array:
    if amount >= x.shape[axis]:
        raise ValueError(f"An axis of {x.shape[axis]} elements cannot be reflected by {amount}.")
    return jnp.flip(slice_(x, axis, 1, amount + 1), axis)


def _repeated(x: jax.Array, axis: int, amount: int) -> jax.Array:
    return jnp.repeat(slice_(x, axis, 0, 1), amount, axis)


def _padding(margin_before: _Padder) -> _Padder:
    def apply(input: jax.Array, padding: Ints) -> jax.Array:
        for axis, (before, after) in enumerate(_pairs_by_axis(padding, input.ndim)):
            if before or after:
                first = margin_before(input, axis, max(before, 0))
                last = jnp.flip(margin_before(jnp.flip(input, axis), axis, max(after, 0)), axis)
                input = jnp.concatenate([first, input, last], axis)
                input = slice_(input, axis, max(-before, 0), after if after < 0 else None)
        return input

    return apply


for _ndim in (1, 2, 3):
    operation(f"reflection_pad{_ndim}d")(_padding(_mirrored))
    operation(f"replication_pad{_ndim}d")(_padding(_repeated))
