"""What both libraries are given in a check."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch.nn import functional

from jaxgrad._base.types import External
from jaxgrad._torch import batches
from jaxgrad._torch.batches import TorchBatch
from jaxgrad._torch.comparison import IN_FLOAT32, IN_FLOAT64, Outcome, Tolerance
from jaxgrad._torch.modules import UserModule, copy_of
from jaxgrad._torch.sandbox import Sandbox, Tensors, TorchFunction

# What both libraries are given in a check.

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


# Runs a module for the check, without dropout and with its other random draws noted.

_DROPOUTS = "dropout dropout1d dropout2d dropout3d alpha_dropout feature_alpha_dropout".split()
_NATIVE_DROPOUTS = "dropout feature_dropout alpha_dropout feature_alpha_dropout".split()
_DROPOUT_RATES: dict[TorchFunction, tuple[int, str]] = {
    **{getattr(functional, name): (1, "p") for name in _DROPOUTS},
    **{getattr(torch, name + end): (1, "p") for name in _NATIVE_DROPOUTS for end in ("", "_")},
    **dict.fromkeys([torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu], (5, "dropout")),
    torch.native_dropout: (1, "p"),
    functional.scaled_dot_product_attention: (4, "dropout_p"),
    functional.multi_head_attention_forward: (10, "dropout_p"),
}
"""The place and name of the probability, in each function with dropout."""


class _Repeatable(Sandbox):
    is_nudged = False

    def run(
        self, func: TorchFunction, args: Sequence[External], kwargs: dict[str, External]
    ) -> External:
        if func in _DROPOUT_RATES:
            place, name = _DROPOUT_RATES[func]
            if place < len(args):
                args = [*args[:place], 0.0, *args[place + 1 :]]
            else:
                kwargs[name] = 0.0
        return super().run(func, args, kwargs)

    def recast(self, tensor: torch.Tensor) -> torch.Tensor:
        """Such a result was rounded to float32, as it is not in JAX."""
        wide = super().recast(tensor)
        if not self.is_nudged:
            return wide
        return torch.where(wide == wide.round(), wide, _nudged(wide, 1e-8))


class Watcher(_Repeatable):
    """Keeps each result with its layer, to name the first in which two runs part."""

    def __init__(
        self, source: UserModule, tensors: Tensors, dtype: torch.dtype, *, training: bool
    ) -> None:
        self.results: list[tuple[str, TorchFunction, torch.Tensor]] = []
        super().__init__(source, tensors, dtype, training=training)

    def run(
        self, func: TorchFunction, args: Sequence[External], kwargs: dict[str, External]
    ) -> External:
        result = super().run(func, args, kwargs)
        first = result[0] if isinstance(result, tuple) and result else result
        if isinstance(first, torch.Tensor):
            self.results.append((self.layer(), func, first.detach().clone()))
        return result


def run_in_torch(
    source: UserModule, trial: Trial, draws: list[np.ndarray] | None = None, *, nudge: bool = False
) -> Outcome:
    """Adds each random array to `draws`. A nudge moves every number by about its rounding."""
    tensors, batch = leaves(source, trial.values), batches.each(torch.clone, trial.batch)
    if nudge:
        size = 1e-13 if trial.dtype == torch.float64 else 1e-7
        tensors = leaves(source, {p: _nudged(t, size) for p, t in trial.values.items()})
    sandbox = _Repeatable(source, tensors, trial.dtype, training=trial.training)
    sandbox.is_nudged = nudge
    output = sandbox.call(batch)
    if draws is not None:
        draws += [each.numpy() for each in sandbox.draws.drawn]
    buffers = {
        path: tensor.numpy(force=True)
        for path, tensor in sandbox.state().items()
        if path not in source.parameters
    }
    trained = {
        path: t for path, t in tensors.items() if path in source.parameters and t.requires_grad
    }
    return Outcome(output.numpy(force=True), _gradients(output, trained), buffers)


def _gradients(output: torch.Tensor, trained: Tensors) -> dict[str, np.ndarray]:
    if not (trained and output.requires_grad):
        return {}
    weights = torch.from_numpy(output_weights(output.shape)).to(output.dtype)
    total = (output * weights).sum().real  # Given the weights, `grad` would import sympy.
    try:
        found = torch.autograd.grad(total, list(trained.values()), materialize_grads=True)
    except RuntimeError as error:
        # torch runs some modules that it cannot differentiate. They have outputs to compare.
        if "inplace" in str(error).lower() or "is not implemented" in str(error):
            return {}
        raise
    return {path: summary(g.to_dense().numpy()) for path, g in zip(trained, found, strict=True)}


def _nudged(tensor: torch.Tensor, size: float) -> torch.Tensor:
    if not tensor.is_floating_point():
        return tensor
    noise = np.random.default_rng(tensor.numel()).uniform(1 - size, 1 + size, tuple(tensor.shape))
    return tensor * torch.from_numpy(noise).to(tensor.dtype)
