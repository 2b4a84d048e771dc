"""Windows over many dated series. Usage: python -m benchmarks.panels"""

from collections.abc import Iterator

import numpy as np
import pandas as pd
import polars as pl

import jaxgrad as jg
from benchmarks.harness import Call, peak_memory, timed
from benchmarks.pages import machine, publish, table

DAYS = 300
HORIZON = 14


def panel(series: int) -> pd.DataFrame:
    """Daily sales of items in shops, sorted by date, with two weeks of planned promotions."""
    rng, rows = np.random.default_rng(0), series * DAYS
    day, number = np.divmod(np.arange(rows), series)
    sales = rng.random(rows, np.float32)
    return pd.DataFrame(
        {
            "shop": pd.Categorical.from_codes(number % 10, [f"shop {i}" for i in range(10)]),
            "item": number // 10,
            "date": np.datetime64("2024-01-01", "us") + day.astype("m8[D]"),
            "sales": np.where(day < DAYS - HORIZON, sales, np.nan),
            "promo": rng.integers(0, 2, rows, np.int32),
            "size": (number % 10).astype(np.float32),
        }
    )


def forms(series: int) -> Iterator[tuple[str, pd.DataFrame | pl.DataFrame]]:
    frame = panel(series)
    yield "pandas", frame
    shop = pl.Series(frame["shop"].cat.categories.to_list(), dtype=pl.Categorical)
    columns = {name: frame[name].to_numpy() for name in frame.columns.drop("shop")}
    yield "Polars", pl.DataFrame({"shop": shop[frame["shop"].cat.codes.to_numpy()], **columns})
    yield "pandas, shuffled, 1% of rows absent", frame.sample(frac=0.99, random_state=0)


def cost(call: Call) -> tuple[str, jg.Windows]:
    memory, (seconds, result) = peak_memory(lambda: timed(call))
    return f"{seconds:.2f} s" + ("" if memory is None else f", {memory / 2**20:,.0f} MiB"), result


def costs(frame: pd.DataFrame | pl.DataFrame) -> list[str]:
    roles = {"groups": ["shop", "item"], "time": "date", "future": ["promo"], "static": ["size"]}
    making, windows = cost(
        lambda: jg.Windows(frame, "sales", length=56, horizon=HORIZON, on_nan="ffill", **roles)
    )
    folding, _ = cost(lambda: windows.folds(4))
    train, _ = windows.split("2024-09-01")
    ahead = train.ahead()
    predictions = np.zeros((len(ahead), HORIZON), np.float32)
    return [making, folding, cost(lambda: train.ahead().to_frame(predictions))[0]]


def panels(*sizes: int) -> str:
    for _, frame in forms(100):  # Imports and first calls are no part of the figures.
        costs(frame)
    rows = [[f"{n:,}", form, *costs(frame)] for n in sizes for form, frame in forms(n)]
    return table(["series", "frame", "`Windows`", "`folds(4)`", "`ahead().to_frame`"], rows)


if __name__ == "__main__":
    publish("windows.md", "panels", f"{panels(3_000, 30_000)}\n\n{machine('pandas', 'polars')}")
