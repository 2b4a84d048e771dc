"""An operation in terms of others: by torch's own rule, where that leads to the table."""

from collections.abc import Mapping, Sequence

import torch
from torch._decomp import decomposition_table
from torch.nn import functional

from jaxgrad._torch.graphs.sandbox import Function
from jaxgrad._torch.graphs.writing import Overload, bind
from jaxgrad._types import External

aten = torch.ops.aten


def _with_mean(spread: Function) -> Function:
    def both(
        input: torch.Tensor, dim: External, correction: float | None, keepdim: bool
    ) -> External:
        correction = 1 if correction is None else correction
        return spread(input, dim, correction=correction, keepdim=keepdim), input.mean(dim, keepdim)

    return both


def _bilinear(
    input1: torch.Tensor, input2: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None
) -> torch.Tensor:
    pairs = (input1.unsqueeze(-1) * input2.unsqueeze(-2)).flatten(-2)
    return functional.linear(pairs, weight.flatten(1), bias)


def _rrelu(
    input: torch.Tensor, lower: float, upper: float, training: bool, generator: None
) -> External:
    return NotImplemented if training else functional.leaky_relu(input, (lower + upper) / 2)


def _empty_like(input: torch.Tensor, dtype: torch.dtype | None) -> torch.Tensor:
    return torch.full_like(input, 0, dtype=dtype)


_OWN: dict[Overload, Function] = {
    aten.var_mean.correction: _with_mean(torch.var),
    aten.std_mean.correction: _with_mean(torch.std),
    aten.bilinear.default: _bilinear,
    aten.rrelu.default: _rrelu,
    aten.empty_like.default: _empty_like,
}


def decompose(op: Overload, args: Sequence[External], kwargs: Mapping[str, External]) -> External:
    """Calls the operations that make up `op`, or returns NotImplemented."""
    if op in _OWN:
        return _OWN[op](**bind(op, args, kwargs))
    parts = op.decompose(*args, **kwargs)
    if parts is NotImplemented and op in decomposition_table:
        return decomposition_table[op](*args, **kwargs)
    return parts
