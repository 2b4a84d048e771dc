"""What a DataLoader over tensors in memory costs a step, beside the same rows as arrays."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils import data

import jaxgrad as jg
from benchmarks.common.harness import alternating
from benchmarks.common.mlps import pair, points
from benchmarks.common.report import change
from benchmarks.common.results import Measured, Table

LOADERS: dict[str, Callable[[data.TensorDataset, int], data.DataLoader]] = {
    "`TensorDataset`": lambda rows, size: data.DataLoader(rows, size, shuffle=True),
    "`random_split`": lambda rows, size: data.DataLoader(
        data.random_split(rows, [len(rows) - 1, 1])[0], size, shuffle=True
    ),
    "`WeightedRandomSampler`": lambda rows, size: data.DataLoader(
        rows, size, sampler=data.WeightedRandomSampler(rows.tensors[0][:, 0], len(rows))
    ),
    "a list of pairs": lambda rows, size: data.DataLoader(
        list(zip(*rows.tensors, strict=True)), size, shuffle=True
    ),
}


def case(size: int, per_epoch: int, epochs: int) -> list[Any]:
    """The last batch of each epoch is a short one."""
    x, y = map(torch.from_numpy, points(size * per_epoch - size // 4, 2))
    net, rows = pair(2, 1)[1], data.TensorDataset(x, y)
    loaders = [make(rows, size) for make in LOADERS.values()]
    arrays, *others = alternating(
        lambda: jg.fit(net, x, y, epochs=epochs, batch_size=size),
        *(lambda loader=loader: jg.fit(net, loader, epochs=epochs) for loader in loaders),
    )
    costs = (Measured([each / arrays], change) for each in others)
    return [f"{size:,}", f"{epochs} of {per_epoch}", *costs]


def run() -> Table:
    cases = [(32, 128, 30), (256, 64, 30), (256, 4, 300), (4096, 4, 30)]
    return Table(["batch", "epochs and their steps", *LOADERS], [case(*each) for each in cases])
