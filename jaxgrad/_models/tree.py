"""A sum of small networks on nested, overlapping boxes."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxgrad._base import checks
from jaxgrad._base.types import Array, ArrayData, Batch, External
from jaxgrad._models.direct_call import as_batch
from jaxgrad._models.layers import Constant
from jaxgrad._models.structure import Parts, take_apart
from jaxgrad._models.traits import Described, SparseForm, Traits, label

BETWEEN = 2
"""The `side` of a box that is cut at both ends of an axis."""


class Region(NamedTuple):
    """A box, and how it hands over to its siblings. Each field has an entry for each axis.

    The methods take NumPy or JAX arrays, so that the host and the device route rows alike.
    """

    low: Array
    high: Array
    side: Array
    """The part of its parent's that the box is: -1 the lower, 1 the upper, 0 all, or `BETWEEN`."""
    cut: Array
    """Of two cuts, the lower. The upper one lies half a blend below `high`."""
    blend: Array
    """The width, centred on `cut`, that the two parts share."""

    def local(self, x: Batch) -> Batch:
        """Maps the box to [0, 1]."""
        width = self.high - self.low
        width = width + (width == 0)  # An axis of no width maps to 0.
        return (x - self.low) / width

    def share(self, x: Batch) -> Batch:
        """This box's weight at `x`. Siblings' weights sum to 1 everywhere, also outside them."""
        xp = x.__array_namespace__()
        # Across the blend the weight follows 3 t^2 - 2 t^3, whose slope is 0 at both ends.
        sharp = self.blend == 0  # There `t` is not used, and must only not divide by 0.
        lower, upper = self.core()
        inset = xp.minimum(x - lower, upper - x)  # No blend is wider than its box.
        t = xp.clip(0.5 + inset / (self.blend + sharp), 0, 1)
        ramp = xp.where(sharp, (lower <= x) & (x < upper), t * t * (3 - 2 * t))
        return xp.prod(ramp, axis=-1)

    def core(self) -> tuple[Array, Array]:
        """The lower and upper corner as they were cut, with no blend. Other faces are infinite."""
        xp = self.side.__array_namespace__()
        upper = xp.where(self.side == BETWEEN, self.high - self.blend / 2, xp.inf)
        return xp.where(self.side > 0, self.cut, -xp.inf), xp.where(self.side < 0, self.cut, upper)


@dataclasses.dataclass(frozen=True)
class Node:
    """One network of a `ResidualTree`."""

    depth: int
    box: np.ndarray
    """The lower and the upper corner, with shape (2, axes)."""
    n_points: int
    rmse: float
    """What this node and its ancestors leave on its points, blends included, in raw units."""
    seconds: float
    parent: int | None
    """The parent's place in `tree.nodes`."""
    mean: np.ndarray
    scale: np.ndarray
    """The node adds `mean + scale * output` to its ancestors' prediction."""
    _build: Callable[[], nnx.Module] = dataclasses.field(repr=False)

    @functools.cached_property
    def model(self) -> nnx.Module:
        """A copy of its network, which takes `box` mapped to [0, 1]."""
        return self._build()


