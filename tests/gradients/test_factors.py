import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx

import jaxgrad as jg
from jaxgrad._gradients.jaxpr import factorize
from jaxgrad._gradients.kernel import Embedded
from jaxgrad._gradients.terms import Dense, Outer
from tests.gradients.zoo import ZOO, Custom
from tests.helpers import assert_close, flat, mlp, plain_grads, plain_jacobians, table


def factors_of(model, row):
    model.eval()
    graphdef, params, rest = nnx.split(model, nnx.Param, ...)
    loss = lambda p: jnp.sum(nnx.merge(graphdef, p, rest, copy=True)(row[None]) ** 2)
    factors = jax.eval_shape(lambda: factorize(lambda: jax.value_and_grad(loss)(params))[1])
    paths = [".".join(map(str, path)) for path, _ in nnx.to_flat_state(params)]
    return dict(zip(paths, factors.terms, strict=True)), factors.arrays


@pytest.mark.parametrize("name", ["plain", "transposed", "reshaped", "nested jit", "remat"])
def test_dense_layers_take_the_factored_path(name):
    terms, _ = factors_of(ZOO[name](nnx.Rngs(0)), jnp.ones(4))
    assert type(terms["a.kernel"]) is type(terms["b.kernel"]) is Outer


@pytest.mark.parametrize("name", ["masked", "normalised", "cond"])
def test_other_weights_stay_dense(name):
    assert type(factors_of(ZOO[name](nnx.Rngs(0)), jnp.ones(4))[0]["a.kernel"]) is Dense


def test_an_mlp_holds_no_matrix_and_a_shared_factor_once():
    terms, vectors = factors_of(mlp(width=64), jnp.ones(3))
    assert max(vector.size for vector in vectors) == 64
    assert terms["blocks.1.linear.bias"].vector is terms["blocks.1.linear.kernel"].errors


def test_the_compiled_program_never_forms_the_product():
    loss = lambda w, x: jnp.sum(jnp.tanh(x @ w))
    score = jax.jit(jax.vmap(jg.value_and_grad_norm(loss), (None, 0)))
    program = score.lower(jnp.ones((300, 200)), jnp.ones((64, 300))).compile()
    assert program.cost_analysis()["flops"] < 1.2 * (2 * 64 * 300 * 200)  # The forward pass.
    assert "64,300,200" not in program.as_text() and "64,200,300" not in program.as_text()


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
        (
            lambda p, x, y: jnp.sum((Linen().apply(p, x) - y) ** 2),
            lambda: Linen().init(jax.random.key(0), jnp.ones(3)),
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


@pytest.mark.parametrize("size", [1, 1024, 1025, 2_000_000])
def test_a_long_dense_leaf_is_summed_without_drift(size):
    norm = jax.jit(jax.vmap(jg.value_and_grad_norm(jnp.vdot), (None, 0)))
    rows = np.full((3, size), 0.1, np.float32)
    np.testing.assert_allclose(norm(jnp.ones(size), rows)[1], 0.1 * size**0.5, rtol=1e-5)


def test_value_and_grad_norm_holds_other_leaves_fixed_and_can_be_differentiated():
    params = {"w": jnp.ones((2, 2)), "activation": jnp.square, "count": jnp.int32(2)}
    score = jg.value_and_grad_norm(lambda p, x: p["activation"](x @ p["w"]).sum() / p["count"])
    assert_close(np.array(score(params, jnp.array([3.0, 4.0]))), [49, 35 * 2**0.5])
    assert jax.grad(lambda x: score(params, x)[1])(jnp.zeros(2)).tolist() == [0, 0]


@pytest.mark.parametrize(("loss", "outputs"), [("cross_entropy", 4), ("binary_cross_entropy", 1)])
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


def test_a_kernel_between_two_sets_of_several_blocks():
    model, x1, x2 = mlp(3, 2), table(2100)[0], table(300, seed=1)[0]
    expected = plain_jacobians(model, x1, "head")[::-1] @ plain_jacobians(model, x2, "head").T
    assert_close(jg.grad_kernel(model, x1, x2, wrt="head", subset=np.arange(2100)[::-1]), expected)


def test_a_kernel_of_large_dense_gradients_holds_few_of_them(monkeypatch):
    def take(block, numbers):
        sizes.append(len(numbers))
        return real_take(block, numbers)

    sizes, real_take = [], Embedded.take
    monkeypatch.setattr(Embedded, "take", take)
    # The table is scaled before the lookup, which leaves its gradient dense.
    words = nnx.Param(jnp.ones((30_000, 32)))
    model = Custom(lambda m, x: (m.words[...] * 1.0)[x[:, 0]], words=words)
    assert jg.grad_kernel(model, [5, 9, 5]).tolist() == [[32, 0, 32], [0, 32, 0], [32, 0, 32]]
    assert sizes[0] * 30_000 * 32 * 4 <= 2**25
