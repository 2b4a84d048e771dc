"""The functional model: an NNX module as pure functions of its arrays."""

import dataclasses
from collections.abc import Hashable, Sequence

import jax
import jax.numpy as jnp
from flax import nnx

from jaxgrad._data import checks
from jaxgrad._data.tables import library_of
from jaxgrad._engine import fingerprint
from jaxgrad._engine.programs import FACTS, signature
from jaxgrad._models.layers import Constant
from jaxgrad._models.stock import read_stock
from jaxgrad._models.structure import Parts, take_apart, without_keys
from jaxgrad._models.traits import traits_of
from jaxgrad._types import Array, Leaves, Params, Wrt


@dataclasses.dataclass(frozen=True)
class ParamSet:
    """Some of a model's parameters: their paths, and their places among its leaves."""

    paths: tuple[str, ...]
    indices: tuple[int, ...]

    def get(self, leaves: Leaves) -> Params:
        return {path: leaves[i] for path, i in zip(self.paths, self.indices, strict=True)}

    def set(self, leaves: Leaves, params: Params) -> list[Array]:
        """A copy of `leaves` with these values for the parameters."""
        result = list(leaves)
        for path, index in zip(self.paths, self.indices, strict=True):
            result[index] = params[path]
        return result


@dataclasses.dataclass(frozen=True, eq=False)
class Architecture:
    """What all models of one structure share. Its identity is their key in the compile cache."""

    paths: tuple[str, ...]
    kinds: tuple[type, ...]
    blank: Parts
    """The parts of any one of those models, with shapes for its arrays."""


class Network:
    """A snapshot of a model. `leaves` holds all its arrays, parameters and other state alike."""

    def __init__(self, model: nnx.Module) -> None:
        self.traits = traits_of(model)
        reading = read_stock(model)
        if reading is None:
            self.parts = parts = take_apart(model)
            self.architecture = FACTS.get(_structure(parts), self._architecture)
        else:
            self.architecture = FACTS.get(reading.key, lambda: self._describe(take_apart(model)))
            blank = self.architecture.blank
            leaves = [reading.arrays[name] for name in blank.names]
            self.parts = blank.holding(without_keys(leaves)[0] if any(blank.key_kinds) else leaves)
        self.leaves = self.parts.leaves

    def indices(self, kind: type | tuple[type, ...]) -> list[int]:
        """The leaves that belong to a kind of variable."""
        return [i for i, each in enumerate(self.architecture.kinds) if issubclass(each, kind)]

    def apply(self, leaves: Leaves, x: jax.Array) -> jax.Array:
        """The model in evaluation mode."""
        return self.parts.evaluating(leaves)(x)

    def train(self, leaves: Leaves, x: jax.Array, key: jax.Array) -> tuple[jax.Array, list[Array]]:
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
            updated[i] = after[self.architecture.blank.names[i]].astype(leaves[i].dtype)
        return y, updated

    def running_state(self) -> list[int]:
        """The leaves that a forward pass in training mode may change."""
        fixed = self.indices((nnx.Param, nnx.RngState))
        return [i for i in self.indices(nnx.Variable) if i not in fixed]

    def write_to(self, model: nnx.Module, leaves: Leaves) -> None:
        """Gives `model` these leaves, and puts it in evaluation mode."""
        nnx.update(model, nnx.filter_state(self.parts.state_of(leaves), nnx.Variable))
        model.eval()

    def parameters(self, wrt: Wrt) -> ParamSet:
        """The parameters that `wrt` names, in the model's order."""
        every = self.indices(nnx.Param)
        if not every:
            raise ValueError("The model has no nnx.Param to take gradients by.")
        if wrt is None:
            return self.param_set(every)
        chosen: set[int] = set()
        for item in wrt if isinstance(wrt, list | tuple) and wrt else [wrt]:
            matches = {i for i in every if self._matches(item, i)}
            if not matches:
                message = f"wrt={item!r} matches no parameter. The paths are {self._listing()}."
                if any(self._matches(item, i) for i in self.indices(Constant)):
                    message += " It is frozen, as by requires_grad=False in PyTorch."
                raise ValueError(message)
            chosen |= matches
        return self.param_set(sorted(chosen))

    def param_set(self, indices: Sequence[int]) -> ParamSet:
        return ParamSet(tuple(self.architecture.paths[i] for i in indices), tuple(indices))

    def _listing(self) -> str:
        return checks.listing(self.parameters(None).paths)

    def _matches(self, item: Wrt, index: int) -> bool:
        if isinstance(item, str):
            path = self.architecture.paths[index]
            layer, dot, leaf = path.rpartition(".")
            is_weight = leaf in ("kernel", "scale", "embedding") and item == f"{layer}{dot}weight"
            return is_weight or f"{path}.".startswith(f"{item}.")
        is_layer = isinstance(item, nnx.Module | nnx.Variable) or library_of(item) == "torch"
        if is_layer or not (callable(item) or item is ... or isinstance(item, list | tuple)):
            raise TypeError(
                "wrt must be a dotted path, a list of paths or an NNX filter, but got a "
                f"{type(item).__name__}. The paths are {self._listing()}."
            )
        predicate = nnx.filterlib.to_predicate(item)
        segments, variable = self.parts.owners[index]
        return predicate(segments[len(self.traits.wrapper_path) :], variable)

    def _architecture(self) -> Architecture:
        """Models that differ only in their mode get the same object."""
        evaluating = self.parts.evaluating(self.parts.leaves)
        key = ("architecture", _structure(take_apart(evaluating)))
        return FACTS.get(key, lambda: self._describe(self.parts))

    def _describe(self, parts: Parts) -> Architecture:
        prefix = "".join(f"{name}." for name in self.traits.wrapper_path)
        return Architecture(
            paths=tuple(name.removeprefix(prefix) for name in parts.names),
            kinds=tuple(type(owner) for _, owner in parts.owners),
            blank=parts.holding([jax.ShapeDtypeStruct(a.shape, a.dtype) for a in parts.leaves]),
        )


def _structure(parts: Parts) -> Hashable:
    leaves = signature(parts.leaves)
    return fingerprint.of_value(parts.graphdef), parts.treedef, parts.key_kinds, leaves