class ResidualTree(Described):
    """The model that `fit_tree` returns. It is made by that function and by `load` only.

    `tree(x)` takes a batch of points, and works under `jax.jit` and `jax.grad`. `predict` is
    faster on many points, because it runs each node only on the rows that fall in its box.

    A tree fitted on a DataFrame keeps its column names, as `.columns`, and refuses another order.
    """

    def __init__(
        self, networks: nnx.Module, *, columns: Sequence[str] | None = None, **table: Array
    ) -> None:
        self.columns = None if columns is None else tuple(columns)
        # Every array, in `networks` too, has a leading axis of nodes, with parents first.
        self.networks = networks
        self.table = nnx.Dict({name: Constant(table[name]) for name in COLUMNS})

    def __call__(self, x: ArrayData) -> jax.Array:
        x = as_batch(self, x)
        table = {name: column[...] for name, column in self.table.items()}
        axes = table["low"].shape[1]
        if x.ndim == 0 or checks.squeezed(x.shape[1:]) != checks.squeezed([axes]):
            raise ValueError(f"This tree takes points of shape ({axes},), not {x.shape[1:]}.")
        x = x.reshape(len(x), axes).astype(table["low"].dtype)
        parts, regions = take_apart(self.networks), regions_of(table)

        def correction(node: int | jax.Array) -> jax.Array:
            y = _network_of(parts, node)(pick(regions, node).local(x))
            weight = pick(regions, table["lineage"][node]).share(x[:, None]).prod(axis=1)
            raw = y.reshape(len(x), math.prod(y.shape[1:])) * table["scale"][node]
            return (weight[:, None] * (raw + table["mean"][node])).reshape(y.shape)

        # Recomputing each node on the way back keeps `jax.grad` to the memory of one.
        def add(node: jax.Array, total: jax.Array) -> jax.Array:
            return total + jax.checkpoint(correction)(node)

        return jax.lax.fori_loop(1, len(table["low"]), add, correction(0))

    @property
    def nodes(self) -> list[Node]:
        """The nodes, level by level from the root.

        Each has a `depth`, a `box` of its lower and upper corner, `n_points`, the `rmse` that it
        leaves on them in raw units, its `seconds` of training, and its `parent`'s index. Its
        `model` is a copy of its network, which takes the box mapped to [0, 1]. The node adds
        `mean + scale * output` to its ancestors' prediction.
        """
        table, parts = table_on_host(self), take_apart(self.networks)
        return [
            Node(
                depth=int(np.count_nonzero(lineage)),  # Only the root has the index 0.
                box=np.stack([table["low"][i], table["high"][i]]),
                n_points=int(table["n_points"][i]),
                rmse=float(table["rmse"][i]),
                seconds=float(table["seconds"][i]),
                parent=int(lineage[1]) if i else None,
                mean=table["mean"][i],
                scale=table["scale"][i],
                _build=functools.partial(_network_of, parts, i),
            )
            for i, lineage in enumerate(table["lineage"])
        ]

    def plot(self, ax: External = None) -> External:
        """Fills each leaf's box by its RMSE, on the first two axes. Returns matplotlib's axes.

        Further axes are cut through the middle. Intervals are drawn as bars, by depth.
        """
        ax, table = checks.axes_or_new(ax), table_on_host(self)
        from matplotlib.collections import PolyCollection

        # Boxes are drawn without their blends, so that they tile.
        lower, upper = (corner[table["lineage"]] for corner in regions_of(table).core())
        low = np.maximum(lower.max(axis=1), table["low"][0])
        high = np.minimum(upper.min(axis=1), table["high"][0])
        middle = (low[0] + high[0]) / 2
        is_shown = ((low < high) | (low[0] == high[0])).all(axis=1)
        is_shown &= ((low <= middle) & (middle <= high))[:, 2:].all(axis=1)
        boxes = np.stack([low, high], axis=1)
        if boxes.shape[2] == 1:
            depths = np.count_nonzero(table["lineage"], axis=1)
            boxes = np.dstack([boxes, depths[:, None] + [-0.4, 0.4]])
            ax.set_ylabel("depth")
        # Children cover their parents, which show only where a child was left out.
        corners = np.dstack([boxes[:, [0, 1, 1, 0], 0], boxes[:, [0, 0, 1, 1], 1]])[is_shown]
        errors = table["rmse"][is_shown]
        fill = PolyCollection(list(corners), array=errors, edgecolors="white", linewidths=0.4)
        is_leaf = np.isin(table["lineage"][:, 0], table["lineage"][:, 1:], invert=True)
        fill.set_clim(0, table["rmse"][is_leaf].max())
        ax.add_collection(fill)
        ax.autoscale(tight=True)
        ax.figure.colorbar(fill, ax=ax, label="RMSE")
        return ax

    def _traits(self) -> Traits:
        return Traits(columns=self.columns, sparse=SparseForm(self))

    def _summary(self) -> str:
        lineage = np.asarray(self.table["lineage"][...])
        return f"{len(lineage)} x {label(self.networks)}, depth {np.count_nonzero(lineage[-1])}"


COLUMNS = (*Region._fields, "lineage", "mean", "scale", "n_points", "rmse", "seconds")
"""`lineage` lists a node and then its ancestors, filled up with the root. `mean` and `scale` take
a network's outputs to raw units."""


def table_on_host(tree: ResidualTree) -> dict[str, np.ndarray]:
    return {name: np.asarray(column[...]) for name, column in tree.table.items()}


def _network_of(parts: Parts, node: int | jax.Array) -> nnx.Module:
    return parts.evaluating([jnp.asarray(leaf)[node] for leaf in parts.leaves])


def regions_of(table: Mapping[str, Array]) -> Region:
    return Region(*(table[name] for name in Region._fields))


def pick(regions: Region, nodes: int | Array) -> Region:
    return Region(*(column[nodes] for column in regions))
