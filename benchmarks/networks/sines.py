"""Training a sine network (SIREN) that is written as a PyTorch module."""

import copy

import numpy as np
import optax
import torch
from torch import nn

import jaxgrad as jg
from benchmarks.common.harness import Contender, compare
from benchmarks.common.mlps import DEVICE, points
from benchmarks.common.results import Comparison
from benchmarks.training.mlp_steps import CHECKED_STEPS, in_torch, same_move, sliced

_WIDTH, _OMEGA = 64, 30


class Sine(nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.sin(_OMEGA * x)


def siren() -> nn.Sequential:
    torch.manual_seed(0)
    layers = [nn.Linear(*sides) for sides in [(2, _WIDTH), *[(_WIDTH, _WIDTH)] * 2, (_WIDTH, 1)]]
    for number, layer in enumerate(layers):
        bound = (6 / _WIDTH) ** 0.5 / _OMEGA if number else 1 / 2
        nn.init.uniform_(layer.weight, -bound, bound)
    return nn.Sequential(*(each for layer in layers for each in (layer, Sine())))[:-1].to(DEVICE)


def at_batch(size: int, steps: int) -> Comparison:
    (x, y), net = points(size * steps, 2), siren()
    trained = copy.deepcopy(net)

    def check() -> np.ndarray:
        options = {"shuffle": False, "optimizer": optax.sgd(0.01), "batch_size": size}
        rows = range(CHECKED_STEPS * size)
        jg.fit(own := copy.deepcopy(net), x, y, epochs=1, subset=rows, **options)
        return (own[-1].weight - net[-1].weight).detach().cpu().numpy()[0]

    train = lambda: jg.fit(trained, x, y, steps=steps, batch_size=size)
    name = "PyTorch, resident tensors, fused Adam"
    contenders = [
        Contender("jaxgrad", {"defaults": train}, steps, check),
        in_torch(name, net, sliced((x, y), size), size, steps // 8),
    ]
    return compare(
        f"`fit`, a 3 x 64 SIREN module, batch {size:,}", "step", contenders, agree=same_move
    )


def run() -> list[Comparison]:
    return [at_batch(256, 2048), at_batch(4096, 256)]
