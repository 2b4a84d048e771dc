"""What both libraries are given in a check, and what they give back."""

from typing import NamedTuple, TypeAlias

import numpy as np

Values: TypeAlias = dict[str, np.ndarray]
"""Float64 arrays in jaxgrad's layout, by their paths in the jaxgrad model."""


class Trial(NamedTuple):
    values: Values
    x: np.ndarray
    training: bool
    nudge: float = 0.0
    """The relative size of noise on each layer's input, which stands in for other rounding."""


class Outcome(NamedTuple):
    outputs: np.ndarray
    gradients: Values
    """Of the outputs' sum, weighted by `output_weights`."""
    state: Values
    """The trial's values after the call, which holds the new running statistics."""


def output_weights(rows: int, size: int) -> np.ndarray:
    """Irregular, since a plain sum has no gradient through a softmax or a norm.

    They fall as the rows of a trial grow, so that every row counts.
    """
    return (
        np.random.default_rng(1).normal(size=(rows, size)) * np.geomspace(1e2, 1e-3, rows)[:, None]
    )
