"""Keys that are equal exactly when two objects would give the same program.

Where that cannot be told, the keys differ: the cost is a compile, never a stale result.
"""

import dataclasses
import dis
import enum
import functools
import hashlib
import types
from collections.abc import Hashable, Mapping
from typing import Any

import jax
import numpy as np
from jax.extend import core

from jaxgrad._models.structure import is_key

_PLAIN = frozenset({type(None), str, int, bytes, type})
_MOST_NESTING = 3  # Enough for a configuration. A logger leads to the whole program.
_LIBRARIES = ("jax", "jaxlib", "flax", "optax", "numpy", "jaxgrad", "builtins", "math")


def digest(*arrays: Any) -> str:
    """Names the shapes, dtypes and contents of arrays."""
    hasher = hashlib.sha256()
    for array in arrays:
        array = np.asarray(jax.random.key_data(array) if is_key(array) else array)
        hasher.update(f"{array.shape}{array.dtype}".encode())
        hasher.update(raw_bytes(array))
    return hasher.hexdigest()


def raw_bytes(array: np.ndarray) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def of_value(value: Any) -> Hashable:
    """For a graph definition. Two lambdas agree if their code and all that they refer to do."""
    return _Values().key(value)


def of_jaxpr(closed: core.ClosedJaxpr) -> Hashable:
    """For a traced function. The values of its `consts` are left to the caller.

    The jaxpr's text would not do, because it hides the contents of arrays.
    """
    jaxpr = getattr(closed, "jaxpr", closed)
    numbers: dict[Any, int] = {}

    def atom(var: Any) -> Hashable:
        if isinstance(var, core.Literal):
            return str(var.aval), digest(var.val)
        return numbers[var] if var in numbers else (numbers.setdefault(var, len(numbers)), var.aval)

    def equation(eqn: core.JaxprEqn) -> Hashable:
        name, params = eqn.primitive.name, eqn.params
        if name in ("custom_jvp_call", "custom_vjp_call"):
            # Callers trace the derivatives that they need, so the rule itself is not used again.
            params = {"call_jaxpr": params["call_jaxpr"]}
        options = [(k, _parameter(v)) for k, v in sorted(params.items()) if k != "name"]
        return name, *options, *map(atom, eqn.invars), *map(atom, eqn.outvars)

    inputs = tuple(map(atom, [*jaxpr.constvars, *jaxpr.invars]))
    return inputs, tuple(map(equation, jaxpr.eqns)), tuple(map(atom, jaxpr.outvars))


def _parameter(value: Any) -> Hashable:
    if isinstance(value, core.ClosedJaxpr | core.Jaxpr):
        return of_jaxpr(value), digest(*getattr(value, "consts", ()))  # type: ignore[arg-type]
    if isinstance(value, tuple | list):
        return tuple(map(_parameter, value))
    if callable(value) and not isinstance(value, type | jax.sharding.Mesh):
        return object()  # A callback can do anything, so its program is never shared.
    return of_value(value)


class _Identity:
    """Equal only for the same object, which it keeps alive so that its id is not reused."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.value is self.value


class _Values:
    def __init__(self) -> None:
        self._open: list[Any] = []  # Functions being read, against recursion.
        self._nesting = 0  # Objects being read.
        self._opaque = 0  # Objects met so far that could change unseen.

    def key(self, value: Any) -> Hashable:
        kind: Any = type(value)
        if kind in _PLAIN:
            return value
        if kind is bool or isinstance(value, float | complex | np.generic):
            return kind, repr(value)  # 1, 1.0 and True are equal, and so are 0.0 and -0.0.
        if isinstance(value, tuple | list):
            return kind, *map(self.key, value)
        if kind is types.FunctionType:
            return self._function(value)
        if isinstance(value, type | enum.Enum | types.ModuleType):
            return _Identity(value)
        if dataclasses.is_dataclass(value):
            return kind, *[self.key(getattr(value, name, None)) for name in _fields(kind)]
        if isinstance(value, Mapping):
            return kind, *[(self.key(name), self.key(item)) for name, item in value.items()]
        if isinstance(value, np.ndarray | jax.Array) and value.dtype != object:
            return digest(value)
        if isinstance(value, functools.partial):
            return kind, self.key((value.func, value.args, value.keywords))
        if _is_only_attributes(value) and self._nesting < _MOST_NESTING:
            self._nesting += 1
            attributes = self.key(vars(value))
            self._nesting -= 1
            return kind, attributes
        if isinstance(value, set):
            return frozenset(map(self.key, value))
        if kind.__eq__ is not object.__eq__ and _is_hashable(value):
            return kind, value
        self._opaque += not _from_library(kind)
        return _Identity(value)

    def _function(self, function: types.FunctionType) -> Hashable:
        if _from_library(function) and "<locals>" not in function.__code__.co_qualname:
            return function
        if function in self._open:
            return function.__code__
        self._open.append(function)
        before = self._opaque
        cells = [_contents(cell) for cell in function.__closure__ or ()]
        names = () if _from_library(function) else _globals_read(function.__code__)
        scope = [function.__globals__.get(name) for name in names]
        key = self.key((cells, scope, function.__defaults__, function.__kwdefaults__))
        self._open.pop()
        return function.__code__ if self._opaque == before else function, key


@functools.lru_cache(256)
def _fields(kind: Any) -> tuple[str, ...]:
    return tuple(field.name for field in dataclasses.fields(kind))


def _from_library(value: Any) -> bool:
    return (value.__module__ or "").partition(".")[0] in _LIBRARIES


def _is_only_attributes(value: Any) -> bool:
    """Whether this is a user's object whose whole state is in its `__dict__`."""
    kind: Any = type(value)
    if kind is types.SimpleNamespace:
        return True
    has_slots = any(vars(base).get("__slots__") for base in kind.__mro__)
    is_python = kind.__new__ is object.__new__ and hasattr(value, "__dict__")
    return is_python and not has_slots and not _from_library(kind)


def _is_hashable(value: Any) -> bool:
    try:
        hash(value)
    except TypeError:
        return False
    return True


def _contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # Not assigned yet.
        return None


@functools.lru_cache(256)
def _globals_read(code: types.CodeType) -> tuple[str, ...]:
    own = [each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL"]
    inner = (each for each in code.co_consts if isinstance(each, types.CodeType))
    return (*own, *(name for each in inner for name in _globals_read(each)))
