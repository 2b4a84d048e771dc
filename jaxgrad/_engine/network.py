"""The functional model: an NNX module as pure functions of its arrays."""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxgrad._data import checks
from jaxgrad._data.tables import library_of
from jaxgrad._engine import fingerprint
from jaxgrad._engine.programs import FACTS, signature
from jaxgrad._models.layers import Constant
from jaxgrad._models.structure import Parts, take_apart
from jaxgrad._models.traits import traits_of

Leaves = Sequence[jax.Array]


@dataclasses.dataclass(frozen=True, eq=False)
class Architecture:
    """What all models of one structure share. Its identity is their key in the compile cache."""

    paths: tuple[str, ...]
    kinds: tuple[type, ...]


class Network:
    """A snapshot of a model. `leaves` holds all its arrays, parameters and other state alike."""

    def __init__(self, model: nnx.Module) -> None:
        self.parts = parts = take_apart(model)
        self.leaves = parts.leaves
        self.traits = traits_of(model)
        self.architecture = FACTS.get(_structure(parts), self._architecture)

    def indices(self, kind: Any) -> list[int]:
        """The leaves that belong to a kind of variable."""
        return [i for i, each in enumerate(self.architecture.kinds) if issubclass(each, kind)]

    def apply(self, leaves: Leaves, x: jax.Array) -> Any:
        """The model in evaluation mode."""
        return self.parts.evaluating(leaves)(x)

    def train(self, leaves: Leaves, x: jax.Array, key: jax.Array) -> tuple[Any, list[jax.Array]]:
        """The model in training mode, and its leaves afterwards. All randomness is from `key`."""
        seeded = list(leaves)
        for i in self.indices(nnx.RngKey):
            seeded[i] = jax.random.bits(jax.random.fold_in(key, i), leaves[i].shape, jnp.uint32)
        for i in self.indices(nnx.RngCount):
            seeded[i] = jnp.zeros_like(leaves[i])
        model = self.parts.assemble(seeded)
        model.train()
        y = model(x)

        parts = take_apart(model)  # It may have gained variables, such as intermediates.
        after = dict(zip(parts.names, parts.leaves, strict=True))
        updated = list(leaves)
        for i in self.running_state():
            updated[i] = after[self.parts.names[i]].astype(leaves[i].dtype)
        return y, updated

    def running_state(self) -> list[int]:
        """The leaves that a forward pass in training mode may change."""
        fixed = self.indices((nnx.Param, nnx.RngState))
        return [i for i in self.indices(nnx.Variable) if i not in fixed]

    def write_to(self, model: nnx.Module, leaves: Leaves) -> None:
        """Gives `model` these leaves, and puts it in evaluation mode."""
        nnx.update(model, nnx.filter_state(self.parts.state_of(leaves), nnx.Variable))
        model.eval()

    def parameters(self, wrt: Any) -> dict[str, int]:
        """The path and leaf of each parameter that `wrt` names."""
        every = self._paths(nnx.Param)
        if not every:
            raise ValueError("The model has no nnx.Param to take gradients by.")
        if wrt is None:
            return every
        chosen: set[int] = set()
        for item in wrt if isinstance(wrt, list | tuple) and wrt else [wrt]:
            matches = {i for i in every.values() if self._matches(item, i)}
            if not matches:
                is_frozen = any(self._matches(item, i) for i in self.indices(Constant))
                raise ValueError(
                    f"wrt={item!r} matches no parameter. The paths are {checks.listing(every)}."
                    + " It is frozen, as by requires_grad=False in PyTorch." * is_frozen
                )
            chosen |= matches
        return {path: i for path, i in every.items() if i in chosen}

    def _paths(self, kind: type) -> dict[str, int]:
        return {self.architecture.paths[i]: i for i in self.indices(kind)}

    def _matches(self, item: Any, index: int) -> bool:
        if isinstance(item, str):
            path = self.architecture.paths[index]
            layer, dot, leaf = path.rpartition(".")
            is_weight = leaf in ("kernel", "scale", "embedding") and item == f"{layer}{dot}weight"
            return is_weight or f"{path}.".startswith(f"{item}.")
        is_layer = isinstance(item, nnx.Module | nnx.Variable) or library_of(item) == "torch"
        if is_layer or not (callable(item) or item is ... or isinstance(item, list | tuple)):
            raise TypeError(
                "wrt must be a dotted path, a list of paths or an NNX filter, but got a "
                f"{type(item).__name__}. The paths are {checks.listing(self._paths(nnx.Param))}."
            )
        predicate = nnx.filterlib.to_predicate(item)
        segments, variable = self.parts.owners[index]
        return predicate(segments[len(self.traits.wrapper_path) :], variable)

    def _architecture(self) -> Architecture:
        """Models that differ only in their mode get the same object."""
        evaluating = self.parts.evaluating(self.leaves)
        prefix = "".join(f"{name}." for name in self.traits.wrapper_path)
        paths = tuple(name.removeprefix(prefix) for name in self.parts.names)
        kinds = tuple(type(owner) for _, owner in self.parts.owners)
        key = ("architecture", _structure(take_apart(evaluating)))
        return FACTS.get(key, lambda: Architecture(paths, kinds))


def replaced(leaves: Leaves, where: dict[str, int], values: dict[str, Any]) -> list[jax.Array]:
    """`leaves` with new `values` for the parameters `where`."""
    result = list(leaves)
    for path, index in where.items():
        result[index] = values[path]
    return result


def picked(leaves: Leaves, where: dict[str, int]) -> dict[str, jax.Array]:
    return {path: leaves[index] for path, index in where.items()}


def _structure(parts: Parts) -> Hashable:
    leaves = signature(parts.leaves)
    return fingerprint.of_value(parts.graphdef), parts.treedef, parts.key_kinds, leaves
