import numpy as np
import pytest
from flax import nnx

import jaxgrad as jg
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


def test_batch_norm_does_not_cancel_on_offset_inputs():
    norm, x = mlp().blocks[0].norm, table(256, 8)[0] + np.float32(10_000)
    assert_close(np.std(norm(x), axis=0), np.ones(8), 1e-3)
    assert_close(norm.var[...], 0.9 + 0.1 * x.astype(np.float64).var(axis=0, ddof=1), 1e-3)
    with pytest.raises(ValueError, match="more than one row"):
        norm(x[:1])


@pytest.mark.parametrize(
    "options", [{"depth": -1}, {"width": 2.5}, {"dropout": 1}, {"activation": "swoosh"}]
)
def test_bad_options_are_named(options):
    with pytest.raises((ValueError, TypeError), match=f"{next(iter(options))} must be"):
        mlp(**options)
