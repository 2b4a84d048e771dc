import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxgrad as jg
from jaxgrad._base import machine as memory
from jaxgrad._engine.placement import Placement
from tests.gradients.zoo import ZOO, Custom, dense
from tests.helpers import (
    assert_close,
    assert_same_model,
    flat,
    last_program,
    mlp,
    plain_grads,
    plain_jacobians,
    table,
)


@pytest.mark.parametrize("name", ZOO)
def test_norms_and_kernels_equal_plain_autodiff(name):
    model, x, y = ZOO[name](nnx.Rngs(0)), table(19, 4)[0], table(19, 4, seed=1)[0]
    y = y.reshape(-1, 2, 2) if name == "outputs on two axes" else y
    values, gradients = plain_grads(model, x, y)
    result = jg.grad_norms(model, x, y, by_param=True)
    assert_close(result.loss, values)
    assert_close(result.norm, np.linalg.norm(flat(gradients), axis=1))
    assert list(result.by_param) == list(gradients)
    for path, gradient in gradients.items():
        expected = np.linalg.norm(gradient.reshape(19, -1), axis=1)
        np.testing.assert_allclose(result.by_param[path], expected, 1e-4, 1e-6 * result.norm.max())
    jacobians = plain_jacobians(model, x)
    assert_close(jg.grad_kernel(model, x), jacobians @ jacobians.T)


def test_every_row_of_a_large_pool_equals_float64(optimized):
    """This size and shape is the one that jaxlib 0.10.2 gets wrong."""
    model = nnx.Linear(3, 3, use_bias=False, rngs=nnx.Rngs(0))
    x, y = (table(32_769, seed=seed)[0].astype(np.float64) for seed in (0, 1))
    error = x @ np.asarray(model.kernel[...], np.float64) - y
    for chunk_size in (None, 32_769):
        result = jg.grad_norms(model, x, y, chunk_size=chunk_size)
        assert_close(result.loss, (error**2).mean(axis=1))
        assert_close(result.norm, 2 / 3 * np.linalg.norm(error, axis=1) * np.linalg.norm(x, axis=1))


def test_float64_where_it_is_enabled():
    x, y = (part.astype(np.float64) / 3 for part in table(3000))
    with jax.enable_x64(True):
        model = mlp()
        jg.fit(model, x, y, epochs=1)
        norms, gradients = jg.grad_norms(model, x, y).norm, plain_grads(model, x, y)[1]
    assert norms.dtype == np.float64
    assert_close(norms, np.linalg.norm(flat(gradients), axis=1), rtol=1e-10)


def test_grads_and_their_chunks_equal_vmap_of_grad():
    model, (x, y), subset = mlp(), table(), np.arange(60)[::-2]
    expected, whole = plain_grads(model, x, y)[1], jg.grads(model, x, y)
    assert list(whole) == list(expected)
    assert_close(flat(whole), flat(expected))
    chunks = list(jg.iter_grads(model, x, y, subset=subset, chunk_size=8))
    assert [len(rows) for rows, _ in chunks] == [8, 8, 8, 6]
    np.testing.assert_array_equal(np.concatenate([rows for rows, _ in chunks]), subset)
    assert_close(np.concatenate([flat(each) for _, each in chunks]), flat(expected)[subset])


def test_scores_do_not_depend_on_chunks_order_or_other_rows(optimized):
    model, (x, y) = mlp(), table(2500)
    order = np.random.default_rng(0).permutation(2500)
    norms, predictions = jg.grad_norms(model, x, y).norm, jg.predict(model, x)
    for chunk_size in (1, 7, 4096):
        assert_close(jg.grad_norms(model, x, y, chunk_size=chunk_size).norm, norms, 1e-5)
    assert_close(jg.grad_norms(model, x[order], y[order]).norm, norms[order], 1e-6)
    x[1:] *= 100
    assert jg.grad_norms(model, x, y).norm[0] == norms[0]
    assert jg.predict(model, x)[0] == predictions[0] == jg.predict(model, x[:1])[0]


def test_scoring_changes_neither_the_model_nor_its_mode():
    model, (x, y) = mlp(dropout=0.5), table()
    in_training = jg.grad_norms(model, x, y).norm
    assert not model.blocks[0].norm.use_running_average
    assert_same_model(model, mlp(dropout=0.5))
    model.eval()
    np.testing.assert_array_equal(jg.grad_norms(model, x, y).norm, in_training)


