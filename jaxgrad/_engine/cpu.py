"""Equal but quicker forms of the primitives that XLA runs slowly on a CPU.

A traced program is rewritten just before it is compiled. Gradients and `vmap` have been taken by
then, so one rule serves scoring and training alike. A program without a slow primitive is left
exactly as it is. For a new rule, add its primitive to `_CHOOSERS` at the end of this file.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from jaxgrad._base.interpreter import AnyJaxpr, bind, interpret, jaxpr_of
from jaxgrad._engine import trigonometry
from jaxgrad._engine.jaxprs import dtype_of, shape_of
from jaxgrad._engine.patches import padded, patches, patches_fit, sides_of

T = TypeVar("T")
_Rewrite = Callable[..., jax.Array]
"""A function of an equation and its operands that gives the equation's result."""

_ENTERED = ("scan", "while", "cond")
"""Their bodies are rewritten where they are."""
_INLINED = ("jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "remat2")
"""Their bodies take their place, so that a layout can be held through them."""


class _Held(NamedTuple):
    """An array of the program, held with one of its axes moved to the end."""

    array: jax.Array
    axis: int = -1
    """Counted from the end, so that it outlasts a reshape of the batch."""

    @classmethod
    def moving(cls, array: jax.Array, axis: int) -> "_Held":
        return cls(array if axis == -1 else jnp.moveaxis(array, axis, -1), axis)

    def plain(self) -> jax.Array:
        """In the program's own layout. XLA drops a move that is undone at once."""
        return self.array if self.axis == -1 else jnp.moveaxis(self.array, -1, self.axis)


def is_slow(function: AnyJaxpr) -> bool:
    """Whether a rule applies anywhere in it."""
    return any(_rule_for(eqn) or _holds_slow(eqn) for eqn in jaxpr_of(function).eqns)


def run_rewritten(function: AnyJaxpr, *operands: jax.Array) -> list[jax.Array]:
    """The function's outputs, by the rules."""
    outputs = interpret(function, list(map(_Held, operands)), _apply, _Held)
    return [each.plain() for each in outputs]


def _rule_for(eqn: core.JaxprEqn) -> _Rewrite | None:
    choose = _CHOOSERS.get(eqn.primitive.name)
    if choose is None:
        return None
    # The rules are written for floats, and divide by sizes.
    variables = (*eqn.invars, *eqn.outvars)
    if not all(jnp.issubdtype(dtype_of(v), jnp.floating) and all(shape_of(v)) for v in variables):
        return None
    return choose(eqn)


def _holds_slow(eqn: core.JaxprEqn) -> bool:
    is_known = eqn.primitive.name in _ENTERED + _INLINED
    return is_known and any(map(is_slow, core.jaxprs_in_params(eqn.params)))


def _apply(eqn: core.JaxprEqn, operands: list[_Held]) -> list[_Held]:
    name = eqn.primitive.name
    if name in _INLINED and (_holds_slow(eqn) or any(each.axis != -1 for each in operands)):
        if name == "remat2":  # Or XLA would keep what is meant to be computed again.
            operands = [_Held(lax.optimization_barrier(a), axis) for a, axis in operands]
        (inner,) = (value for value in eqn.params.values() if isinstance(value, AnyJaxpr))
        return interpret(inner, operands, _apply, _Held)
    if held := _in_held_layout(eqn, operands):
        return [held]
    results = _run(eqn, [each.plain() for each in operands])
    if _rule_for(eqn) in (_plain, _depthwise):  # These make their result with its channels last.
        channels = eqn.params["dimension_numbers"].out_spec[1]
        return [_Held.moving(results[0], channels - results[0].ndim)]
    return list(map(_Held, results))


def _run(eqn: core.JaxprEqn, operands: Sequence[jax.Array]) -> list[jax.Array]:
    if rule := _rule_for(eqn):
        return [rule(eqn, *map(jnp.asarray, operands))]
    if _holds_slow(eqn):
        eqn = eqn.replace(params={name: _rewritten(value) for name, value in eqn.params.items()})
    return bind(eqn, operands)


def _rewritten(param: object) -> object:
    """A parameter of a loop or a branch. Those that are functions are traced again."""
    if type(param) is tuple:  # The branches of a `cond`. A named tuple must keep its type.
        return tuple(map(_rewritten, param))
    if not isinstance(param, core.ClosedJaxpr) or not is_slow(param):
        return param
    return jax.make_jaxpr(lambda *operands: run_rewritten(param, *operands))(*param.in_avals)


# Keeps an image's channels last from one convolution to the next, whatever the model's layout.
# Otherwise a model with PyTorch's layout would transpose every image twice in each layer, and pool
# along the axis that the CPU's vectors run on.

_ELEMENTWISE = frozenset(
    "abs add add_any and convert_element_type cos div eq erf erfc exp expm1 ge gt integer_pow le "
    "log log1p logistic lt max min mul ne neg not one_minus_square or rsqrt select_n sign sin sqrt "
    "square stop_gradient sub tanh".split()
)
_POOL = "window_dimensions", "window_strides", "padding", "base_dilation", "window_dilation"
_BY_AXIS = {
    "slice": ("start_indices", "limit_indices", "strides"),
    "pad": ("padding_config",),
    "reduce_window_sum": _POOL,
    "reduce_window_max": _POOL,
    "select_and_scatter_add": _POOL,
}
"""Primitives that treat each axis alone, and their parameters with an entry for each."""
_RESHAPES = ("reshape", "squeeze", "broadcast_in_dim", "reduce_sum")
"""These are reshapes if their result is as large as their operand."""


def _in_held_layout(eqn: core.JaxprEqn, operands: Sequence[_Held]) -> _Held | None:
    """The equation's result in the layout of an operand, if it can be computed in that."""
    name = eqn.primitive.name
    axis = next((each.axis for each in operands if each.axis != -1), None)
    if axis is None:
        return None
    if name in _RESHAPES:
        before, after = shape_of(eqn.invars[0]), shape_of(eqn.outvars[0])
        is_of_batch = before[axis:] == after[axis:] and math.prod(before) == math.prod(after)
        if not is_of_batch or (eqn.params.get("dimensions") and name == "reshape"):
            return None
        return _Held(operands[0].array.reshape(_last(after, axis)), axis)
    if name not in _ELEMENTWISE and name not in _BY_AXIS:
        return None

    def arranged(each: _Held) -> jax.Array:
        is_ready = each.axis == axis or jnp.ndim(each.array) == 0
        return each.array if is_ready else _Held.moving(each.plain(), axis).array

    names = [each for each in _BY_AXIS.get(name, ()) if eqn.params.get(each)]
    params = eqn.params | {each: _last(eqn.params[each], axis) for each in names}
    (result,) = _run(eqn.replace(params=params), list(map(arranged, operands)))
    return _Held(result, axis)


def _last(values: Sequence[T], axis: int) -> tuple[T, ...]:
    return (*values[:axis], *values[axis + 1 :], values[axis])


# Matrix products in the form that XLA has quick code for: with a left side that is not transposed.
#
# That serves batches of small products, as in attention and in each row's own gradient, and the
# gradient of a dense layer's weights, which sums over the rows of a batch.

_FEWEST_TERMS = 128
_NARROW = range(2, 129)
"""A sum over rows gains only if it has that many terms, and its narrower side is this wide."""
_IS_SLOW_OVER_ROWS = jax.__version_info__ < (0, 11)
"""JAX 0.12 has quick code of its own for such a sum."""


def _for_product(eqn: core.JaxprEqn) -> _Rewrite | None:
    if dtype_of(eqn.invars[0]) != np.float32 or eqn.params.get("out_sharding") is not None:
        return None
    (summed, _), (batch, _) = eqn.params["dimension_numbers"]
    shape = shape_of(eqn.invars[0])
    batches, terms = (math.prod(shape[axis] for axis in axes) for axes in (batch, summed))
    sides = [math.prod(shape_of(each)) // (batches * terms) for each in eqn.invars]
    if batches > 1:  # An outer product, or a vector on the left, has no transposition to undo.
        return _upright if terms > 1 and sides[0] > 1 else None
    is_over_rows = all(0 in axes for axes in eqn.params["dimension_numbers"][0]) and not batch
    gains = _IS_SLOW_OVER_ROWS and terms >= _FEWEST_TERMS and min(sides) in _NARROW
    return _over_rows if is_over_rows and gains else None


def _upright(eqn: core.JaxprEqn, left: jax.Array, right: jax.Array) -> jax.Array:
    """As (batch, m, terms) times (batch, terms, n)."""
    summed, batch = eqn.params["dimension_numbers"]
    left = _merged(left, batch[0], _others(left, *batch[0], *summed[0]), summed[0])
    right = _merged(right, batch[1], summed[1], _others(right, *batch[1], *summed[1]))
    params = eqn.params | {"dimension_numbers": (((2,), (1,)), ((0,), (0,)))}
    product = eqn.primitive.bind(_as_it_is(left), right, **params)
    return product.reshape(shape_of(eqn.outvars[0]))


def _over_rows(eqn: core.JaxprEqn, left: jax.Array, right: jax.Array) -> jax.Array:
    """A^T B, or (B^T A)^T if B is the smaller matrix to transpose."""
    summed, _ = eqn.params["dimension_numbers"]
    a, b = (_merged(x, k, _others(x, *k)) for x, k in zip((left, right), summed, strict=True))
    params = eqn.params | {"dimension_numbers": (((1,), (0,)), ((), ()))}
    if a.size < b.size:
        product = _as_it_is(eqn.primitive.bind(_as_it_is(a.T), b, **params))
    else:
        product = _as_it_is(eqn.primitive.bind(_as_it_is(b.T), a, **params)).T
    return product.reshape(shape_of(eqn.outvars[0]))


def _as_it_is(array: jax.Array) -> jax.Array:
    """Without a barrier, XLA would fold a transposition back into the product."""
    return lax.optimization_barrier(array)


def _others(array: jax.Array, *axes: int) -> list[int]:
    return [axis for axis in range(array.ndim) if axis not in axes]


def _merged(array: jax.Array, *groups: Sequence[int]) -> jax.Array:
    """With one axis for each group of its axes."""
    shape = [math.prod(array.shape[axis] for axis in group) for group in groups]
    return lax.transpose(array, [axis for group in groups for axis in group]).reshape(shape)


# Sums over the steps of a sequence, as in each row's gradient for a recurrent layer's bias.

_WINDOW = 32
"""XLA adds up so many entries at a time, and first copies an axis to a multiple of that."""
_FEWEST_ENTRIES = 2**16


def _for_sum(eqn: core.JaxprEqn) -> _Rewrite | None:
    shape, axes = shape_of(eqn.invars[0]), eqn.params["axes"]
    if len(shape) < 3 or len(axes) != 1 or axes[0] == len(shape) - 1:
        return None
    is_padded = _WINDOW < shape[axes[0]] < 2 * _WINDOW  # A longer axis gains nothing.
    return _in_two_parts if is_padded and math.prod(shape) >= _FEWEST_ENTRIES else None


def _in_two_parts(eqn: core.JaxprEqn, x: jax.Array) -> jax.Array:
    parts = jnp.split(x, [_WINDOW], eqn.params["axes"][0])
    return lax.add(*(bind(eqn, [part])[0] for part in parts))


# Convolutions in the forms that a CPU runs quickly, inside a loop as well as outside.

_PATCH_BYTES = 2**21
"""The patches that are made at a time. They should still be in cache when they are multiplied."""
_LONG_SUM = 256
"""From this many places on, each row's product is best taken by itself."""
_LARGEST_DEPTHWISE = 49
"""Each entry of such a kernel takes a slice."""


def _for_convolution(eqn: core.JaxprEqn) -> _Rewrite:
    entries, places = map(math.prod, sides_of(eqn))
    # A filter that is larger than the result, or groups of the batch, mark a kernel's gradient.
    if entries > places or eqn.params["batch_group_count"] > 1:
        return _by_patches if patches_fit(eqn) else _plain
    depth = shape_of(eqn.invars[1])[eqn.params["dimension_numbers"].rhs_spec[1]]
    is_depthwise = depth == 1 and eqn.params["feature_group_count"] > 1
    return _depthwise if is_depthwise and entries <= _LARGEST_DEPTHWISE else _plain


def _plain(eqn: core.JaxprEqn, image: jax.Array, kernel: jax.Array) -> jax.Array:
    """XLA has quick code for one layout. It changes to that by itself, but not inside a loop."""
    last, spatial = image.ndim - 1, range(1, image.ndim - 1)
    layout = 0, last, *spatial
    numbers = lax.ConvDimensionNumbers(layout, (last, last - 1, *range(last - 1)), layout)
    params = eqn.params | {"dimension_numbers": numbers}
    return _as_asked(eqn, eqn.primitive.bind(*_channels_last(eqn, image, kernel), **params))


def _depthwise(eqn: core.JaxprEqn, image: jax.Array, kernel: jax.Array) -> jax.Array:
    """XLA takes one channel at a time. Shifted copies of the image take them all at once."""
    image, kernel = _channels_last(eqn, image, kernel)
    dtype, strides = dtype_of(eqn.outvars[0]), (1, *eqn.params["window_strides"], 1)
    wide = jnp.promote_types(dtype, jnp.float32)
    # A channel may have several filters, and each gets a copy of it.
    image = jnp.repeat(padded(eqn, image), kernel.shape[-1] // image.shape[-1], axis=-1)
    gaps, sides = np.array([1, *eqn.params["rhs_dilation"], 1]), (1, *kernel.shape[:-2], 1)
    reach = image.shape - gaps * np.subtract(sides, 1)
    parts = []
    for entry in np.ndindex(sides):
        shifted = lax.slice(image, gaps * entry, gaps * entry + reach, strides).astype(wide)
        parts.append(shifted * jnp.broadcast_to(kernel[entry[1:-1]][0], shifted.shape).astype(wide))
    return _as_asked(eqn, functools.reduce(lax.add, parts).astype(dtype))


def _by_patches(eqn: core.JaxprEqn, image: jax.Array, errors: jax.Array) -> jax.Array:
    """A kernel's gradient, whose filter is as large as an image. It takes a few rows at a time."""
    params, (image_axes, error_axes, result_axes) = eqn.params, eqn.params["dimension_numbers"]
    channels, features, *kernel = (shape_of(eqn.outvars[0])[axis] for axis in result_axes)
    # A grouped layer gives groups of the batch, and `vmap` gives groups of what is summed over.
    groups, mapped = params["batch_group_count"], params["feature_group_count"]
    image = lax.transpose(image, (*image_axes[1:], image_axes[0]))
    errors = lax.transpose(errors, (*error_axes[1:], error_axes[0]))
    rows, places, dtype = len(errors), math.prod(errors.shape[1:-1]), dtype_of(eqn.outvars[0])
    row_bytes = mapped * places * math.prod(kernel) * image.shape[-1] * image.dtype.itemsize
    together = _largest_divisor(rows, _PATCH_BYTES // row_bytes)
    apart = together if places >= _LONG_SUM else 1

    # Each turn takes rows from all over the batch, so a batch on several devices stays there.
    image = image.reshape(mapped * together, -1, *image.shape[1:])
    errors = errors.reshape(together, -1, *errors.shape[1:])

    def product(turn: int | jax.Array) -> jax.Array:
        some, their_errors = (lax.dynamic_index_in_dim(a, turn, 1, False) for a in (image, errors))
        windows = patches(eqn, some).reshape(mapped, apart, -1, math.prod(kernel), groups, channels)
        their_errors = their_errors.reshape(*windows.shape[1:3], mapped, groups, -1)
        wide = jnp.promote_types(dtype, jnp.float32)
        # a: rows kept apart, t: their places, m: mapped, g: groups, f: features, k: the kernel's
        # places, c: channels.
        formula = "atmgf,matkgc->amgfkc"
        return jnp.einsum(formula, their_errors, windows, preferred_element_type=wide)

    if together == rows:
        sums = product(0)
    else:
        zeros = jnp.zeros_like(jax.eval_shape(product, 0))
        sums = lax.fori_loop(0, rows // together, lambda turn, sums: sums + product(turn), zeros)
    total = sums.sum(axis=0).astype(dtype).reshape(features, *kernel, channels)
    return _in_order(total, (result_axes[1], *result_axes[2:], result_axes[0]))


def _largest_divisor(number: int, most: int) -> int:
    return max((each for each in range(1, min(number, most) + 1) if number % each == 0), default=1)


def _channels_last(
    eqn: core.JaxprEqn, image: jax.Array, kernel: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """With shapes (batch, *sides, in) and (*sides, in, out)."""
    image_axes, filter_axes, _ = eqn.params["dimension_numbers"]
    return (
        lax.transpose(image, (image_axes[0], *image_axes[2:], image_axes[1])),
        lax.transpose(kernel, (*filter_axes[2:], filter_axes[1], filter_axes[0])),
    )


def _as_asked(eqn: core.JaxprEqn, result: jax.Array) -> jax.Array:
    """From channels last to the equation's own layout."""
    batch, features, *sides = eqn.params["dimension_numbers"].out_spec
    return _in_order(result, (batch, *sides, features))


def _in_order(array: jax.Array, axes: Sequence[int]) -> jax.Array:
    """Moves each axis to the place that `axes` gives for it."""
    return lax.transpose(array, [axes.index(axis) for axis in range(array.ndim)])


# Pooling by strided slices. Its gradient is then many times as quick as XLA's own.

_LARGEST_WINDOW = 27
"""Each entry of the window takes a slice."""


def _for_pooling(eqn: core.JaxprEqn) -> _Rewrite | None:
    gaps = (*eqn.params.get("base_dilation", ()), *eqn.params.get("window_dilation", ()))
    if set(gaps) - {1} or math.prod(eqn.params["window_dimensions"]) > _LARGEST_WINDOW:
        return None
    return _POOLINGS[eqn.primitive.name]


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
    # Otherwise each offset in the window sends back the errors that chose it, and those add up.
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


_POOLINGS: dict[str, _Rewrite] = {
    "reduce_window_sum": _window_sum,
    "reduce_window_max": _window_max,
    "select_and_scatter_add": _to_the_chosen,
}


# Functions of angles, which sine networks and Fourier features spend most of their time in.

_FEWEST_ANGLES = 256
"""With fewer, the longer formula would add more to compiling than it could save."""
_ANGLES = {"sin": trigonometry.sin, "cos": trigonometry.cos, "atan": trigonometry.atan}


def _for_angles(eqn: core.JaxprEqn) -> _Rewrite | None:
    (result,) = eqn.outvars
    if dtype_of(result) != np.float32 or math.prod(shape_of(result)) < _FEWEST_ANGLES:
        return None
    return lambda eqn, x: _ANGLES[eqn.primitive.name](x)


_CHOOSERS: dict[str, Callable[[core.JaxprEqn], _Rewrite | None]] = {
    "dot_general": _for_product,
    "reduce_sum": _for_sum,
    "conv_general_dilated": _for_convolution,
    **dict.fromkeys(_POOLINGS, _for_pooling),
    **dict.fromkeys(_ANGLES, _for_angles),
}
"""Each gives the rewrite that suits an equation's shapes, or None to leave it to XLA."""
