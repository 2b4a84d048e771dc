"""Stand-ins for the recurrent operations, which give only the shapes of their results.

torch finds those by running every step symbolically, which takes minutes for a long sequence.
"""

import torch

from jaxgrad._torch.graphs.sandbox import Function
from jaxgrad._types import External

NAMESPACE = "jaxgrad"
_LIBRARY = torch.library.Library(NAMESPACE, "FRAGMENT")


def _results(
    input: torch.Tensor, hx: torch.Tensor | list[torch.Tensor], *options: External
) -> tuple[torch.Tensor, ...]:
    *_, is_bidirectional, is_batch_first = options
    states = hx if isinstance(hx, list) else [hx]
    steps, rows = (input.transpose(0, 1) if is_batch_first else input).shape[:2]
    output = input.new_empty(steps, rows, states[0].shape[2] * (2 if is_bidirectional else 1))
    finals = (state.new_empty(state.shape) for state in states)
    return output.transpose(0, 1) if is_batch_first else output, *finals


def _stand_in(name: str) -> Function:
    schema = str(getattr(torch.ops.aten, name).input._schema)
    _LIBRARY.define(name + schema[schema.index("(") :])
    _LIBRARY.impl(name, _results, "Meta")
    return getattr(getattr(torch.ops, NAMESPACE), name).default


STAND_INS = {getattr(torch, n): _stand_in(n) for n in ("lstm", "gru", "rnn_tanh", "rnn_relu")}
"""They have the names and arguments of ATen's own."""
