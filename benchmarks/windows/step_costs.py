"""What scaling each window, masks and categories add to a training step."""

import functools
from typing import Any

import jax
import numpy as np
import pandas as pd
from flax import nnx

import jaxgrad as jg
from benchmarks.common.harness import alternating
from benchmarks.common.report import change, duration
from benchmarks.common.results import Measured, Table

BATCH, STEPS = 256, 400


def costs(*runs: tuple[nnx.Module, jg.Windows]) -> list[Measured]:
    """The first one's step, and what each of the others adds to it."""
    fits = (functools.partial(jg.fit, *run, epochs=1, progress=False) for run in runs)
    base, *others = alternating(*fits)
    step = base / -(-len(runs[0][1]) // BATCH)
    return [Measured([step], duration), *(Measured([each / base], change) for each in others)]


def frame_of(shops: int, columns: int, length: int, horizon: int) -> pd.DataFrame:
    """With about `STEPS` batches of windows. Its target is the column "0"."""
    days = BATCH * STEPS // shops + length + horizon - 1
    values = np.random.default_rng(0).normal(size=(shops * days, columns))
    return pd.DataFrame(values).rename(columns=str).assign(shop=np.arange(len(values)) // days)


def mlp(windows: jg.Windows, depth: int, width: int = 64) -> jg.MLP:
    shapes = windows.input_shape, windows.target_shape
    return jg.MLP(*shapes, depth=depth, width=width, rngs=nnx.Rngs(0))


def scaling() -> Table:
    def row(length: int, columns: int, horizon: int, depth: int, width: int) -> list[Any]:
        frame = frame_of(1, columns, length, horizon).drop(columns="shop")
        windows = jg.Windows(frame, "0", length=length, horizon=horizon)
        runs = [
            (jg.standardized(mlp(windows, depth, width), windows, per_window=each), windows)
            for each in (False, True)
        ]
        return [f"{length} x {columns}, into {depth} x {width}", *costs(*runs)]

    cases = [(336, 1, 48, 2, 256), (56, 5, 14, 5, 64), (24, 11, 24, 2, 64)]
    header = ["window and MLP", "a standardized step", "with `per_window`"]
    return Table(header, [row(*case) for case in cases])


class Unmasked(nnx.Module):
    """An MLP of the past alone, so that a step with masks has the same products as one without."""

    def __init__(self, inner: nnx.Module) -> None:
        self.inner = inner

    def __call__(self, past: jax.Array, observed: jax.Array | None = None) -> jax.Array:
        return self.inner(past)


def masks() -> Table:
    def row(length: int, columns: int, horizon: int, depth: int, width: int) -> list[Any]:
        frame = frame_of(100, columns, length, horizon)
        is_hole = np.random.default_rng(1).random(frame.shape) < 0.05
        holes = frame.mask(is_hole).assign(shop=frame["shop"])
        options = {"length": length, "horizon": horizon, "groups": "shop"}
        plain = jg.Windows(frame, "0", **options)
        both = plain, jg.Windows(holes, "0", on_nan="mask", **options)
        run = lambda model, each: (jg.standardized(model, each, per_window=True), each)
        # A module of one's own is traced in every call, so it is compared with its like.
        _, unread = costs(*(run(Unmasked(mlp(plain, depth, width)), each) for each in both))
        _, read = costs(*(run(mlp(each, depth, width), each) for each in both))
        return [f"{length} x {columns}, into {depth} x {width}", unread, read]

    cases = [(28, 2, 7, 5, 64), (56, 5, 14, 5, 64), (336, 1, 48, 2, 256)]
    header = ["window and MLP", "masks", "masks that the MLP reads"]
    return Table(header, [row(*case) for case in cases])


def categories() -> Table:
    def row(name: str, frame: pd.DataFrame, depth: int, named: list[str], **options: Any) -> list:
        runs = []
        for categorical in (None, named):
            windows = jg.Windows(frame, "0", groups="shop", categorical=categorical, **options)
            runs.append((jg.standardized(mlp(windows, depth), windows), windows))
        return [name, *costs(*runs)]

    winds, shops = frame_of(1, 10, 24, 24), frame_of(2000, 2, 28, 7)
    winds["wind"] = np.random.default_rng(1).integers(4, size=len(winds))
    days = shops.assign(weekday=np.arange(len(shops)) % 7)
    week = {"length": 28, "horizon": 7, "static": "shop"}
    rows = [
        row(
            "24 x 10, and a wind of 4 values, into 2 x 64",
            winds,
            2,
            ["wind"],
            length=24,
            horizon=24,
        ),
        row("28 x 2, and 2,000 shops, into 5 x 64", shops, 5, ["shop"], **week),
        row("the same, and weekdays", days, 5, ["shop", "weekday"], future="weekday", **week),
    ]
    return Table(["window and MLP", "a step, with codes as numbers", "as categories"], rows)
