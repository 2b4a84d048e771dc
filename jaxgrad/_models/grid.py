"""A multiresolution hash grid in front of a small MLP (Müller et al., SIGGRAPH 2022)."""

import dataclasses
import functools
import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxgrad._base import checks
from jaxgrad._base.threads import require_own_jax
from jaxgrad._base.types import ArrayData, Batch, Shape
from jaxgrad._data.fields import Field, InputForm
from jaxgrad._models import layers
from jaxgrad._models.direct_call import as_batch
from jaxgrad._models.mlp import Block, Features, as_shape, one_row_hint, require_rngs
from jaxgrad._models.traits import Described, Traits

# A file holds only the table, so these, and the layout in `levels_of`, are part of the format.
PRIMES = 1, 2654435761, 805459861
"""A corner's hash is the exclusive or of its coordinates times these, in 32 bits."""
GAIN = 30.0
"""What the table's entries are multiplied by. Few rows of a batch reach any one entry, so it needs
far larger steps than the layers do. With this, one rate suits both, and that is Adam's usual."""

_MOST_SAMPLES = 2**24
"""Along an axis. float32 tells no more of them apart."""
_MOST_ENTRIES = 2**31 - 1
_ROUNDING = 1e-5


@dataclasses.dataclass(frozen=True)
class UnitBox:
    """The constraint on a grid's points."""

    message = (
        "A GridMLP takes points in [0, 1]. Divide pixel indices by resolution - 1, or let "
        "standardized(model, x, y) map the points' bounding box to [0, 1]."
    )

    def violations(self, values: Batch) -> Batch:
        return (values < -_ROUNDING) | (values > 1 + _ROUNDING)


def takes_unit_box(form: InputForm | None) -> bool:
    return isinstance(form, Field) and isinstance(form.constraint, UnitBox)


class Levels(NamedTuple):
    """Where each level keeps its corners in the table. Each array ends in (levels, 1)."""

    cells: np.ndarray
    """Along each axis of the points."""
    is_hashed: np.ndarray
    """Whether the level has more corners than entries. If not, each has its own, in C order."""
    factors: np.ndarray
    """What each coordinate of a corner is multiplied by: a prime, or else a stride."""
    starts: np.ndarray
    entries: int
    """Of the whole table."""


