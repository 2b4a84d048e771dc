"""Training steps, on arrays and on windows."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np
import optax
import torch
from flax import nnx
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import jaxgrad as jg
from benchmarks.common.harness import Contender, compare
from benchmarks.common.mlps import (
    ADAM,
    AS_MODULE,
    AS_OWN_CLASS,
    DEVICE,
    OwnMLP,
    pair,
    plain_epoch,
    plain_weights,
    points,
    tensors,
    torch_settings,
)
from benchmarks.common.results import Comparison

Batches = Callable[[int, bool], Iterable[Any]]
"""From a number of rows, and whether to shuffle them, to an epoch of (x, y)."""

CHECKED_STEPS = 4
_LENGTH = 64


def epoch(loss: Callable[..., torch.Tensor], optimizer: Any, batches: Iterable[Any]) -> None:
    for x, y in batches:
        optimizer.zero_grad()
        loss(x, y).backward()
        optimizer.step()


def resident(x: torch.Tensor, y: torch.Tensor, rows: int, size: int, shuffle: bool) -> Any:
    order = (torch.randperm if shuffle else torch.arange)(rows, device=DEVICE)
    return ((x.index_select(0, each), y.index_select(0, each)) for each in order.split(size))


def in_torch(
    name: str,
    net: nn.Module,
    batches: Batches,
    size: int,
    steps: int,
    *,
    compiled: bool = False,
) -> Contender:
    start, net = net.state_dict(), copy.deepcopy(net).train()
    adam = torch.optim.Adam(net.parameters(), fused=True)

    def eager(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        return nn.functional.mse_loss(net(x), y)

    if compiled:
        torch.compiler.reset()
    mode = "reduce-overhead" if DEVICE == "cuda" else None
    loss = torch.compile(eager, dynamic=False, mode=mode) if compiled else eager

    def train() -> np.ndarray:
        epoch(loss, adam, batches(steps * size, True))
        return net[-1].weight.detach().cpu().numpy()

    def check() -> np.ndarray:
        net.load_state_dict(start)
        epoch(loss, torch.optim.SGD(net.parameters(), 0.01), batches(CHECKED_STEPS * size, False))
        return (net[-1].weight - start[f"{len(net) - 1}.weight"]).detach().cpu().numpy()[0]

    return Contender(name, torch_settings(train), steps, check)


def sliced(data: Any, size: int) -> Batches:
    return lambda rows, shuffle: resident(*tensors(*data), rows, size, shuffle)


def in_eager_torch(data: Any, size: int, steps: int) -> Contender:
    name = "PyTorch, resident tensors, fused Adam"
    return in_torch(name, pair(2, 1)[1], sliced(data, size), size, steps)


def in_jaxgrad(model: jg.MLP, data: Callable[[], Any], size: int, steps: int) -> Contender:
    trained = nnx.clone(model)

    def train() -> Any:
        return jg.fit(trained, *data(), steps=steps, batch_size=size)

    def check() -> np.ndarray:
        options = {"shuffle": False, "optimizer": optax.sgd(0.01), "batch_size": size}
        jg.fit(
            own := nnx.clone(model),
            *data(),
            epochs=1,
            subset=range(CHECKED_STEPS * size),
            **options,
        )
        return np.asarray(own.head.kernel[...] - model.head.kernel[...])[:, 0]

    return Contender("jaxgrad", {"defaults": train}, steps, check=check)


def in_plain_jax(model: jg.MLP, data: Any, size: int, steps: int) -> Contender:
    """It checks nothing, and compiles again for each number of rows."""
    start = plain_weights(model)

    def train() -> Any:
        order = np.random.default_rng(0).permutation(steps * size).reshape(steps, size)
        return jax.block_until_ready(plain_epoch(ADAM, *start, *data, order))

    def check() -> np.ndarray:
        order = np.arange(CHECKED_STEPS * size).reshape(-1, size)
        (_, head), _ = plain_epoch(optax.sgd(0.01), *start, *data, order)
        return np.asarray(head - model.head.kernel[...])[:, 0]

    return Contender("plain JAX, an epoch in `lax.scan`", {"defaults": train}, steps, check)


def same_move(theirs: np.ndarray, ours: np.ndarray) -> bool:
    return np.linalg.norm(theirs - ours) < 0.01 * np.linalg.norm(ours)


def on_arrays(size: int, steps: int, peer_steps: int) -> Comparison:
    data, (model, net) = points(size * steps, 2), pair(2, 1)

    def loader(rows: int, shuffle: bool) -> Any:
        dataset = TensorDataset(*(torch.from_numpy(part[:rows]) for part in data))
        return ((x.to(DEVICE), y.to(DEVICE)) for x, y in DataLoader(dataset, size, shuffle))

    contenders = [
        in_jaxgrad(model, lambda: data, size, steps),
        in_eager_torch(data, size, peer_steps),
        in_torch(
            "PyTorch, `torch.compile`, fused Adam",
            net,
            sliced(data, size),
            size,
            peer_steps,
            compiled=True,
        ),
        in_torch("PyTorch, `DataLoader`", net, loader, size, peer_steps // 4),
        in_plain_jax(model, data, size, steps),
    ]
    title = f"`fit`, 5 x 64 BatchNorm MLP, batch {size:,}"
    return compare(title, "step", contenders, rounds=5, agree=same_move)


def on_windows(size: int = 256, steps: int = 1024) -> Comparison:
    (series, labels), (model, net) = points(size * steps + _LENGTH - 1, 5), pair((_LENGTH, 5), 1)
    series_list, labels_list = series.tolist(), labels.tolist()

    def windows() -> tuple[jg.Windows]:
        return (jg.Windows(series, labels, length=_LENGTH, horizon=0),)

    def strided(rows: int, shuffle: bool) -> Any:
        x, y = tensors(series, labels)
        view = x.as_strided((len(x) - _LENGTH + 1, _LENGTH, 5), (5, 5, 1))
        return resident(view, y[_LENGTH - 1 :], rows, size, shuffle)

    def listed(source: Any, targets: Any) -> Batches:
        def batches(rows: int, shuffle: bool) -> Any:
            order = np.random.default_rng(0).permutation(rows) if shuffle else np.arange(rows)
            for starts in order.reshape(-1, size).tolist():
                x = [source[start : start + _LENGTH] for start in starts]
                y = [targets[start + _LENGTH - 1] for start in starts]
                yield tensors(np.array(x, np.float32), np.array(y, np.float32))

        return batches

    # The same rows, written out: 64 times the memory.
    arrays = [np.array(part) for part in windows()[0].batch(np.arange(size * steps))]
    contenders = [
        in_jaxgrad(model, windows, size, steps),
        dataclasses.replace(
            in_jaxgrad(model, lambda: arrays, size, steps), name="jaxgrad, the windows as arrays"
        ),
        in_torch("PyTorch, a strided view, fused Adam", net, strided, size, 128),
        in_torch("PyTorch, `torch.compile`, fused Adam", net, strided, size, 128, compiled=True),
        in_torch("PyTorch, lists of NumPy slices", net, listed(series, labels), size, 128),
        in_torch(
            "PyTorch, Python lists of slices", net, listed(series_list, labels_list), size, 32
        ),
    ]
    return compare("`fit` on windows of 64 x 5, batch 256", "step", contenders, agree=same_move)


def one_short_epoch(rows: int = 951, size: int = 256) -> Comparison:
    """A late network of a recursion. Each call makes an optimizer, as a new network needs."""
    data, (model, net) = points(max(rows, CHECKED_STEPS * size), 2), pair(2, 1)
    x, y = (part[:rows] for part in data)
    steps, own = -(-rows // size), copy.deepcopy(net).train()

    def theirs() -> None:
        adam = torch.optim.Adam(own.parameters(), fused=True)
        loss = lambda x, y: nn.functional.mse_loss(own(x), y)
        epoch(loss, adam, resident(*tensors(x, y), rows, size, True))

    def ours(name: str, make: Callable[[], Any], head: Callable[[Any], Any]) -> Contender:
        def check() -> np.ndarray:
            options = {"batch_size": size, "shuffle": False, "optimizer": optax.sgd(0.01)}
            jg.fit(checked := make(), *data, epochs=1, **options)
            return np.ravel(head(checked)) - np.ravel(model.head.kernel[...])

        train = functools.partial(jg.fit, make(), x, y, epochs=1, batch_size=size)
        return Contender(name, {"defaults": train}, steps, check)

    contenders = [
        ours("jaxgrad", lambda: nnx.clone(model), lambda each: each.head.kernel[...]),
        ours(AS_MODULE, lambda: copy.deepcopy(net), lambda each: each[-1].weight.detach().cpu()),
        ours(AS_OWN_CLASS, lambda: OwnMLP(model), lambda each: each.inner.head.kernel[...]),
        dataclasses.replace(
            in_eager_torch(data, size, steps),
            settings=torch_settings(theirs),
        ),
    ]
    title = f"`fit`, 5 x 64 BatchNorm MLP, one epoch of {rows} rows"
    return compare(title, "step", contenders, rounds=21, agree=same_move)


def run() -> list[Comparison]:
    sizes = [(32, 8192, 256), (256, 1024, 192), (4096, 64, 24)]
    return [*(on_arrays(*each) for each in sizes), one_short_epoch(), on_windows()]
