"""Keys that are equal only when two traced functions would give the same program.

Where that cannot be told, the keys differ: the cost is a compile, never a stale result.
Checkpoints hold digests of these keys' text, so a change to it costs users a warning.
"""

import dataclasses
import enum
import functools
import hashlib
import os
import re
import sys
from collections.abc import Hashable, Mapping
from typing import Any

import jax
import numpy as np
from jax.extend import core

from jaxgrad._base.cache import notes_on
from jaxgrad._base.interpreter import jaxpr_of
from jaxgrad._base.naming import Private
from jaxgrad._base.types import Array
from jaxgrad._models.structure import is_key

_PLAIN = frozenset({type(None), str, int, bytes, type})
_WITH_RULES = ("custom_jvp_call", "custom_vjp_call")
_BESIDE_THE_POINT = ("policy", "computation")
"""Functions that are made anew for each trace, by `jax.checkpoint` and `lax.reduce`."""
_MAY_HAVE_A_RULE = re.compile("custom|_hi_|linear_call")
_OF_A_LIBRARY = re.compile(r"/(jax/_src|jaxgrad/_(models|aten|scaling))/[\w/]+\.py:")
_RELU = re.compile(r"relu6? at .*/jax/_src/nn/")
_FEW_NUMBERS = 16
"""So small an array is a setting of the model's, and not rows or weights."""


def digest(*arrays: Array | float) -> str:
    """Names the shapes, dtypes and contents of arrays."""
    hasher = hashlib.sha256()
    for array in arrays:
        values = np.asarray(jax.random.key_data(array) if is_key(array) else array)
        hasher.update(f"{values.shape}{values.dtype}".encode())
        hasher.update(raw_bytes(values))
    return hasher.hexdigest()


def of_constants(*arrays: Array | float) -> str:
    """The digest of arrays that will be compiled into a program.

    They may be rows, or another model's weights, and then the program must not go to disk.
    """
    is_small = all(np.size(a) <= _FEW_NUMBERS or getattr(a, "dtype", 0) == np.bool_ for a in arrays)
    return digest(*arrays) if is_small else Private(digest(*arrays))


def raw_bytes(array: np.ndarray) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def of_trace(closed: core.ClosedJaxpr) -> Hashable:
    """For a traced function together with the arrays that it closes over."""
    return of_jaxpr(closed), tuple(map(_constant, closed.consts))


def of_jaxpr(closed: core.ClosedJaxpr) -> Hashable:
    """For a traced function. The values of its `consts` are left to the caller.

    The jaxpr's text would not do, because it hides the contents of arrays.
    """
    jaxpr = jaxpr_of(closed)
    numbers: dict[core.Var, int] = {}

    def atom(var: core.Var | core.Literal) -> Hashable:
        """A variable is numbered, and given its type, where it first appears."""
        if isinstance(var, core.Literal):
            return str(var.aval), of_constants(var.val)
        if var in numbers:
            return numbers[var]
        numbers[var] = len(numbers)
        return numbers[var], var.aval

    def equation(eqn: core.JaxprEqn) -> Hashable:
        name, params = _name_of(eqn.primitive), eqn.params
        if name in _WITH_RULES:
            # Callers trace the derivatives that they need, so the rule itself is not used again.
            params = {"call_jaxpr": params["call_jaxpr"]}
        # Neither changes a value: `reduce` also has its function's jaxpr.
        params = params | {k: _JaxFunction(None) for k in _BESIDE_THE_POINT if params.get(k)}
        calls_back = "callback" in name or bool(eqn.effects)
        options = [(k, _parameter(v, calls_back)) for k, v in sorted(params.items()) if k != "name"]
        return name, *options, *map(atom, eqn.invars), *map(atom, eqn.outvars)

    inputs = tuple(map(atom, [*jaxpr.constvars, *jaxpr.invars]))
    return inputs, tuple(map(equation, jaxpr.eqns)), tuple(map(atom, jaxpr.outvars))


