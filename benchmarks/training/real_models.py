"""Norms and training for a CNN, an LSTM and a transformer, passed as PyTorch modules or in Flax."""

import copy
import dataclasses
import functools
import importlib.util
import sys
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import optax
import torch
from flax import nnx
from torch import nn
from torch.nn.functional import cross_entropy

import jaxgrad as jg
from benchmarks.common import twins
from benchmarks.common.harness import Contender, compare
from benchmarks.common.mlps import DEVICE, tensors, torch_settings
from benchmarks.common.results import Comparison
from benchmarks.common.twins import Twins
from benchmarks.gradients import norms
from benchmarks.training import mlp_steps

BATCH = 128
Data = tuple[Any, Any]
Place = Callable[[Data], Data]


class Case(NamedTuple):
    make: Callable[[], Twins]
    rows: int
    """Those that jaxgrad scores in a call. The peers take a part of them."""
    chunks: list[int]
    steps: int


CASES = [
    Case(twins.cnn, 1024, [16, 64], 6),
    Case(twins.lstm, 8192, [128, 512], 48),
    Case(twins.transformer, 8192, [128, 512], 64),
]


def without_dropout(net: nn.Module) -> nn.Module:
    """For Opacus, which scores only in training mode, and to compare steps between libraries."""
    net = copy.deepcopy(net).train()
    for layer in net.modules():
        if isinstance(layer, nn.Dropout):
            layer.p = 0.0
    return net


def with_opacus_layers(net: nn.Module) -> nn.Module:
    """Opacus' own LSTM and attention, whose parts its hooks and `torch.func` can see into."""
    from opacus import layers

    net = without_dropout(net)
    for parent in list(net.modules()):
        for name, old in parent.named_children():
            if isinstance(old, nn.LSTM):
                new = layers.DPLSTM(
                    old.input_size, old.hidden_size, old.num_layers, batch_first=True
                )
            elif isinstance(old, nn.MultiheadAttention):
                new = layers.DPMultiheadAttention(old.embed_dim, old.num_heads, batch_first=True)
                new.out_proj.register_forward_pre_hook(_heads_side_by_side)
            else:
                continue
            new.load_state_dict(old.state_dict())
            setattr(parent, name, new.to(DEVICE))
    return net


def _heads_side_by_side(layer: nn.Module, inputs: tuple[torch.Tensor]) -> torch.Tensor:
    """With `batch_first`, Opacus 1.6 leaves out the transposition that joins the heads."""
    (x,) = inputs
    return x.view(len(x), twins.HEADS, x.shape[1], -1).transpose(1, 2).reshape(x.shape)


