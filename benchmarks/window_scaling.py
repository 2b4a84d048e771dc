"""What scaling each window adds to a training step. Usage: python -m benchmarks.window_scaling"""

import statistics
import time

import numpy as np
import pandas as pd
from flax import nnx

import jaxgrad as jg
from benchmarks.pages import machine, publish, table

CASES = [(336, 1, 48, 2, 256), (56, 5, 14, 5, 64), (24, 11, 24, 2, 64)]
"""The length, the channels and the horizon of a window, and the depth and width of an MLP."""
STEPS, ROUNDS = 400, 7


def compare(length: int, channels: int, horizon: int, depth: int, width: int) -> list[str]:
    series = np.random.default_rng(0).normal(size=(256 * STEPS + length + horizon - 1, channels))
    windows = jg.Windows(
        pd.DataFrame(series).rename(columns=str), "0", length=length, horizon=horizon
    )
    models = []
    for per_window in (False, True):
        network = jg.MLP(windows.input_shape, horizon, depth=depth, width=width, rngs=nnx.Rngs(0))
        models.append(jg.standardized(network, windows, per_window=per_window))
        jg.fit(models[-1], windows, epochs=1, progress=False)

    def step(model: nnx.Module) -> float:
        started = time.perf_counter()
        jg.fit(model, windows, epochs=1, progress=False)
        return 1e6 * (time.perf_counter() - started) / STEPS

    # Rounds alternate, so that noise hits both alike.
    rounds = [[step(model) for model in models] for _ in range(ROUNDS)]
    overall, each = map(statistics.median, zip(*rounds, strict=True))
    case = f"{length} x {channels}, into {depth} x {width}"
    return [case, f"{overall:.0f}", f"{each:.0f}", f"{each / overall - 1:+.0%}"]


if __name__ == "__main__":
    header = ["window and MLP", "standardized, us per step", "with `per_window`", "change"]
    text = table(header, [compare(*case) for case in CASES])
    publish("windows.md", "window scaling", f"{text}\n\n{machine()}")
