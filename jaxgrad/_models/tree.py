"""A sum of small networks on nested, overlapping boxes."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxgrad._base import checks
from jaxgrad._base.checks import axes_or_new
from jaxgrad._base.types import Array, ArrayData, Batch, External
from jaxgrad._models.direct_call import as_batch
from jaxgrad._models.layers import Constant
from jaxgrad._models.structure import take_apart
from jaxgrad._models.traits import Described, SparseForm, Traits, label


class Region(NamedTuple):
    """A box, and how it hands over to its siblings. Each field has an entry for each axis.

    The methods take NumPy or JAX arrays, so that the host and the device route rows alike.
    """

    low: Array
    high: Array
    side: Array
    """-1 or 1 where the box is the lower or upper part of its parent's, and 0 where it is all."""
    cut: Array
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
        t = xp.clip(0.5 + self.side * (x - self.cut) / (self.blend + sharp), 0, 1)
        ramp = xp.where(sharp, (x >= self.cut) == (self.side > 0), t * t * (3 - 2 * t))
        return xp.prod(xp.where(self.side == 0, 1, ramp), axis=-1)


@dataclasses.dataclass(frozen=True)
class Node:
    """One network of a `ResidualTree`."""

    depth: int
    box: np.ndarray
    """The lower and the upper corner, with shape (2, axes)."""
    n_points: int
    rmse: float
    """What this node and its ancestors leave on its points, in raw units."""
    seconds: float
    parent: int | None
    """The parent's place in `tree.nodes`."""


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
            network = parts.evaluating([jnp.asarray(leaf)[node] for leaf in parts.leaves])
            y = network(pick(regions, node).local(x))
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
        leaves on them in raw units, its `seconds` of training, and its `parent`'s index.
        """
        table = table_on_host(self)
        return [
            Node(
                depth=int(np.count_nonzero(lineage)),  # Only the root has the index 0.
                box=np.stack([table["low"][i], table["high"][i]]),
                n_points=int(table["n_points"][i]),
                rmse=float(table["rmse"][i]),
                seconds=float(table["seconds"][i]),
                parent=int(lineage[1]) if i else None,
            )
            for i, lineage in enumerate(table["lineage"])
        ]

    def plot(self, ax: External = None) -> External:
        """Draws the boxes on their first two axes, a colour for each depth. Returns the axes."""
        ax, labelled = axes_or_new(ax), set()
        for node in reversed(self.nodes):
            box = node.box
            if box.shape[1] == 1:  # Intervals are drawn as bars, one above another by depth.
                box = np.hstack([box, [[node.depth - 0.4], [node.depth + 0.4]]])
            name = None if node.depth in labelled else f"depth {node.depth}"
            labelled.add(node.depth)
            corners = box[[0, 1, 1, 0, 0], 0], box[[0, 0, 1, 1, 0], 1]
            ax.plot(*corners, color=f"C{node.depth}", linewidth=3 / (1 + node.depth), label=name)
        ax.legend(reverse=True, loc="upper left", bbox_to_anchor=(1, 1))
        return ax

    def _traits(self) -> Traits:
        return Traits(columns=self.columns, sparse=SparseForm(self))

    def _summary(self) -> str:
        nodes = self.nodes
        return f"{len(nodes)} x {label(self.networks)}, depth {nodes[-1].depth}"


COLUMNS = (*Region._fields, "lineage", "mean", "scale", "n_points", "rmse", "seconds")
"""`lineage` lists a node and then its ancestors, filled up with the root. `mean` and `scale` take
a network's outputs to raw units."""


def table_on_host(tree: ResidualTree) -> dict[str, np.ndarray]:
    return {name: np.asarray(column[...]) for name, column in tree.table.items()}


def regions_of(table: Mapping[str, Array]) -> Region:
    return Region(*(table[name] for name in Region._fields))


def pick(regions: Region, nodes: int | Array) -> Region:
    return Region(*(column[nodes] for column in regions))
