"""A model from its recipe and its arrays."""

import collections
import dataclasses
import math
import reprlib
from collections.abc import Iterable

import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxgrad._data import checks
from jaxgrad._files import keys, limits, recipes, standardized, wrappers
from jaxgrad._files.blueprints import blueprint, check_recipe
from jaxgrad._files.container import Tensors
from jaxgrad._files.schema import Recipe
from jaxgrad._files.widths import Placer
from jaxgrad._files.wrappers import Stack
from jaxgrad._models.ensemble import Ensemble
from jaxgrad._models.scaling import Standardized
from jaxgrad._models.structure import KeyKind, Parts, take_apart
from jaxgrad._models.tree import ResidualTree

_SHARING = "an Ensemble whose members share arrays"


class MismatchError(ValueError):
    """A file's recipe, its tensors and the caller's `like` do not agree."""


@dataclasses.dataclass(frozen=True)
class Stored:
    """What a file holds of a model, or of the model inside a wrapper."""

    tensors: Tensors
    generators: dict[str, str]
    has_checked_dtypes: bool
    placer: Placer
    stack: Stack = ()
    """The leading axes of every array, one for each tree around this model."""
    depth: int = 0

    def divide(self, prefix: str) -> tuple["Stored", Tensors]:
        """What is under `prefix`, without it, and the other tensors."""
        limits.WRAPPERS.check(self.depth + 1)
        inner = dataclasses.replace(
            self,
            tensors={
                n.removeprefix(prefix): v for n, v in self.tensors.items() if n.startswith(prefix)
            },
            generators={n.removeprefix(prefix): kind for n, kind in self.generators.items()},
            depth=self.depth + 1,
        )
        return inner, {n: v for n, v in self.tensors.items() if not n.startswith(prefix)}

    def by_first_segment(self) -> dict[str, "Stored"]:
        """`divide` for each first segment of a name, in one go."""
        parts: dict[str, Stored] = {}
        for name, values in self.tensors.items():
            first, _, rest = name.partition(".")
            if first not in parts:
                parts[first] = dataclasses.replace(self, tensors={}, generators={})
            parts[first].tensors[rest] = values
            if name in self.generators:
                parts[first].generators[rest] = self.generators[name]
        return parts


def restore(recipe: Recipe, stored: Stored, like: nnx.Module | None) -> nnx.Module:
    kind = recipe["kind"]
    if kind == "standardized":
        return _standardized(recipe, stored, like)
    if kind == "tree":
        return _tree(recipe, stored, like)
    if kind == "ensemble":
        return _ensemble(recipe, stored, like)
    if kind not in ("mlp", "chain", "graph", "custom"):
        raise MismatchError(f"it holds an unknown kind of model, {reprlib.repr(kind)}.")

    if like is not None:
        model = _fill(take_apart(like), stored, "`like`")
        if kind != "custom" and (own_recipe := recipes.describe(like)) != recipe:
            if "graph" in (kind, own_recipe["kind"]) and own_recipe["kind"] != "custom":
                raise MismatchError("it holds other operations than `like` does. Omit like=.")
            if own_recipe["kind"] != "custom":
                raise MismatchError(f"it holds {recipe}, but `like` is {own_recipe}.")
        return model
    if kind == "custom":
        raise _needs_like(f"a {recipe['class']}" if recipe["class"] != "Ensemble" else _SHARING)
    check_recipe(recipe)
    _check_length(recipe, stored.tensors)
    return _fill(blueprint(recipe), stored, "its header")


def repeated(names: Iterable[str]) -> list[str]:
    return [name for name, count in collections.Counter(names).items() if count > 1]


def _standardized(recipe: Recipe, stored: Stored, like: nnx.Module | None) -> nnx.Module:
    inner, own = stored.divide("model.")
    if not own.keys() <= set(standardized.STATISTICS):
        return _edited_wrapper(stored, like)
    plan = standardized.checked_plan(recipe, own, stored.stack)
    model = restore(recipe["model"], inner, like.model if isinstance(like, Standardized) else like)
    return Standardized(
        model,
        recipe["columns"],
        outputs_were_chosen=False,
        plan=plan,
        **stored.placer.place_all(own),
    )


def _tree(recipe: Recipe, stored: Stored, like: nnx.Module | None) -> nnx.Module:
    inner, own = stored.divide("networks.")
    if not own.keys() <= set(wrappers.TABLE):
        return _edited_wrapper(stored, like)
    wrappers.check_table(own, stored.stack)
    if isinstance(like, ResidualTree):
        parts = take_apart(like.networks)
        like = parts.assemble([leaf[0, ...] for leaf in parts.leaves])
    inner = dataclasses.replace(inner, stack=own["table.low"].shape[:-1])
    networks = restore(recipe["networks"], inner, like)
    table = {name.removeprefix("table."): column for name, column in own.items()}
    columns = wrappers.as_columns(recipe.get("columns"))
    model = ResidualTree(networks, columns=columns, **stored.placer.place_all(table))
    if like is None and not stored.stack:
        wrappers.check_tree_runs(model)
    return model


