"""Series of very different sizes, and their scaling in plain NumPy."""

import jax
import numpy as np
import pandas as pd

import jaxgrad as jg


def shops():
    rng, steps = np.random.default_rng(0), np.tile(np.arange(30), 3)
    size = np.repeat([1, 40, 90_000], 30)
    sales = size * (5 + np.sin(steps) + rng.normal(size=90))
    columns = {"sales": sales, "price": rng.uniform(20, 30, 90), "weekday": steps % 7}
    return pd.DataFrame(columns | {"size": size, "shop": np.repeat([0, 1, 2], 30)})


def windows_of(frame, targets="sales", **options):
    options = {"inputs": ["sales", "price", "weekday"]} | options
    return jg.Windows(frame, targets, length=8, horizon=3, groups="shop", **options)


def every_window(windows):
    return jax.tree.map(lambda a: np.asarray(a, np.float64), windows.batch(np.arange(len(windows))))


def by_window(past, targets):
    """The past with all but its weekday scaled, and the moments of the targets' channels."""
    mean, deviation = past.mean(axis=1, keepdims=True), past.std(axis=1, keepdims=True)
    scaled = np.concatenate([((past - mean) / deviation)[..., :2], past[..., 2:]], axis=2)
    return scaled, mean[..., targets], deviation[..., targets]
