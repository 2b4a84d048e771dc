"""What a loss costs when it is written in torch, beside its built-in twin."""

import functools
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional

import jaxgrad as jg
from benchmarks.common.harness import alternating
from benchmarks.common.report import change
from benchmarks.common.results import Measured, Table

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


def case(name: str) -> list[Any]:
    *losses, y = _TWINS[name]
    x, net = _RNG.normal(size=(_ROWS, 14)).astype(np.float32), network()
    norms = [functools.partial(jg.grad_norms, net, x, y, loss=loss) for loss in losses]
    np.testing.assert_allclose(*(call().norm for call in norms), rtol=1e-3)
    fits = [functools.partial(jg.fit, network(), x, y, loss=loss, epochs=1) for loss in losses]
    cells: list[Any] = [name]
    for calls in (norms, fits):
        built_in, own = alternating(*calls)
        cells.append(Measured([own / built_in], change))
    return cells


def run() -> Table:
    return Table(["loss", "`grad_norms`", "an epoch"], list(map(case, _TWINS)))
