"""Per-example gradient norms."""

import contextlib
import copy
import functools
import warnings
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax
import torch
from torch import nn

import jaxgrad as jg
from benchmarks.common.harness import Call, Contender, compare
from benchmarks.common.mlps import (
    AS_MODULE,
    AS_OWN_CLASS,
    OwnMLP,
    pair,
    plain_forward,
    plain_weights,
    points,
    tensors,
    torch_settings,
)
from benchmarks.common.results import Comparison

Score = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


def backward_loop(net: nn.Module, loss: Score = nn.functional.mse_loss) -> Score:
    params = list(net.parameters())

    def score(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        net.zero_grad()
        loss(net(x), y).backward()
        return nn.utils.get_total_norm([p.grad for p in params], foreach=True)[None]

    return score


def torch_func(net: nn.Module, criterion: Score = nn.functional.mse_loss) -> Score:
    params = {name: p.detach() for name, p in net.named_parameters()}

    def loss(params: Any, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        return criterion(torch.func.functional_call(net, params, x[None]), y[None])

    def score(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        each = torch.func.vmap(torch.func.grad(loss), (None, 0, 0))(params, x, y)
        return torch.stack([_norms(g) for g in each.values()]).norm(dim=0)

    return score


def factored_by_hand(net: nn.Sequential) -> Score:
    """One backward pass to the layers' outputs, and a formula for each kind of layer."""

    def score(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        seen = []
        for layer in net:
            before, x = x, layer(x)
            if not isinstance(layer, nn.LeakyReLU):
                seen.append((layer, before, x))
        errors = torch.autograd.grad((x - y).square().mean(1).sum(), [out for *_, out in seen])
        total = 0
        with torch.no_grad():
            for (layer, before, _), error in zip(seen, errors, strict=True):
                if isinstance(layer, nn.Linear):
                    total += _norms(error) ** 2 * (_norms(before) ** 2 + (layer.bias is not None))
                else:
                    statistics = layer.running_mean, layer.running_var
                    scaled = nn.functional.batch_norm(before, *statistics).mul_(error)
                    total += _norms(error) ** 2 + _norms(scaled) ** 2
            return total.sqrt()

    return score


def with_backpack(net: nn.Module) -> Score:
    from backpack import backpack, extend, extensions

    net, loss = extend(copy.deepcopy(net)), extend(nn.MSELoss(reduction="sum"))

    def score(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        net.zero_grad()
        with warnings.catch_warnings(action="ignore"), backpack(extensions.BatchL2Grad()):
            loss(net(x), y).backward()
        return sum(p.batch_l2 for p in net.parameters()).sqrt() / y.shape[1]

    return score


def in_torch(name: str, score: Score, data: Any, rows: int, chunks: list[int]) -> Contender:
    def run(chunk: int) -> np.ndarray:
        x, y = (part.split(chunk) for part in tensors(*(part[:rows] for part in data)))
        return torch.cat(list(map(score, x, y))).cpu().numpy()

    return Contender(name, torch_settings(run, chunks), rows)


def in_jax(model: jg.MLP, data: Any, rows: int, chunks: list[int]) -> list[Contender]:
    params, statistics = plain_weights(model)
    x, y = (part[:rows] for part in data)

    def loss(params: Any, x: Any, y: Any) -> Any:
        return ((plain_forward(params, statistics, x)[0] - y) ** 2).mean()

    def norm(params: Any, x: Any, y: Any) -> Any:
        return optax.tree.norm(jax.grad(loss)(params, x, y))

    @functools.partial(jax.jit, static_argnums=0)
    def chunked(chunk: int, params: Any, x: Any, y: Any) -> Any:
        return jax.lax.map(lambda row: norm(params, *row), (x, y), batch_size=chunk)

    @functools.partial(jax.jit, static_argnums=0)
    def microbatched(chunk: int, params: Any, x: Any, y: Any) -> Any:
        options = {"microbatch_size": chunk, "metrics_fn": optax.tree.norm}
        gradient = optax.microbatching.micro_grad(loss, batch_argnums=(1, 2), **options)
        return gradient(params, x, y)[1].metrics

    each = jax.jit(jax.vmap(norm, (None, 0, 0)))

    def looped(chunk: int, params: Any, x: Any, y: Any) -> Any:
        starts = range(0, len(x), chunk)
        return np.concatenate([each(params, x[i : i + chunk], y[i : i + chunk]) for i in starts])

    def settings(program: Any, how: str = "") -> dict[str, Call]:
        run = lambda chunk: np.asarray(program(chunk, params, x, y))
        return {f"chunk {chunk:,}{how}": functools.partial(run, chunk) for chunk in chunks}

    plain = settings(chunked, ", `lax.map`") | settings(looped, ", Python loop")
    return [
        Contender("plain JAX `vmap(grad)`, chunked", plain, rows),
        Contender("`optax.microbatching`", settings(microbatched), rows),
    ]


def in_jaxgrad(model: Any, data: Any, name: str = "jaxgrad") -> Contender:
    return Contender(name, {"defaults": lambda: jg.grad_norms(model, *data).norm}, len(data[0]))


def run() -> list[Comparison]:
    data, (model, net) = points(262_144, 2), pair(2, 1)
    jg.fit(model, *data, epochs=1)
    net = jg.to_torch(model, like=net)
    contenders = [
        in_jaxgrad(model, data),
        in_jaxgrad(net, data, AS_MODULE),
        in_torch("PyTorch, one `backward()` per example", backward_loop(net), data, 512, [1]),
        in_torch("`torch.func`", torch_func(net), data, 8192, [128, 256, 1024]),
        *in_jax(model, data, 32_768, [64, 256, 1024, 4096]),
        in_torch(
            "PyTorch, factored by hand", factored_by_hand(net), data, 131_072, [1024, 4096, 16_384]
        ),
    ]
    with contextlib.suppress(ImportError):
        contenders.append(in_torch("BackPACK", with_backpack(net), data, 32_768, [1024, 4096]))
    pool = compare("`grad_norms`, 5 x 64 BatchNorm MLP, 262,144 rows", "row", contenders, rounds=5)

    few = [part[:256] for part in data]
    contenders = [
        in_jaxgrad(model, few),
        in_jaxgrad(net, few, AS_MODULE),
        in_jaxgrad(OwnMLP(model), few, AS_OWN_CLASS),
        in_torch("`torch.func`", torch_func(net), few, 256, [128, 256]),
        in_torch("PyTorch, factored by hand", factored_by_hand(net), few, 256, [256]),
        in_jax(model, few, 256, [64, 256])[0],
    ]
    small = compare("`grad_norms`, 5 x 64 BatchNorm MLP, 256 rows", "row", contenders, rounds=21)

    data, (model, net) = (
        points(16_384, 784, 10),
        pair(784, 10, depth=2, width=512, batch_norm=False),
    )
    contenders = [
        in_jaxgrad(model, data),
        in_torch("PyTorch, one `backward()` per example", backward_loop(net), data, 128, [1]),
        in_torch("`torch.func`", torch_func(net), data, 128, [8, 32]),
        *in_jax(model, data, 512, [4, 16, 64]),
        in_torch("PyTorch, factored by hand", factored_by_hand(net), data, 8192, [256, 1024, 4096]),
    ]
    return [pool, small, compare("`grad_norms`, 784-512-512-10, 16,384 rows", "row", contenders)]


def _norms(rows: torch.Tensor) -> torch.Tensor:
    return torch.linalg.vector_norm(rows.flatten(1), dim=1)
