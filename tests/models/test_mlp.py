import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxgrad as jg
from jaxgrad._models.layers import BatchNorm
from tests.helpers import arrays, assert_close, mlp, table


def test_the_default_network_has_its_paths_and_pytorchs_initialisation():
    weights = arrays(jg.MLP(2, 1, rngs=nnx.Rngs(0)))
    layers = ["linear.bias", "linear.kernel", "norm.bias", "norm.mean", "norm.scale", "norm.var"]
    assert list(weights) == [f"blocks.{i}.{n}" for i in range(5) for n in layers] + ["head.kernel"]
    for path, bound in (("blocks.0.linear.bias", 2**-0.5), ("blocks.1.linear.kernel", 1 / 8)):
        assert 0.9 * bound < np.abs(weights[path]).max() <= bound
        assert weights[path].std() == pytest.approx(bound / 3**0.5, rel=0.2)
    assert not np.array_equal(weights["blocks.1.linear.kernel"], weights["blocks.2.linear.kernel"])


def test_fourier_features_are_fixed():
    model, (x, y) = mlp(depth=0, fourier_features=200, fourier_scale=0.5), table()
    before = arrays(model)["frequencies"]
    jg.fit(model, x, y, epochs=2)
    weights = arrays(model)
    np.testing.assert_array_equal(weights["frequencies"], before)
    assert before.std() == pytest.approx(0.5, rel=0.1)
    angles = 2 * np.pi * x.astype(np.float64) @ before
    expected = np.hstack([np.sin(angles), np.cos(angles)]) @ weights["head.kernel"]
    np.testing.assert_allclose(jg.predict(model, x), expected, atol=1e-5)


def test_omega_makes_a_siren():
    model, (x, _) = mlp(width=100, outputs=20, activation="sin", omega=12), table()
    weights, y = arrays(model), x.astype(np.float64)
    for layer in ("blocks.0.linear", "blocks.1.linear"):
        y = np.sin(12 * (y @ weights[f"{layer}.kernel"] + weights[f"{layer}.bias"]))
    np.testing.assert_allclose(jg.predict(model, x), y @ weights["head.kernel"], atol=1e-5)
    largest = [np.abs(weights[path]).max() for path in weights if path.endswith("kernel")]
    np.testing.assert_allclose(largest, [1 / 3, 0.06**0.5 / 12, 0.06**0.5 / 12], rtol=0.03)


def test_batch_norm_does_not_cancel_on_offset_inputs():
    norm, x = mlp().blocks[0].norm, table(256, 8)[0] + np.float32(10_000)
    assert_close(np.std(norm(x), axis=0), np.ones(8), 1e-3)
    assert_close(norm.var[...], 0.9 + 0.1 * x.astype(np.float64).var(axis=0, ddof=1), 1e-3)
    with pytest.raises(ValueError, match="more than one row"):
        norm(x[:1])


@pytest.mark.parametrize("shape", [(5, 3), (2, 3, 4)])
@pytest.mark.parametrize("derivative", [jax.jacrev, jax.jacfwd, jax.hessian])
def test_batch_norms_own_rule_equals_autodiff(shape, derivative):
    def ours(x, scale, bias):
        norm = BatchNorm(3)
        norm.scale[...], norm.bias[...] = scale, bias
        return norm(x)

    def plain(x, scale, bias):
        rows = jnp.moveaxis(x, 1, -1).reshape(-1, 3)
        y = (jnp.moveaxis(x, 1, -1) - rows.mean(0)) / jnp.sqrt(rows.var(0) + 1e-5)
        return jnp.moveaxis(y * scale + bias, -1, 1)

    rng = np.random.default_rng(0)
    arguments = rng.normal(size=shape), np.array([0.0, -2.0, 0.5]), rng.normal(size=3)
    with jax.enable_x64():
        got, expected = (jax.jit(derivative(f, (0, 1, 2)))(*arguments) for f in (ours, plain))
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(a, b, atol=1e-10)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.int32])
@pytest.mark.parametrize("affine", [True, False])
def test_batch_norm_is_differentiable_on_other_dtypes(dtype, affine):
    def total(norm, factor):
        return jnp.sum(norm(x * factor.astype(dtype)).astype(float) ** 2)

    x = jnp.array([[1], [3]], dtype)
    norm = BatchNorm(1, scale=affine, bias=affine)
    by_norm, by_factor = nnx.grad(total, argnums=(0, 1))(norm, jnp.ones(()))
    assert by_factor == pytest.approx(0, abs=0.02)
    if affine:
        assert by_norm["scale"][...] == pytest.approx(4, rel=0.02)


@pytest.mark.parametrize(
    "options",
    [
        {"depth": -1},
        {"width": 2.5},
        {"dropout": 1},
        {"activation": "swoosh"},
        {"omega": 30},
        {"omega": 0, "activation": "sin"},
    ],
)
def test_bad_options_are_named(options):
    with pytest.raises((ValueError, TypeError), match=f"{next(iter(options))} must be"):
        mlp(**options)
