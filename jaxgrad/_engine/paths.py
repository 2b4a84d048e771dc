"""Which of a model's arrays the user means, by a path, a filter or one of PyTorch's objects."""

import dataclasses
from collections.abc import Sequence

from flax import nnx

from jaxgrad._base import checks
from jaxgrad._data.tables import library_of
from jaxgrad._models.origins import StandIn
from jaxgrad._models.structure import Parts
from jaxgrad._types import Wrt


@dataclasses.dataclass(frozen=True)
class Finder:
    """Looks among the leaves numbered `among`. `option` is what errors call the request."""

    option: str
    among: Sequence[int]
    paths: Sequence[str]
    parts: Parts
    wrappers: int
    """How many segments of an attribute path lead to the user's own model."""
    stand_ins: Sequence[StandIn]

    def find(self, item: Wrt) -> set[int]:
        is_torch = library_of(item) == "torch"
        if isinstance(item, str) or (is_torch and self.stand_ins):
            own = self._in_origins(item)
            return {i for i in self.among if self.paths[i] in own or _names(item, self.paths[i])}
        is_layer = isinstance(item, nnx.Module | nnx.Variable) or is_torch
        if is_layer or not (callable(item) or item is ... or isinstance(item, list | tuple)):
            raise TypeError(
                f"{self.option} must be a dotted path, a list of paths or an NNX filter, but got a "
                f"{type(item).__name__}. The paths are {self.listing()}."
            )
        predicate, owners = nnx.filterlib.to_predicate(item), self.parts.owners
        return {i for i in self.among if predicate(owners[i][0][self.wrappers :], owners[i][1])}

    def listing(self) -> str:
        return checks.listing(self.paths[i] for i in self.among)

    def _in_origins(self, item: Wrt) -> set[str]:
        found = set()
        for prefix, _, origin in self.stand_ins:
            if not isinstance(item, str) or item.startswith(prefix):
                part = item.removeprefix(prefix) if isinstance(item, str) else item
                found |= {prefix + path for path in origin.paths(part)}
        return found


def items_of(request: Wrt) -> Sequence[Wrt]:
    return request if isinstance(request, list | tuple) and request else [request]


def shown(item: Wrt) -> str:
    """A tensor or a module would print in full."""
    return f"<{type(item).__name__}>" if library_of(item) == "torch" else repr(item)


def _names(item: Wrt, path: str) -> bool:
    """Whole segments from the start. PyTorch's `weight` also names Flax's words for it."""
    if not isinstance(item, str):
        return False
    layer, dot, leaf = path.rpartition(".")
    is_weight = leaf in ("kernel", "scale", "embedding") and item == f"{layer}{dot}weight"
    return is_weight or f"{path}.".startswith(f"{item}.")
