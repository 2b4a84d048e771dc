"""On a CPU, the host's path beside the one that keeps rows and distances on the device."""

import dataclasses
from typing import Any
from unittest import mock

import jax
import numpy as np
from flax import nnx

import jaxgrad as jg
from benchmarks.common.harness import Call, Contender, compare
from benchmarks.common.mlps import points
from benchmarks.common.results import Comparison
from jaxgrad._data import resident
from jaxgrad._engine import placement


def as_accelerator(call: Call, sizes: placement.Limits) -> Call:
    """An accelerator's ways of working, with these sizes of chunks and blocks."""
    names = [name for name in vars(sizes) if name.startswith(("chunk_", "block_", "training_"))]
    limits = dataclasses.replace(placement.ACCELERATOR, **{n: getattr(sizes, n) for n in names})

    def run() -> Any:
        with mock.patch.object(resident, "HOST_PLATFORMS", set()):
            with mock.patch.object(placement, "ACCELERATOR", limits):
                return call()

    return run


def both(title: str, unit: str, units: int, call: Call, **options: Any) -> Comparison:
    """The device's path gets the better of a CPU's chunks and larger ones."""
    larger = dataclasses.replace(placement.CPU, chunk_rows=4096)
    settings = {
        f"chunk {each.chunk_rows:,}": as_accelerator(call, each) for each in (placement.CPU, larger)
    }
    contenders = [
        Contender("jaxgrad, on the host", {"defaults": call}, units),
        Contender("jaxgrad, resident", settings, units),
    ]
    return compare(title, unit, contenders, **options)


def run() -> list[Comparison]:
    if jax.default_backend() != "cpu":
        return []
    x, y = jax.device_put(points(131_072, 320))
    model = jg.MLP(320, 1, rngs=nnx.Rngs(0))
    pool, scorer = (
        points(41_024, 9)[0],
        jg.MLP(9, 1, depth=2, width=128, batch_norm=False, rngs=nnx.Rngs(0)),
    )
    return [
        both(
            "`grad_norms`, 131,072 rows of 320",
            "row",
            len(x),
            lambda: jg.grad_norms(model, x, y).norm,
        ),
        both(
            "`fit` on the same rows, batch 256",
            "step",
            1024,
            lambda: jg.fit(nnx.clone(model), x, y, epochs=2).train_loss,
        ),
        both(
            "`select`, LCMD, 256 of 40,000 rows",
            "pick",
            256,
            lambda: jg.select(scorer, pool, 256, labeled=range(1024)),
            agree=lambda a, b: np.array_equal(a[:32], b[:32]),
        ),
    ]
