"""Sketches, and the rules on them against their definitions in float64."""

import jax
import numpy as np
import pytest
from flax import nnx

import jaxgrad as jg
from jaxgrad._door import prepare
from jaxgrad._engine.passes import rows_of
from jaxgrad._gradients.labels import with_labels
from jaxgrad._gradients.sketch import ProbedJacobian, sketches
from jaxgrad._selection import bait
from tests.helpers import assert_close, compiles, last_program, mlp, plain_jacobians, table
from tests.selection.test_select import brute_force

NOISE = 0.1


def sketcher(model, x, d, loss=None, chunk_size=None, **options):
    """From a seed to the sketches that `select` takes."""
    job, labels = prepare(model, x, **options), None
    if loss:
        job, labels = with_labels(job, loss, chunk_size)

    def sketched(seed):
        embedding = sketches(job, ProbedJacobian(d, labels=labels), d, seed, None, chunk_size)
        blocks = embedding.blocks(job.rows)
        parts = [rows_of(np.asarray(block.factors.arrays[0]), part) for part, block, _ in blocks]
        return np.concatenate(parts).astype(np.float64)

    return sketched


def normalised(features, pool):
    return features / np.sqrt(np.square(features[pool]).sum(axis=1).mean())


def mean_variance(kernel, pool, known):
    """Of a Gaussian process, which is the linearised model without any weights."""
    cross = kernel[np.ix_(known, pool)]
    solved = np.linalg.solve(kernel[np.ix_(known, known)] + NOISE * np.eye(len(known)), cross)
    return np.mean(kernel[pool, pool] - np.sum(cross * solved, axis=0))


@pytest.mark.parametrize(("loss", "labeled"), [("mse", 0), ("mse", 70), ("cross_entropy", 9)])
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


@pytest.mark.parametrize("method", ["lcmd", "coreset"])
@pytest.mark.usefixtures("host_or_accelerator")
def test_distance_methods_on_a_sketch_equal_their_definition(method):
    model, x = mlp(3, 3), table(160)[0]
    picks = jg.select(model, x, 20, labeled=[4, 9], method=method, sketch=48, chunk_size=32)
    features = sketcher(model, x, 48, chunk_size=32)(0)
    assert picks.tolist() == brute_force(method, features, 20, [4, 9], np.arange(160))


def contrasts(model, x, loss):
    """Each label's sqrt(p1 p2) times the gradient of the gap between its two largest logits."""
    logits = jg.predict(model, x).astype(np.float64)
    by_path = [plain_jacobians(model, x, prefix) for prefix in ("kernel", "bias")]
    jacobians = np.concatenate([each.reshape(*logits.shape, -1) for each in by_path], axis=-1)
    if loss == "binary_cross_entropy":
        return jacobians / (2 * np.cosh(logits / 2))[..., None]
    top = np.sort(np.argsort(-logits, axis=-1)[..., :2], axis=-1)
    p = np.take_along_axis(np.exp(logits) / np.exp(logits).sum(-1, keepdims=True), top, -1)
    both = np.take_along_axis(jacobians, top[..., None], axis=-2)
    return np.sqrt(p.prod(-1))[..., None] * (both[..., 0, :] - both[..., 1, :])


@pytest.mark.parametrize(
    ("loss", "outputs"),
    [
        (None, (40,)),
        ("cross_entropy", (5,)),
        ("cross_entropy", (2, 3)),
        ("binary_cross_entropy", (1,)),
        ("binary_cross_entropy", (40,)),
    ],
)
def test_sketches_are_unbiased_and_their_error_falls_with_the_root_of_their_size(loss, outputs):
    model, x = nnx.LinearGeneral(3, outputs, rngs=nnx.Rngs(0)), 1 + table(6)[0]
    if loss is None:  # Outputs that share a layer, so that their products are far from 0.
        model = mlp(3, outputs, batch_norm=False)
        model.head.kernel[...] += 0.5
    exact = contrasts(model, x, loss).reshape(6, -1) if loss else plain_jacobians(model, x)
    kernel = exact @ exact.T
    for d in (16, 256):
        features = np.array(list(map(sketcher(model, x, d, loss, chunk_size=6), range(60))))
        errors = (features @ features.mT - kernel) / kernel.max()
        assert np.all(np.abs(errors.mean(axis=0)) < 4 * errors.std(axis=0) / 60**0.5)
        # Equal outputs are the worst case. Their d / 16 probes add a variance of 32 / d to the
        # 8 / d of an outer product's sketch, and the two errors multiply.
        worst = ((1 + 32 / d) * (1 + 8 / d) - 1) ** 0.5
        assert errors.std(axis=0).max() < (6 / d**0.5 if loss else worst)


def test_a_sketch_depends_on_its_row_and_seed_alone():
    model, x, mesh = mlp(3, 9), table(90)[0], jax.make_mesh((jax.device_count(),), ("rows",))
    whole, subset = sketcher(model, x, 48), np.arange(90)[::-3]
    assert_close(sketcher(model, x, 48, chunk_size=7, subset=subset)(1), whole(1)[subset])
    assert_close(sketcher(model, x, 48, mesh=mesh)(1), whole(1))
    assert not np.allclose(whole(2), whole(1), atol=0.1)


@pytest.mark.parametrize("method", ["bait", "lcmd", "badge", "margin"])
@pytest.mark.usefixtures("host_or_accelerator")
def test_a_mesh_gives_the_same_picks(method):
    model, x, mesh = mlp(3, 3), table(160)[0], jax.make_mesh((jax.device_count(),), ("rows",))
    options = {"method": method, "loss": "cross_entropy", "sketch": 48, "chunk_size": 32}
    picks = [jg.select(model, x, 9, labeled=[1, 5], mesh=on, **options) for on in (None, mesh)]
    np.testing.assert_array_equal(*picks)


def test_later_rounds_with_another_seed_compile_nothing():
    options = {"method": "bait", "loss": "mse", "sketch": 32}
    jg.select(mlp(), table(300)[0], 3, labeled=[1], **options)
    model, x = mlp(seed=1), table(900)[0]
    with compiles() as seen:
        jg.select(model, x, 50, labeled=np.arange(300), seed=2**70, **options)
    assert not seen


@pytest.mark.usefixtures("own_programs")
def test_the_work_of_a_sketch_is_linear_in_the_outputs():
    def flops(outputs):
        job = prepare(mlp(3, outputs, batch_norm=False), table()[0])
        sketches(job, ProbedJacobian(32), 32, 0, None, 64)
        return last_program().run.compiled.cost_analysis()["flops"]

    assert flops(1000) < 11 * flops(100)
