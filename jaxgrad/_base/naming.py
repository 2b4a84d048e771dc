"""A cache key's name on disk, which is the same in every process that would compute the same.

In memory, a key may hold any object and compare it by identity. Another process can only be told
of plain data, and of what belongs to a library whose version is part of the name. A key that holds
anything else has no name, so the cost of a doubt is a compile and never a stale program.
"""

import dataclasses
import enum
import functools
import hashlib
import os
import platform
import re
import sys
import types
from collections.abc import Hashable
from pathlib import Path

import flax
import jax
import jaxlib
import numpy as np
import optax

from jaxgrad._base.machine import visible_cores
from jaxgrad._base.types import Json

_LIBRARIES = ("builtins", "jaxgrad", "jax", "jaxlib", "flax", "optax", "numpy", "ml_dtypes")
_PLAIN = (type(None), bool, int, float, complex, str, bytes)
_BESIDE_THE_POINT = re.compile("cache|log_|logging|dump|traceback")
"""JAX's settings that change no program."""
_VARIABLES = ("XLA_FLAGS", "LIBTPU_INIT_ARGS", "NVIDIA_TF32_OVERRIDE", "FLAX_")
"""How the names begin of the environment variables that do."""


class Private(str):
    """A part of a key that keeps its entry off the disk, such as the digest of a user's array."""


class _NamelessError(Exception):
    pass


def name_of(key: Hashable) -> str | None:
    if jax.process_count() > 1:  # They compile together, so one must not skip what another does.
        return None
    try:
        return hashlib.sha256(repr((_described(key), _surroundings())).encode()).hexdigest()
    except _NamelessError:
        return None


def _described(part: object) -> Json:
    """Plain values in nested lists, whose text leaves nothing out."""
    kind = type(part)
    if kind in _PLAIN:
        return part
    if isinstance(part, type):
        return [f"{each.__module__}.{each.__qualname__}" for each in part.__mro__]
    if kind is Private or not _is_of_a_library(kind.__module__):
        raise _NamelessError
    return [kind.__qualname__, *map(_described, _contents(part))]


def _contents(part: object) -> list[object]:
    """All that tells an object of a library from the others of its class."""
    if isinstance(part, tuple | list):
        return list(part)
    if isinstance(part, frozenset):
        return sorted(part, key=repr)
    if isinstance(part, dict):
        return list(part.items())
    if isinstance(part, jax.tree_util.PyTreeDef):
        return [part.node_data(), *part.children()]
    if isinstance(part, jax.sharding.Mesh):
        return [part.abstract_mesh, *part.devices.flat]
    if isinstance(part, jax.sharding.NamedSharding):
        return [part.mesh, part.spec, part.memory_kind]
    if isinstance(part, types.FunctionType):
        if not _is_of_a_library(part.__globals__.get("__name__", "")):
            raise _NamelessError
        # With the library's version, its place stands for its code. It may close over itself.
        closure = [cell.cell_contents for cell in part.__closure__ or ()]
        place = part.__module__, part.__qualname__, part.__code__.co_firstlineno
        return [*place, part.__defaults__, *(each for each in closure if each is not part)]
    if isinstance(part, types.MethodType):
        return [part.__func__, part.__self__]
    if hasattr(part, "__wrapped__"):  # As by `jax.jit` or `jax.custom_jvp`.
        return [part.__wrapped__]
    if dataclasses.is_dataclass(part):
        return [getattr(part, field.name) for field in dataclasses.fields(part) if field.compare]
    # The text of an array is cut short, and that of most other objects is only an address.
    is_jaxs = type(part).__module__.startswith("jax") and not isinstance(part, jax.Array)
    if (is_jaxs or isinstance(part, np.dtype | np.generic | enum.Enum)) and "0x" not in repr(part):
        return [repr(part)]
    raise _NamelessError


def _is_of_a_library(module: str) -> bool:
    return module.partition(".")[0] in _LIBRARIES


def _surroundings() -> Json:
    """All that a result depends on besides its key."""
    settings = [each for each in jax.config.values.items() if not _BESIDE_THE_POINT.search(each[0])]
    variables = [each for each in os.environ.items() if each[0].startswith(_VARIABLES)]
    devices = [(each.device_kind, each.client.platform_version) for each in jax.devices()]
    versions = [each.__version__ for each in (jax, jaxlib, flax, optax, np)]
    code = sys.version, versions, source_digest()
    return code, sorted(settings), sorted(variables), devices, _processor()


@functools.cache
def source_digest() -> str:
    """Commits between two releases have one version number, and may still compute differently."""
    hasher = hashlib.sha256()
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        hasher.update(path.read_bytes())
    return hasher.hexdigest()[:16]


@functools.cache
def _processor() -> Json:
    """XLA runs a program that was compiled for other instructions, and splits loops by cores."""
    info = Path("/proc/cpuinfo")
    first = info.read_text().partition("\n\n")[0] if info.exists() else ""
    features = re.findall(r"(?m)^(?:flags|Features|model|cpu family|CPU part).*", first)
    vectors = np.show_config(mode="dicts")["SIMD Extensions"]  # On every system, unlike the file.
    return sys.platform, platform.machine(), features, vectors, visible_cores()
