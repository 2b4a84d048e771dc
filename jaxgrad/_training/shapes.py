"""One run's state, for a PyTorch module that has been read again on rows of other shapes."""

from collections.abc import Hashable

from jaxgrad._aten.ir import is_constant
from jaxgrad._base.types import Array, Leaves
from jaxgrad._data.rows import Rows
from jaxgrad._engine.job import Job
from jaxgrad._engine.network import Network


def form_of(rows: Rows) -> Hashable:
    """Equal for rows that one reading of a model serves."""
    return rows.x_given, rows.y_shape


class LeafMap:
    """Between the leaves of the run's network and those of another reading.

    They share all but their graphs' constants, such as a causal mask, which belong to one shape.
    """

    def __init__(self, usual: Network, other: Job) -> None:
        places = {name: i for i, name in enumerate(usual.parts.names)}
        names, leaves = other.network.parts.names, other.network.leaves
        self._places = [None if is_constant(name) else places[name] for name in names]
        own = [leaf if i is None else None for i, leaf in zip(self._places, leaves, strict=True)]
        self._constants = other.placement.replicate(own)

    def there(self, leaves: Leaves) -> list[Array]:
        pairs = zip(self._places, self._constants, strict=True)
        return [own if i is None else leaves[i] for i, own in pairs]

    def back(self, theirs: Leaves, before: Leaves) -> list[Array]:
        moved = dict(zip(self._places, theirs, strict=True))
        return [moved.get(i, leaf) for i, leaf in enumerate(before)]
