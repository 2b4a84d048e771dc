"""Runs torch's random operations on a generator of jaxgrad's own.

The default generator belongs to the whole process. Restoring its state after a trial run would make
every other thread draw the same numbers twice.
"""

from collections.abc import Mapping, Sequence

import torch

from jaxgrad._torch import compat
from jaxgrad._torch.compat import Overload
from jaxgrad._types import External

_RATES = ("p", "dropout", "dropout_p")
"""What the operations with dropout call its probability."""


class PrivateDraws(compat.DispatchMode):
    """Each one draws the same numbers, and keeps them in `drawn`."""

    def __init__(self) -> None:
        super().__init__()
        self.drawn: list[torch.Tensor] = []
        self._generator = torch.Generator().manual_seed(0)

    def dispatch(self, op: Overload, args: Sequence[External], kwargs: External) -> External:
        if torch.Tag.nondeterministic_seeded not in op.tags:
            return op(*args, **kwargs)
        names = [each.name for each in compat.parameters_of(op)]
        given = dict(zip(names, args, strict=False)) | kwargs
        if given.get("generator") is not None:  # It comes from another of these modes.
            return op(*args, **kwargs)
        if "generator" in names:
            result = op(**given | {"generator": self._generator})
        elif _has_overload_with_generator(op):
            result = op.overloadpacket(*args, **kwargs, generator=self._generator)
        elif _drops_nothing(given) and op is not torch.ops.aten.native_dropout.default:
            return op(*args, **kwargs)
        else:
            with self:
                return compat.in_parts(op, args, kwargs)
        self.drawn.append((result[0] if isinstance(result, tuple) else result).detach().clone())
        return result


def _has_overload_with_generator(op: Overload) -> bool:
    overloads = (getattr(op.overloadpacket, name) for name in op.overloadpacket.overloads())
    return any(p.name == "generator" for each in overloads for p in compat.parameters_of(each))


def _drops_nothing(given: Mapping[str, External]) -> bool:
    """Recurrent layers and attention count as random, but draw nothing with their dropout off."""
    return given.get("train") is False or not any(given.get(name) for name in _RATES)