def _ensemble(recipe: Recipe, stored: Stored, like: nnx.Module | None) -> nnx.Module:
    members = recipe["members"]
    limits.MEMBERS.check(len(members))
    inner, own = stored.divide("members.")
    likes = list(like.members) if isinstance(like, Ensemble) else [like] * len(members)
    if len(likes) != len(members):
        raise MismatchError(f"it holds {len(members)} members, but `like` has {len(likes)}.")
    parts = inner.by_first_segment()
    if extra := [*own, *(parts.keys() - set(map(str, range(len(members)))))]:
        raise MismatchError(f"the file holds {checks.listing(extra, 5)}, which no member has.")
    empty = dataclasses.replace(inner, tensors={})
    return Ensemble(
        restore(member, parts.get(str(i), empty), likes[i]) for i, member in enumerate(members)
    )


def _edited_wrapper(stored: Stored, like: nnx.Module | None) -> nnx.Module:
    """A wrapper that was given more variables. Its recipe does not say so."""
    if like is None:
        raise _needs_like("a wrapper or a tree with arrays added")
    return _fill(take_apart(like), stored, "`like`")


def _needs_like(what: str) -> MismatchError:
    return MismatchError(
        f"it holds {what}, which the library cannot build. Pass a model of the same architecture "
        "as like=."
    )


def _check_length(recipe: Recipe, tensors: Tensors) -> None:
    """Even shapes take time to lay out, so a header may not ask for more layers than it brings."""
    if recipe["kind"] == "mlp":
        layers = recipe["options"]["depth"]
    elif recipe["kind"] == "graph":
        layers = len(recipe["tensors"])
    else:  # A LayerNorm may have no arrays.
        layers = len({s["name"] for s in recipe["steps"] if s["name"] and s["op"] != "layer_norm"})
    if layers > len(tensors):
        raise MismatchError(
            f"its header asks for {layers:,} layers, far more than the {len(tensors)} arrays that "
            "the file holds."
        )


def _fill(parts: Parts, stored: Stored, whose: str) -> nnx.Module:
    """A model of these parts with the stored arrays. `whose` parts they are is for errors."""
    _check_names(parts.names, stored.tensors, whose)
    leaves, kinds = [], []
    for name, leaf, kind in zip(parts.names, parts.leaves, parts.key_kinds, strict=True):
        held, wanted = stored.tensors[name], (*stored.stack, *leaf.shape)
        if kind:
            kind = _generator(name, stored, kind, whose)
            wanted = (*wanted[:-1], held.shape[-1])
        _check_shape(name, held.shape, wanted, whose)
        if not stored.has_checked_dtypes:
            _check_dtype(name, held.dtype, leaf.dtype, whose)
        leaves.append(stored.placer.place(name, held, like=leaf))
        kinds.append(kind)
    return dataclasses.replace(parts, key_kinds=tuple(kinds)).assemble(leaves)


def _generator(name: str, stored: Stored, expected: KeyKind, whose: str) -> KeyKind:
    bits, recorded = stored.tensors[name], stored.generators.get(name)
    if kind := keys.generator_of(bits, recorded, expected):
        return kind
    raise MismatchError(
        f"{whose} has a random key at {name!r}, but the file's {bits.dtype} {bits.shape} is no key "
        f"of {reprlib.repr(recorded) if recorded else 'any generator'} in this version of JAX."
    )


def _check_names(names: list[str], tensors: Tensors, whose: str) -> None:
    if twice := repeated(names):
        raise MismatchError(f"{whose} has two arrays at {twice[0]!r}, and a file holds only one.")
    if missing := [name for name in names if name not in tensors]:
        raise MismatchError(f"{whose} has {checks.listing(missing, 5)}, which the file lacks.")
    if extra := sorted(set(tensors) - set(names)):
        raise MismatchError(f"the file holds {checks.listing(extra, 5)}, which {whose} lacks.")


def _check_shape(name: str, held: tuple[int, ...], wanted: tuple[int, ...], whose: str) -> None:
    if wanted != held:
        more = ", far more than the file holds" if math.prod(wanted) > 100 * math.prod(held) else ""
        raise MismatchError(f"{name!r} has shape {held}, but {whose} asks for {wanted}{more}.")


def _check_dtype(name: str, held: np.dtype, wanted: np.dtype, whose: str) -> None:
    """Damage to a dtype passes safetensors only if it keeps the width, so the kind gives it away.

    Floats may have any width, because a recipe does not give one.
    """
    if jnp.issubdtype(wanted, jnp.inexact):
        is_damaged = held.kind in "iu" and held.itemsize > 1
    else:
        is_damaged = held.itemsize == wanted.itemsize and held.kind != wanted.kind
    if is_damaged:
        raise MismatchError(
            f"{name!r} holds {held}, but {whose} asks for {wanted}, so the file may be damaged. "
            f"If it was saved so, pass a model with {held} there as like=."
        )
