"""Each row's gradient and its norm, against plain autodiff."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx

import jaxgrad as jg
from jaxgrad._base import machine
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
    slow_except,
    table,
)


@pytest.mark.parametrize("name", slow_except(["plain", "tied, transposed", "custom_vjp"], ZOO))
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


@pytest.mark.slow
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


@pytest.mark.slow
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


@pytest.mark.parametrize("rows", slow_except([50], [1, 50]))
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


@pytest.mark.slow
def test_mixing_that_starts_with_training_is_refused():
    model = dense(lambda m, x: m.a(x + m.b.bias[...] * x.mean(axis=0)))(nnx.Rngs(0))
    x, model.b.bias[...] = table(9, 4)[0], jnp.zeros(4)
    jg.grad_norms(model, x, x)
    model.b.bias[...] = jnp.ones(4)
    with pytest.raises(ValueError, match="affect each other"):
        jg.grad_norms(model, x, x)


@pytest.mark.slow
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
    monkeypatch.setattr(machine, "free_bytes", lambda: 2**30)
    x = np.broadcast_to(np.float32(0), (10_000_000, 3))
    with pytest.raises(ValueError, match=r"5\.4 GiB, but 1\.0 GiB of memory is free.*iter_grads"):
        jg.grads(mlp(), x, x[:, 0])
    with pytest.raises(ValueError, match=r"kernel of shape \(100000, 100000\) would take 37\.3"):
        jg.grad_kernel(mlp(), x[:100_000])


class Linen(linen.Module):
    @linen.compact
    def __call__(self, x):
        return linen.Dense(1)(linen.LayerNorm()(linen.relu(linen.Dense(6)(x))))


def dict_loss(p, x, y):
    return (jnp.tanh(x @ p["w"] + p["b"]) @ p["v"] - y) ** 2


DICT = {"w": table(3, 5)[0], "b": np.ones(5, np.float32), "v": table(5)[1]}


@pytest.mark.parametrize(
    ("loss", "make"),
    [
        (dict_loss, lambda: DICT),
        (lambda p, x, y: dict_loss(p, x, y) + 0.3 * jnp.sum(p["w"] ** 2), lambda: DICT),
        pytest.param(
            lambda p, x, y: jnp.sum((Linen().apply(p, x) - y) ** 2),
            lambda: Linen().init(jax.random.key(0), jnp.ones(3)),
            marks=pytest.mark.slow,
        ),
    ],
    ids=["dict", "weight penalty", "Linen"],
)
def test_value_and_grad_norm_equals_plain_autodiff(loss, make):
    def plain(*args):
        value, gradient = jax.value_and_grad(loss)(*args)
        return value, optax.tree.norm(gradient)

    params, (x, y), ours = make(), table(), jg.value_and_grad_norm(loss)
    expected = np.array(jax.jit(jax.vmap(plain, (None, 0, 0)))(params, x, y))
    assert_close(np.array(jax.jit(jax.vmap(ours, (None, 0, 0)))(params, x, y)), expected)
    assert_close(
        np.array(ours(params, x[0], y=y[0]) if loss is dict_loss else ours(params, x[0], y[0])),
        expected[:, 0],
    )


@pytest.mark.parametrize("size", slow_except([1024, 1025], [1, 1024, 1025, 2_000_000]))
def test_a_long_dense_leaf_is_summed_without_drift(size):
    norm = jax.jit(jax.vmap(jg.value_and_grad_norm(jnp.vdot), (None, 0)))
    rows = np.full((3, size), 0.1, np.float32)
    np.testing.assert_allclose(norm(jnp.ones(size), rows)[1], 0.1 * size**0.5, rtol=1e-5)


def test_value_and_grad_norm_holds_other_leaves_fixed_and_can_be_differentiated():
    params = {"w": jnp.ones((2, 2)), "activation": jnp.square, "count": jnp.int32(2)}
    score = jg.value_and_grad_norm(lambda p, x: p["activation"](x @ p["w"]).sum() / p["count"])
    assert_close(np.array(score(params, jnp.array([3.0, 4.0]))), [49, 35 * 2**0.5])
    assert jax.grad(lambda x: score(params, x)[1])(jnp.zeros(2)).tolist() == [0, 0]


@pytest.mark.parametrize(
    ("loss", "outputs"),
    slow_except([("cross_entropy", 4)], [("cross_entropy", 4), ("binary_cross_entropy", 1)]),
)
def test_expected_norms_equal_the_sum_over_classes(loss, outputs):
    model, x = mlp(3, outputs), 3 * table()[0]
    full = lambda p: p if outputs > 1 else jnp.concatenate([jnp.zeros_like(p), p], axis=-1)
    probabilities = np.asarray(jax.nn.softmax(full(jg.predict(model, x))))
    expected = 0
    for label, p in enumerate(probabilities.T):
        nll = lambda logits, c: -jax.nn.log_softmax(full(logits))[c]
        gradients = plain_grads(model, x, np.full(64, label), nll)[1]
        expected += p * np.linalg.norm(flat(gradients), axis=1)
    assert_close(jg.expected_grad_norms(model, x, loss=loss), expected)


def test_expected_norms_for_regression_are_the_jacobian_norm():
    model, x = mlp(3, (2, 2)), table()[0]
    expected = np.linalg.norm(plain_jacobians(model, x, "blocks.1"), axis=1)
    assert_close(jg.expected_grad_norms(model, x, loss="huber", wrt="blocks.1"), expected)
