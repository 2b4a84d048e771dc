"""Sketches of gradients, against the exact kernel."""

import jax
import numpy as np
import pytest
from flax import nnx

import jaxgrad as jg
from jaxgrad._door import prepare
from jaxgrad._engine.passes import rows_of
from jaxgrad._gradients.labels import with_labels
from jaxgrad._gradients.sketch import ProbedJacobian, sketches
from tests.helpers import (
    assert_close,
    last_program,
    mlp,
    plain_jacobians,
    table,
)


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


@pytest.mark.slow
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


@pytest.mark.slow
def test_a_sketch_depends_on_its_row_and_seed_alone():
    model, x, mesh = mlp(3, 9), table(90)[0], jax.make_mesh((jax.device_count(),), ("rows",))
    whole, subset = sketcher(model, x, 48), np.arange(90)[::-3]
    assert_close(sketcher(model, x, 48, chunk_size=7, subset=subset)(1), whole(1)[subset])
    assert_close(sketcher(model, x, 48, mesh=mesh)(1), whole(1))
    assert not np.allclose(whole(2), whole(1), atol=0.1)


@pytest.mark.slow
@pytest.mark.usefixtures("own_programs")
def test_the_work_of_a_sketch_is_linear_in_the_outputs():
    def flops(outputs):
        job = prepare(mlp(3, outputs, batch_norm=False), table()[0])
        sketches(job, ProbedJacobian(32), 32, 0, None, 64)
        return last_program().run.compiled.cost_analysis()["flops"]

    assert flops(1000) < 11 * flops(100)
