"""Dense layers, convolutions, attention and recurrent layers.

Each weight goes into its primitive as it is, so that the reader of gradients can factor it.
"""

import functools
import math
from collections.abc import Callable
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core
from jax.nn import sigmoid

from jaxgrad._aten.ops import creation
from jaxgrad._aten.ops.dtypes import Ints
from jaxgrad._aten.ops.pointwise import add, times
from jaxgrad._aten.ops.reductions import safe_softmax
from jaxgrad._aten.ops.table import operation


@operation("linear")
def linear(input: jax.Array, weight: jax.Array, bias: jax.Array | None = None) -> jax.Array:
    contracted = (input.ndim - 1,), (weight.ndim - 1,)
    y = lax.dot_general(input, weight, (contracted, ((), ())))
    return y if bias is None else add(y, bias)


@operation("bilinear")
def bilinear(
    input1: jax.Array, input2: jax.Array, weight: jax.Array, bias: jax.Array | None = None
) -> jax.Array:
    last = input1.ndim - 1
    halfway = lax.dot_general(input2, weight, (((last,), (2,)), ((), ())))
    y = (halfway * input1[..., None, :]).sum(-1)
    return y if bias is None else add(y, bias)


@operation("matmul")
def matmul(input: jax.Array, other: jax.Array) -> jax.Array:
    return jnp.matmul(input, other)


@operation("kron")
def kron(input: jax.Array, other: jax.Array) -> jax.Array:
    return jnp.kron(input, other)


@operation("mm", "bmm")
def mm(input: jax.Array, mat2: jax.Array) -> jax.Array:
    return jnp.matmul(input, mat2)


@operation("addmm")
def addmm(
    input: jax.Array, mat1: jax.Array, mat2: jax.Array, beta: float = 1, alpha: float = 1
) -> jax.Array:
    product = times(alpha, mat1 @ mat2)
    # With a beta of 0, PyTorch ignores `input`, even if it holds NaN.
    return product if beta == 0 else add(product, input, beta)


def per_axis(values: int | Ints, count: int) -> Ints:
    """PyTorch lets one number stand for all the spatial axes."""
    values = values if isinstance(values, tuple) else (values,)
    if len(values) not in (1, count):
        raise ValueError(f"{values} is not a number for each of {count} axes.")
    return values * count if len(values) == 1 else values


