"""Puts a file's arrays into the parts of a model, once their names, shapes and dtypes agree."""

import collections
import dataclasses
import math
import reprlib
from collections.abc import Iterable

import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxgrad._base import checks
from jaxgrad._files import keys, limits
from jaxgrad._files.container import NamedArrays
from jaxgrad._files.widths import Placer
from jaxgrad._files.wrappers import StackShape
from jaxgrad._models.structure import KeyKind, Parts


class MismatchError(ValueError):
    """A file's recipe, its tensors and the caller's `like` do not agree."""


@dataclasses.dataclass(frozen=True)
class Stored:
    """What a file holds of a model, or of the model inside a wrapper."""

    tensors: NamedArrays
    generators: dict[str, str]
    has_checked_dtypes: bool
    placer: Placer
    stack: StackShape = ()
    """The leading axes of every array, one for each tree around this model."""
    depth: int = 0

    def divide(self, prefix: str) -> tuple["Stored", NamedArrays]:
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


def fill(parts: Parts, stored: Stored, whose: str) -> nnx.Module:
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


def repeated(names: Iterable[str]) -> list[str]:
    return [name for name, count in collections.Counter(names).items() if count > 1]


def _generator(name: str, stored: Stored, expected: KeyKind, whose: str) -> KeyKind:
    bits, recorded = stored.tensors[name], stored.generators.get(name)
    if kind := keys.generator_of(bits, recorded, expected):
        return kind
    raise MismatchError(
        f"{whose} has a random key at {name!r}, but the file's {bits.dtype} {bits.shape} is no key "
        f"of {reprlib.repr(recorded) if recorded else 'any generator'} in this version of JAX."
    )


def _check_names(names: list[str], tensors: NamedArrays, whose: str) -> None:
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
