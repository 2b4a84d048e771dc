"""Two real forecasts."""

import jax
import numpy as np
import pandas as pd
from flax import nnx

import jaxgrad as jg
from benchmarks.common.data import data_file
from benchmarks.common.report import table

PUBLISHED_MSE = 0.374  # Zeng et al., AAAI 2023: NLinear on ETTh1, horizon 96.


class NLinear(nnx.Module):
    """One linear map over time, shared by the channels, relative to the window's last value."""

    def __init__(self, length: int, horizon: int, rngs: nnx.Rngs) -> None:
        def as_pytorch(key: jax.Array, shape: tuple[int, ...], dtype: np.dtype) -> jax.Array:
            return jax.random.uniform(key, shape, dtype, -1, 1) / length**0.5

        self.linear = nnx.Linear(
            length, horizon, kernel_init=as_pytorch, bias_init=as_pytorch, rngs=rngs
        )

    def __call__(self, x: jax.Array) -> jax.Array:
        last = x[:, -1:]
        return self.linear((x - last).mT).mT + last


def etth1(folder: str) -> list[list[str]]:
    frame = pd.read_csv(data_file(folder, "ETTh1.csv"), index_col="date", parse_dates=True)
    frame = (frame - frame[:8640].mean()) / frame[:8640].std(ddof=0)
    train, val, test, _ = jg.Windows(frame, length=336, horizon=96).split(8640, 11520, 14400)
    assert [len(part) for part in (train, val, test)] == [8209, 2785, 2785]
    per_epoch, errors = -(-len(train) // 32), []
    for seed in range(5):
        model = NLinear(336, 96, nnx.Rngs(seed))
        jg.fit(
            model,
            train,
            epochs=10,
            batch_size=32,
            learning_rate=lambda step: 0.005 * 0.5 ** max(step // per_epoch - 1, 0),
            validation=val,
            patience=3,
            seed=seed,
        )
        errors.append(jg.losses(model, test).mean())
    spread = f"{np.mean(errors):.4f} (five seeds, {min(errors):.4f} to {max(errors):.4f})"
    return [["ETTh1, NLinear, test MSE", spread, f"{PUBLISHED_MSE}, as published"]]


def beijing(folder: str) -> list[list[str]]:
    raw = pd.read_csv(data_file(folder, "beijing-pm25.csv"))
    raw.index = pd.to_datetime(raw[["year", "month", "day", "hour"]])
    frame = pd.get_dummies(raw.drop(columns=["No", "year", "day"]), columns=["cbwd"])
    windows = jg.Windows(frame, "pm2.5", length=24, horizon=24, on_nan="ffill")
    train, val, test = windows.split(0.6, 0.8)
    network = jg.MLP(
        windows.input_shape, windows.target_shape, depth=2, dropout=0.2, rngs=nnx.Rngs(0)
    )
    model = jg.standardized(network, train)
    jg.fit(model, train, epochs=30, validation=val, patience=3)

    truth = frame["pm2.5"].to_numpy()[test.target_rows]
    last = frame["pm2.5"].ffill().to_numpy()[test.target_rows[:, :1] - 1]
    ours, naive = (
        np.sqrt(np.mean((each - truth) ** 2)) for each in (jg.predict(model, test), last)
    )
    return [
        [
            "Beijing PM2.5, next 24 hours, test RMSE",
            f"{ours:.1f}",
            f"{naive:.1f}, repeating the last value",
        ]
    ]


def run(folder: str) -> str:
    return table(["task", "jaxgrad", "reference"], etth1(folder) + beijing(folder))