def ghost_norms(net: nn.Module) -> norms.Score:
    from opacus.grad_sample import GradSampleModuleFastGradientClipping as Hooked

    hooked = Hooked(with_opacus_layers(net), loss_reduction="sum", use_ghost_clipping=True)

    def score(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        hooked.zero_grad()
        cross_entropy(hooked(x), y, reduction="sum").backward()
        return hooked.get_norm_sample().detach()

    return score


def norm_peers(case: Case, net: nn.Module, data: Data) -> list[Contender]:
    rows, chunks = len(data[0]) // 8, case.chunks
    plain = without_dropout(net)
    loop = norms.backward_loop(plain, cross_entropy)
    name = "PyTorch, one `backward()` per example"
    peers = [norms.in_torch(name, loop, data, min(rows, 96), [1])]
    if importlib.util.find_spec("opacus") is None:
        print("Opacus is not installed, so it and `torch.func` are left out.", file=sys.stderr)
        return peers
    # `vmap` has no rule for PyTorch's fused LSTM.
    mapped = with_opacus_layers(net) if isinstance(net, twins.TorchLSTM) else plain
    ghost = ghost_norms(net)
    return [
        *peers,
        norms.in_torch("`torch.func`", norms.torch_func(mapped, cross_entropy), data, rows, chunks),
        norms.in_torch("Opacus, ghost norms", ghost, data, rows, chunks),
    ]


def scoring(name: str, model: nn.Module | nnx.Module, data: Data) -> Contender:
    score = lambda: jg.grad_norms(model, *data, loss="cross_entropy").norm
    return Contender(name, {"defaults": score}, len(data[0]))


def both_ways(make: Callable[..., Contender], pair: Twins) -> list[Contender]:
    return [
        make("jaxgrad, the PyTorch module", lambda net: net),
        make("jaxgrad, its twin in Flax", pair.in_flax),
    ]


def compare_norms(case: Case, place: Place = tuple) -> Comparison:
    pair = case.make()
    data = pair.data(case.rows)
    ours = place(data)
    contenders = [
        *both_ways(lambda name, convert: scoring(name, convert(pair.net), ours), pair),
        *norm_peers(case, pair.net, data),
    ]
    with warnings.catch_warnings(action="ignore"):  # Opacus' hooks warn on every call.
        return compare(
            f"`grad_norms`, {pair.name}, {case.rows:,} rows", "row", contenders, rounds=3
        )


def compare_vocabularies(rows: int, place: Place = tuple) -> Comparison:
    """The larger table starts with the smaller, so that both give the same norms for its words."""
    small, large = twins.transformer(1000), twins.transformer(30_000)
    table = large.net.words.weight.detach().clone()
    table[:1000] = small.net.words.weight.detach()
    large.net.load_state_dict(small.net.state_dict() | {"words.weight": table})
    known = small.data(rows)
    check = lambda: jg.grad_norms(large.net, *known, loss="cross_entropy").norm
    contenders = [
        dataclasses.replace(
            scoring("jaxgrad, 30,000 words", large.net, place(large.data(rows))), check=check
        ),
        scoring("jaxgrad, 1,000 words", small.net, place(known)),
    ]
    return compare("`grad_norms`, that transformer by its vocabulary", "row", contenders)


def _head(model: nn.Module | nnx.Module) -> np.ndarray:
    if isinstance(model, nn.Module):
        return model.head.weight.detach().cpu().numpy().copy()
    return np.array(model.head.kernel[...]).T


def fitting(
    net: nn.Module, data: Data, steps: int, name: str, convert: Callable[[nn.Module], Any]
) -> Contender:
    fit = functools.partial(jg.fit, loss="cross_entropy", batch_size=BATCH)
    trained = convert(copy.deepcopy(net))

    def check() -> np.ndarray:
        own, rows = convert(without_dropout(net)), range(mlp_steps.CHECKED_STEPS * BATCH)
        fit(own, *data, epochs=1, subset=rows, shuffle=False, optimizer=optax.sgd(0.01))
        return _head(own) - _head(net)

    train = lambda: fit(trained, *data, steps=steps)
    return Contender(name, {"defaults": train}, steps, check=check)


def in_pytorch(net: nn.Module, data: Data, steps: int) -> Contender:
    x, y = tensors(*data)

    def epoch(own: nn.Module, optimizer: Any, steps: int, shuffle: bool) -> np.ndarray:
        batches = mlp_steps.resident(x, y, steps * BATCH, BATCH, shuffle)
        mlp_steps.epoch(lambda x, y: cross_entropy(own(x), y), optimizer, batches)
        return _head(own)

    def check() -> np.ndarray:
        own = without_dropout(net)
        sgd = torch.optim.SGD(own.parameters(), 0.01)
        return epoch(own, sgd, mlp_steps.CHECKED_STEPS, False) - _head(net)

    layouts = {"": torch.preserve_format}
    if isinstance(net, twins.TorchCNN):
        layouts[", channels last"] = torch.channels_last
    settings = {}
    for words, layout in layouts.items():
        own = copy.deepcopy(net).train().to(memory_format=layout)
        adam = torch.optim.Adam(own.parameters(), fused=True)
        calls = torch_settings(functools.partial(epoch, own, adam, steps, True))
        settings |= {setting + words: call for setting, call in calls.items()}
    return Contender("PyTorch, fused Adam", settings, steps, check)


def compare_training(case: Case, place: Place = tuple) -> Comparison:
    pair = case.make()
    data = pair.data(max(case.steps, mlp_steps.CHECKED_STEPS) * BATCH)
    contenders = [
        *both_ways(functools.partial(fitting, pair.net, place(data), case.steps), pair),
        in_pytorch(pair.net, data, case.steps),
    ]
    title = f"`fit`, {pair.name}, batch {BATCH}"
    return compare(title, "step", contenders, rounds=3, agree=mlp_steps.same_move)


def run() -> list[Comparison]:
    return [*map(compare_norms, CASES), compare_vocabularies(8192), *map(compare_training, CASES)]
