"""Losses on a network's slope and curvature, as an `Objective` and in PyTorch's own loop."""

import functools
import itertools
import os
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from flax import nnx
from torch import nn

import jaxgrad as jg
from benchmarks.common.harness import alternating, forget_programs, timed
from benchmarks.common.report import duration, ratio
from benchmarks.common.results import Measured, Table

_ROWS, _BATCH, _WIDTH = 2**16, 256, 32
_EPOCHS = 8
"""Of jaxgrad's calls, which each also trace the objective."""


def network() -> nn.Module:
    torch.manual_seed(0)
    sizes = itertools.pairwise([2, _WIDTH, _WIDTH, _WIDTH])
    hidden = [each for pair in sizes for each in (nn.Linear(*pair), nn.Tanh())]
    return nn.Sequential(*hidden, nn.Linear(_WIDTH, 1))


def slope(u: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    return torch.autograd.grad(u.sum(), x, create_graph=True)[0]


def eikonal(model: nn.Module, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    u = model(x.requires_grad_())
    return (slope(u, x).norm(dim=1) - 1) ** 2 + (u[:, 0] - y) ** 2


def eikonal_in_jax(model: Callable, x: jax.Array, y: jax.Array) -> jax.Array:
    norms = jnp.linalg.norm(jax.grad(lambda x: model(x).sum())(x), axis=1)
    return (norms - 1) ** 2 + (model(x)[:, 0] - y) ** 2


def poisson(model: nn.Module, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    """On the unit square. The factor makes the solution 0 on its edges."""
    x.requires_grad_()
    edges = x * (1 - x)
    first = slope(model(x)[:, 0] * edges[:, 0] * edges[:, 1], x)
    return (slope(first[:, 0], x)[:, 0] + slope(first[:, 1], x)[:, 1] + y) ** 2


def poisson_in_jax(model: Callable, x: jax.Array, y: jax.Array) -> jax.Array:
    def u(x: jax.Array) -> jax.Array:
        edges = x * (1 - x)
        return jnp.sum(model(x)[:, 0] * edges[:, 0] * edges[:, 1])

    second = (jax.grad(lambda x, i=i: jax.grad(u)(x)[:, i].sum())(x)[:, i] for i in range(2))
    return (sum(second) + y) ** 2


def loop(function: Callable, x: torch.Tensor, y: torch.Tensor, threads: int) -> float:
    """The mean loss of one epoch."""
    torch.set_num_threads(threads)
    net, total = network(), torch.zeros(())
    optimizer = torch.optim.Adam(net.parameters(), fused=True)
    for rows, targets in zip(x.split(_BATCH), y.split(_BATCH), strict=True):
        optimizer.zero_grad()
        loss = function(net, rows, targets).mean()
        loss.backward()
        optimizer.step()
        total += loss.detach()
    return total.item() * _BATCH / len(x)


def fit(make: Callable, function: Callable, x: torch.Tensor, y: torch.Tensor) -> float:
    """The mean loss of the first epoch."""
    options = {"epochs": _EPOCHS, "batch_size": _BATCH, "shuffle": False}
    return jg.fit(make(), x, y, loss=jg.Objective(function), **options).train_loss[0]


def case(name: str, function: Callable, in_jax: Callable) -> list[Any]:
    x = torch.from_numpy(np.random.default_rng(0).random((_ROWS, 2), np.float32))
    y = 2 * torch.pi**2 * torch.sin(torch.pi * x).prod(dim=1)
    converted = jg.from_torch(network())
    ours = [
        functools.partial(fit, network, function, x, y),
        functools.partial(fit, functools.partial(nnx.clone, converted), in_jax, x, y),
    ]
    theirs = [functools.partial(loop, function, x, y, n) for n in {1, os.cpu_count() or 1}]
    forget_programs()
    firsts, losses = zip(*map(timed, ours), strict=True)
    np.testing.assert_allclose(losses, theirs[0](), rtol=1e-3)

    seconds, steps = alternating(*ours, *theirs, rounds=3), _ROWS // _BATCH
    pytorch, cells = min(seconds[2:]) / steps, []
    for first, warm in zip(firsts, seconds, strict=False):
        step = warm / (_EPOCHS * steps)
        cells += [Measured([pytorch / step], ratio), Measured([first - warm], duration)]
    return [name, Measured([pytorch], duration), *cells]


def run() -> Table:
    header = ["loss", "a step in PyTorch", "written in torch", "its first call adds"]
    header += ["written in JAX", "its first call adds"]
    cases = ("eikonal", eikonal, eikonal_in_jax), ("Poisson", poisson, poisson_in_jax)
    return Table(header, [case(*each) for each in cases])