@operation("conv1d", "conv2d", "conv3d", "convolution")
def convolution(
    input: jax.Array,
    weight: jax.Array,
    bias: jax.Array | None = None,
    stride: Ints = (1,),
    padding: Ints | Literal["valid", "same"] = (0,),
    dilation: Ints = (1,),
    transposed: bool = False,
    output_padding: Ints = (0,),
    groups: int = 1,
) -> jax.Array:
    is_batched, count = input.ndim == weight.ndim, weight.ndim - 2
    x = input if is_batched else input[None]
    stride, dilation = per_axis(stride, count), per_axis(dilation, count)
    reach = [gap * (size - 1) for gap, size in zip(dilation, weight.shape[2:], strict=True)]
    if padding == "same":
        # Of an odd amount, PyTorch puts the extra element at the end.
        pairs = [(each // 2, each - each // 2) for each in reach]
    else:
        pairs = [(each, each) for each in per_axis(0 if padding == "valid" else padding, count)]
    if transposed:
        extra = per_axis(output_padding, count)
        # `output_padding` is at the end, which is the start while `_transposed` has it flipped.
        pairs = [(r - p + e, r - p) for r, (p, _), e in zip(reach, pairs, extra, strict=True)]
        y = _transposed(x, weight, stride, pairs, dilation, groups)
    else:
        y = lax.conv_general_dilated(
            x, weight, stride, pairs, rhs_dilation=dilation, feature_group_count=groups
        )
    if bias is not None:
        y += lax.broadcast_in_dim(bias, y.shape, (1,))
    return y if is_batched else y[0]


def _transposed(
    x: jax.Array,
    weight: jax.Array,
    stride: Ints,
    padding: list[tuple[int, int]],
    dilation: Ints,
    groups: int,
) -> jax.Array:
    """It flips the input and the output, which comes to the same as flipping the kernel."""
    spatial = tuple(range(2, x.ndim))
    if groups > 1:
        # PyTorch stacks the groups along the kernel's inputs, and XLA along its outputs.
        by_group = weight.reshape(groups, -1, *weight.shape[1:]).swapaxes(0, 1)
        weight = by_group.reshape(len(by_group), -1, *weight.shape[2:])
    layout = lax.ConvDimensionNumbers((0, 1, *spatial), (1, 0, *spatial), (0, 1, *spatial))
    ones = (1,) * len(spatial)
    y = lax.conv_general_dilated(
        jnp.flip(x, spatial), weight, ones, padding, stride, dilation, layout, groups
    )
    return jnp.flip(y, spatial)


@operation("conv_transpose1d", "conv_transpose2d", "conv_transpose3d")
def conv_transpose(
    input: jax.Array,
    weight: jax.Array,
    bias: jax.Array | None = None,
    stride: Ints = (1,),
    padding: Ints = (0,),
    output_padding: Ints = (0,),
    groups: int = 1,
    dilation: Ints = (1,),
) -> jax.Array:
    return convolution(input, weight, bias, stride, padding, dilation, True, output_padding, groups)


@operation("scaled_dot_product_attention")
def attention(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    attn_mask: jax.Array | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    *,
    dropout_rng: jax.Array | None,
) -> jax.Array:
    if enable_gqa:
        # Several heads of queries share each head of keys and values.
        key, value = (jnp.repeat(x, query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    scale = 1 / math.sqrt(query.shape[-1]) if scale is None else scale
    scores = times(scale, query) @ key.mT
    if is_causal:
        scores = jnp.where(jnp.tril(jnp.ones(scores.shape[-2:], bool)), scores, -jnp.inf)
    if attn_mask is None:  # Only a given mask can hide every key from a query.
        weights = jax.nn.softmax(scores)
    elif attn_mask.dtype == bool:
        weights = safe_softmax(jnp.where(attn_mask, scores, -jnp.inf), -1)
    else:
        weights = safe_softmax(add(scores, attn_mask.astype(scores.dtype)), -1)
    return creation.dropout(weights, dropout_p, dropout_rng=dropout_rng) @ value


# Recurrent layers, as one scan for each layer and direction.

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
    h, c = _gated(x + linear(h, weights.hidden, weights.hidden_bias), c)
    return h if weights.projection is None else linear(h, weights.projection), c


def _is_activation(primitive: core.Primitive, *_: object, **__: object) -> bool:
    return primitive in (lax.logistic_p, lax.tanh_p)


# Each step would also store every activation's slope, which is quicker to work out again.
@functools.partial(jax.checkpoint, policy=_is_activation, prevent_cse=False)
def _gated(gates: jax.Array, c: jax.Array) -> _Arrays:
    i, f, g, o = jnp.split(gates, 4, axis=-1)
    c = sigmoid(f) * c + sigmoid(i) * jnp.tanh(g)
    return sigmoid(o) * jnp.tanh(c), c


def _gru(weights: _CellWeights, x: jax.Array, state: _Arrays) -> _Arrays:
    (h,) = state
    x_r, x_z, x_n = jnp.split(x, 3, axis=-1)
    h_r, h_z, h_n = jnp.split(linear(h, weights.hidden, weights.hidden_bias), 3, axis=-1)
    new = jnp.tanh(x_n + sigmoid(x_r + h_r) * h_n)
    return (new + sigmoid(x_z + h_z) * (h - new),)


def _simple(activation: Callable[[jax.Array], jax.Array]) -> _Cell:
    def cell(weights: _CellWeights, x: jax.Array, state: _Arrays) -> _Arrays:
        return (activation(x + linear(state[0], weights.hidden, weights.hidden_bias)),)

    return cell


def _scan(
    cell: _Cell, weights: _CellWeights, xs: jax.Array, start: _Arrays, reverse: bool
) -> tuple[_Arrays, jax.Array]:
    # In the step, a bias and its gradient cost no pass over the whole sequence. A GRU's two
    # cannot be joined, since its reset gate multiplies the hidden one.
    if weights.input_bias is not None and weights.hidden_bias is not None and cell is not _gru:
        joined = weights.input_bias + weights.hidden_bias
        weights = weights._replace(input_bias=None, hidden_bias=joined)
    xs = linear(xs, weights.input, weights.input_bias)

    def step(state: _Arrays, x: jax.Array) -> tuple[_Arrays, jax.Array]:
        state = cell(weights, x, state)
        return state, state[0]

    return jax.lax.scan(step, start, xs, reverse=reverse)


def _grouped(params: _Arrays, count: int, has_biases: bool) -> list[_CellWeights]:
    """The weights of each layer and direction, from PyTorch's flat list."""
    names = _CellWeights._fields if has_biases else ("input", "hidden", "projection")
    size, rest = divmod(len(params), count)
    # The last name, the projection, is optional.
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
        directions = 2 if bidirectional else 1
        starts = hx if isinstance(hx, tuple) else (hx,)
        weights = _grouped(params, num_layers * directions, has_biases)
        xs = input.swapaxes(0, 1) if batch_first else input
        finals = []
        for layer in range(num_layers):
            # Dropout lies between layers, so neither the input nor the output has any.
            if layer and dropout_rng is not None:
                key = jax.random.fold_in(dropout_rng, layer)
                xs = creation.dropout(xs, dropout, train, dropout_rng=key)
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
