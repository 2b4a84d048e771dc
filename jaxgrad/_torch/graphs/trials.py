"""What both libraries are given in a check."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from jaxgrad._torch.comparison import IN_FLOAT32, IN_FLOAT64, Tolerance
from jaxgrad._torch.graphs import batches
from jaxgrad._torch.graphs.batches import TorchBatch
from jaxgrad._torch.graphs.sandbox import Sandbox, Tensors
from jaxgrad._torch.graphs.source import UserModule, copy_of

_LARGEST_WHOLE_GRADIENT = 2**16
"""A larger gradient is kept as its products with two random vectors."""


class Trial(NamedTuple):
    values: Tensors
    batch: TorchBatch
    dtype: torch.dtype
    training: bool

    @property
    def tolerance(self) -> Tolerance:
        return IN_FLOAT64 if self.dtype == torch.float64 else IN_FLOAT32


def output_weights(shape: Sequence[int]) -> np.ndarray:
    """Irregular, since a plain sum has no gradient through a softmax or a norm."""
    return np.random.default_rng(1).normal(size=shape)


def summary(gradient: np.ndarray) -> np.ndarray:
    if gradient.size <= _LARGEST_WHOLE_GRADIENT or gradient.ndim < 2:
        return gradient.ravel()
    matrix = gradient.reshape(len(gradient), -1)
    left, right = (output_weights([size]) for size in matrix.shape)
    return np.concatenate([left @ matrix, matrix @ right])


def own_values(source: UserModule, dtype: torch.dtype) -> Tensors:
    return {path: copy_of(tensor, dtype) for path, tensor in source.tensors.items()}


def random_values(source: UserModule, dtype: torch.dtype) -> Tensors:
    """Real weights may be zero, dead or saturated. These keep a signal at about its size.

    Buffers and frozen parameters stay, since they may be masks or tables.
    """
    generator, values = torch.Generator().manual_seed(0), {}
    for path, tensor in source.tensors.items():
        if not tensor.requires_grad:
            values[path] = copy_of(tensor, dtype)
            continue
        if tensor.ndim > 1:
            bound = math.sqrt(3 / max(math.prod(tensor.shape[1:]), 1))
            low, high = -bound, bound
        else:  # A positive bias keeps narrow layers alive, and a positive scale suits a logarithm.
            low, high = (0.0, 0.3) if "bias" in path.rpartition(".")[2] else (0.5, 1.5)
        drawn = torch.empty(tensor.shape, dtype=torch.float32, device="cpu")
        values[path] = drawn.uniform_(low, high, generator=generator).to(dtype)
    return values


def leaves(source: UserModule, values: Tensors) -> Tensors:
    """Tensors for one call. Parameters are shared, as a forward that changes them is refused."""
    return {
        path: values[path].detach().requires_grad_(own.requires_grad)
        if path in source.parameters
        else values[path].clone()
        for path, own in source.tensors.items()
    }


def widest(
    source: UserModule, batch: TorchBatch, *, training: bool
) -> tuple[TorchBatch, torch.dtype]:
    """The batch in float64, unless the module insists on its own dtype."""
    wide = batches.each(lambda x: copy_of(x, torch.float64), batch)
    sandbox = Sandbox(source, own_values(source, torch.float64), torch.float64, training=training)
    try:
        sandbox.call(batches.each(torch.clone, wide))
    except Exception:  # The user's forward may raise anything.
        return batch, source.dtype
    return wide, torch.float64
