"""The recursion: each network fits what the last one left, on 60% of its points."""

import functools
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import torch
from flax import nnx
from matplotlib.figure import Figure
from torch import nn

import jaxgrad as jg
from benchmarks.common.harness import Contender, alternating, compare
from benchmarks.common.mlps import (
    ADAM,
    CORES,
    DEVICE,
    THREADS,
    in_layers,
    pair,
    plain_epoch,
    plain_forward,
    plain_weights,
    points,
    tensors,
)
from benchmarks.common.pages import save_figure
from benchmarks.common.report import duration
from benchmarks.common.results import Comparison, Measured, Result, Table

SIZES = [int(262_144 * 0.6**i) for i in range(12)]
BATCH = 256
_SAMPLED_STEPS = 2
_ATTACHED = "PyTorch, residual attached (estimate)"

Level = Callable[[Any, Any, Any, Any], tuple[Any, float | None]]
"""From (model, net, x, y) to the residual, and the seconds if they are an estimate."""


def in_jaxgrad(model: jg.MLP, net: nn.Module, x: Any, y: Any) -> tuple[Any, None]:
    jg.fit(model, x, y, epochs=1, batch_size=BATCH)
    return y - jg.predict(model, x), None


def in_plain_jax(model: jg.MLP, net: nn.Module, x: Any, y: Any) -> tuple[Any, None]:
    steps = len(x) // BATCH
    order = np.random.default_rng(0).permutation(len(x))[: steps * BATCH].reshape(steps, BATCH)
    trained = plain_epoch(ADAM, *plain_weights(model), x, y, order)
    return y - np.asarray(jax.jit(plain_forward)(*trained, x)[0]), None


def in_torch(attached: bool, threads: int) -> Level:
    def level(model: jg.MLP, net: nn.Module, x: Any, y: Any) -> tuple[Any, float | None]:
        torch.set_num_threads(threads)
        x, y = tensors(x)[0], tensors(y)[0] if isinstance(y, np.ndarray) else y
        adam = torch.optim.Adam(net.train().parameters(), fused=True)
        batches = torch.randperm(len(x), device=DEVICE)[: len(x) // BATCH * BATCH].split(BATCH)
        started = time.perf_counter()
        for rows in batches[:_SAMPLED_STEPS] if y.requires_grad else batches:
            adam.zero_grad()
            nn.functional.mse_loss(net(x[rows]), y[rows]).backward(retain_graph=attached)
            adam.step()
        net[-1].weight.sum().item()  # Waits for a GPU.
        estimate = (time.perf_counter() - started) * len(batches) / _SAMPLED_STEPS
        with torch.set_grad_enabled(attached):
            residual = y - torch.cat([net.eval()(chunk) for chunk in x.split(4096)])
        return residual, estimate if y.requires_grad else None

    return level


def recurse(level: Level, sizes: list[int] = SIZES) -> list[float]:
    (x, y), seconds = points(sizes[0], 2), []
    x, y = (part[np.argsort(x[:, 0])] for part in (x, y))
    for depth, size in enumerate(sizes):
        networks, started = pair(2, 1, seed=depth), time.perf_counter()
        y, estimate = level(*networks, x[:size], y[:size])
        assert float((y**2).mean().item()) < 0.1, "The recursion did not fit the data."
        seconds.append(estimate or time.perf_counter() - started)
    return seconds


def many() -> Comparison:
    x, y = points(32_768, 2)
    starts = [jg.MLP(2, 1, rngs=nnx.Rngs(seed)) for seed in range(8)]

    def trained(fit_all: Callable[[list[Any]], list[jg.History]]) -> Callable[[], np.ndarray]:
        return lambda: np.array([h.train_loss[-1] for h in fit_all(list(map(nnx.clone, starts)))])

    together = trained(lambda models: jg.fit_many(models, x, y, epochs=4))
    in_turn = trained(lambda models: [jg.fit(model, x, y, epochs=4) for model in models])
    contenders = [
        Contender("jaxgrad `fit_many`", {f"{CORES} cores": together}, 8),
        Contender("jaxgrad `fit`, one after another", {"defaults": in_turn}, 8),
    ]
    return compare(
        "Eight 5 x 64 networks, 512 steps each", "network", contenders, agree=np.array_equal
    )


def plot(times: Table) -> None:
    figure = Figure((7, 3.8), layout="constrained")
    ax = figure.subplots()
    for column, name in enumerate(times.header[2:], 2):
        cells = (row[column] for row in times.rows)
        values = [np.median(cell.values) for cell in cells if isinstance(cell, Measured)]
        style = ":" if name == _ATTACHED else "-"
        ax.plot(range(1, len(values) + 1), values, style, marker=".", label=name)
    ax.set(xlabel="network, each on 60% of the last one's rows", ylabel="seconds", yscale="log")
    ax.legend()
    save_figure(figure, "recursion.png")


def run() -> list[Result]:
    threads = min(THREADS, key=lambda n: sum(recurse(in_torch(False, n), SIZES[3:6])[1:]))
    seconds = {
        "jaxgrad": recurse(in_jaxgrad),
        "PyTorch, residual detached": recurse(in_torch(False, threads)),
        _ATTACHED: recurse(in_torch(True, CORES), SIZES[:4]),
        "plain JAX, recompiling": recurse(in_plain_jax),
    }
    cell = lambda times, i: Measured([times[i]], duration) if i < len(times) else "not run"
    rows = [
        [i + 1, f"{size:,}", *(cell(times, i) for times in seconds.values())]
        for i, size in enumerate(SIZES)
    ]
    make = lambda: jg.MLP(2, 1, rngs=nnx.Rngs(0))
    building = alternating(make, functools.partial(in_layers, make()), rounds=21)
    built = ["building each network", *(Measured([each], duration) for each in building)]
    return [
        Table(["network", "rows", *seconds], rows, plot),
        Table(["not in the times above", "`jg.MLP`", "PyTorch"], [built]),
        many(),
    ]
