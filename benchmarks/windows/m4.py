"""The hourly series of the M4 competition.

In `python -m benchmarks.windows.m4 FOLDER`, the last 48 training hours stand in for the test, which
is not read. The learning rate, the seasonal model and its weights were chosen that way.
"""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from flax import nnx

import jaxgrad as jg
from benchmarks.common.data import data_file
from benchmarks.common.harness import timed
from benchmarks.common.report import table

DAY, WEEK, LENGTH, HORIZON = 24, 168, 336, 48
PUBLISHED_NAIVE = 1.193  # Makridakis et al., 2020.
TRAINING = {"steps": 4000, "learning_rate": 3e-3, "decay": "cosine"}


def mlp(inputs: int, outputs: int | tuple[int, int], seed: int) -> nnx.Module:
    options = {"depth": 2, "width": 256, "batch_norm": False, "activation": "relu"}
    return jg.MLP(inputs, outputs, **options, rngs=nnx.Rngs(seed))


class Seasonal(nnx.Module):
    """The last day again, corrected in units of the window's changes from one day to the next."""

    def __init__(self, seed: int) -> None:
        self.mlp = mlp(LENGTH - DAY + 1 + WEEK, HORIZON, seed)

    def __call__(self, x: jax.Array) -> jax.Array:
        changes = x[:, DAY:] - x[:, :-DAY]
        unit = jnp.abs(changes).mean(axis=1, keepdims=True) + 1e-3
        features = jnp.hstack([changes / unit, jnp.log(unit), x[:, -WEEK:]])
        return jnp.tile(x[:, -DAY:], HORIZON // DAY) + unit * self.mlp(features)


def read(folder: str, part: str) -> list[np.ndarray]:
    rows = pd.read_csv(data_file(folder, f"m4-hourly-{part}.csv"), index_col=0).to_numpy(float)
    return [row[~np.isnan(row)] for row in rows]


def results(series: list[np.ndarray], truth: np.ndarray) -> list[list[str]]:
    groups = np.repeat(np.arange(len(series)), [len(each) for each in series])
    windows = jg.Windows(np.concatenate(series), length=LENGTH, horizon=HORIZON, groups=groups)
    daily_change = np.array([np.abs(each[DAY:] - each[:-DAY]).mean() for each in series])

    def mase(forecasts: np.ndarray) -> str:
        return f"{np.mean(np.abs(forecasts - truth).mean(axis=1) / daily_change):.3f}"

    def trained(network: nnx.Module, **options: object) -> nnx.Module:
        model = jg.standardized(network, windows, per_window=True)
        jg.fit(model, windows, **TRAINING, **options)
        return model

    def forecast(model: nnx.Module) -> np.ndarray:
        return jg.predict(model, windows.latest())

    naive = np.stack([np.tile(each[-DAY:], HORIZON // DAY) for each in series])
    seconds, model = timed(lambda: trained(mlp(LENGTH, HORIZON, 0), loss="mae"))
    plain = forecast(model)
    bands = forecast(trained(mlp(LENGTH, (HORIZON, 3), 0), loss=jg.Quantiles([0.1, 0.5, 0.9])))
    low, median, high = np.moveaxis(bands, -1, 0)
    coverage = np.mean((low <= truth) & (truth <= high))

    # These weights take each series' loss from about its own deviation to the units of MASE.
    weights = (np.array([each.std() for each in series]) / daily_change)[groups[windows.starts]]
    seasonal = [
        trained(Seasonal(seed), loss="mae", sample_weight=weights, seed=seed) for seed in range(3)
    ]
    return [
        ["repeating the last day", mase(naive)],
        [f"one MLP with `per_window=True`, trained in {seconds:.0f} s with compiling", mase(plain)],
        [
            f"its median under `Quantiles`, whose 10% to 90% band covers {coverage:.1%}",
            mase(median),
        ],
        ["a seasonal MLP, for three seeds", ", ".join(mase(forecast(each)) for each in seasonal)],
        ["an `Ensemble` of those three", mase(forecast(jg.Ensemble(seasonal)))],
    ]


def run(folder: str) -> str:
    rows = results(read(folder, "train"), np.stack(read(folder, "test")))
    assert float(rows[0][1]) == PUBLISHED_NAIVE, "The metric is not the competition's."
    return table(["forecast", "MASE"], rows)


if __name__ == "__main__":
    series = read(sys.argv[1], "train")
    held_out = np.stack([each[-HORIZON:] for each in series])
    print(table(["forecast", "MASE"], results([each[:-HORIZON] for each in series], held_out)))
