import json

import numpy as np
import pytest
from flax import nnx

import jaxgrad as jg
from tests.files.forging import FORMAT1, forge, opened
from tests.helpers import assert_close, mlp
from tests.scaling.test_files import version
from tests.scripts.format3_files import signals

FIXTURE = FORMAT1.with_name("format3") / "axis.safetensors"


class Identity(nnx.Module):
    def __call__(self, x, **others):
        return x


def moments(values, axis):
    others = tuple(i for i in range(values.ndim) if i != axis % values.ndim)
    return values.mean(others, keepdims=True), values.std(others, keepdims=True)


def standard(values, axis):
    mean, deviation = moments(values, axis)
    return (values - mean) / deviation


@pytest.mark.parametrize("seed", range(6))
def test_any_axis_is_scaled_as_in_numpy(seed):
    rng = np.random.default_rng(seed)
    shape = (9, *rng.integers(1, 4, 3))
    x, y = rng.normal(size=(2, *shape)) * 10 ** rng.uniform(0, 2, (2, *shape[1:]))[:, None]
    axis = [1, 2, 3, -1, -2, -3][seed]
    mean, deviation = moments(y, axis)
    model = jg.standardized(Identity(), x, y, axis=axis)
    assert_close(jg.predict(model, x), standard(x, axis) * deviation + mean)


@pytest.mark.slow
def test_the_axis_goes_with_skip_other_lengths_and_other_targets():
    x, y = signals()
    longer, (mean, deviation) = signals(11)[0], moments(x, 1)
    model = jg.standardized(Identity(), x, axis=1, skip=[2])
    expected = np.concatenate([((longer - mean) / deviation)[:, :2], longer[:, 2:]], axis=1)
    np.testing.assert_allclose(jg.predict(model, longer), expected, 1e-5, 1e-5)
    with pytest.raises(ValueError, match=r"3 input channels along axis 1.*\(6, 3\)"):
        jg.predict(model, x.swapaxes(1, 2))

    flat = jg.standardized(mlp((3, 6), 6), x, y[:, 0], axis=1)
    assert_close(flat.y_mean[...], y[:, 0].mean(axis=0))
    inner = mlp((3, 6), (2, 6, 3), depth=0)
    mean, deviation = (each[..., None] for each in moments(y, 1))
    expected = jg.predict(inner, standard(x, 1)) * deviation + mean
    assert_close(jg.predict(jg.standardized(inner, x, y, axis=1), x), expected)

    several = {"x": x, "other": y.swapaxes(1, 2), "size": x[:, 0, 0]}
    model = jg.standardized(Identity(), several, axis={"x": 1})
    assert_close(jg.predict(model, several), standard(x, 1))
    assert model.x_mean.shape == (2 + 1 + 3,)


def test_a_wrong_axis_is_refused():
    x, _ = signals()
    for rows, axis, error, message in (
        (x, 0, ValueError, "Axis 0 counts the rows"),
        (x, -3, ValueError, "no axis of channels"),
        (x, 3, ValueError, "no axis of channels"),
        (x, 1.0, TypeError, "must be an integer"),
        (x, {"x": 1}, ValueError, "x is no dict"),
        ({"x": x}, {"b": 1}, ValueError, "the inputs are 'x'"),
        (jg.Windows(x[:, :, 0], length=4, horizon=1), 1, ValueError, "leave axis out"),
    ):
        with pytest.raises(error, match=message):
            jg.standardized(Identity(), rows, axis=axis)


def test_units_along_the_first_axis_are_reported():
    x, _ = signals(30)
    with pytest.warns(match="differ far more in size along axis 1. Pass axis=1,"):
        jg.standardized(mlp((3, 30)), x)
    jg.standardized(mlp((3, 30)), x, axis=-1)
    jg.standardized(mlp((30, 3)), x.swapaxes(1, 2))
    jg.standardized(mlp((3, 30)), standard(x, 1))
    jg.standardized(nnx.Conv(30, 2, 3, rngs=nnx.Rngs(0)), x)


@pytest.mark.slow
def test_a_convolution_of_pytorch_is_warned_of_scaled_and_handed_back():
    torch = pytest.importorskip("torch")
    (x, y), net = signals(), torch.nn.Conv1d(3, 2, 3, padding=1)
    causal = torch.nn.Sequential(torch.nn.ConstantPad1d((2, 0), 0), torch.nn.Conv1d(3, 2, 3))
    for module, rows in (
        (net, x),
        (causal, standard(x, 1)),
        (torch.nn.Conv2d(1, 2, 3), x[:, None]),
    ):
        with pytest.warns(match="convolves it with its channels along axis 1") as caught:
            jg.standardized(module, rows)
        assert len(caught) == 1

    model, (mean, deviation) = jg.standardized(net, x, y, axis=1), moments(y, 1)
    expected = net(torch.tensor(standard(x, 1)).float()).detach().numpy()
    handed_back = jg.to_torch(model, like=net)(torch.tensor(x).float()).detach().numpy()
    for found in (jg.predict(model, x), handed_back):
        assert_close((found - mean) / deviation, expected)


def test_only_an_axis_that_matters_needs_format_3(tmp_path):
    (x, y), path = signals(), tmp_path / "m"
    first = jg.standardized(mlp((3, 6), depth=0), x, axis=1)
    for model, expected in (
        (first, "3"),
        (jg.Ensemble([mlp((3, 6), depth=0), first]), "3"),
        (jg.standardized(mlp((1, 6), (2, 6), depth=0), x[:, :1], y, axis=1), "3"),
        (jg.standardized(mlp((1, 6), depth=0), x[:, :1], axis=1), "1"),
        (jg.standardized(mlp((3, 6), depth=0), x, axis=2), "1"),
    ):
        jg.save(model, path)
        assert version(path) == expected


def test_the_fixture_opens_and_a_forged_axis_does_not(tmp_path):
    expected = json.loads(FIXTURE.with_suffix(".json").read_text())
    np.testing.assert_allclose(jg.predict(jg.load(FIXTURE), signals()[0][:2]), expected, 1e-4)
    for edit in (
        lambda recipe: recipe["inputs"][0].update(axis=0),
        lambda recipe: recipe.update(target_axis=-2),
        lambda recipe: recipe.update(target_shape=[2]),
    ):
        header, tensors = opened(FIXTURE)
        edit(header["model"])
        with pytest.raises(ValueError, match="describes no model"):
            jg.load(forge(tmp_path / "m", header, tensors))
