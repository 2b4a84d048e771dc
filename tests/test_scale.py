"""Very small and very large numbers, and weights of few bits."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxgrad as jg
from tests.helpers import assert_close, assert_same_model, mlp, table

X, Y = table(200)


def standardized(unit):
    return jg.standardized(mlp(batch_norm=False), X, unit * Y.astype(np.float64))


@pytest.mark.usefixtures("host_or_accelerator")
@pytest.mark.parametrize("unit", [1e-20, 1e-30, 1e22])
def test_picks_and_norms_do_not_depend_on_the_targets_unit(unit):
    for method in ("lcmd", "egl"):
        options = {"labeled": range(5), "method": method, "loss": "mse"}
        expected = jg.select(standardized(1), X, 5, **options)
        np.testing.assert_array_equal(jg.select(standardized(unit), X, 5, **options), expected)
    for score in (
        lambda unit: jg.expected_grad_norms(standardized(unit), X, loss="mse"),
        lambda unit: jg.grad_norms(standardized(unit), X, unit * Y, loss="mae").norm,
    ):
        assert_close(score(unit).astype(np.float64) / unit, score(1))


def test_only_the_rows_out_of_range_need_be_extreme():
    model = nnx.Linear(2, 1, use_bias=False, rngs=nnx.Rngs(0))
    sizes = np.float32([1, 1e-25, 0, 1e25, 1e-19])
    scores = jg.grad_norms(
        model, sizes[:, None] * [3, 4], sizes, loss=lambda p, t: p, by_param=True
    )
    for norms in (scores.norm, scores.by_param["kernel"]):
        np.testing.assert_allclose(norms, 5 * sizes, rtol=1e-6)


def test_results_that_float32_cannot_hold_warn():
    bare = nnx.Sequential(mlp(batch_norm=False), lambda y: 1e-25 * y)
    for use in (
        lambda: jg.losses(standardized(1e-20), X, 1e-20 * Y),
        lambda: jg.grad_norms(bare, X, 1e-25 * Y),
        lambda: jg.grad_kernel(standardized(1e-20), X[:3]),
        lambda: jg.select(bare, X, 3),
    ):
        with pytest.warns(UserWarning, match="float32"):
            use()


@pytest.mark.parametrize(
    ("loss", "unit"), [("mse", 1e-20), ("mse", 1e25), ("mae", 1e-30), ("huber", 1e-20)]
)
def test_training_does_not_depend_on_the_targets_unit(loss, unit):
    def curve(loss, unit):
        y = unit * Y.astype(np.float64)
        history = jg.fit(standardized(unit), X, y, epochs=3, loss=loss, validation=(X, y))
        return np.array([history.train_loss, history.val_loss]) / unit ** (
            1 if loss == "mae" else 2
        )

    assert_close(curve(loss, unit), curve("mse", 1) / 2 if loss == "huber" else curve(loss, 1))


def test_a_loss_function_and_an_optimizer_on_tiny_targets():
    options = {"epochs": 20, "learning_rate": 0.01, "loss": lambda p, t: (p - t) ** 2}
    tiny, plain = (jg.fit(standardized(u), X, u * Y, **options).train_loss for u in (1e-9, 1))
    assert_close(tiny / 1e-18, plain, 1e-3)
    with pytest.warns(UserWarning, match="optimizer's epsilon"):
        jg.fit(standardized(1e-9), X, 1e-9 * Y, epochs=1, optimizer=optax.adam(0.01))


def test_integer_prices_warn_under_a_loss_function_too():
    prices, loss = (100_000 * (3 + Y)).astype(int), lambda p, t: jnp.abs(p - t)
    with pytest.warns(UserWarning, match="outputs=True"):
        jg.fit(jg.standardized(mlp(), X, prices), X, prices, epochs=1, loss=loss)
    chosen = jg.standardized(mlp(), X, prices, outputs=False)
    assert np.isfinite(jg.fit(chosen, X, prices, epochs=1, loss=loss).train_loss).all()


@pytest.mark.parametrize("optimizer", [None, optax.sgd(1e-3)])
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_narrow_weights_train_as_float32_ones_do(dtype, optimizer):
    model, x = nnx.Linear(1, 1, param_dtype=dtype, rngs=nnx.Rngs(0)), X[:, :1]
    history = jg.fit(model, x, 3 * x, steps=9000, optimizer=optimizer)
    assert model.kernel[...].dtype == dtype and history.train_loss[-1] < 1e-3
    assert abs(float(model.kernel[0, 0]) - 3) < 0.02


def test_narrow_weights_resume_bit_for_bit(tmp_path):
    whole, broken = (nnx.Linear(3, 1, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0)) for _ in range(2))
    options = {"epochs": 12, "checkpoint": tmp_path / "run"}
    expected = jg.fit(whole, X, Y, epochs=12).train_loss
    for _ in range(12):
        history = jg.fit(broken, X, Y, on_epoch=lambda epoch: True, **options)
    np.testing.assert_array_equal(history.train_loss, expected)
    assert_same_model(broken, whole)
