"""A cheap copy of a module's structure, whose mode and attributes a call is free to change.

`deepcopy` would copy every weight, fail on a lock or an open file, and leave a closure pointing
at the original. A replica shares the tensors, which its sandbox swaps as they are used.
"""

import collections
import functools
import types
from typing import TypeVar

from torch import nn

from jaxgrad._torch import compat

T = TypeVar("T")

_PLAIN = (bool, int, float, str, type(None))
_CONTAINERS = (collections.OrderedDict, set)
_LONGEST = 10_000
"""A longer list or dict is data, such as a vocabulary, and is shared."""


def replicate(module: nn.Module) -> nn.Module:
    return _Replicator().copy(module)


class _Replicator:
    def __init__(self) -> None:
        self._copies: dict[int, object] = {}

    def copy(self, value: T) -> T:
        if type(value) in _PLAIN:
            return value
        if type(value) in _CONTAINERS and not value:  # Each layer has a dozen, for its hooks.
            return type(value)()
        if id(value) not in self._copies:
            self._copies[id(value)] = self._make(value)
        return self._copies[id(value)]  # type: ignore[return-value]

    def _make(self, value: object) -> object:
        if isinstance(value, nn.Module):
            return self._module(value)
        if isinstance(value, dict | list | tuple | set) and len(value) > _LONGEST:
            return value
        if isinstance(value, dict) and type(value) in (dict, collections.OrderedDict):
            self._copies[id(value)] = mapping = type(value)()
            for key, item in value.items():
                mapping[key] = self.copy(item)
            return mapping
        if type(value) is list:
            self._copies[id(value)] = items = list(value)
            items[:] = map(self.copy, value)
            return items
        if type(value) is tuple:
            return tuple(map(self.copy, value))
        if type(value) in (set, collections.deque):
            return value.copy()  # type: ignore[attr-defined]
        if isinstance(value, types.MethodType) and isinstance(value.__self__, nn.Module):
            return types.MethodType(value.__func__, self.copy(value.__self__))
        if type(value) is functools.partial:
            function, args = self.copy(value.func), self.copy(value.args)
            return functools.partial(function, *args, **self.copy(value.keywords))
        if isinstance(value, types.FunctionType) and any(map(_holds_module, _cells(value))):
            return self._closure(value)
        return value

    def _module(self, module: nn.Module) -> nn.Module:
        inner = compat.wrapped_child(module)
        self._copies[id(module)] = replica = object.__new__(_PassThrough if inner else type(module))
        attributes = vars(nn.Module()) if inner else vars(module)
        vars(replica).update({name: self.copy(value) for name, value in attributes.items()})
        compat.divert_calls(replica, None)
        if inner:
            replica.add_module(inner, self.copy(module.get_submodule(inner)))
        return replica

    def _closure(self, function: types.FunctionType) -> types.FunctionType:
        cells = tuple(
            types.CellType(self.copy(cell.cell_contents)) if _holds_module(cell) else cell
            for cell in _cells(function)
        )
        copied = types.FunctionType(
            function.__code__, function.__globals__, None, function.__defaults__, cells
        )
        copied.__kwdefaults__ = function.__kwdefaults__
        return copied


def _cells(function: types.FunctionType) -> tuple[types.CellType, ...]:
    return function.__closure__ or ()


def _holds_module(cell: types.CellType) -> bool:
    try:
        value = cell.cell_contents
    except ValueError:  # The variable is not assigned.
        return False
    return isinstance(getattr(value, "__self__", value), nn.Module)


class _PassThrough(nn.Module):
    def forward(self, *args: object, **kwargs: object) -> object:
        (inner,) = self.children()
        return inner(*args, **kwargs)
