import contextlib

import jax
import numpy as np
import pandas as pd
import pytest
from flax import nnx

import jaxgrad as jg
from tests.helpers import assert_close, compiles, mlp
from tests.scaling.forecasts import by_window, every_window, shops, windows_of

LEVELS = [0.1, 0.9]


@pytest.mark.parametrize(
    ("targets", "levels"),
    [
        pytest.param("sales", (), marks=pytest.mark.slow),
        pytest.param(["price", "sales"], (), marks=pytest.mark.slow),
        (["price", "sales"], (2,)),
    ],
)
def test_predictions_are_raw_and_losses_in_each_windows_units(targets, levels):
    windows = windows_of(shops(), targets)
    inner = mlp(windows.input_shape, (*windows.target_shape, *levels), batch_norm=False)
    model = jg.standardized(inner, windows, per_window=True, skip="weekday")
    x, y = every_window(windows)
    scaled, mean, deviation = by_window(x, 0 if targets == "sales" else [1, 0])
    outputs, z = jg.predict(inner, scaled), (y - mean) / deviation
    if levels:
        mean, deviation = mean[..., None], deviation[..., None]
    assert_close((jg.predict(model, windows) - mean) / deviation, outputs, 1e-3)
    assert_close(model(x), jg.predict(model, windows))

    loss = jg.Quantiles(LEVELS) if levels else "mse"
    found, expected = (
        jg.grad_norms(model, windows, loss=loss),
        jg.grad_norms(inner, scaled, z, loss=loss),
    )
    assert_close(found.loss, expected.loss, 1e-3)
    assert_close(found.norm, expected.norm, 1e-3)
    if not levels:
        np.testing.assert_array_equal(jg.select(model, windows, 4), jg.select(inner, scaled, 4))


@pytest.mark.slow
def test_future_and_static_are_scaled_overall_and_the_past_by_window():
    frame = shops()
    windows = windows_of(frame, future=["price", "weekday"], static=["size"])
    inner = mlp(windows.input_shape, windows.target_shape, batch_norm=False)
    model = jg.standardized(inner, windows, per_window=True, skip=["weekday"])
    x, _ = every_window(windows)
    past, mean, deviation = by_window(x["past"], 0)
    price, size = frame["price"], frame["size"].unique()
    scaled = {
        "past": past,
        "future": (x["future"] - [price.mean(), 0]) / [price.std(ddof=0), 1],
        "static": (x["static"] - size.mean()) / size.std(),
    }
    assert_close((jg.predict(model, windows) - mean) / deviation, jg.predict(inner, scaled), 1e-3)
    assert_close(model(**x), jg.predict(model, windows))
    assert repr(model).count("inputs and outputs per window") == 1


def with_flat_stretches():
    """A wave, broken by zeros, a constant and a constant with a flicker, each ending in a jump."""
    series = 5 + np.sin(np.arange(600) / 2)
    series[100:130], series[200:230], series[300:330], series[310] = 0, 7, 1e3, 1e3 + 1e-4
    return series


@pytest.mark.slow
def test_flat_windows_have_a_floor_and_no_result_depends_on_the_unit():
    inner, results = mlp(8, 2, batch_norm=False), []
    for unit in (1, 1e-20, 1e-30, 3e20):
        windows = jg.Windows(unit * with_flat_stretches(), length=8, horizon=2)
        model = jg.standardized(inner, windows, per_window=True)
        scores = jg.grad_norms(model, windows, subset=np.arange(290))
        results.append([scores.loss, scores.norm, jg.predict(model, windows)[:290] / unit])
        by_input = jax.jit(jax.grad(lambda x, model=model: model(x).sum()))(np.zeros((1, 8), "f4"))
        assert np.isfinite(by_input).all()
    for other in results[1:]:
        for found, expected in zip(other, results[0], strict=True):
            assert_close(found, expected, 1e-3)

    x, y = every_window(jg.Windows(with_flat_stretches(), length=8, horizon=2))
    deviations = x.std(axis=1)
    floor = np.quantile(deviations[deviations > 1e-3], 0.1, method="lower") / 10
    at_rest = jg.predict(inner, np.zeros((1, 8)))[0]
    assert_close(results[0][2][122], floor * at_rest)
    far = 20 + np.log1p(y[122] / floor - 20)
    assert_close(results[0][0][122], np.mean((at_rest - far) ** 2))


