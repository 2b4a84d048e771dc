"""M4's hourly series, less a tenth of their values.

The holes are in the inputs of the final forecast too. The test hours and MASE's unit are whole.
"""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import jaxgrad as jg
from benchmarks.common.report import table
from benchmarks.windows.m4 import DAY, HORIZON, LENGTH, TRAINING, mlp, read

SHARE = 0.1


class Refilled(nnx.Module):
    """The same MLP, after each unknown hour has taken the value of the day before."""

    def __init__(self) -> None:
        self.mlp = mlp(LENGTH, HORIZON, 0)

    def __call__(self, past: jax.Array, observed: jax.Array) -> jax.Array:
        days, known = (jnp.split(each, LENGTH // DAY, axis=1) for each in (past, observed))
        for i in range(1, len(days)):
            days[i] = jnp.where(known[i], days[i], days[i - 1])
        return self.mlp(jnp.hstack(days))


def results(series: list[np.ndarray], truth: np.ndarray) -> list[list[str]]:
    whole = np.concatenate(series)
    holes = np.where(np.random.default_rng(0).random(len(whole)) < SHARE, np.nan, whole)
    groups = np.repeat(np.arange(len(series)), [len(each) for each in series])
    daily_change = np.array([np.abs(each[DAY:] - each[:-DAY]).mean() for each in series])

    def row(name: str, values: np.ndarray, on_nan: str, own: nnx.Module | None = None) -> list[str]:
        windows = jg.Windows(values, length=LENGTH, horizon=HORIZON, groups=groups, on_nan=on_nan)
        if not len(windows):
            return [name, "0", "nothing to train on"]
        network = mlp(windows.input_shape, HORIZON, 0) if own is None else own
        model = jg.standardized(network, windows, per_window=True)
        jg.fit(model, windows, loss="mae", **TRAINING)
        errors = np.abs(jg.predict(model, windows.latest()) - truth).mean(axis=1)
        return [name, f"{len(windows):,}", f"{np.mean(errors / daily_change):.3f}"]

    return [
        row("whole", whole, "raise"),
        row('`"mask"`', holes, "mask"),
        row('`"mask"`, and the model fills from the day before', holes, "mask", Refilled()),
        row('`"ffill"`', holes, "ffill"),
        row('`"skip"`', holes, "skip"),
    ]


def run(folder: str) -> str:
    rows = results(read(folder, "train"), np.stack(read(folder, "test")))
    return table(["training data", "windows", "MASE"], rows)
