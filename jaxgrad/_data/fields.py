"""The form in which a program takes a row, and the values that it may hold."""

import dataclasses
from typing import Protocol

import jax
import numpy as np

from jaxgrad._types import Batch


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

    shape: tuple[int, ...]
    dtype: np.dtype
    constraint: Constraint | None = None
    holds_ids: bool = False
    """Whether the model makes integers of some of these floats."""

    def conform(self, batch: jax.Array) -> jax.Array:
        return batch.reshape(len(batch), *self.shape).astype(self.dtype)


def any_in_row(mask: Batch) -> Batch:
    """For each row, whether any of its entries is set."""
    return mask.any(axis=tuple(range(1, mask.ndim)), keepdims=True).reshape(len(mask))
