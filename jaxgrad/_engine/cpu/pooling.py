"""Pooling by strided slices. Its gradient is then many times as quick as XLA's own."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

_LARGEST_WINDOW = 27
"""Each entry of the window takes a slice."""


def pooling_rule(eqn: core.JaxprEqn) -> Callable[..., jax.Array] | None:
    gaps = (*eqn.params.get("base_dilation", ()), *eqn.params.get("window_dilation", ()))
    if set(gaps) - {1} or math.prod(eqn.params["window_dimensions"]) > _LARGEST_WINDOW:
        return None
    return POOLINGS[eqn.primitive.name]


def _entries(eqn: core.JaxprEqn, x: jax.Array, fill: float) -> list[jax.Array]:
    """For each offset in the window, what every window has there."""
    window, strides = eqn.params["window_dimensions"], eqn.params["window_strides"]
    config = [(low, high, 0) for low, high in eqn.params["padding"]]
    x = lax.pad(x, jnp.asarray(fill, x.dtype), config)
    reach = [size - width + 1 for size, width in zip(x.shape, window, strict=True)]
    return [
        lax.slice(x, offset, [a + b for a, b in zip(offset, reach, strict=True)], strides)
        for offset in itertools.product(*map(range, window))
    ]


def _window_sum(eqn: core.JaxprEqn, x: jax.Array) -> jax.Array:
    return functools.reduce(lax.add, _entries(eqn, x, 0))


def _window_max(eqn: core.JaxprEqn, x: jax.Array) -> jax.Array:
    return functools.reduce(lax.max, _entries(eqn, x, -math.inf))


def _to_the_chosen(eqn: core.JaxprEqn, errors: jax.Array, x: jax.Array) -> jax.Array:
    """The gradient of max pooling: each window's error goes to its first largest entry."""
    window, strides = eqn.params["window_dimensions"], eqn.params["window_strides"]
    padding, prefers = eqn.params["padding"], eqn.params["select_prim"]
    best, *later = _entries(eqn, x, -math.inf if prefers is lax.ge_p else math.inf)
    choice = jnp.zeros(best.shape, jnp.int32)
    for number, entry in enumerate(later, start=1):
        stays = prefers.bind(best, entry)
        best, choice = jnp.where(stays, best, entry), jnp.where(stays, choice, number)

    def placed(part: jax.Array, offset: Sequence[int], gaps: Sequence[int]) -> jax.Array:
        config = []
        for axis, (start, gap) in enumerate(zip(offset, gaps, strict=True)):
            low = start - padding[axis][0]
            config.append((low, x.shape[axis] - low - (part.shape[axis] - 1) * gap - 1, gap - 1))
        return lax.pad(part, jnp.zeros((), part.dtype), config)

    if window == strides:
        return placed(_in_tiles(errors, choice, window), [0] * x.ndim, [1] * x.ndim)
    parts = [
        placed(jnp.where(choice == number, errors, 0), offset, strides)
        for number, offset in enumerate(itertools.product(*map(range, window)))
    ]
    return functools.reduce(lax.add, parts)


def _in_tiles(errors: jax.Array, choice: jax.Array, window: Sequence[int]) -> jax.Array:
    """Where the windows neither overlap nor leave gaps, each error is spread over its own."""
    sizes = list(zip(errors.shape, window, strict=True))
    tiled = [size for pair in sizes for size in pair]
    across, within = range(0, len(tiled), 2), range(1, len(tiled), 2)
    numbers = jnp.arange(math.prod(window), dtype=jnp.int32).reshape(window)
    choice, errors = (lax.broadcast_in_dim(each, tiled, across) for each in (choice, errors))
    tiles = jnp.where(choice == lax.broadcast_in_dim(numbers, tiled, within), errors, 0)
    return tiles.reshape([count * width for count, width in sizes])


POOLINGS: dict[str, Callable[..., jax.Array]] = {
    "reduce_window_sum": _window_sum,
    "reduce_window_max": _window_max,
    "select_and_scatter_add": _to_the_chosen,
}
