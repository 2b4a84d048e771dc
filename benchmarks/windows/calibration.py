"""What an 80% band covers, before and after `calibrated`."""

import functools

import numpy as np
from flax import nnx

import jaxgrad as jg
from benchmarks.common.data import data_file
from benchmarks.common.report import table
from benchmarks.windows import m4

LOSS, SEEDS = jg.Quantiles([0.1, 0.5, 0.9]), range(3)


def coverage(bands: np.ndarray, truth: np.ndarray) -> float:
    return np.mean((bands[..., 0] <= truth) & (truth <= bands[..., -1]))


def of_model(model: nnx.Module, held_out: tuple, test: tuple) -> list[float]:
    """Each part is inputs and their targets, which a `Windows` does not need to be told."""
    x, y = held_out
    better = jg.calibrated(model, x, None if isinstance(x, jg.Windows) else y)
    cases = (model, *held_out), (model, *test), (better, *test)
    return [coverage(jg.predict(each, x), y) for each, x, y in cases]


def hourly(folder: str, seed: int, hours: int) -> list[float]:
    """Calibrated on the last training hours, and tested on the competition's next 48."""
    series, truth = m4.read(folder, "train"), np.stack(m4.read(folder, "test"))
    groups = np.repeat(np.arange(len(series)), [len(each) for each in series])
    values = np.concatenate(series)
    windows = jg.Windows(values, length=m4.LENGTH, horizon=m4.HORIZON, groups=groups)
    ((train, held_out),) = windows.folds(1, hours)
    model = jg.standardized(m4.mlp(m4.LENGTH, (m4.HORIZON, 3), seed), train, per_window=True)
    jg.fit(model, train, loss=LOSS, seed=seed, **m4.TRAINING)
    return of_model(model, (held_out, values[held_out.target_rows]), (windows.ahead(), truth))


def protein(folder: str, seed: int) -> list[float]:
    """Trained on 60% of the rows, calibrated on 20% and tested on the rest."""
    rows = np.random.default_rng(seed).permutation(np.loadtxt(data_file(folder, "protein.txt")))
    parts = np.split(rows, [int(0.6 * len(rows)), int(0.8 * len(rows))])
    train, held_out, test = ((part[:, :-1], part[:, -1]) for part in parts)
    model = jg.standardized(m4.mlp(rows.shape[1] - 1, 3, seed), *train)
    jg.fit(model, *train, loss=LOSS, seed=seed, **m4.TRAINING)
    return of_model(model, held_out, test)


def run(folder: str) -> str:
    rows = []
    runs = {
        "M4 hourly, the last 48 hours": functools.partial(hourly, hours=48),
        "M4 hourly, the last week": functools.partial(hourly, hours=m4.WEEK),
        "protein, a random fifth": protein,
    }
    for name, coverage in runs.items():
        shares = np.transpose([coverage(folder, seed) for seed in SEEDS])
        rows.append([name, *(", ".join(f"{share:.1%}" for share in each) for each in shares)])
    header = [
        "held out",
        "as trained, on those",
        "as trained, on the test",
        "calibrated, on the test",
    ]
    return table(header, rows)