def test_floors_from_other_rows_are_used_and_compile_nothing():
    inner, counts = mlp(8, 2, batch_norm=False), []
    for unit in (1, 1000):
        windows = jg.Windows(unit * with_flat_stretches(), length=8, horizon=2)
        with compiles() as seen:
            model = jg.standardized(nnx.clone(inner), windows, per_window=True)
            jg.fit(model, windows, epochs=1, validation=windows, learning_rate=0)
            flat = jg.losses(model, windows)[122], jg.predict(model, windows)[122] / unit
        counts.append((len(seen), *flat))
    assert counts[1][0] == 0
    for found, expected in zip(counts[1][1:], counts[0][1:], strict=True):
        assert_close(found, expected, 1e-3)


def in_float64(inner, series):
    """Predictions and squared errors for windows of 8 and 2, none of which is flat."""
    rows = np.lib.stride_tricks.sliding_window_view(series.astype("f4").astype("f8"), 10)
    x, y = rows[:, :8], rows[:, 8:]
    mean, deviation = x.mean(axis=1, keepdims=True), x.std(axis=1, keepdims=True)
    outputs, z = jg.predict(inner, (x - mean) / deviation), (y - mean) / deviation
    z = np.clip(z, -20, 20) + np.sign(z) * np.log1p(np.maximum(np.abs(z) - 20, 0))
    return outputs, np.mean((outputs - z) ** 2, axis=1), mean, deviation


@pytest.mark.parametrize(
    ("unit", "fill"),
    [
        (1e-30, None),
        (1e-3, 9.97e36),
        pytest.param(1e-34, None, marks=pytest.mark.slow),
        pytest.param(1e-30, 1.0, marks=pytest.mark.slow),
        pytest.param(1, -1e20, marks=pytest.mark.slow),
        pytest.param(1, -3e38, marks=pytest.mark.slow),
    ],
)
def test_the_whole_range_of_float32_is_scaled(unit, fill):
    series = unit * (5 + np.random.default_rng(0).normal(size=40))
    series[20] = fill or series[20]
    windows, inner = jg.Windows(series, length=8, horizon=2), mlp(8, 2, depth=0)
    inner.head.kernel[...] *= 0.1  # So that no prediction is beyond float32.
    is_huge = abs(fill or 0) > 1e30
    with pytest.warns(match="marks a missing value") if is_huge else contextlib.nullcontext():
        model = jg.standardized(inner, windows, per_window=True)
    outputs, losses, mean, deviation = in_float64(inner, series)
    np.testing.assert_allclose((jg.predict(model, windows) - mean) / deviation, outputs, atol=1e-3)
    np.testing.assert_allclose(jg.losses(model, windows), losses, 1e-3, 1e-4)


