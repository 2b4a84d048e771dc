"""Reads a loss that selects by a mask and then reduces, as `loss[y > 0].mean()` does.

A graph has no shapes that depend on data. So a *selection* keeps all its entries, with the mask
beside it, until a sum or a mean takes in those that count. Only recordings run this way. The check
runs the loss as it is written.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from jaxgrad._aten.traits import ELEMENTWISE, SOFTMAXES
from jaxgrad._base.types import External
from jaxgrad._engine.keys import digest
from jaxgrad._torch.errors import Refusal, refusal
from jaxgrad._torch.sandbox import TorchFunction, tensors_in

_BY_ELEMENT = ELEMENTWISE | frozenset(
    "and or invert rsub rdiv rpow square clip float double long int to type_as contiguous".split()
)
_ALONG = SOFTMAXES | frozenset("sum mean argmax logsumexp gather squeeze unsqueeze".split())
_WITHOUT_SIZE = ("dtype", "device", "ndim", "dim", "is_floating_point")
_OF_ERRORS = ("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss")
_OF_CLASSES = ("cross_entropy", "nll_loss")
_LOSSES = (*_OF_ERRORS, *_OF_CLASSES, "binary_cross_entropy", "binary_cross_entropy_with_logits")


class _Mask(NamedTuple):
    flags: torch.Tensor
    """For the first axis of a selection."""
    origin: object

    def over(self, values: torch.Tensor) -> torch.Tensor:
        return self.flags.view(-1, *[1] * (values.ndim - 1))


class Selections(TorchFunctionMode):
    """`varies` tells the tensors that come from the rows. Any other mask selects as in torch."""

    def __init__(self, varies: Callable[[torch.Tensor], bool]) -> None:
        super().__init__()
        self._varies = varies
        self._masks: dict[int, _Mask] = {}
        # Calls are numbered by their arguments, so `y > 0` is one mask however often it is written.
        self._calls: dict[object, int] = {}
        self._origins: dict[int, object] = {}
        self._writes = 0
        self._held: list[object] = []  # So that no id is used twice.

    def __torch_function__(
        self,
        func: TorchFunction,
        types: External,
        args: Sequence[External] = (),
        kwargs: Mapping[str, External] | None = None,
    ) -> External:
        kwargs, name = dict(kwargs or {}), func.__name__
        if name == "__get__":  # Of a property.
            name = getattr(func.__self__, "__name__", name)  # type: ignore[attr-defined]
        call = func, self._writes, self._key([*args, *kwargs.items()])
        result = self._result(func, name, list(args), kwargs)
        self._held += args, kwargs, result
        if isinstance(result, torch.Tensor):
            self._origins.setdefault(id(result), self._calls.setdefault(call, len(self._held)))
        is_write = name == "__setitem__" or kwargs.get("inplace") or _is_in_place(name)
        if is_write and not (args and id(args[0]) in self._masks):
            self._writes += 1  # The same call may now give other values.
        return result

    def _key(self, value: object) -> object:
        if isinstance(value, torch.Tensor):
            return "tensor", self._origins.get(id(value), id(value))
        if isinstance(value, slice):
            return slice, self._key([value.start, value.stop, value.step])
        if isinstance(value, list | tuple):
            return tuple(map(self._key, value))
        return digest(value) if isinstance(value, np.ndarray) else repr(value)

    def _result(self, func: External, name: str, args: list[External], kwargs: dict) -> External:
        tensors = tensors_in(*args, *kwargs.values())
        chosen = [each for each in tensors if id(each) in self._masks]
        if not chosen and name in ("__getitem__", "masked_select") and len(args) == 2:
            flags, *rest = args[1] if type(args[1]) is tuple and args[1] else [args[1]]
            if self._is_mask(flags) and all(type(each) in (int, slice) for each in rest):
                values, origin = args[0], self._origin(flags)
                if name == "masked_select":
                    values, flags = torch.broadcast_tensors(values, flags)
                mask = _Mask(flags.flatten().clone(), (origin, flags.shape))
                return self._selection(values.flatten(0, flags.ndim - 1)[:, *rest], mask)
        if not chosen or name in _WITHOUT_SIZE:
            return func(*args, **kwargs)

        first, mask = chosen[0], self._masks[id(chosen[0])]
        if any(self._masks[id(each)].origin != mask.origin for each in chosen):
            raise _refusal(f"{name!r} of selections by two masks")
        if name == "__setitem__" and args[2] is first and self._is_mask(flags := args[1]):
            values = args[0]
            is_same = mask.origin == (self._origin(flags), flags.shape) and len(chosen) == 1
            if is_same and first.shape[1:] == values.shape[flags.ndim :]:
                new = torch.where(mask.over(first), first, values.flatten(0, flags.ndim - 1))
                return func(values, ..., new.view_as(values))
        # Any other tensor must not reach the first axis, whose length is not torch's.
        rank = first.ndim
        others = [each for each in tensors if id(each) not in self._masks]
        is_aligned = all(t.ndim < rank or (t.ndim == rank and len(t) == 1) for t in others)
        is_alike = is_aligned and all(each.ndim == rank for each in chosen)
        if name in _LOSSES and (is_alike or (name in _OF_CLASSES and len(chosen) == 2)):
            return self._loss(func, name, args, kwargs, mask)
        if is_alike and name.strip("_") in _BY_ELEMENT:
            result = func(*args, **kwargs)
            if not _is_in_place(name):
                return self._selection(result, mask)
            if args[0] is first:
                return result
        dim = kwargs.get("dim", args[1] if len(args) > 1 else None)
        if is_alike and name in _ALONG and type(dim) is int:
            is_first_axis = dim % (rank + 1 if name == "unsqueeze" else rank) == 0
            if not is_first_axis and (name != "gather" or len(chosen) == 2):
                return self._selection(func(*args, **kwargs), mask)
        if name == "__getitem__" and len(tensors) == 1 and type(args[1]) is tuple:
            if args[1][:1] == (slice(None),) and {*map(type, args[1])} <= {int, slice, type(None)}:
                return self._selection(func(*args), mask)
        is_flattened = name in ("view", "reshape", "flatten", "squeeze") and args[1:] in ([], [-1])
        if is_flattened and not kwargs and first.shape[1:] in ((), (1,)):
            return self._selection(first.flatten(), mask)
        if name in ("sum", "mean", "var", "std") and len(args) == 1 and not kwargs:
            return _reduced(name, first, mask)
        raise _refusal(f"{name!r} of a selection by a mask")

    def _origin(self, flags: torch.Tensor) -> object:
        return self._key(flags), self._writes

    def _is_mask(self, index: External) -> bool:
        is_varying = isinstance(index, torch.Tensor) and self._varies(index)
        return is_varying and index.dtype == torch.bool and index.ndim > 0

    def _selection(self, values: torch.Tensor, mask: _Mask) -> torch.Tensor:
        """What is left out may be NaN, or no label. It becomes a number with finite slopes."""
        filled = values.masked_fill(~mask.over(values), int(values.is_floating_point()))
        self._masks[id(filled)] = mask
        return filled

    def _loss(
        self, func: TorchFunction, name: str, args: list[External], kwargs: dict, mask: _Mask
    ) -> torch.Tensor:
        output, target = args
        divides_otherwise = ["size_average", "reduce"]
        if name in _OF_ERRORS:
            divides_otherwise.append("weight")
        if any(kwargs.get(key) is not None for key in divides_otherwise):
            raise _refusal(f"{name!r} of a selection by a mask, with these options")
        reduction = kwargs["reduction"]
        if name in _OF_CLASSES and not target.is_floating_point() and reduction != "none":
            # Its mean is over the weights of the labels that it does not ignore.
            labels = target.masked_fill(~mask.over(target), kwargs["ignore_index"])
            return func(output, labels, **kwargs)
        each = func(output, target, **kwargs | {"reduction": "none"})
        if reduction == "none":
            return self._selection(each, mask)
        return _reduced(reduction, each, mask)


def _reduced(name: str, values: torch.Tensor, mask: _Mask) -> torch.Tensor:
    counts = mask.over(values).expand_as(values)
    total = values.masked_fill(~counts, 0).sum()
    if name == "sum":
        return total
    count = counts.to(total.dtype).sum()
    if name == "mean":
        return total / count
    variance = (values - total / count).masked_fill(~counts, 0).square().sum() / (count - 1).relu()
    return variance if name == "var" else variance.sqrt()


def _is_in_place(name: str) -> bool:
    is_operator = name in ("__iand__", "__ior__", "__ixor__", "__ipow__", "__idiv__")
    return is_operator or (name.endswith("_") and not name.endswith("__"))


def _refusal(what: str) -> Refusal:
    return refusal(
        f"{what}, in the loss",
        "Its size depends on the data, so it can only go through elementwise operations to a sum, "
        "a mean or a common loss. Keep all entries, as in "
        "torch.where(mask, losses, 0).sum() / mask.sum().",
    )
