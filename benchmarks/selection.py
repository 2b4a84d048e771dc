"""LCMD, beside the implementation of the paper's authors."""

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
from benchmarks.harness import Comparison, Contender, compare
from benchmarks.networks import CORES, pair, points, tensors

LABELED = 1024


def run() -> list[Comparison]:
    return [lcmd(40_000, 256)]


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
    return compare(title, "pick", contenders, rounds=3, agree=lambda a, b: all(a[:32] == b[:32]))
