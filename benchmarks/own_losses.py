"""What a loss costs when it is written in torch, beside its built-in twin."""

import functools

import numpy as np
import torch
from torch import nn
from torch.nn import functional

import jaxgrad as jg
from benchmarks.harness import alternating
from benchmarks.pages import table
from benchmarks.report import duration

_ROWS, _WIDTH, _OUTPUTS = 2**18, 64, 10
_RNG = np.random.default_rng(0)
_TWINS = {
    "squared error": (
        nn.MSELoss(),
        lambda output, y: (output - y).square().mean(),
        _RNG.random((_ROWS, _OUTPUTS), np.float32),
    ),
    "cross-entropy": (
        nn.CrossEntropyLoss(),
        lambda output, y: functional.cross_entropy(output, y),
        _RNG.integers(_OUTPUTS, size=_ROWS),
    ),
    "binary cross-entropy": (
        nn.BCEWithLogitsLoss(),
        lambda output, y: functional.binary_cross_entropy_with_logits(output, y),
        _RNG.integers(2, size=(_ROWS, _OUTPUTS)).astype(np.float32),
    ),
}


def network() -> nn.Module:
    torch.manual_seed(0)
    hidden = [each for _ in range(4) for each in (nn.Linear(_WIDTH, _WIDTH), nn.ReLU())]
    return nn.Sequential(nn.Linear(14, _WIDTH), nn.ReLU(), *hidden, nn.Linear(_WIDTH, _OUTPUTS))


def case(name: str) -> list[str]:
    *losses, y = _TWINS[name]
    x, net = _RNG.normal(size=(_ROWS, 14)).astype(np.float32), network()
    norms = [functools.partial(jg.grad_norms, net, x, y, loss=loss) for loss in losses]
    np.testing.assert_allclose(*(call().norm for call in norms), rtol=1e-3)
    fits = [functools.partial(jg.fit, network(), x, y, loss=loss, epochs=1) for loss in losses]
    cells = [name]
    for calls in (norms, fits):
        built_in, own = alternating(*calls)
        cells += [duration(built_in), f"{duration(own)} ({own / built_in:.2f}x)"]
    return cells


def run() -> list[str]:
    header = ["loss", "`grad_norms`, built in", "in torch", "an epoch, built in", "in torch"]
    return [table(header, map(case, _TWINS))]
