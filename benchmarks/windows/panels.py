"""Windows over many dated series."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
import polars as pl

import jaxgrad as jg
from benchmarks.common.harness import Call, peak_memory, timed
from benchmarks.common.report import duration, mebibytes
from benchmarks.common.results import Measured, Table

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


def cost(call: Call) -> list[Any]:
    memory, (seconds, _) = peak_memory(lambda: timed(call))
    return [Measured([seconds], duration), "" if memory is None else Measured([memory], mebibytes)]


def costs(frame: pd.DataFrame | pl.DataFrame) -> list[Any]:
    roles = {"groups": ["shop", "item"], "time": "date", "future": ["promo"], "static": ["size"]}
    make = lambda: jg.Windows(frame, "sales", length=56, horizon=HORIZON, on_nan="ffill", **roles)
    making, windows = cost(make), make()
    train, _ = windows.split("2024-09-01")
    predictions = np.zeros((len(train.ahead()), HORIZON), np.float32)
    others = lambda: windows.folds(4), lambda: train.ahead().to_frame(predictions)
    return [*making, *(cost(call)[0] for call in others)]


def run() -> Table:
    for _, frame in forms(100):  # Imports and first calls are no part of the figures.
        costs(frame)
    rows = [[f"{n:,}", form, *costs(frame)] for n in (3000, 30_000) for form, frame in forms(n)]
    header = ["series", "frame", "`Windows`", "its memory", "`folds(4)`", "`ahead().to_frame`"]
    return Table(header, rows)