def test_a_rare_small_series_keeps_its_own_scale():
    wave = 2 + np.sin(np.arange(40.0))
    kiosk = np.where(np.arange(40) < 30, 3 * wave, 1e6)  # The jump is not for training to see.
    series = np.concatenate([*[1e5 * wave] * 20, kiosk, np.full(40, 7.0)])
    train, _ = jg.Windows(series, length=8, horizon=2, groups=np.arange(880) // 40).split(30)
    inner = mlp(8, 2, batch_norm=False)
    model = jg.standardized(inner, train, per_window=True)
    is_kiosk = train.starts // 40 == 20
    x = series[train.starts[is_kiosk, None] + np.arange(8)]
    mean = x.mean(axis=1, keepdims=True)
    deviation = np.maximum(x.std(axis=1, keepdims=True), kiosk[:28].std())
    expected = jg.predict(inner, (x - mean) / deviation) * deviation + mean
    assert_close(jg.predict(model, train)[is_kiosk], expected, 1e-4)


@pytest.mark.slow
def test_jumps_after_flat_windows_do_not_stop_the_rest_from_being_learned():
    windows = jg.Windows(with_flat_stretches(), length=8, horizon=2)
    model = jg.standardized(mlp(8, 2, width=32, batch_norm=False), windows, per_window=True)
    jg.fit(model, windows, steps=1000, learning_rate=0.01, decay="cosine")
    assert jg.losses(model, windows).max() < 2000
    # A few phases of the wave also come before a jump, which no model could tell apart.
    assert np.median(jg.losses(model, windows, subset=np.arange(400, 590))) < 0.01


@pytest.mark.slow
def test_counts_are_forecast_and_labels_are_left_alone():
    counts = np.random.default_rng(0).poisson(500, 60)
    windows, inner = jg.Windows(counts, length=8, horizon=2), mlp(8, 2, batch_norm=False)
    x, y = every_window(windows)
    mean, deviation = x.mean(axis=1, keepdims=True), x.std(axis=1, keepdims=True)
    outputs = jg.predict(inner, (x - mean) / deviation)
    model = jg.standardized(inner, windows, per_window=True)
    for loss in ("mse", lambda prediction, target: (prediction - target) ** 2):
        expected = np.mean((outputs - (y - mean) / deviation) ** 2, axis=1)
        assert_close(jg.losses(model, windows, loss=loss), expected)

    labelled = jg.Windows(counts[:-2], counts[:-2] % 2, length=8, horizon=0)
    model = jg.standardized(inner, labelled, per_window=True)
    assert_close(jg.predict(model, labelled), outputs)


@pytest.mark.slow
def test_it_composes_with_ensembles_and_trees():
    windows = jg.Windows(with_flat_stretches()[:99], length=8, horizon=2)
    x, y = every_window(windows)
    mean, deviation = x.mean(axis=1, keepdims=True), x.std(axis=1, keepdims=True)
    scaled, z = (x - mean) / deviation, (y - mean) / deviation
    members = [mlp(8, 2, seed, depth=0) for seed in range(2)]
    tree = jg.fit_tree(lambda rngs: mlp(8, 2, depth=0), scaled, z, max_depth=0, steps=1)
    each = jg.Ensemble(jg.standardized(member, windows, per_window=True) for member in members)
    for model, inner in (
        (each, jg.Ensemble(members)),
        (jg.standardized(jg.Ensemble(members), windows, per_window=True), jg.Ensemble(members)),
        (jg.standardized(tree, windows, per_window=True), tree),
    ):
        assert_close(jg.losses(model, x, y), jg.losses(inner, scaled, z), 1e-3)
    with pytest.raises(ValueError, match="already scaled for each window"):
        jg.standardized(each, windows)


def test_what_cannot_be_scaled_by_window_is_refused():
    frame, model = shops(), nnx.Linear(3, 1, rngs=nnx.Rngs(0))
    for x, skip, error, message in (
        (np.ones((9, 4, 3)), None, TypeError, "takes a Windows"),
        (windows_of(frame, inputs=["price"]), None, ValueError, "not among the windows' inputs"),
        (windows_of(frame), "sales", ValueError, "skip has the target 'sales'"),
        (jg.Windows(pd.Series(np.arange(9.0)), length=1, horizon=1), None, ValueError, "two rows"),
    ):
        with pytest.raises(error, match=message):
            jg.standardized(model, x, per_window=True, skip=skip)
    windows = windows_of(frame, ["sales", "price"])
    with pytest.raises(ValueError, match=r"targets of shape \(3, 2\)"):
        jg.predict(jg.standardized(mlp((8, 3), (2, 3)), windows, per_window=True), windows)
