"""An operation in terms of others: by torch's own rule, where that leads to the table."""

from collections.abc import Mapping, Sequence

import torch
from torch._decomp import decomposition_table

from jaxgrad._torch.graphs.sandbox import Function
from jaxgrad._torch.graphs.writing import Overload, bind
from jaxgrad._types import External

aten = torch.ops.aten


def _empty_like(input: torch.Tensor, dtype: torch.dtype | None) -> torch.Tensor:
    return torch.full_like(input, 0, dtype=dtype)


_OVERRIDES: dict[Overload, Function] = {aten.empty_like.default: _empty_like}


def decompose(op: Overload, args: Sequence[External], kwargs: Mapping[str, External]) -> External:
    """Calls the operations that make up `op`, or returns NotImplemented."""
    if op in _OVERRIDES:
        return _OVERRIDES[op](**bind(op, args, kwargs))
    parts = op.decompose(*args, **kwargs)
    if parts is NotImplemented and op in decomposition_table:
        return decomposition_table[op](*args, **kwargs)
    return parts
