"""The form in which a program takes a row, and the values that it may hold."""

import dataclasses
from collections.abc import Mapping
from typing import Protocol, TypeAlias

import jax
import numpy as np

from jaxgrad._base.types import Batch, PyTree, Shape


class Constraint(Protocol):
    """A rule for values beyond being finite. It is hashable, so that a program can check it."""

    @property
    def message(self) -> str:
        """What the values must be, as a sentence."""

    def violations(self, values: Batch) -> Batch:
        """A mask of the values, or of the whole rows, that break the rule."""


@dataclasses.dataclass(frozen=True)
class Field:
    """The shape and dtype of one row of `x`, of `y` or of a model's output."""

    shape: Shape
    dtype: np.dtype
    constraint: Constraint | None = None
    holds_ids: bool = False
    """Whether the model makes integers of some of these floats."""
    allows_nan: bool = False
    """Whether NaN stands for a value that is unknown."""

    @property
    def is_integer(self) -> bool:
        return self.dtype.kind in "iub"

    def with_nan(self) -> "Field":
        """Whole numbers, such as labels, then come as floats."""
        dtype = jax.dtypes.canonicalize_dtype(float) if self.is_integer else self.dtype
        return dataclasses.replace(self, dtype=dtype, allows_nan=True)

    def conform(self, batch: PyTree) -> jax.Array:
        """A batch in this shape and dtype."""
        return batch.reshape(len(batch), *self.shape).astype(self.dtype)

    def batch(self, rows: int) -> jax.ShapeDtypeStruct:
        """An abstract batch, to trace a model with."""
        return jax.ShapeDtypeStruct((rows, *self.shape), self.dtype)


@dataclasses.dataclass(frozen=True)
class Fields:
    """One row of a model with several inputs."""

    items: tuple[tuple[str, Field], ...]
    """By name, and in the order of the names, as JAX flattens a dict."""

    @classmethod
    def of(cls, by_name: Mapping[str, Field]) -> "Fields":
        return cls(tuple((name, by_name[name]) for name in sorted(by_name)))

    @property
    def shape(self) -> dict[str, Shape]:
        return {name: field.shape for name, field in self.items}

    def conform(self, batch: PyTree) -> dict[str, jax.Array]:
        return {name: field.conform(batch[name]) for name, field in self.items}

    def batch(self, rows: int) -> dict[str, jax.ShapeDtypeStruct]:
        return {name: field.batch(rows) for name, field in self.items}


InputForm: TypeAlias = Field | Fields


def fields_of(form: InputForm) -> list[Field]:
    return [form] if isinstance(form, Field) else [field for _, field in form.items]


@dataclasses.dataclass(frozen=True)
class Ids:
    """The constraint on an input that is looked up in a table of `count` rows."""

    count: int

    @property
    def message(self) -> str:
        return f"The model looks it up in an embedding, so ids must be from 0 to {self.count - 1}."

    def violations(self, values: Batch) -> Batch:
        return (values < 0) | (values >= self.count)


class Codes(tuple[int, ...]):
    """The shape of an input of codes. Users hold it, in `input_shape`, as a plain shape."""

    _limit: int


def codes_below(limit: int, shape: Shape) -> Codes:
    codes = Codes(shape)
    codes._limit = limit
    return codes


def limit_of(codes: Codes) -> int:
    return codes._limit


def row_count(batch: PyTree) -> int:
    return len(jax.tree.leaves(batch)[0])


def any_in_row(mask: Batch) -> Batch:
    """For each row, whether any of its entries is set."""
    return mask.any(axis=tuple(range(1, mask.ndim)), keepdims=True).reshape(len(mask))
