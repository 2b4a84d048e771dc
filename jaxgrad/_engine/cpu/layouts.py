"""Keeps an image's channels last from one convolution to the next, whatever the model's layout.

Otherwise a model with PyTorch's layout would transpose every image twice in each layer, and pool
along the axis that the CPU's vectors run on.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax.extend import core

from jaxgrad._engine.dataflow import shape_of

T = TypeVar("T")

_ELEMENTWISE = frozenset(
    "abs add add_any and convert_element_type div eq erf erfc exp expm1 ge gt integer_pow le log "
    "log1p logistic lt max min mul ne neg not one_minus_square or rsqrt select_n sign sqrt square "
    "stop_gradient sub tanh".split()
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


class Held(NamedTuple):
    """An array of the program, held with one of its axes moved to the end."""

    array: jax.Array
    axis: int = -1
    """Counted from the end, so that it outlasts a reshape of the batch."""

    @classmethod
    def moving(cls, array: jax.Array, axis: int) -> "Held":
        return cls(array if axis == -1 else jnp.moveaxis(array, axis, -1), axis)

    def plain(self) -> jax.Array:
        """In the program's own layout. XLA drops a move that is undone at once."""
        return self.array if self.axis == -1 else jnp.moveaxis(self.array, -1, self.axis)


def follow(
    eqn: core.JaxprEqn,
    operands: Sequence[Held],
    run: Callable[[core.JaxprEqn, list[jax.Array]], list[jax.Array]],
) -> Held | None:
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
        return Held(operands[0].array.reshape(_last(after, axis)), axis)
    if name not in _ELEMENTWISE and name not in _BY_AXIS:
        return None

    def arranged(each: Held) -> jax.Array:
        is_ready = each.axis == axis or jnp.ndim(each.array) == 0
        return each.array if is_ready else Held.moving(each.plain(), axis).array

    names = [each for each in _BY_AXIS.get(name, ()) if eqn.params.get(each)]
    params = eqn.params | {each: _last(eqn.params[each], axis) for each in names}
    (result,) = run(eqn.replace(params=params), list(map(arranged, operands)))
    return Held(result, axis)


def _last(values: Sequence[T], axis: int) -> tuple[T, ...]:
    return (*values[:axis], *values[axis + 1 :], values[axis])
