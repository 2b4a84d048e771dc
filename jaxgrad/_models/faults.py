"""Finds the rows for which a program's integers or booleans are not PyTorch's.

PyTorch raises for an index out of range, and its integers have 64 bits. A float shows such a fault
by itself, as NaN, but an integer or a boolean cannot. So the operation is repeated in floats, and
the row's output is made NaN.
"""

from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxgrad._data.fields import any_in_row
from jaxgrad._models.operations import OPERATIONS
from jaxgrad._models.operations.dtypes import is_float, missing
from jaxgrad._models.operations.table import Value

_READS = frozenset("index _unsafe_index index_select gather take_along_dim".split())
_GROWING = frozenset("add sub rsub mul pow sum prod cumsum cumprod _to_copy".split())
_SHIFTS = frozenset(["bitwise_left_shift", "__lshift__"])
_BEYOND_ROUNDING = 2.0**16
"""float32 rounds an int32 by at most 64, and an overflow changes it by far more."""


def fault_in(op: str, arguments: Mapping, result: Value) -> jax.Array | None:
    """A mask of the wrong elements of `result`, or None if there can be none."""
    if not isinstance(result, jax.Array) or is_float(result.dtype) or result.ndim == 0:
        return None
    if op in _READS:
        zeros = jnp.zeros(arguments["input"].shape, np.float32)
        return jnp.isnan(OPERATIONS[op]({**arguments, "input": zeros}))  # type: ignore[arg-type]
    if op == "one_hot":
        return result < 0
    if result.dtype != np.int32 or op not in _GROWING | _SHIFTS:
        return None
    wide: dict = {name: _as_float(value) for name, value in arguments.items() if name != "dtype"}
    if op in _SHIFTS:
        exact = wide["input"] * 2.0 ** wide["other"]
    else:
        exact = jnp.asarray(OPERATIONS[op](wide))
    # PyTorch's own cast of an infinity is arbitrary, so a model that makes one masks it out.
    return jnp.isfinite(exact) & (jnp.abs(exact - result.astype(np.float32)) > _BEYOND_ROUNDING)


def marked(output: jax.Array, faults: Sequence[jax.Array]) -> jax.Array:
    """`output`, with `missing` in the rows at fault. A fault that has no rows spoils them all."""
    if not faults or output.ndim == 0:
        return output
    rows = jnp.zeros(len(output), bool)
    for fault in faults:
        rows |= any_in_row(fault) if len(fault) == len(output) else fault.any()
    rows = rows.reshape(len(output), *[1] * (output.ndim - 1))
    if not is_float(output.dtype):
        return jnp.where(rows, missing(output.dtype), output)
    return output * jnp.where(rows, np.nan, 1).astype(output.dtype)  # Its gradient is NaN too.


def _as_float(value: object) -> object:
    return value.astype(np.float32) if isinstance(value, jax.Array) else value
