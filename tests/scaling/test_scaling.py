import warnings

import jax
import numpy as np
import pandas as pd
import pytest
from flax import nnx

import jaxgrad as jg
from tests.helpers import arrays, assert_close, mlp, table


def test_statistics_are_those_of_the_given_rows_in_float64():
    x, y = table(300_000)
    x = x * np.float32([1, 50, 0]) + np.float32([0, 1e5, 0.1])
    x[200_000:], inner = np.nan, mlp()
    model = jg.standardized(inner, x, y, subset=np.arange(200_000))
    x, y = x[:200_000].astype(np.float64), y[:200_000].astype(np.float64)
    scale = np.array([*x.std(axis=0)[:2], 1])
    np.testing.assert_allclose(model.x_scale[...], scale, 1e-6)
    expected = jg.predict(inner, (x[:99] - x.mean(axis=0)) / scale) * y.std() + y.mean()
    assert_close(jg.predict(model, x[:99]), expected)


@pytest.mark.parametrize("unit", [1e-9, 1, 1e12])
@pytest.mark.slow
def test_raw_tables_train_well(unit):
    x, y = table(2000)
    x = np.column_stack([x * [1e-4, 1, 1e6] + [0, 2000, 0], np.full(2000, 7.0)])
    y = unit * (y + 100)
    model = jg.standardized(mlp(4, width=32), x, y)
    before = arrays(model)
    history = jg.fit(model, x, y, epochs=30, learning_rate=0.01, decay="cosine")
    assert jg.losses(model, x, y).mean() < 0.03 * y.var()
    assert 0.001 * y.var() < history.train_loss[-1] < 0.1 * y.var()
    for name in ("x_mean", "x_scale", "y_mean", "y_scale"):
        np.testing.assert_array_equal(arrays(model)[name], before[name])


def test_paths_stay_and_labels_are_not_scaled():
    x, labels = table()[0], np.arange(64) % 2
    model = jg.standardized(mlp(3, 2), x, labels)
    assert list(jg.grads(model, x, labels, loss="cross_entropy", wrt="head")) == ["head.kernel"]
    with pytest.raises(ValueError, match="outputs=False"):
        jg.losses(jg.standardized(mlp(), x, 1.0 * labels), x, labels, loss="binary_cross_entropy")


@pytest.mark.slow
def test_large_integer_targets_that_are_left_unscaled_warn():
    x, counts = table()[0], np.arange(64)
    with pytest.warns(UserWarning, match="outputs=True"):
        jg.fit(jg.standardized(mlp(), x, counts), x, counts, epochs=1)
    model = jg.standardized(mlp(), x, counts, outputs=True)
    jg.fit(model, x, counts, epochs=1)
    assert model.y_mean[...] == 31.5


def test_a_part_of_a_split_counts_its_own_rows_only():
    series = np.arange(200.0).reshape(100, 2) ** 2
    series[50, 0] = np.nan
    parts = jg.Windows(series, length=5, horizon=2, on_nan="skip").split(30, 70)
    model = jg.standardized(mlp((5, 2), (2, 2)), parts[1])
    for mean, scale in ((model.x_mean, model.x_scale), (model.y_mean, model.y_scale)):
        assert_close(mean[...], np.nanmean(series[30:70], axis=0))
        assert_close(scale[...], np.nanstd(series[30:70], axis=0))
    model = jg.standardized(mlp((5, 2), (2, 2)), parts[0], subset=[0, 1])
    assert_close(model.x_mean[...], series[:6].mean(axis=0))
    assert_close(model.y_mean[...], series[5:8].mean(axis=0))


def test_filled_inputs_do_not_enter_the_targets_statistics():
    windows = jg.Windows([0, 0, 9, np.nan, np.nan, 3], length=1, horizon=1, on_nan="ffill")
    model = jg.standardized(mlp(1), windows)
    assert (model.x_mean[...], model.y_mean[...]) == (5, 3)


@pytest.mark.parametrize("dtype", [np.float64, np.int64])
def test_a_cast_that_comes_before_the_scaling_is_reported(dtype):
    seconds = (1_700_000_000 + np.arange(14_400)).astype(dtype)
    frame = pd.DataFrame({"noise": np.random.default_rng(0).random(14_400), "time": seconds})
    for x, y, subject in (
        (frame, None, "'time' of x"),
        ({"a": frame["noise"], "b": seconds.astype(float)}, None, "'0' of b"),
        (frame["noise"], frame[["time"]], "'time' of y"),
    ):
        with pytest.warns(match=f"{subject} .* steps of 128. Subtract its offset") as caught:
            model = mlp({"a": 1, "b": 1}) if isinstance(x, dict) else nnx.Dropout(0)
            jg.standardized(model, x, y, outputs=y is not None)
        assert len(caught) == 1
    jg.standardized(mlp(2), frame, skip="time")
    jg.standardized(mlp(2), frame - [0, seconds[0]])
    with jax.enable_x64():
        jg.standardized(mlp(2), frame)


def test_a_fill_value_that_swamps_the_mean_is_reported():
    x, y = table(1000)
    for row in (0, 1):  # In the sample, and not in it.
        filled = x.copy()
        filled[row, 1] = 9.97e36
        with pytest.warns(match="'1' of x .* marks a missing value"):
            jg.standardized(mlp(), filled, y)


def test_rounding_is_reported_only_where_it_leaves_few_levels():
    rng, model = np.random.default_rng(0), mlp(1)
    for _ in range(40):
        offset = 10 ** rng.uniform(-20, 20)
        levels = rng.choice([3, 30, 300, 10**4, 10**7])
        x = offset + np.spacing(np.float32(offset)) * levels * rng.random((300, 1))
        with warnings.catch_warnings(record=True, action="always") as caught:
            jg.standardized(model, x)
        assert len(caught) == (levels < 1000)
    exact = [2**23 + np.arange(64.0) % 5, np.full(64, 1.7e9 + 1), np.arange(64) == 7]
    jg.standardized(mlp(), np.column_stack(exact))


def test_other_columns_are_refused():
    frame = pd.DataFrame(table()[0], columns=list("abc"))
    model = jg.standardized(mlp(), frame)
    np.testing.assert_array_equal(jg.predict(model, frame), jg.predict(model, frame.to_numpy()))
    for other, message in (
        (frame[list("bac")], "another order"),
        (frame.rename(columns={"c": "d"}), "but got 'a', 'b', 'd'"),
        (frame.to_numpy()[:, :1], "3 input channels"),
    ):
        with pytest.raises(ValueError, match=message):
            jg.predict(model, other)


def test_a_frame_may_be_passed_under_jit():
    x, y = table()
    frame = pd.DataFrame(x, columns=list("abc"))
    model = jg.standardized(mlp(batch_norm=False), frame, y)
    assert_close(nnx.jit(lambda model: model(frame))(model), jg.predict(model, x))
