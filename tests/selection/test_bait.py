"""BAIT against its definition in float64."""

import numpy as np
import pytest
from flax import nnx

import jaxgrad as jg
from jaxgrad._selection import bait
from tests.gradients.test_sketch import sketcher
from tests.helpers import (
    compiles,
    mlp,
    slow_except,
    table,
)

NOISE = 0.1


def normalised(features, pool):
    return features / np.sqrt(np.square(features[pool]).sum(axis=1).mean())


def mean_variance(kernel, pool, known):
    """Of a Gaussian process, which is the linearised model without any weights."""
    cross = kernel[np.ix_(known, pool)]
    solved = np.linalg.solve(kernel[np.ix_(known, known)] + NOISE * np.eye(len(known)), cross)
    return np.mean(kernel[pool, pool] - np.sum(cross * solved, axis=0))


@pytest.mark.parametrize(
    ("loss", "labeled"),
    slow_except([("cross_entropy", 9)], [("mse", 0), ("mse", 70), ("cross_entropy", 9)]),
)
@pytest.mark.usefixtures("host_or_accelerator")
def test_bait_takes_the_row_that_most_lowers_the_mean_variance(loss, labeled):
    rng = np.random.default_rng(labeled)
    known, offered = list(rng.choice(160, labeled, replace=False)), rng.permutation(160)[:140]
    pool, model, x = np.setdiff1d(offered, known), mlp(3, 3), table(160)[0]
    options = {"labeled": known, "subset": offered, "sketch": 48, "seed": 5, "chunk_size": 32}
    picks = jg.select(model, x, 12, method="bait", loss=loss, **options)
    features = normalised(sketcher(model, x, 48, None if loss == "mse" else loss, 32)(5), pool)
    kernel = features @ features.T
    for pick in picks:
        free = np.setdiff1d(pool, known)
        assert pick == min(free, key=lambda row: mean_variance(kernel, pool, [*known, row]))
        known.append(pick)


@pytest.mark.slow
def test_bait_with_a_labelled_row_that_dwarfs_the_pool():
    model, x = nnx.Linear(6, 1, use_bias=False, rngs=nnx.Rngs(0)), table(200, 6)[0].copy()
    picks = lambda: jg.select(model, x, 8, labeled=[0], method="bait", loss="mse", sketch=32)
    x[0] *= 2e4
    features, known = normalised(sketcher(model, x, 32)(0), slice(1, None)), [0]
    moment = features[1:].T @ features[1:]
    for pick in picks():
        evidence = features[known].T @ features[known]
        solved = features @ np.linalg.inv(np.eye(32) + evidence / NOISE)
        gains = np.sum(solved @ moment * solved, 1) / (np.sum(solved * features, 1) + NOISE)
        assert gains[pick] > 0.999 * np.delete(gains, known).max()
        known.append(pick)
    x[0] *= 1e8
    with pytest.warns(UserWarning, match="posterior is lost to rounding"):
        assert len(set(picks())) == 8


def regret(features, picks):
    """The largest share by which a pick's gain falls short of the best row's."""
    moment, shares = features.T @ features, []
    for i, pick in enumerate(picks):
        known = features[picks[:i]]
        solved = features @ np.linalg.inv(np.eye(len(moment)) + known.T @ known / NOISE)
        gains = np.sum(solved @ moment * solved, 1) / (np.sum(solved * features, 1) + NOISE)
        shares.append(1 - gains[pick] / np.delete(gains, picks[:i]).max())
    return max(shares)


@pytest.mark.slow
def test_bait_stays_accurate_in_float32_over_hundreds_of_picks(monkeypatch):
    # The rows are nearly on a line, so the gains fall by many orders of magnitude.
    model = nnx.Linear(6, 1, use_bias=False, rngs=nnx.Rngs(0))
    x = table(1000, 6)[0] * np.float32([1, 0.01, 0.01, 0.01, 0.01, 0.01])
    features = normalised(sketcher(model, x, 32)(0), slice(None))
    picks = lambda: jg.select(model, x, 400, method="bait", loss="mse", sketch=32)
    assert regret(features, picks()) < 1e-3
    monkeypatch.setattr(bait, "_MOST_SHRINKAGE", np.inf)
    # A new function, so that it is compiled with the new limit.
    monkeypatch.setattr(bait, "_updated", lambda *args, updated=bait._updated: updated(*args))
    assert regret(features, picks()) > 1e-2  # So this pool does need its scores computed anew.


@pytest.mark.slow
def test_later_rounds_with_another_seed_compile_nothing():
    options = {"method": "bait", "loss": "mse", "sketch": 32}
    jg.select(mlp(), table(300)[0], 3, labeled=[1], **options)
    model, x = mlp(seed=1), table(900)[0]
    with compiles() as seen:
        jg.select(model, x, 50, labeled=np.arange(300), seed=2**70, **options)
    assert not seen
