"""A step of DP-SGD, beside Opacus in both of its modes and beside a step without privacy."""

import copy
import functools
import importlib.util
import itertools
import sys
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import optax
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import jaxgrad as jg
from benchmarks.common import twins
from benchmarks.common.harness import Contender, compare
from benchmarks.common.mlps import DEVICE, tensors, torch_settings
from benchmarks.common.results import Comparison
from benchmarks.training import mlp_steps
from benchmarks.training.real_models import Data, Place, with_opacus_layers, without_dropout

BATCH, CLIP, NOISE = 256, 1.0, 1.0
MODES = {"ghost": "Opacus, ghost clipping", "hooks": "Opacus, hooks"}
_CHECKED_ROWS = 16


class Case(NamedTuple):
    make: Callable[[], tuple[str, nn.Module, Callable[[int], Data]]]
    """Gives a name, the module, and what draws a number of rows."""
    steps: int
    peer_steps: int


def dense(*sizes: int) -> tuple[str, nn.Module, Callable[[int], Data]]:
    torch.manual_seed(0)
    layers = [each for pair in itertools.pairwise(sizes) for each in (nn.Linear(*pair), nn.ReLU())]

    def draw(rows: int) -> Data:
        rng = np.random.default_rng(0)
        return rng.standard_normal((rows, sizes[0]), np.float32), rng.integers(sizes[-1], size=rows)

    return "-".join(map(str, sizes)), nn.Sequential(*layers[:-1]).to(DEVICE), draw


def _of_twins(make: Callable[[], twins.Twins]) -> tuple[str, nn.Module, Callable[[int], Data]]:
    pair = make()
    return pair.name, pair.net, pair.data


CASES = [
    Case(functools.partial(dense, 14, 64, 64, 64, 64, 64, 2), 512, 16),
    Case(functools.partial(dense, 784, 512, 512, 10), 48, 8),
    Case(functools.partial(_of_twins, twins.cnn), 2, 1),
    Case(functools.partial(_of_twins, twins.lstm), 24, 2),
    Case(functools.partial(_of_twins, twins.transformer), 32, 2),
]


def opacus_steps(
    net: nn.Module, optimizer: Any, data: Data, *, mode: str, noise: float, batch_size: int
) -> Callable[[int], None]:
    """Gives what takes a number of steps. Rows are drawn from resident tensors, with no loader."""
    from opacus import PrivacyEngine

    x, y = tensors(*data)
    loader = DataLoader(TensorDataset(x, y), batch_size)
    private, optimizer, *own_loss, _ = PrivacyEngine().make_private(
        module=net.train(),
        optimizer=optimizer,
        criterion=nn.CrossEntropyLoss(),
        data_loader=loader,
        noise_multiplier=noise,
        max_grad_norm=CLIP,
        grad_sample_mode=mode,
    )
    loss = own_loss[0] if own_loss else nn.CrossEntropyLoss()

    def take(steps: int) -> None:
        draws = (torch.rand(len(x), device=DEVICE) < 1 / len(loader) for _ in range(steps))
        batches = ((x[each], y[each]) for each in draws)
        mlp_steps.epoch(lambda x, y: loss(private(x), y), optimizer, batches)

    return take


def _last_weight(net: nn.Module) -> np.ndarray:
    *_, weight, _ = net.parameters()
    return weight.detach().cpu().numpy().copy()


def in_opacus(net: nn.Module, data: Data, steps: int, mode: str) -> Contender:
    """Opacus has layers of its own for an LSTM and for attention, and neither model has dropout."""
    is_replaced = isinstance(net, twins.TorchLSTM | twins.TorchTransformer)
    own = with_opacus_layers(net) if is_replaced else copy.deepcopy(net)
    adam = torch.optim.Adam(own.parameters(), fused=True)
    take = opacus_steps(own, adam, data, mode=mode, noise=NOISE, batch_size=BATCH)

    def train() -> np.ndarray:
        take(steps)
        return _last_weight(own)

    def check() -> np.ndarray:
        own, rows = with_opacus_layers(net), tuple(part[:_CHECKED_ROWS] for part in data)
        sgd = torch.optim.SGD(own.parameters(), 0.1)
        opacus_steps(own, sgd, rows, mode=mode, noise=0.0, batch_size=_CHECKED_ROWS)(2)
        return _last_weight(own) - _last_weight(net)

    return Contender(MODES[mode], torch_settings(train), steps, check)


def in_jaxgrad(net: nn.Module, data: Data, steps: int) -> list[Contender]:
    fit = functools.partial(jg.fit, loss="cross_entropy")

    @functools.cache
    def check() -> np.ndarray:
        """With no noise, and every row in every batch, nothing is random."""
        own, sgd = without_dropout(net), optax.sgd(0.1)
        rows = {"subset": range(_CHECKED_ROWS), "batch_size": _CHECKED_ROWS}
        privacy = jg.Privacy(clip=CLIP, delta=1e-5, noise=0.0)
        fit(own, *data, **rows, epochs=2, optimizer=sgd, privacy=privacy)
        return _last_weight(own) - _last_weight(net)

    def contender(name: str, privacy: jg.Privacy | None) -> Contender:
        own = copy.deepcopy(net)

        def train() -> None:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "This model has been trained with privacy")
                fit(own, *data, steps=steps, batch_size=BATCH, privacy=privacy)

        return Contender(name, {"defaults": train}, steps, check)

    private = jg.Privacy(clip=CLIP, delta=1e-5, noise=NOISE)
    return [contender("jaxgrad", private), contender("jaxgrad, without privacy", None)]


def compare_steps(case: Case, place: Place = tuple) -> Comparison:
    name, net, draw = case.make()
    data = draw(case.steps * BATCH)
    with warnings.catch_warnings(action="ignore"):  # Opacus warns of its generator and its hooks.
        contenders = in_jaxgrad(net, place(data), case.steps)
        if importlib.util.find_spec("opacus"):
            contenders += [in_opacus(net, data, case.peer_steps, mode) for mode in MODES]
        else:
            print("Opacus is not installed, so it is left out.", file=sys.stderr)
        title = f"a private step, {name}, batch {BATCH}"
        return compare(title, "step", contenders, rounds=3, agree=mlp_steps.same_move)


def run() -> list[Comparison]:
    return list(map(compare_steps, CASES))
