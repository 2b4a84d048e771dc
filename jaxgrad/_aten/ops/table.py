"""The table of operations. A function's annotations say which arguments a node may give it."""

import dataclasses
import functools
import inspect
import typing
from collections.abc import Callable, Mapping
from typing import Literal, TypeAlias, TypeVar

import jax

from jaxgrad._aten.ir import Argument, OpNode, Ref

Value: TypeAlias = jax.Array | bool | int | float | tuple["Value", ...]
"""What a node gives: an array, a size, or several results."""

Implementation = TypeVar("Implementation", bound=Callable[..., Value])

_SUPPLIED = ("rng", "dropout_rng")
"""Random keys, which come from the interpreter. The second is None when dropout is off."""


@dataclasses.dataclass(frozen=True)
class Operation:
    """Parameters have the names in ATen's schema, and cover all the overloads."""

    function: Callable[..., Value]

    def __call__(self, arguments: Mapping[str, object], key: jax.Array | None = None) -> Value:
        given = {self.parameters[name].name: value for name, value in arguments.items()}
        return self.function(**given, **({self.key_name: key} if self.key_name else {}))

    @functools.cached_property
    def parameters(self) -> Mapping[str, inspect.Parameter]:
        """Those that a node gives, by ATen's names: `from_` stands for "from"."""
        every = inspect.signature(self.function).parameters
        return {name.removesuffix("_"): p for name, p in every.items() if name not in _SUPPLIED}

    @functools.cached_property
    def key_name(self) -> str | None:
        """The parameter that takes a random key, if there is one."""
        every = inspect.signature(self.function).parameters
        return next((name for name in _SUPPLIED if name in every), None)


OPERATIONS: dict[str, Operation] = {}
"""By ATen's name, without the overload."""


def operation(*names: str) -> Callable[[Implementation], Implementation]:
    """Enters a function in the table under each of `names`."""

    def enter(function: Implementation) -> Implementation:
        OPERATIONS.update(dict.fromkeys(names, Operation(function)))
        return function

    return enter


def check_node(node: OpNode) -> None:
    """Raises ValueError unless the table has the node's operation, with such arguments."""
    if node.op not in OPERATIONS:
        raise ValueError(f"There is no operation called {node.op!r}.")
    parameters, given = OPERATIONS[node.op].parameters, node.given
    if len(given) < len(node.arguments):
        raise ValueError(f"The operation {node.op!r} is given an argument twice.")
    for name, value in given.items():
        if name not in parameters:
            raise ValueError(f"The operation {node.op!r} takes no argument {name!r}.")
        if not _fits(value, parameters[name].annotation):
            raise ValueError(f"The operation {node.op!r} does not support {name}={value!r:.80}.")
    for name, parameter in parameters.items():
        if name not in given and parameter.default is parameter.empty:
            raise ValueError(f"The operation {node.op!r} lacks its argument {name!r}.")


def _fits(value: Argument, annotation: object) -> bool:
    origin, options = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is Literal:
        # By type too, since False == 0.
        return any(type(value) is type(option) and value == option for option in options)
    if origin is tuple:
        return isinstance(value, tuple) and all(_fits(item, options[0]) for item in value)
    # A union.
    if origin is not None:
        return any(_fits(value, option) for option in options)
    if isinstance(value, Ref):  # It stands for a number when it is a size.
        return annotation in (jax.Array, int, float)
    if annotation is None:
        return value is None
    return type(value) is annotation or (annotation is float and type(value) is int)
