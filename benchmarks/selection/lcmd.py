"""LCMD, beside the implementation of the paper's authors, and beside whole Jacobians."""

import contextlib
import functools
import io
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import nn

import jaxgrad as jg
from benchmarks.common.harness import Contender, compare
from benchmarks.common.mlps import CORES, pair, points, tensors, torch_settings
from benchmarks.common.results import Comparison

LABELED = 1024


def run() -> list[Comparison]:
    return [lcmd(40_000, 256), lcmd_on_a_cnn()]


def lcmd(rows: int, picks: int, *, place: Callable[[np.ndarray], Any] = np.asarray) -> Comparison:
    """`place` puts jaxgrad's pool where it starts. The peer's is on its device already."""
    np.Inf = np.inf  # noqa: NPY201  bmdal_reg predates NumPy 2.
    from bmdal_reg.bmdal.algorithms import select_batch
    from bmdal_reg.bmdal.feature_data import TensorFeatureData

    (x, y), (model, net) = (
        points(LABELED + rows, 9),
        pair(9, 1, depth=2, width=128, batch_norm=False),
    )
    jg.fit(model, x, y, steps=200, subset=range(LABELED))
    net = jg.to_torch(model, like=net)
    # bmdal_reg gives every Linear a bias. The head's adds 1 to the kernel, and so 0 to a distance.
    net[-1].bias = nn.Parameter(torch.zeros_like(net[-1].weight[0, :1]))

    parts, placed = tensors(x[:LABELED], x[LABELED:]), place(x)

    def theirs(transforms: list[Any], threads: int, picks: int = picks) -> np.ndarray:
        torch.set_num_threads(threads)
        labeled, pool = map(TensorFeatureData, parts)
        data = {"train": labeled, "pool": pool}
        with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"):
            chosen, _ = select_batch(picks, [net], data, None, "grad", transforms, "lcmd")
        return LABELED + chosen.cpu().numpy()

    def ours() -> np.ndarray:
        return jg.select(model, placed, picks, labeled=np.arange(LABELED))

    # A sketch picks other rows by design, so the picks compared are those of the exact kernel.
    check = functools.partial(theirs, [], CORES, 32)
    exact, sketched = (
        {f"{CORES} threads": functools.partial(theirs, transforms, CORES)}
        for transforms in ([], [("rp", [512])])
    )
    contenders = [
        Contender("jaxgrad, exact", {"defaults": ours}, picks),
        Contender("bmdal_reg, exact", exact, picks, check),
        Contender("bmdal_reg, sketched to 512", sketched, picks, check),
    ]
    title = f"`select`, LCMD, {picks} of {rows:,} rows with 1,024 labelled, 9-128-128-1"
    return compare(title, "pick", contenders, rounds=2, agree=lambda a, b: all(a[:32] == b[:32]))


def small_cnn() -> nn.Module:
    torch.manual_seed(0)
    layers: list[nn.Module] = []
    for inputs, outputs in ((1, 16), (16, 32), (32, 64)):
        layers += [nn.Conv2d(inputs, outputs, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(576, 40), nn.ReLU(), nn.Linear(40, 10))


def lcmd_on_a_cnn(rows: int = 300, labeled: int = 100, picks: int = 50) -> Comparison:
    """The peer forms each row's whole Jacobian, and picks from their kernel."""
    net, x = small_cnn(), torch.randn(rows, 1, 28, 28)
    params = {name: each.detach() for name, each in net.named_parameters()}
    jacobian = torch.func.jacrev(lambda p, row: torch.func.functional_call(net, p, row[None])[0])

    def theirs(chunk: int) -> np.ndarray:
        jacobians = torch.func.vmap(jacobian, (None, 0), chunk_size=chunk)(params, x)
        flat = [each.flatten(1) for each in jacobians.values()]
        kernel = sum(each @ each.T for each in flat).double().numpy()
        distances = np.diag(kernel)[:, None] + np.diag(kernel) - 2 * kernel
        centres = list(range(labeled))
        for _ in range(picks):
            nearest, least = distances[:, centres].argmin(1), distances[:, centres].min(1)
            centres.append((least * (nearest == np.bincount(nearest, least).argmax())).argmax())
        return np.array(centres[labeled:])

    ours = functools.partial(jg.select, net, x, picks, labeled=range(labeled))
    contenders = [
        Contender("jaxgrad, exact", {"defaults": ours}, picks),
        Contender("`torch.func`, whole Jacobians", torch_settings(theirs, [4, 16, 64]), picks),
    ]
    count = sum(each.numel() for each in params.values())
    title = f"`select`, LCMD, {picks} of {rows} rows with {labeled} labelled, a CNN of {count:,}"
    return compare(
        f"{title} parameters",
        "pick",
        contenders,
        agree=lambda a, b: all(a[:16] == b[:16]),
    )
