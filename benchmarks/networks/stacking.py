"""When `stack=True` pays on this machine."""

import functools
import itertools

import numpy as np
from flax import nnx

import jaxgrad as jg
from benchmarks.common.harness import alternating
from benchmarks.common.report import ratio
from benchmarks.common.results import Measured, Table

COUNTS, WIDTHS, BATCHES = (4, 64), (8, 32, 128), (32, 256)
_PER_EPOCH = 16
_SECONDS = 0.5
"""About how long one call should take."""


def case(count: int, width: int, batch: int) -> Measured:
    """How many times as fast a stack is."""
    x = np.random.default_rng(0).random((_PER_EPOCH * batch, 2), np.float32)
    models = [jg.MLP(2, 1, depth=2, width=width, rngs=nnx.Rngs(seed)) for seed in range(count)]
    each = [{"seed": seed} for seed in range(count)]
    fit = functools.partial(
        jg.fit_many, models, x, np.sin(6 * x[:, 0]), each=each, batch_size=batch
    )
    guess = 4e-6 + batch * width * (4e-9 + 3e-11 * width)
    epochs = max(round(_SECONDS / (guess * count * _PER_EPOCH)), 1)

    ways = (functools.partial(fit, stack=stack, epochs=epochs) for stack in (False, True))
    alone, stacked = alternating(*ways, rounds=2)
    return Measured([alone / stacked], ratio)


def run() -> Table:
    rows = [
        [f"2 x {width}", batch, *(case(count, width, batch) for count in COUNTS)]
        for width, batch in itertools.product(WIDTHS, BATCHES)
    ]
    return Table(["network", "batch", *(f"{count} networks" for count in COUNTS)], rows)
