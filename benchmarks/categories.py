"""What embedding categories adds to a training step. Usage: python -m benchmarks.categories"""

import statistics
import time

import numpy as np
import pandas as pd
from flax import nnx

import jaxgrad as jg
from benchmarks.pages import machine, publish, table

STEPS, ROUNDS = 400, 9
CASES = {
    "24 x 10, and a wind of 4 values, into 2 x 64": (
        (10, 1, 2),
        {"length": 24, "horizon": 24},
        ["wind"],
    ),
    "28 x 2, and 2,000 shops, into 5 x 64": (
        (2, 2000, 5),
        {"length": 28, "horizon": 7, "static": "shop"},
        ["shop"],
    ),
    "the same, and past and future weekdays": (
        (2, 2000, 5),
        {"length": 28, "horizon": 7, "static": "shop", "future": "weekday"},
        ["shop", "weekday"],
    ),
}
"""The columns of numbers, the series and the MLP's depth; the windows; and their categories."""


def compare(name: str, steps: int = STEPS, rounds: int = ROUNDS) -> list[str]:
    (channels, shops, depth), options, categories = CASES[name]
    each = 256 * steps // shops + options["length"] + options["horizon"]
    rng, rows = np.random.default_rng(0), np.arange(shops * each)
    frame = pd.DataFrame(rng.normal(size=(len(rows), channels))).rename(columns=str)
    codes = {"shop": rows // each, "weekday": rows % 7, "wind": rng.integers(4, size=len(rows))}
    frame = frame.assign(**{column: codes[column] for column in {"shop", *categories}})
    runs = []
    for named in (None, categories):
        windows = jg.Windows(frame, "0", groups="shop", categorical=named, **options)
        network = jg.MLP(windows.input_shape, windows.target_shape, depth=depth, rngs=nnx.Rngs(0))
        runs.append((jg.standardized(network, windows), windows))

    def step(model: nnx.Module, windows: jg.Windows) -> float:
        started = time.perf_counter()
        jg.fit(model, windows, epochs=1, progress=False)
        return 1e6 * (time.perf_counter() - started) / -(-len(windows) // 256)

    # Rounds alternate, so that noise hits both alike. The first compiles.
    times = [[step(*run) for run in runs] for _ in range(1 + rounds)][1:]
    numbers, embedded = map(statistics.median, zip(*times, strict=True))
    return [name, f"{numbers:.0f}", f"{embedded:.0f}", f"{embedded / numbers - 1:+.0%}"]


if __name__ == "__main__":
    header = ["window and MLP", "as numbers, us per step", "as categories", "change"]
    publish("windows.md", "categories", f"{table(header, map(compare, CASES))}\n\n{machine()}")
