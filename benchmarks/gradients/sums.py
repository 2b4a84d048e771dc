"""Sums over examples: moments beside BackPACK and `torch.func`, and the rest beside our norms."""

import copy
import functools
import importlib.util
import sys
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

import jaxgrad as jg
from benchmarks.common import twins
from benchmarks.common.harness import Contender, compare
from benchmarks.common.mlps import DEVICE, pair, points, tensors, torch_settings
from benchmarks.common.results import Comparison
from benchmarks.training.real_models import Data, Place

Sums = Callable[[torch.Tensor, torch.Tensor], list[torch.Tensor]]
"""For a chunk of rows, the sum of each parameter's gradients, and then the sum of their squares."""


class Case(NamedTuple):
    name: str
    net: nn.Module
    data: Data
    criterion: type[nn.MSELoss | nn.CrossEntropyLoss]
    checked: int
    """The rows on which results are compared, which are all that `torch.func` takes."""
    mapped_chunks: list[int]
    backpack_chunks: list[int]


def _chunks(rows: int, *on_cpu: int) -> list[int]:
    """The sizes that a peer may choose from. A GPU wants far larger ones."""
    return sorted({min(size * (1 if DEVICE == "cpu" else 16), rows) for size in on_cpu})


def narrow(rows: int = 2**17) -> Case:
    net, data = pair(2, 1)[1].eval(), points(rows, 2)
    chunks = _chunks(rows // 32, 128, 256, 1024), _chunks(rows // 2, 1024, 4096, 16_384)
    return Case("5 x 64 BatchNorm MLP", net, data, nn.MSELoss, rows // 32, *chunks)


def cnn(rows: int = 512) -> Case:
    own = twins.cnn()
    chunks = _chunks(rows // 16, 2, 8, 32), _chunks(rows // 2, 16, 64)
    return Case(own.name, own.net.eval(), own.data(rows), nn.CrossEntropyLoss, rows // 16, *chunks)


def torch_func(case: Case) -> Sums:
    params, criterion = {k: p.detach() for k, p in case.net.named_parameters()}, case.criterion()

    def loss(params: Any, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        return criterion(torch.func.functional_call(case.net, params, x[None]), y[None])

    def sums(x: torch.Tensor, y: torch.Tensor) -> list[torch.Tensor]:
        each = torch.func.vmap(torch.func.grad(loss), (None, 0, 0))(params, x, y).values()
        return [g.sum(0) for g in each] + [g.square_().sum(0) for g in each]

    return sums


def with_backpack(case: Case) -> Sums:
    from backpack import backpack, extend, extensions

    net, criterion = extend(copy.deepcopy(case.net)), case.criterion(reduction="sum")

    def sums(x: torch.Tensor, y: torch.Tensor) -> list[torch.Tensor]:
        net.zero_grad()
        with warnings.catch_warnings(action="ignore"), backpack(extensions.SumGradSquared()):
            criterion(net(x), y).backward()
        return [p.grad for p in net.parameters()] + [p.sum_grad_squared for p in net.parameters()]

    return sums


def _joined(arrays: Any) -> np.ndarray:
    return np.concatenate([np.ravel(each) for each in arrays])


def in_torch(name: str, sums: Sums, case: Case, rows: int, chunks: list[int]) -> Contender:
    data = tensors(*case.data)

    def run(rows: int, chunk: int) -> np.ndarray:
        parts = map(sums, *(each[:rows].split(chunk) for each in data))
        totals = next(parts)
        for part in parts:
            for total, each in zip(totals, part, strict=True):
                total += each
        return _joined((total / rows).cpu().numpy() for total in totals)

    settings = torch_settings(functools.partial(run, rows), chunks)
    return Contender(name, settings, rows, functools.partial(run, case.checked, chunks[0]))


def _nearly_equal(numbers: np.ndarray, reference: np.ndarray) -> bool:
    """The means, and the mean squares. A row on the kink of a ReLU may round to either side."""
    halves = zip(np.split(numbers, 2), np.split(reference, 2), strict=True)
    return all(np.linalg.norm(a - b) < 2e-3 * np.linalg.norm(b) for a, b in halves)


def moments(case: Case, place: Place = tuple) -> Comparison:
    rows, ours = len(case.data[0]), place(case.data)
    call = functools.partial(jg.grad_moments, case.net, *ours, loss=case.criterion())

    def check() -> np.ndarray:
        result = call(subset=slice(case.checked))
        return _joined([*result.mean.values(), *result.mean_square.values()])

    contenders = [
        Contender("jaxgrad", {"defaults": call}, rows, check),
        in_torch("`torch.func`", torch_func(case), case, case.checked, case.mapped_chunks),
    ]
    if importlib.util.find_spec("backpack") is None:
        print("BackPACK is not installed, so it is left out.", file=sys.stderr)
    else:
        contenders.append(
            in_torch("BackPACK", with_backpack(case), case, rows // 2, case.backpack_chunks)
        )
    title = f"`grad_moments`, {case.name}, {rows:,} rows"
    return compare(title, "row", contenders, agree=_nearly_equal)


def beside_norms(case: Case, place: Place = tuple) -> Comparison:
    """These compute different things, so only the tests can check them."""
    rows, ours = len(case.data[0]), place(case.data)

    def calling(name: str, function: Callable[..., Any], **options: Any) -> Contender:
        call = functools.partial(function, case.net, *ours, loss=case.criterion(), **options)
        return Contender(f"jaxgrad, {name}", {"defaults": call}, rows)

    direction = dict(case.net.named_parameters())
    contenders = [
        calling("`grad_dot`", jg.grad_dot, direction=direction),
        calling("`grad_norms`", jg.grad_norms),
        calling("`grad_sum` with `clip`", jg.grad_sum, clip=1.0),
    ]
    title = f"`grad_dot`, {case.name}, {rows:,} rows"
    return compare(title, "row", contenders, agree=lambda *_: True)


def comparisons(cases: list[Case], place: Place = tuple) -> list[Comparison]:
    return [kind(case, place) for kind in (moments, beside_norms) for case in cases]


def run() -> list[Comparison]:
    return comparisons([narrow(), cnn()])
