"""PyTorch's dtypes and type promotion, in the widths that JAX is set to."""

import functools
from typing import Literal, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxgrad._base.types import Array
from jaxgrad._models.layers import default_float

DType: TypeAlias = Literal[
    "bool",
    "uint8",
    "int8",
    "int16",
    "int32",
    "int64",
    "float16",
    "bfloat16",
    "float32",
    "float64",
    "complex64",
    "complex128",
]
Scalar: TypeAlias = bool | int | float
Operand: TypeAlias = jax.Array | Scalar
Ints: TypeAlias = tuple[int, ...]


def default_int() -> np.dtype:
    return jax.dtypes.canonicalize_dtype(int)


def dtype_named(name: str) -> np.dtype:
    """The wide dtypes are JAX's default ones, so that `jax.enable_x64` widens a whole graph."""
    if name in ("float32", "float64"):
        return default_float()
    if name in ("complex64", "complex128"):
        return jax.dtypes.canonicalize_dtype(complex)
    return default_int() if name in ("int32", "int64") else jnp.dtype(name)


def is_float(dtype: np.dtype) -> bool:
    """Real or complex."""
    return jnp.issubdtype(dtype, jnp.inexact)


def missing(dtype: np.dtype) -> Scalar:
    """What an index out of range reads. As an index it is out of range, and as a float NaN."""
    if is_float(dtype):
        return np.nan
    return False if dtype.kind == "b" else int(jnp.iinfo(dtype).min)


def cast(x: Operand, dtype: np.dtype) -> jax.Array:
    if not isinstance(x, jax.Array):
        return jnp.asarray(narrowed(np.asarray(x), dtype))
    if x.dtype == default_int() and is_float(dtype):
        # An integer that was read out of range becomes NaN, which shows in the result.
        return jnp.where(x == missing(x.dtype), np.nan, x.astype(dtype))
    if is_float(x.dtype) and dtype in (np.uint8, np.int8, np.int16):
        x = x.astype(np.int32)  # PyTorch wraps around, where XLA would stop at the bounds.
    return x.astype(dtype)


def narrowed(x: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """The extremes of 64 bits, which masks are filled with, become those of `dtype`."""
    if x.dtype == dtype:
        return x.copy()
    if x.dtype == np.float64 and is_float(dtype):
        is_extreme = np.abs(x) == np.finfo(x.dtype).max
        x = np.where(is_extreme, np.copysign(float(jnp.finfo(dtype).max), x), x)
    elif x.dtype == np.int64 and dtype == np.int32:
        wide, largest = np.iinfo(x.dtype), np.iinfo(dtype).max
        # The least int32 means `missing`, so the least int64 becomes the one above it.
        x = np.select([x == wide.max, x == wide.min], [largest, -largest], x)
        if np.any(too_large := np.abs(x) > largest):
            raise ValueError(
                f"The integer {x[too_large][0]} does not fit in 32 bits. Enable 64 bits with "
                "jax_enable_x64."
            )
    with np.errstate(over="ignore"):
        return x.astype(dtype)


def as_named(x: jax.Array, dtype: DType | None) -> jax.Array:
    return x if dtype is None else cast(x, dtype_named(dtype))


def result_type(*operands: Operand) -> np.dtype:
    """The highest kind wins. Within it, arrays outrank those with no axes, and those scalars."""
    ranked = [(_rank(each), _dtype_of(each)) for each in operands]
    highest = max(rank for rank, _ in ranked)
    return functools.reduce(jnp.promote_types, [dtype for rank, dtype in ranked if rank == highest])


def _dtype_of(x: Operand | Array) -> np.dtype:
    return jax.dtypes.canonicalize_dtype(getattr(x, "dtype", type(x)))


def _rank(x: Operand) -> tuple[int, int]:
    dtype = _dtype_of(x)
    kind = {"b": 0, "i": 1, "u": 1, "c": 3}.get(dtype.kind, 2)
    return kind, 1 + min(x.ndim, 1) if isinstance(x, jax.Array) else 0


def promoted(*operands: Operand) -> list[jax.Array]:
    """The operands in one dtype, and with as many axes as each other."""
    dtype, ndim = result_type(*operands), max(map(np.ndim, operands))
    arrays = [cast(each, dtype) for each in operands]
    # So that graphs also run where JAX is set to refuse the promotion of ranks.
    return [x if x.ndim == 0 else jax.lax.broadcast_to_rank(x, ndim) for x in arrays]


def as_floats(*operands: Operand) -> list[jax.Array]:
    # A Python float raises integers to the default float, and leaves a half as it is.
    return promoted(*operands, 0.0)[:-1]
