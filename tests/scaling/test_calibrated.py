"""`calibrated` against order statistics in plain NumPy."""

import numpy as np
import pytest
from flax import nnx

import jaxgrad as jg
from tests.files.forging import forge, opened
from tests.helpers import assert_close, mlp, table
from tests.scaling.forecasts import every_window, shops, windows_of
from tests.scaling.test_files import version

LEVELS = [0.1, 0.5, 0.9]


def shifts_by_hand(errors):
    """Of 10 n - 1 errors, the ranks for these levels are n, 5 n and 9 n."""

    def shift(own, tenths):
        own = np.sort(own[~np.isnan(own)])
        rank = (len(own) + 1) * tenths
        return own[(rank // 10 if tenths < 5 else -(-rank // 10)) - 1]

    each = [np.apply_along_axis(shift, 0, errors[..., i], t) for i, t in enumerate((1, 5, 9))]
    return np.stack(each, axis=-1)


def test_each_step_is_shifted_in_its_windows_units_and_is_saved(tmp_path):
    train, val = windows_of(shops(), ["price", "sales"]).split(18)
    model = jg.standardized(mlp((8, 3), (3, 2, 3), batch_norm=False), train, per_window=True)
    jg.fit(model, train, loss=jg.Quantiles(LEVELS), epochs=1)

    def units(windows):
        return every_window(windows)[0].std(axis=1)[:, None, [1, 0], None]

    errors = (every_window(val)[1][..., None] - jg.predict(model, val)) / units(val)
    expected = np.sort(jg.predict(model, train) + shifts_by_hand(errors) * units(train))
    wrapper = jg.calibrated(model, val)
    np.testing.assert_allclose(jg.predict(wrapper, train), expected, 1e-3)
    np.testing.assert_allclose(wrapper(every_window(train)[0]), expected, 1e-3)

    jg.save(wrapper, tmp_path / "model")
    loaded = jg.load(tmp_path / "model")
    assert version(tmp_path / "model") == "3" and repr(loaded) == repr(wrapper)
    np.testing.assert_array_equal(jg.predict(loaded, train), jg.predict(wrapper, train))
    assert_close(jg.calibrated(loaded, val).shifts[...], wrapper.shifts[...])
    ahead = jg.Windows.like(loaded, shops()).ahead()
    assert "sales_q0.9" in ahead.to_frame(jg.predict(loaded, ahead))

    header, tensors = opened(tmp_path / "model")
    del header["layout"]
    for damage in ({"minimum": tensors["minimum"][0]}, {"shifts": np.nan * tensors["shifts"]}):
        with pytest.raises(ValueError, match="describes no model"):
            jg.load(forge(tmp_path / "forged", header, tensors | damage))


@pytest.mark.slow
def test_new_rows_are_covered_whatever_the_model_and_unknown_targets_do_not_count():
    (x, y), model = table(8000), mlp(3, 3)
    held = np.where(np.arange(4000) % 3, y[:4000], np.nan)
    wrapper = jg.calibrated(model, x[:4000], held, quantiles=LEVELS)
    assert_close(wrapper.shifts[...], shifts_by_hand(held[:, None] - jg.predict(model, x[:4000])))
    shares = (y[4000:, None] <= jg.predict(wrapper, x[4000:])).mean(axis=0)
    assert shares == pytest.approx(LEVELS, abs=0.025)


@pytest.mark.slow
def test_counts_get_no_negative_bound_and_other_targets_do():
    x, model = table(400)[0], mlp(3, 3, depth=0)
    counts = np.random.default_rng(0).poisson(0.7, 400)

    def lowest(y, **options):
        return jg.predict(jg.calibrated(model, x, y, quantiles=LEVELS, **options), x).min()

    assert lowest(counts) == 0 and lowest(counts, minimum=-0.25) == -0.25
    assert lowest(counts, minimum=-np.inf) < 0
    assert lowest(counts + 0.1) < 0 and lowest(np.append(counts[1:], -1)) < 0


@pytest.mark.slow
def test_a_column_of_windows_has_its_bound_from_all_its_past():
    series = np.random.default_rng(0).poisson(0.7, (80, 3)).astype(float)
    series[2, 1] = series[-1, 2] = -1
    _, val, _ = jg.Windows(series, length=4, horizon=2).split(30, 70)
    wrapper = jg.calibrated(mlp((4, 3), (2, 3, 3), depth=0), val, quantiles=LEVELS)
    np.testing.assert_array_equal(wrapper.minimum[...], [[0, -np.inf, 0]] * 2)


@pytest.mark.slow
def test_one_level_is_not_sorted_along_the_outputs_and_many_members_are_averaged_first():
    x, y = table()[0], table(columns=2, seed=1)[0] + [5, 0]
    model = jg.Ensemble(mlp(3, 2, seed, depth=0) for seed in range(17))
    outputs = jg.predict(model, x)
    expected = np.maximum(outputs + np.sort(y - outputs, axis=0)[32], 0)
    assert_close(jg.predict(jg.calibrated(model, x, y, quantiles=[0.5], minimum=0), x), expected)


@pytest.mark.slow
def test_models_of_the_users_own_are_followed_and_loaded(tmp_path):
    torch = pytest.importorskip("torch")
    (x, y), net = table(), torch.nn.Linear(3, 3)
    wrapper = jg.calibrated(net, x, y, quantiles=LEVELS)
    net.bias.data += 1
    expected = np.sort(net(torch.tensor(x)).detach().numpy() + wrapper.shifts[...])
    assert_close(jg.predict(wrapper, x), expected)
    own = jg.calibrated(nnx.Linear(3, 3, rngs=nnx.Rngs(0)), x, y, quantiles=LEVELS)
    for model, like in ((wrapper, None), (own, nnx.Linear(3, 3, rngs=nnx.Rngs(1)))):
        jg.save(model, tmp_path / "model")
        assert_close(jg.predict(jg.load(tmp_path / "model", like=like), x), jg.predict(model, x))


def test_what_cannot_be_calibrated_is_refused():
    (x, y), model = table(), mlp(3, 3)
    with pytest.raises(ValueError, match="pass its levels as quantiles="):
        jg.calibrated(model, x, y)
    with pytest.raises(ValueError, match="minimum must be a number"):
        jg.calibrated(model, x, y, quantiles=LEVELS, minimum=np.nan)
    with pytest.raises(ValueError, match="needs 9 known targets or more, but one has 8"):
        jg.calibrated(model, x[:8], y[:8], quantiles=LEVELS)
    wrapper = jg.calibrated(model, x[:9], y[:9], quantiles=LEVELS)
    with pytest.raises(ValueError, match="calibrate it again"):
        jg.fit(wrapper, x, y, loss=jg.Quantiles(LEVELS), epochs=1)