def library_rules(closed: core.ClosedJaxpr | core.Jaxpr) -> tuple[str, ...] | None:
    """Where the custom derivatives in a trace are defined, or None if one may be the user's.

    JAX's rules and jaxgrad's read nothing but their arguments. With those alone, the trace of a
    function settles its gradient too.
    """
    rules: list[str] = []
    for eqn in jaxpr_of(closed).eqns:
        inner = [library_rules(each) for each in core.jaxprs_in_params(eqn.params)]
        name = _name_of(eqn.primitive)
        if None in inner or isinstance(name, Private):
            return None
        if name == "custom_jvp_call":
            rule = _place_of(eqn.params["jvp_jaxpr_fun"])
            if "/jax/_src/custom_derivatives" in rule:
                # `defjvps` hides whose rules it was given, but only ReLU's own wrap no other rule.
                primal = _place_of(jaxpr_of(eqn.params["call_jaxpr"]))
                if not _RELU.match(primal) or any(inner):
                    return None
            elif not _OF_A_LIBRARY.search(rule):
                return None
            rules.append(rule)
        elif _MAY_HAVE_A_RULE.search(name):
            return None
        rules += [rule for each in inner for rule in each or ()]
    return tuple(rules)


def _place_of(function: Any) -> str:
    """The name, file and line of a traced function."""
    return function.debug_info.func_src_info.replace(os.sep, "/")


@functools.cache
def _name_of(primitive: core.Primitive) -> str:
    """No version says what a user's own primitive compiles to, so it is kept off the disk."""
    modules = [module for name, module in sys.modules.copy().items() if name.startswith("jax.")]
    is_jaxs = any(each is primitive for module in modules for each in vars(module).copy().values())
    return primitive.name if is_jaxs else Private(primitive.name)


def _constant(array: Array) -> Hashable:
    if isinstance(array, jax.core.Tracer | jax.Ref):
        return object()  # Its value is not known, or can change.
    if not isinstance(array, jax.Array):
        return of_constants(array)
    notes = notes_on(array)  # A JAX array cannot change, and hashing a large one is slow.
    if "digest" not in notes:
        notes["digest"] = of_constants(array)
    return notes["digest"]


def _parameter(value: object, calls_back: bool) -> Hashable:
    if isinstance(value, _JaxFunction):
        return value
    if isinstance(value, core.ClosedJaxpr | core.Jaxpr):
        return of_jaxpr(value), of_constants(*getattr(value, "consts", ()))  # type: ignore[arg-type]
    if isinstance(value, tuple | list):
        return tuple(_parameter(item, calls_back) for item in value)
    if callable(value) and not isinstance(value, type | jax.sharding.Mesh):
        # The user's own function can do anything later, so its program is never shared.
        is_from_jax = str(getattr(value, "__module__", "")).partition(".")[0] == "jax"
        return _JaxFunction(value) if is_from_jax and not calls_back else object()
    return _value(value)


def _value(value: object) -> Hashable:
    kind: Any = type(value)
    if kind in _PLAIN:
        return value
    if isinstance(value, bool | float | complex | np.generic):
        return kind, repr(value)  # 1, 1.0 and True are equal, and so are 0.0 and -0.0.
    if isinstance(value, tuple | list):
        return kind, *map(_value, value)
    if isinstance(value, type | enum.Enum):
        return _SameObject(value)
    if dataclasses.is_dataclass(value):
        return kind, *[
            _value(getattr(value, each.name, None)) for each in dataclasses.fields(value)
        ]
    if isinstance(value, Mapping):
        return kind, *[(_value(name), _value(item)) for name, item in value.items()]
    if isinstance(value, np.ndarray | jax.Array) and value.dtype != object:
        return of_constants(value)
    if kind.__eq__ is not object.__eq__ and isinstance(value, Hashable):  # It compares by value.
        return kind, value
    return _SameObject(value)


class _SameObject:
    """Equal only for the same object, which it keeps alive so that its id is not reused."""

    def __init__(self, value: object) -> None:
        self.value = value

    @property
    def __wrapped__(self) -> object:
        """What names it on disk."""
        return self.value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _SameObject) and other.value is self.value

    def __repr__(self) -> str:
        # Checkpoints hold digests of this text, so it stays as released wherever the class lives.
        return "<jaxgrad._engine.fingerprint._Identity object at >"


class _JaxFunction(_SameObject):
    """One of JAX's own functions, such as those that make up a random generator."""

    def __repr__(self) -> str:
        return repr(object())  # A checkpoint's digest tells no function from another.
