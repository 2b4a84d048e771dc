"""Selection from many rows, and among many classes."""

import multiprocessing
import resource
import sys
from concurrent.futures import ProcessPoolExecutor

import numpy as np
from flax import nnx

import jaxgrad as jg
from benchmarks.common.harness import timed
from benchmarks.common.report import table

PICKS, LABELED, POOL, CLASS_POOL = 256, 1024, 1_000_000, 20_000


def cost(rows: int, outputs: int, method: str, sketch: int | None) -> str:
    x = np.random.default_rng(0).standard_normal((rows, 9), np.float32)
    y, loss = np.sin(x[:LABELED]).sum(axis=1), "mse"
    if outputs > 1:
        y, loss = y.argsort().argsort() * outputs // LABELED, "cross_entropy"
    model = jg.MLP(9, outputs, depth=2, width=128, rngs=nnx.Rngs(0))
    jg.fit(model, x[:LABELED], y, steps=500, loss=loss)
    options = {"labeled": range(LABELED), "method": method, "loss": loss, "sketch": sketch}
    seconds, _ = timed(lambda: jg.select(model, x, PICKS, **options))
    unit = 1 if sys.platform == "darwin" else 1024
    peak = unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return f"{seconds:.3g} s, {peak / 2**30:.2f} GiB"


def alone(rows: int, outputs: int, method: str, sketch: int | None = None) -> str:
    """In a new process, so that its peak is that of this case."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(cost, rows, outputs, method, sketch).result()


def by_size(methods: list[str], sketch: int | None, sizes: list[int]) -> str:
    header = [f"`sketch={sketch}`", *(f"{size:,} rows" for size in sizes)]
    rows = [[f"`{m}`", *(alone(size, 1, m, sketch) for size in sizes)] for m in methods]
    return table(header, rows)


def sketched() -> str:
    return by_size(["bait", "lcmd"], 512, [POOL // 4, POOL])


def exact() -> str:
    return by_size(["lcmd"], None, [POOL])


def classes() -> str:
    counts = 10, 100, 1000
    header = ["method", *(f"{count:,} classes" for count in counts)]
    methods = "badge", "margin", "bait"
    rows = [[f"`{m}`", *(alone(CLASS_POOL, count, m) for count in counts)] for m in methods]
    return table(header, rows)