@pytest.mark.parametrize(
    ("wrt", "paths"),
    [
        ("blocks.1", ["blocks.1.linear.bias", "blocks.1.linear.kernel"]),
        ("blocks.10.linear.weight", ["blocks.10.linear.kernel"]),
        (["head", "head.kernel", "blocks.2.linear.bias"], ["blocks.2.linear.bias", "head.kernel"]),
        (nnx.PathContains("head"), ["head.kernel"]),
        (lambda path, value: value.shape == (3, 8), ["blocks.0.linear.kernel"]),
    ],
)
def test_wrt(wrt, paths):
    model = mlp(depth=11, batch_norm=False)
    assert list(jg.grad_norms(model, *table(), wrt=wrt, by_param=True).by_param) == paths


@pytest.mark.parametrize("wrt", ["hea", "blocks.0.norm.mean", ["head", "tail"], [], nnx.BatchStat])
def test_a_wrt_that_matches_nothing_lists_the_paths(wrt):
    with pytest.raises(ValueError, match=r"matches no parameter.*'head\.kernel'"):
        jg.grad_norms(mlp(), *table(), wrt=wrt)


def test_a_zero_gradient_gives_zero():
    result = jg.grad_norms(mlp(depth=0), np.zeros((2, 3)), np.zeros(2), by_param=True)
    assert result.norm.tolist() == result.by_param["head.kernel"].tolist() == [0, 0]


def test_a_score_that_is_not_finite_names_its_row():
    model, x = dense(lambda m, x: m.a(jnp.log(x)))(nnx.Rngs(0)), np.ones((3000, 4))
    x[2345, 1] = 0
    for score in (
        lambda: jg.losses(model, x, x, subset=[0, 2345]),
        lambda: jg.grad_norms(model, x, x),
        lambda: list(jg.iter_grads(model, x, x)),
        lambda: jg.expected_grad_norms(model, x, loss="mse"),
        lambda: jg.select(model, x, 2, labeled=[0]),
        lambda: jg.select(model, x, 2, labeled=[2345]),
    ):
        with pytest.raises(FloatingPointError, match="row 2345 is not finite"):
            score()


@pytest.mark.parametrize("rows", [1, 50])
@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: m.a(x) - m.a(x).mean(axis=0),
        lambda m, x: m.a(x + 1e-3 * jnp.cumsum(x, axis=0)),
        lambda m, x: m.norm(m.a(x), use_running_average=False),
    ],
)
def test_a_model_whose_rows_mix_is_refused(forward, rows):
    rngs, x = nnx.Rngs(0), table(rows, 4)[0]
    model = Custom(forward, a=nnx.Linear(4, 4, rngs=rngs), norm=nnx.BatchNorm(4, rngs=rngs))
    blank = nnx.clone(model)
    blank.a.kernel[...] = jnp.zeros((4, 4))
    jg.grad_norms(blank, x, x)  # It hides the mixing, and must not vouch for the other.
    for score in (lambda: jg.grad_norms(model, x, x), lambda: jg.select(model, x, 1)):
        with pytest.raises(ValueError, match="affect each other"):
            score()


def test_mixing_that_starts_with_training_is_refused():
    model = dense(lambda m, x: m.a(x + m.b.bias[...] * x.mean(axis=0)))(nnx.Rngs(0))
    x, model.b.bias[...] = table(9, 4)[0], jnp.zeros(4)
    jg.grad_norms(model, x, x)
    model.b.bias[...] = jnp.ones(4)
    with pytest.raises(ValueError, match="affect each other"):
        jg.grad_norms(model, x, x)


def test_the_chunk_follows_from_what_the_program_holds():
    """Each row of a masked layer holds a dense MiB, though it returns only two numbers."""
    layer, x = nnx.Linear(512, 512, rngs=nnx.Rngs(0)), table(40, 512)[0]
    model = Custom(lambda m, x: jnp.tanh(x @ jnp.tril(m.a.kernel[...])), a=layer)
    norms = jg.grad_norms(model, x, x).norm
    program = last_program()
    budget = Placement().limits.chunk_bytes
    assert program.chunk_size <= budget // 2**20
    assert program.run.working_bytes() < 2 * budget
    assert_close(norms, np.linalg.norm(flat(plain_grads(model, x, x)[1]), axis=1))
    with pytest.raises(ValueError, match=r"chunk of 4,000,000 rows would take .* GiB.*chunk_size"):
        jg.grad_norms(model, x, x, chunk_size=4_000_000)


def test_results_that_cannot_fit_are_refused(monkeypatch):
    monkeypatch.setattr(memory, "free_bytes", lambda: 2**30)
    x = np.broadcast_to(np.float32(0), (10_000_000, 3))
    with pytest.raises(ValueError, match=r"5\.4 GiB, but 1\.0 GiB of memory is free.*iter_grads"):
        jg.grads(mlp(), x, x[:, 0])
    with pytest.raises(ValueError, match=r"kernel of shape \(100000, 100000\) would take 37\.3"):
        jg.grad_kernel(mlp(), x[:100_000])
