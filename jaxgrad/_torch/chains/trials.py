"""What both libraries are given in a check."""

import math
from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

import numpy as np

from jaxgrad._types import Shape

ROWS = 12
_NUDGE = 1e-13
"""A relative change hundreds of times float64's rounding, and far too small to hide a fault."""

Values: TypeAlias = dict[str, np.ndarray]
"""Float64 arrays in jaxgrad's layout, by their paths in the jaxgrad model."""


class ChainTrial(NamedTuple):
    values: Values
    x: np.ndarray
    training: bool
    nudge: float = 0.0
    """The relative size of noise on each layer's input, which stands in for other rounding."""


def output_weights(rows: int, size: int) -> np.ndarray:
    """Irregular, since a plain sum has no gradient through a softmax or a norm.

    They fall as the rows of a trial grow, so that every row counts.
    """
    normal = np.random.default_rng(1).normal(size=(rows, size))
    return normal * np.geomspace(1e2, 1e-3, rows)[:, None]


def of_model(own: Values, row: Shape, *, training: bool) -> Iterator[tuple[ChainTrial, bool]]:
    """Each trial of a model with the weights `own`, and whether the trial's weights are random."""
    x = random_rows(row, 1e-2, 1e4)  # Wide, to reach any clipping.
    yield ChainTrial(own, x, training=False), False
    signed = _random_like(own)
    yield ChainTrial(signed, x, training=False), True
    # Signed weights can still kill every unit of a narrow layer, and positive ones cannot.
    positive = {path: np.abs(array) / _growth(path, array) for path, array in signed.items()}
    yield ChainTrial(positive, x, training=False), True
    if training:
        yield ChainTrial(signed, random_rows(row, 0.5, 5), training=True), True


def random_rows(shape: Shape, smallest: float, largest: float) -> np.ndarray:
    """Rows of growing scale. float32 holds them exactly, in case a model casts its input."""
    normal = np.random.default_rng(0).normal(size=(ROWS, math.prod(shape)))
    x = normal * np.geomspace(smallest, largest, ROWS)[:, None]
    return x.astype(np.float32).astype(np.float64).reshape(ROWS, *shape)


def _random_like(values: Values) -> Values:
    """Weights that keep a signal at about its size."""
    generator, drawn = np.random.default_rng(2), {}
    for path, array in values.items():
        if path.endswith(".kernel"):
            drawn[path] = generator.normal(0, math.sqrt(2 / len(array)), array.shape)
        elif path.endswith((".scale", ".var")):
            drawn[path] = generator.uniform(0.5, 1.5, array.shape)
        else:
            drawn[path] = generator.normal(0, 0.3, array.shape)
    return drawn


def _growth(path: str, array: np.ndarray) -> float:
    """How much more a signal grows once the signs no longer cancel."""
    return math.sqrt(len(array)) if path.endswith(".kernel") else 1.0


def nudged(trial: ChainTrial) -> ChainTrial:
    generator = np.random.default_rng(3)

    def nudge(array: np.ndarray) -> np.ndarray:
        return array * generator.normal(1, _NUDGE, array.shape)

    values = {path: nudge(array) for path, array in trial.values.items()}
    return ChainTrial(values, nudge(trial.x), trial.training, _NUDGE)
