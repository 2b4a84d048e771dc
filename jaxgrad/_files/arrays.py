"""Puts a file's arrays into the parts of a model, once their names, shapes and dtypes agree."""

import collections
import dataclasses
import math
import os
import reprlib
from collections.abc import Iterable, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxgrad._base import checks
from jaxgrad._base.types import Array, FilePath, Shape
from jaxgrad._files import container
from jaxgrad._files.container import NamedArrays
from jaxgrad._files.schema import StackShape
from jaxgrad._models.structure import KeyKind, Parts


class MismatchError(ValueError):
    """A file's recipe, its tensors and the caller's `like` do not agree."""


@dataclasses.dataclass(frozen=True)
class Stored:
    """What a file holds of a model, or of the model inside a wrapper."""

    tensors: NamedArrays
    generators: dict[str, str]
    has_checked_dtypes: bool
    placer: "Placer"
    stack: StackShape = ()
    """The leading axes of every array, one for each tree around this model."""
    depth: int = 0

    def divide(self, prefix: str) -> tuple["Stored", NamedArrays]:
        """What is under `prefix`, without it, and the other tensors."""
        container.WRAPPERS.check(self.depth + 1)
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
    _check_names([parts.names[i] for i in parts.saved], stored.tensors, whose)
    leaves: list[Array] = []
    kinds: list[KeyKind] = []
    for name, leaf, kind in zip(parts.names, parts.leaves, parts.key_kinds, strict=True):
        if name not in stored.tensors:  # A setting, which `like` brings.
            leaves.append(np.broadcast_to(leaf, (*stored.stack, *leaf.shape)))
            kinds.append(None)
            continue
        held, wanted = stored.tensors[name], (*stored.stack, *leaf.shape)
        if kind:
            kind = _generator(name, stored, kind, whose)
            wanted = (*wanted[:-1], held.shape[-1])  # The file's generator sets a key's length.
        _check_shape(name, held.shape, wanted, whose)
        if not stored.has_checked_dtypes:  # Otherwise the checksum has vouched for the dtype.
            _check_dtype(name, held.dtype, leaf.dtype, whose)
        leaves.append(stored.placer.place(name, held, like=leaf))
        kinds.append(kind)
    return dataclasses.replace(parts, key_kinds=tuple(kinds)).assemble(leaves)


def check_shapes(shapes: Mapping[str, Shape], stored: Stored, whose: str) -> None:
    """What `fill` would find of the arrays that are known before a model is built."""
    # A random model also has a stream, whose form only the built model shows.
    tensors = {name: v for name, v in stored.tensors.items() if not name.startswith("_stream.")}
    _check_names(list(shapes), tensors, whose)
    for name, shape in shapes.items():
        _check_shape(name, tensors[name].shape, (*stored.stack, *shape), whose)


def repeated(names: Iterable[str]) -> list[str]:
    return [name for name, count in collections.Counter(names).items() if count > 1]


def _generator(name: str, stored: Stored, expected: KeyKind, whose: str) -> KeyKind:
    bits, recorded = stored.tensors[name], stored.generators.get(name)
    if kind := _generator_of(bits, recorded, expected):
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


# The generators of random keys. A file holds a key as its bits, which do not name one.

_BY_LENGTH = {2: "threefry2x32", 4: "rbg"}


def generators(parts: Parts) -> dict[str, str]:
    """The header's `keys`: the generator of each random key, by its tensor's name."""
    pairs = zip(parts.names, parts.key_kinds, strict=True)
    return {name: str(kind) for name, kind in pairs if kind}


def _generator_of(bits: np.ndarray, recorded: str | None, expected: KeyKind) -> KeyKind:
    """The generator that made these bits, or None if there can be none.

    `expected` is that of `like`, or JAX's default. Where the file records none, it decides between
    generators whose keys have one length.
    """
    if bits.dtype != np.uint32 or bits.ndim == 0:
        return None
    if recorded is None:
        candidates = [expected, _BY_LENGTH.get(bits.shape[-1])]
    else:  # A generator of the user's own cannot be found by its name.
        candidates = [expected if recorded == str(expected) else recorded]
    return next((kind for kind in candidates if kind and _fits(bits, kind)), None)


def _fits(bits: np.ndarray, kind: KeyKind) -> bool:
    try:
        jax.random.wrap_key_data(jax.device_put(bits), impl=kind)
    except (TypeError, ValueError):
        return False
    return True


# Arrays from a file into JAX, which holds no 64-bit numbers unless it is told to.

_NEAREST: dict[type, type] = {np.longdouble: float, np.clongdouble: complex}
"""For the types that JAX never holds."""


class Placer:
    """Puts arrays on the device, and notes where that is not all that was saved."""

    def __init__(self) -> None:
        self._rounded: set[str] = set()
        self._too_large: list[str] = []

    def place(self, name: str, values: np.ndarray, like: Array | None = None) -> Array:
        narrow = jax.dtypes.canonicalize_dtype(_NEAREST.get(values.dtype.type, values.dtype))
        if narrow == values.dtype:
            return jax.device_put(values)
        if isinstance(like, np.ndarray | np.generic):  # What `like` keeps in NumPy stays exact.
            return values.copy()
        if values.dtype.kind not in "iu":
            self._rounded.add(values.dtype.name)
            return jax.device_put(values.astype(narrow))
        if not np.array_equal(values.astype(narrow), values):
            # A rounded float is still near its value, but a wrapped integer is another number.
            self._too_large.append(name)
            return values.copy()
        return jax.device_put(values)

    def place_all(self, tensors: NamedArrays) -> dict[str, jax.Array]:
        return {name: jax.device_put(self.place(name, values)) for name, values in tensors.items()}

    def warn(self, path: FilePath) -> None:
        shown = repr(os.fspath(path))
        for dtype in sorted(self._rounded):
            checks.warn(f"{shown} holds {dtype}. Enable it in JAX to load it exactly.")
        if self._too_large:
            checks.warn(
                f"{shown} holds integers of more than 32 bits in "
                f"{checks.listing(self._too_large, 5)}, which JAX would wrap around. Enable 64 "
                "bits in JAX to compute with them."
            )
