"""Writes the fixtures of format 3 into a folder."""

import json
import sys
from pathlib import Path

import numpy as np
from flax import nnx

import jaxgrad as jg
from tests.helpers import mlp


def signals(steps=6):
    """Inputs and targets as (rows, channels, time), with a unit for each channel."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(20, 3, steps)) * [[1], [50], [1e4]] + [[0], [300], [-1e4]]
    return x, rng.normal(size=(20, 2, steps)) * [[0.1], [1e3]] + [[7], [0]]


def sales(shops=("north", "south")):
    """Twelve days of each shop, of which the last two have events but no sales yet."""
    rows = [
        (shop, np.datetime64(f"2024-01-{day + 1:02}"), sold, "none" if day % 3 else "sale")
        for shop in shops
        for day, sold in enumerate([*len(shop) + np.sin(np.arange(10)), np.nan, np.nan])
    ]
    return np.array(rows, [("shop", "U8"), ("day", "M8[D]"), ("sold", float), ("event", "U8")])


def write_categories(folder):
    roles = {"groups": "shop", "time": "day", "future": "event", "categorical": "shop"}
    windows = jg.Windows(sales(), "sold", length=3, horizon=2, **roles)
    model = jg.standardized(mlp(windows.input_shape, (2, 2), depth=1), windows)
    jg.fit(model, windows, epochs=5, learning_rate=0.1, loss=jg.Quantiles([0.1, 0.9]))
    jg.save(model, folder / "categories.safetensors")
    tomorrow = jg.Windows.like(model, sales(shops=("south", "new"))).ahead()
    (folder / "categories.json").write_text(json.dumps(jg.predict(model, tomorrow).tolist()))


def write_grid(folder):
    """One of its levels has an entry for each corner, and two are hashed."""
    options = {"resolution": (40, 23, 9), "levels": 3, "table_size": 37, "depth": 1, "width": 4}
    model = jg.GridMLP(3, 1, **options, rngs=nnx.Rngs(0))
    x = np.random.default_rng(0).random((9, 3))
    jg.fit(model, x, x[:, 0], epochs=30)
    jg.save(model, folder / "grid.safetensors", metadata={"x": x, "y": jg.predict(model, x)})


if __name__ == "__main__":
    folder, (x, y) = Path(sys.argv[1]), signals()
    model = jg.standardized(mlp((3, 6), (2, 6), depth=0), x, y, axis=1)
    jg.save(model, folder / "axis.safetensors")
    (folder / "axis.json").write_text(json.dumps(jg.predict(model, x[:2]).tolist()))
    write_categories(folder)
    write_grid(folder)