class GridMLP(Described):
    """Features that are interpolated from grids of learnt values, and a small ReLU network.

    It fits fine detail of one to three coordinates far sooner than an `MLP` does. Points must be
    in [0, 1], and jaxgrad's functions refuse any others. A direct call cannot see its values under
    `jit`, so it gives the value at the nearest point in [0, 1], and NaN for NaN. The parameter
    paths are `table`, `blocks.<i>.linear` and `head`.

    Args:
        in_features: The coordinates of a point, from 1 to 3.
        out_features: The size or shape of one output.
        resolution: The number of samples along an axis, or one for each axis, such as an image's
            shape. The finest grid has its corners on them, at i / (resolution - 1).
        levels: The number of grids. Their cells shrink by a constant factor.
        features: The numbers at each corner.
        table_size: The most corners that a grid keeps apart. In a finer one, a hash makes them
            share that many entries.
        depth: The number of hidden layers.
        width: The units in each.
        rngs: The source of the starting weights.

    Examples:
        >>> jg.GridMLP(2, 1, resolution=512, rngs=nnx.Rngs(0))
        GridMLP(512 x 512 -> (1,), 8 levels of 2, 2 x 64; 245,575 parameters)
    """

    def __init__(
        self,
        in_features: int,
        out_features: Features,
        *,
        resolution: int | Sequence[int],
        levels: int = 8,
        features: int = 2,
        table_size: int = 2**15,
        depth: int = 2,
        width: int = 64,
        rngs: nnx.Rngs,
    ) -> None:
        require_own_jax()
        require_rngs(rngs)
        self.in_features = checks.integer("in_features", in_features)
        if self.in_features > len(PRIMES):
            raise ValueError(
                f"in_features must be 1, 2 or 3, but got {in_features}: each one doubles a cell's "
                "corners. For more, use an MLP with fourier_features."
            )
        self.out_features = as_shape("out_features", out_features)
        self.resolution = _resolution(resolution, self.in_features)
        self.levels = checks.integer("levels", levels)
        self.features = checks.integer("features", features)
        self.table_size = min(checks.integer("table_size", table_size), _MOST_ENTRIES)
        self.depth = checks.integer("depth", depth, minimum=0)
        self.width = checks.integer("width", width)

        shape, bound = (self.features, levels_of(self).entries), 1e-4 / GAIN
        table = jax.random.uniform(rngs.params(), shape, layers.default_float(), -bound, bound)
        self.table = nnx.Param(table)
        *sizes, last = [self.levels * self.features] + [self.width] * self.depth
        self.blocks = nnx.List([Block(size, self.width, False, 0.0, rngs) for size in sizes])
        self.head = layers.linear(last, math.prod(self.out_features), bias=True, rngs=rngs)

    def __call__(self, x: ArrayData) -> jax.Array:
        x = as_batch(self, x)
        if x.ndim == 0 or checks.squeezed(x.shape[1:]) != checks.squeezed([self.in_features]):
            raise ValueError(
                f"This GridMLP takes a batch of points of shape ({self.in_features},), not "
                f"{x.shape[1:]}.{one_row_hint(x)}"
            )
        x = self._encoded(x.reshape(len(x), self.in_features).astype(layers.default_float()))
        for block in self.blocks:
            x = block(x, jax.nn.relu)
        return self.head(x).reshape(len(x), *self.out_features)

    def _encoded(self, x: jax.Array) -> jax.Array:
        levels = levels_of(self)
        x = jnp.where(x < 0, 0, jnp.where(x > 1, 1, x))  # `clip` would halve the slope at 0 and 1.
        # A cell has two sides along each axis. Broadcast together, those make its corners. The
        # points are on the last axis throughout, which halves a step's time on a CPU.
        weights, terms = [], []
        for axis, cells in enumerate(levels.cells.astype(x.dtype)):
            side = np.arange(2, dtype=np.uint32).reshape(2, *[1] * axis, 1, 1)
            position = x[:, axis] * cells
            low = jnp.minimum(jnp.floor(position), cells - 1)
            weights.append(jnp.where(side == 1, position - low, 1 - (position - low)))
            terms.append((low.astype(np.uint32) + side) * levels.factors[axis])
        hashed = functools.reduce(operator.xor, terms) % np.uint32(self.table_size)
        shape = 2**self.in_features, self.levels, len(x)
        ids = (levels.starts + jnp.where(levels.is_hashed, hashed, sum(terms))).reshape(shape)
        # One lookup of whole entries, so that a point's gradient is held as those entries alone.
        corners = self.table[...].at[:, ids].get(mode="promise_in_bounds")
        values = jnp.sum(corners * jnp.reshape(GAIN * math.prod(weights), shape), axis=1)
        return values.reshape(self.features * self.levels, len(x)).T

    def _traits(self) -> Traits:
        return Traits(inputs=Field((self.in_features,), layers.default_float(), UnitBox()))

    def _summary(self) -> str:
        return (
            f"{' x '.join(map(str, self.resolution))} -> {self.out_features}, "
            f"{self.levels} levels of {self.features}, {self.depth} x {self.width}"
        )


def levels_of(grid: GridMLP) -> Levels:
    """From the coarsest to the finest. Cells keep the shape of the samples' own."""
    finest = np.reshape(grid.resolution, (-1, 1, 1)) - 1
    coarsest = np.clip(max(grid.resolution) / 32, 4, 16)  # In cells along the longest axis.
    shrinking = np.geomspace(1, min(coarsest / finest.max(), 1), grid.levels)[::-1, None]
    cells = np.maximum(np.rint(finest * shrinking), 1)
    corners = np.prod(cells + 1, axis=0)  # In floats, which do not overflow.
    is_hashed, sizes = corners > grid.table_size, np.minimum(corners, grid.table_size)
    if sizes.sum() >= _MOST_ENTRIES:
        raise ValueError(f"The grids would need {sizes.sum():,.0f} entries. Lower table_size.")
    strides = corners / np.cumprod(cells + 1, axis=0)
    factors = np.where(is_hashed, np.reshape(PRIMES[: len(cells)], finest.shape), strides)
    starts = (sizes.cumsum(axis=0) - sizes).astype(np.uint32)
    return Levels(cells, is_hashed, factors.astype(np.uint32), starts, int(sizes.sum()))


def _resolution(given: int | Sequence[int], axes: int) -> Shape:
    sizes = np.ravel(given).tolist() if np.ndim(given) else [given] * axes
    if len(sizes) != axes:
        raise ValueError(
            f"resolution must be one number, or one for each of the {axes} coordinates, but got "
            f"{given!r}. For an image in colour, pass image.shape[:2]."
        )
    resolution = tuple(checks.integer("resolution", size, minimum=2) for size in sizes)
    if max(resolution) > _MOST_SAMPLES:
        raise ValueError(f"resolution must be at most {_MOST_SAMPLES:,}, but got {given!r}.")
    return resolution
