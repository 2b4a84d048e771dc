"""Recurrent layers, as one scan for each layer and direction."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.nn import sigmoid

from jaxgrad._models.operations import randomness
from jaxgrad._models.operations.products import linear
from jaxgrad._models.operations.table import operation

_Arrays = tuple[jax.Array, ...]


class _CellWeights(NamedTuple):
    input: jax.Array
    hidden: jax.Array
    input_bias: jax.Array | None = None
    hidden_bias: jax.Array | None = None
    projection: jax.Array | None = None


_Cell = Callable[[_CellWeights, jax.Array, _Arrays], _Arrays]
"""From the projected input and the state to the next state, whose first array is the output."""


def _lstm(weights: _CellWeights, x: jax.Array, state: _Arrays) -> _Arrays:
    h, c = state
    i, f, g, o = jnp.split(x + linear(h, weights.hidden), 4, axis=-1)
    c = sigmoid(f) * c + sigmoid(i) * jnp.tanh(g)
    h = sigmoid(o) * jnp.tanh(c)
    return h if weights.projection is None else linear(h, weights.projection), c


def _gru(weights: _CellWeights, x: jax.Array, state: _Arrays) -> _Arrays:
    (h,) = state
    x_r, x_z, x_n = jnp.split(x, 3, axis=-1)
    h_r, h_z, h_n = jnp.split(linear(h, weights.hidden, weights.hidden_bias), 3, axis=-1)
    new = jnp.tanh(x_n + sigmoid(x_r + h_r) * h_n)
    return (new + sigmoid(x_z + h_z) * (h - new),)


def _simple(activation: Callable[[jax.Array], jax.Array]) -> _Cell:
    return lambda weights, x, state: (activation(x + linear(state[0], weights.hidden)),)


def _scan(
    cell: _Cell, weights: _CellWeights, xs: jax.Array, start: _Arrays, reverse: bool
) -> tuple[_Arrays, jax.Array]:
    # All that does not need the state is done for every step at once.
    xs = linear(xs, weights.input, weights.input_bias)
    if weights.hidden_bias is not None and cell is not _gru:
        xs += weights.hidden_bias[None, None]

    def step(state: _Arrays, x: jax.Array) -> tuple[_Arrays, jax.Array]:
        state = cell(weights, x, state)
        return state, state[0]

    return jax.lax.scan(step, start, xs, reverse=reverse)


def _grouped(params: _Arrays, count: int, has_biases: bool) -> list[_CellWeights]:
    """The weights of each layer and direction, from PyTorch's flat list."""
    names = _CellWeights._fields if has_biases else ("input", "hidden", "projection")
    size, rest = divmod(len(params), count)
    if rest or size not in (len(names) - 1, len(names)):
        raise ValueError(f"{len(params)} weights are not those of {count} layers and directions.")
    groups = [params[start : start + size] for start in range(0, len(params), size)]
    return [_CellWeights(**dict(zip(names, group, strict=False))) for group in groups]


def _stack_of(cell: _Cell) -> Callable[..., _Arrays]:
    def apply(
        input: jax.Array,
        hx: jax.Array | _Arrays,
        params: _Arrays,
        has_biases: bool,
        num_layers: int,
        dropout: float,
        train: bool,
        bidirectional: bool,
        batch_first: bool,
        *,
        dropout_rng: jax.Array | None,
    ) -> _Arrays:
        directions, starts = 1 + bidirectional, hx if isinstance(hx, tuple) else (hx,)
        weights = _grouped(params, num_layers * directions, has_biases)
        xs = input.swapaxes(0, 1) if batch_first else input
        finals = []
        for layer in range(num_layers):
            if layer and dropout_rng is not None:
                key = jax.random.fold_in(dropout_rng, layer)
                xs = randomness.dropout(xs, dropout, train, dropout_rng=key)
            outputs = []
            for direction in range(directions):
                place = layer * directions + direction
                start = tuple(each[place] for each in starts)
                final, output = _scan(cell, weights[place], xs, start, reverse=direction == 1)
                finals.append(final)
                outputs.append(output)
            xs = jnp.concatenate(outputs, axis=-1)
        return xs.swapaxes(0, 1) if batch_first else xs, *map(jnp.stack, zip(*finals, strict=True))

    return apply


operation("lstm")(_stack_of(_lstm))
operation("gru")(_stack_of(_gru))
operation("rnn_tanh")(_stack_of(_simple(jnp.tanh)))
operation("rnn_relu")(_stack_of(_simple(jax.nn.relu)))
