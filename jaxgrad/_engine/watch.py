"""What a user's functions and objects can reach, and whether any of it has changed since.

Only a trace shows what code computes, but one takes longer than a short epoch. A watch takes
microseconds, and says when a trace is worth making. It errs towards yes. What it cannot see is
what Python does not hold, such as a file, and what libraries keep in their classes and globals.

`hidden_state` walks too, but it refuses models and so errs towards no. It skips long arrays and
the libraries' objects, where a schedule inside an optimizer or a criterion's weights are kept.
"""

import collections
import dataclasses
import gc
import operator
import sys
import types
import zlib
from collections.abc import Container, Hashable
from typing import Any

import jax
import numpy as np

from jaxgrad._aten.ir import Definition
from jaxgrad._base.types import External
from jaxgrad._data.columns import to_numpy
from jaxgrad._models.hidden_state import FRAMEWORKS, uses_of

_LIBRARIES = frozenset([*FRAMEWORKS, "optax"])
_PLAIN = frozenset([type(None), bool, int, float, str, bytes, types.CodeType, Definition])
_MOST_OBJECTS = 30_000
_MOST_BYTES = 2**24
"""Beyond either, looking takes about as long as tracing."""
_BORDER = (object(),)


@dataclasses.dataclass
class Reach:
    holders: list[object] = dataclasses.field(default_factory=list)
    """Objects that refer to others."""
    arrays: list[External] = dataclasses.field(default_factory=list)
    """Those that can be edited in place."""
    names: list[tuple[dict[str, Any], str]] = dataclasses.field(default_factory=list)
    """Globals, and attributes of modules, that the user's code names."""
    words: set[str] = dataclasses.field(default_factory=set)
    """All the names in the user's code."""
    has_code: bool = False
    """Whether any of the user's code is among them. Without it, nothing is out of sight."""
    is_whole: bool = True
    """False if there was too much to follow."""


def reach_of(*roots: object, up_to: Container[int] = ()) -> Reach:
    """Breadth first, by the references that the garbage collector follows.

    Objects whose ids are in `up_to` count as holders, and are not looked into.
    """
    reach, pending = Reach(), collections.deque(roots)
    seen: set[int] = set()
    modules: list[types.ModuleType] = []
    words = reach.words
    # One progress bar or DataFrame leads to thousands of functions, which take seconds to read.
    # So an installed package's code is followed only if the roots themselves are from it.
    homes = {_package(_module_of(root)) for root in roots}
    mutable = (np.ndarray, getattr(sys.modules.get("torch"), "Tensor", np.ndarray))

    def follow(namespace: dict[str, Any], names: set[str]) -> None:
        for name in names & namespace.keys():
            reach.names.append((namespace, name))
            pending.append(namespace.get(name))

    def enters(module: object) -> bool:
        package = _package(module)
        if package in _LIBRARIES or package in sys.stdlib_module_names:
            return False
        reach.has_code = True
        return package in homes or not _is_installed(module)

    for _ in range(_MOST_OBJECTS):
        if not pending:
            return reach
        each: Any = pending.popleft()
        kind = type(each)  # `isinstance` would run a proxy's own code.
        if kind in _PLAIN or id(each) in seen or issubclass(kind, jax.Array):
            continue
        seen.add(id(each))
        if id(each) in up_to:
            reach.holders.append(each)
        elif issubclass(kind, mutable):
            reach.arrays.append(each)
        elif issubclass(kind, jax.Ref):
            break
        elif issubclass(kind, types.ModuleType):
            # It may have been passed around, so the code that names its attributes can be any.
            if _package(vars(each).get("__name__")) not in _LIBRARIES:
                modules.append(each)
                follow(vars(each), words)
        elif kind is types.FunctionType:
            pending += each.__closure__, each.__defaults__, each.__kwdefaults__, vars(each)
            if enters(each.__globals__.get("__name__")):
                names = uses_of(each.__code__).names
                follow(each.__globals__, names)
                follow(sys.modules, names)  # For an import inside the function.
                for module in modules:
                    follow(vars(module), names - words)
                words |= names
        elif not issubclass(kind, type) or enters(each.__module__):
            reach.holders.append(each)
            pending += gc.get_referents(each)[:_MOST_OBJECTS]
    reach.is_whole = False
    return reach


class Watch:
    def __init__(self, *roots: object) -> None:
        reach = reach_of(*roots)
        self.is_blind = not reach.is_whole or sum(map(_size, reach.arrays)) > _MOST_BYTES
        self.has_code = reach.has_code
        self._reach = Reach() if self.is_blind else reach
        # With borders, or an item that moves from one list to the next would look the same.
        self._holders = [part for each in self._reach.holders for part in (each, _BORDER)]
        self._held, self._contents = self._references(), self._checksums()

    def has_changed(self) -> bool:
        if self.is_blind:
            return True
        held = self._references()
        is_same = len(held) == len(self._held) and all(map(operator.is_, held, self._held))
        return not is_same or self._checksums() != self._contents

    def _references(self) -> list[object]:
        named = [namespace.get(name) for namespace, name in self._reach.names]
        return gc.get_referents(*self._holders) + named

    def _checksums(self) -> list[Hashable]:
        return [
            (zlib.crc32(to_numpy("An array", each).tobytes()), getattr(each, "requires_grad", None))
            for each in self._reach.arrays
        ]


def _module_of(root: object) -> object:
    is_function = type(root) in (types.FunctionType, types.MethodType)
    return (root if is_function else type(root)).__module__


def _is_installed(module: object) -> bool:
    file = str(getattr(sys.modules.get(str(module)), "__file__", ""))
    return "site-packages" in file or "dist-packages" in file


def _package(module: object) -> str:
    return str(module).partition(".")[0]


def _size(array: External) -> float:
    """Infinite for one that cannot be read, such as a sparse tensor."""
    try:
        if array.nbytes <= _MOST_BYTES:
            to_numpy("An array", array)
        return array.nbytes
    except (TypeError, ValueError, RuntimeError):
        return np.inf
