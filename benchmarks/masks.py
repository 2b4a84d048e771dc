"""What masks and categories add to a training step. Usage: python -m benchmarks.masks"""

import statistics
import time

import jax
import numpy as np
import pandas as pd
from flax import nnx

import jaxgrad as jg
from benchmarks.pages import machine, publish, table

CASES = [(28, 2, 7, 5, 64), (56, 5, 14, 5, 64), (336, 1, 48, 2, 256)]
"""The length, the columns and the horizon of a window, and the depth and width of an MLP."""
SHOPS, STEPS, ROUNDS = 100, 200, 7


class Unmasked(nnx.Module):
    """An MLP of the past alone, so that a step with masks has the same products as one without."""

    def __init__(self, mlp: nnx.Module) -> None:
        self.mlp = mlp

    def __call__(self, past: jax.Array, observed: jax.Array | None = None) -> jax.Array:
        return self.mlp(past)


def compare(length: int, columns: int, horizon: int, depth: int, width: int) -> list[str]:
    rng, days = np.random.default_rng(0), 256 * STEPS // SHOPS + length + horizon - 1
    values = pd.DataFrame(rng.normal(size=(SHOPS * days, columns))).rename(columns=str)
    holes = values.mask(rng.random(values.shape) < 0.05)
    shop, day = np.divmod(np.arange(len(values)), days)
    options = {"length": length, "horizon": horizon, "groups": "shop"}
    plain = jg.Windows(values.assign(shop=shop), "0", **options)
    masked = jg.Windows(holes.assign(shop=shop), "0", on_nan="mask", **options)
    options |= {"inputs": list(values), "future": "weekday", "categorical": ["shop", "weekday"]}
    coded = jg.Windows(values.assign(shop=shop, weekday=day % 7), "0", **options)

    def mlp(windows: jg.Windows) -> nnx.Module:
        return jg.MLP(windows.input_shape, horizon, depth=depth, width=width, rngs=nnx.Rngs(0))

    def step(model: nnx.Module, windows: jg.Windows) -> float:
        started = time.perf_counter()
        jg.fit(model, windows, epochs=1, progress=False)
        return 1e6 * (time.perf_counter() - started) / STEPS

    # A module of one's own is traced in every call, so it is compared with its like.
    pairs = [(Unmasked(mlp(plain)), windows) for windows in (plain, masked)]
    pairs += [(mlp(windows), windows) for windows in (plain, masked, coded)]
    runs = [(jg.standardized(*pair, per_window=True), pair[1]) for pair in pairs]
    # Rounds alternate, so that noise hits all alike. The first compiles.
    rounds = [[step(*run) for run in runs] for _ in range(1 + ROUNDS)][1:]
    own_base, own, base, *others = map(statistics.median, zip(*rounds, strict=True))
    case = f"{length} x {columns}, into {depth} x {width}"
    costs = own - own_base, *(each - base for each in others)
    return [case, f"{base:.0f}", *(f"{each / base:+.0%}" for each in costs)]


if __name__ == "__main__":
    header = ["window and MLP", "us per step", "masks", "masks, read by the MLP", "categories"]
    text = table(header, [compare(*case) for case in CASES])
    publish("windows.md", "masks", f"{text}\n\n{machine()}")
