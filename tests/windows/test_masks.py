"""Masks, short histories and cutoffs, on random panels, against a plain pandas oracle."""

import collections
import warnings

import jax
import numpy as np
import pandas as pd
import pytest
from flax import nnx

import jaxgrad as jg
from jaxgrad._windows.rows import WindowRows
from tests.helpers import assert_close, assert_same_model, mlp, slow_except

DAYS = pd.date_range("2024-01-01", periods=40)
INPUTS = ["sold", "price"]
ROLES = {"groups": "shop", "time": "day", "inputs": INPUTS, "future": "promo", "static": "area"}
LIBRARIES = ["pandas", "nullable", "polars", "arrow"]


def panel(rng, holes=0.15):
    """Shops that open late and close early, with NaN, absent rows, and a last week to come."""
    parts = []
    for shop in range(6):
        first, stop = rng.choice([0, 0, 9, 22, 30]), rng.choice([40, 40, 31, 32])
        days = DAYS if shop == 0 else DAYS[first:stop]
        values = rng.integers(1, 99, (len(days), 3)).astype(float)
        part = pd.DataFrame(values, columns=[*INPUTS, "promo"]).assign(shop=shop, day=days)
        if holes and shop:
            part = part.mask(part.notna() & (rng.random(part.shape) < [holes, holes, 0.05, 0, 0]))
            part.loc[: rng.integers(-3, 9), rng.choice(INPUTS)] = np.nan
            part = part[(rng.random(len(part)) > holes) | (part.index == 0)]
        parts.append(part.assign(area=np.nan if holes and shop == 5 else shop + 0.5))
    frame = pd.concat(parts, ignore_index=True)
    frame.loc[frame.day >= DAYS[33], INPUTS] = np.nan
    return frame


def in_library(frame, library, hidden=-7.0):
    """Where a library keeps a value under its own mask, that is `hidden`."""
    if library == "pandas":
        return frame
    gaps = {name: frame[name].isna().to_numpy() for name in [*INPUTS, "promo"]}
    values = {name: frame[name].fillna(hidden).to_numpy() for name in gaps}
    if library == "nullable":
        return frame.assign(**{k: pd.arrays.FloatingArray(values[k], gaps[k]) for k in gaps})
    arrow = pytest.importorskip("pyarrow")
    columns = {k: arrow.array(values.get(k, frame[k].to_numpy()), mask=gaps.get(k)) for k in frame}
    table = arrow.table(columns)
    return table if library == "arrow" else pytest.importorskip("polars").from_arrow(table)


def window_of(frame, shop, cutoff, *, length, horizon, gap, dilation, min_length, on_nan, **_):
    """The window whose last input is at `cutoff`, and why it is left out, if it is."""
    own = frame[frame.shop == shop].assign(row=lambda part: part.index).set_index("day")
    grid = own.reindex(pd.date_range("2023-12-01", "2024-03-01"))
    inputs = pd.date_range(end=cutoff, periods=length, freq=f"{dilation}D")
    steps = pd.date_range(cutoff, periods=1 + gap + horizon)[1 + gap :]
    seen = grid.loc[:cutoff, INPUTS]
    is_inside = inputs >= own.index[0]
    end = (frame if on_nan == "mask" else own.reset_index()).dropna(subset="sold").day.max()
    promo = grid.promo
    if on_nan in ("mask", "ffill"):
        promo = promo.ffill().where(promo.index <= end, promo)
    window = {
        "shop": shop,
        "cutoff": cutoff,
        "steps": steps,
        "past": seen.ffill().bfill().fillna(0).loc[inputs].to_numpy(),
        "observed": seen.loc[inputs].notna().to_numpy(),
        "future": promo[steps].to_numpy()[:, None],
        "y": grid.sold[steps].to_numpy(),
        "rows": grid.row[steps].fillna(-1).tolist(),
    }
    is_known = ~np.isnan(window["y"])
    usable = (seen.ffill() if on_nan == "ffill" else seen).loc[inputs[is_inside]].notna()
    has_input = window["observed"].any() if on_nan == "mask" else usable.all(axis=None)
    lacks = {
        "short history": is_inside.sum() < (min_length or length),
        "missing static": own.area.isna().all(),
        "missing input": not has_input,
        "missing target": not (is_known.any() if on_nan == "mask" else is_known.all()),
        "missing future": np.isnan(window["future"]).any(),
    }
    return window | {"lacks": [cause for cause, holds in lacks.items() if holds]}


def candidates(frame, options):
    reach = pd.Timedelta(days=(options["length"] - 1) * options["dilation"])
    for shop, own in frame.groupby("shop"):
        for cutoff in pd.date_range(own.day.min(), own.day.max()):
            if (cutoff - reach - own.day.min()).days % options["stride"]:
                continue
            window = window_of(frame, shop, cutoff, **options)
            steps = window["steps"]
            if options["on_nan"] == "mask":
                fits = steps[0] <= own.day.max() and steps[-1] <= frame.day.max()
            else:
                fits = steps[-1] <= own.dropna(subset="sold").day.max()
            if fits and "short history" not in window["lacks"]:
                yield window


def assert_holds(windows, expected, *, has_targets=True):
    assert len(windows) == len(expected)
    if not expected:
        return
    x, y = windows.batch(np.resize(np.arange(len(windows)), 256))
    on_host = WindowRows(windows).example(len(windows))
    for name in x.keys() - {"static"}:
        np.testing.assert_array_equal(x[name][: len(windows)], [each[name] for each in expected])
        np.testing.assert_array_equal(on_host[name], [each[name] for each in expected])
    assert x["static"][: len(windows), 0].tolist() == [each["shop"] + 0.5 for each in expected]
    truth = np.array([each["y"] for each in expected])
    if has_targets:
        np.testing.assert_array_equal(y[: len(windows)], truth)
        assert windows.target_rows.tolist() == [each["rows"] for each in expected]
    table = windows.to_frame(np.zeros_like(truth))
    found = zip(*(table[name].to_list() for name in ("shop", "cutoff", "day")), strict=True)
    assert list(found) == [(w["shop"], w["cutoff"], day) for w in expected for day in w["steps"]]
    np.testing.assert_array_equal(table["sold"], truth.ravel())


CASES = [("mask", library, seed % 3) for seed, library in enumerate(LIBRARIES)]
CASES += [("mask", "pandas", 1), ("mask", "pandas", 2), ("raise", "pandas", 2)]
CASES += [(on_nan, "pandas", seed) for on_nan in ("skip", "ffill") for seed in (0, 1)]


@pytest.mark.parametrize(("on_nan", "library", "seed"), slow_except(CASES[:1], CASES))
def test_a_random_panel_equals_the_oracle(on_nan, library, seed):
    rng = np.random.default_rng(CASES.index((on_nan, library, seed)))
    frame = panel(rng, {"raise": 0, "mask": 0.25}.get(on_nan, 0.08))
    options = {"length": 5, "horizon": 3, "min_length": [2, None, 1][seed], "on_nan": on_nan}
    options |= {"gap": seed % 2, "stride": 1 + seed // 2, "dilation": int(rng.integers(1, 3))}
    windows = jg.Windows(in_library(frame, library), "sold", **ROLES, **options)
    assert ("observed" in windows.input_shape) == (on_nan == "mask" or seed != 1)
    every = list(candidates(frame, options))

    def check(part, first, stop):
        own = [each for each in every if first <= each["steps"][0] and each["steps"][-1] < stop]
        assert_holds(part, [each for each in own if not each["lacks"]])
        assert part.dropped == collections.Counter(w["lacks"][0] for w in own if w["lacks"])

    assert_holds(windows, [each for each in every if not each["lacks"]])
    before, after = windows.split(DAYS[20])
    check(before, DAYS[0], DAYS[20])
    check(after, DAYS[20], DAYS[33])
    ((train, test),) = windows.folds(1, size=4)
    check(train, DAYS[0], DAYS[29])
    check(test, DAYS[29], DAYS[33])

    for cutoff in DAYS[[12, 24, 32, 34 if on_nan in ("mask", "ffill") else 30]]:
        lasts = [window_of(frame, shop, cutoff, **options) for shop in range(6)]
        kept = [each for each in lasts if set(each["lacks"]) <= {"missing target"}]
        with warnings.catch_warnings(record=True, action="always") as caught:
            ahead = windows.ahead(cutoff=cutoff)
        assert len(caught) == (len(kept) < 6) and sum(ahead.dropped.values()) == 6 - len(kept)
        assert_holds(ahead, kept, has_targets=False)


def shops(**options):
    """The last three days of "b" are NaN, those of "c" have no rows, and "d" is new."""
    rows = [("a", DAYS[:10]), ("b", DAYS[:10]), ("c", DAYS[:7]), ("d", DAYS[8:10])]
    frame = pd.concat(pd.DataFrame({"shop": k, "day": v, "sold": v.day}) for k, v in rows)
    frame["sold"] = frame.sold.mask((frame.shop == "b") & (frame.sold > 7))
    options = {"length": 4, "horizon": 5, "groups": "shop", "time": "day"} | options
    return jg.Windows(frame, "sold", **options)


@pytest.mark.parametrize("on_nan", ["ffill", "mask"])
def test_series_that_end_early_warn_and_a_cutoff_lines_them_up(on_nan):
    windows = shops(on_nan=on_nan, min_length=2)
    message = r"2 of 4 series end before 2024-01-10.*'b', 'c'.*ahead\(cutoff='2024-01-10'\)"
    for method in (windows.ahead, windows.latest):
        with pytest.warns(UserWarning, match=message):
            method()
    ahead = windows.ahead(cutoff="2024-01-10 18:00")
    assert (ahead.to_frame(np.zeros((4, 5))).cutoff == DAYS[9]).all()
    x = ahead.latest()
    assert x["past"][..., 0].tolist() == [[7, 8, 9, 10], [7] * 4, [7] * 4, [9, 9, 9, 10]]
    assert x["observed"].sum(axis=(1, 2)).tolist() == [4, 1, 1, 2]
    with pytest.warns(UserWarning, match="'b', 'c', the last window has no known value"):
        assert windows.ahead(cutoff="2024-01-11").dropped == {"missing input": 2}


def test_the_last_fold_holds_every_known_target():
    ((_, test),) = shops(on_nan="mask", horizon=4, length=2).folds(1)
    assert test.to_frame(np.zeros((3, 4))).groupby("shop").sold.count().tolist() == [4, 1, 1]


def test_dropped_windows_show_in_the_repr():
    series = np.where(np.arange(20) == 9, np.nan, 1)
    windows = jg.Windows(series, length=3, horizon=2, on_nan="skip")
    assert windows.dropped == {"missing input": 3, "missing target": 2}
    assert repr(windows).endswith("(2,); dropped 3 for missing input, 2 for missing target)")
    assert jax.jit(lambda w: w)(windows).dropped == windows.dropped
    masked = jg.Windows(series, length=3, horizon=2, on_nan="mask")
    assert len(masked) == 16 and not masked.dropped and "dropped" not in repr(masked)
    x, _ = jax.jit(lambda w, i: w.batch(i))(masked, 16)
    assert np.isnan(x["past"]).all() and not x["observed"].any()


def test_without_times_a_cutoff_is_a_row_and_padding_counts_in_no_position():
    windows = jg.Windows(np.arange(12), length=4, horizon=1, min_length=1, groups=[0] * 6 + [1] * 6)
    assert windows.starts.tolist() == [0, 0, 0, 0, 1, 6, 6, 6, 6, 7]
    assert windows.split(3)[1].target_rows.ravel().tolist() == [3, 4, 5, 9, 10, 11]
    assert windows.split(0.5)[0].target_rows.ravel().tolist() == [1, 2, 7, 8]
    ahead = windows.ahead(cutoff=1)
    assert ahead.latest()["past"].tolist() == [[0, 0, 0, 1], [6, 6, 6, 7]]
    table = ahead.to_frame(np.zeros(2))
    assert table[["cutoff", "time", "target"]].to_numpy().tolist() == [[1, 2, 2], [1, 2, 8]]


def test_mistakes_are_named():
    with pytest.raises(ValueError, match="min_length must be at most length=4"):
        shops(min_length=5)
    with pytest.raises(ValueError, match="NaN at row 1"):
        jg.Windows([0, np.nan, 2], length=3, horizon=1, min_length=2)
    with pytest.raises(TypeError, match="pass time="):
        jg.Windows(np.zeros(9), length=3, horizon=1).ahead(cutoff="2024-01-01")
    with pytest.raises(ValueError, match=r"no window to forecast from.*min_length="):
        shops().ahead(cutoff="2023-01-01")
    hours = pd.date_range("2024-01-01", periods=30, freq="bh")
    windows = jg.Windows(pd.Series(1.0, hours), length=20, horizon=1, time="index", on_nan="mask")
    with pytest.raises(ValueError, match="is past the data"):
        windows.ahead(cutoff="2024-01-08")


MASKED = {"length": 5, "horizon": 3, "on_nan": "mask", "min_length": 2} | ROLES


def trained(frame, *, per_window=True, epochs=2):
    train, _ = jg.Windows(frame, "sold", **MASKED).split(DAYS[20])
    model = jg.standardized(mlp(train.input_shape, 3, depth=1), train, per_window=per_window)
    jg.fit(model, train, epochs=epochs, batch_size=16)
    return model


@pytest.mark.parametrize("per_window", slow_except([True], [True, False]))
def test_nothing_after_a_cut_or_under_a_mask_changes_a_weight(per_window):
    for seed in range(4):
        rng = np.random.default_rng(seed)
        frame = panel(rng, 0.25)
        frame.loc[(frame.shop == 1) & (frame.day < DAYS[21]), "price"] = np.nan
        later, columns = frame.day >= DAYS[20], [*INPUTS, "promo"]
        noise = rng.normal(size=(later.sum(), 3)) * 1000
        changed, blanked = frame.copy(), frame.copy()
        changed.loc[later, columns] = np.where(noise > 500, np.nan, noise)
        blanked.loc[later & (frame.shop > 0), columns] = np.nan
        others = [changed, blanked, frame[~later | (frame.shop == 0)]]
        others += [in_library(frame, each, 1e30) for each in LIBRARIES[1:]]
        expected = trained(frame, per_window=per_window)
        for other in others:
            assert_same_model(trained(other, per_window=per_window), expected)


def test_a_shop_that_opens_again_after_a_cut_changes_no_statistic_before_it():
    frame = pd.DataFrame({"day": DAYS, "sold": np.arange(40.0), "promo": np.arange(40.0) ** 2})
    frame = pd.concat([frame.assign(shop=0), frame.drop(range(12, 35)).assign(shop=1)])
    options = {"groups": "shop", "time": "day", "inputs": "sold", "future": "promo"}
    for each in (frame, frame[frame["day"] < DAYS[30]]):
        windows = jg.Windows(each, "sold", length=4, horizon=2, on_nan="mask", **options)
        train, _ = windows.split(DAYS[25])
        model = jg.standardized(mlp(train.input_shape, 2, depth=0), train)
        assert_close(model.x_mean[0], frame["promo"][frame["day"] < DAYS[25]].mean())


def test_a_column_that_starts_after_the_training_rows_is_named():
    frame = pd.DataFrame({"sold": np.arange(40.0), "price": [np.nan] * 30 + [1.0] * 10})
    train, _ = jg.Windows(frame, "sold", length=4, horizon=2, on_nan="mask").split(25)
    with pytest.raises(ValueError, match="Column 'price' of past has no value in these rows"):
        jg.standardized(mlp(train.input_shape, 2, depth=0), train)


def test_statistics_are_those_of_the_known_values():
    frame = panel(np.random.default_rng(0), 0.25).assign(area=1.0)
    train, _ = jg.Windows(frame, "sold", **MASKED).split(DAYS[20])
    model = jg.standardized(mlp(train.input_shape, 3), train)
    known = frame.loc[frame.day < DAYS[20], INPUTS]
    assert_close(model.x_mean[1:3], known.mean())  # After the one channel of "future".
    assert_close(model.x_scale[1:3], known.std(ddof=0))
    assert_close(model.y_scale[...], known[["sold"]].std(ddof=0))


class Newest(nnx.Module):
    """Gives the first column of its last inputs."""

    def __call__(self, past, observed, future, static):
        return past[:, -3:, 0] / 2 + 1


def test_a_windows_units_and_loss_come_from_its_known_values():
    windows = jg.Windows(panel(np.random.default_rng(1), 0.25), "sold", **MASKED)
    model = jg.standardized(Newest(), windows, per_window=True)
    x, y = jax.device_get(windows.batch(np.arange(len(windows))))
    past = pd.DataFrame(x["past"][..., 0])
    known = past.where(x["observed"][..., 0])
    mean, deviation = (
        each.to_numpy()[:, None] for each in (known.mean(axis=1), known.std(axis=1, ddof=0))
    )
    rows = np.flatnonzero(deviation > 5)  # Clear of the floor, and of the loss's compression.
    mean, deviation, y = mean[rows], deviation[rows], y[rows]
    outputs = np.clip((past.to_numpy()[rows, -3:] - mean) / deviation, -(5**0.5), 5**0.5) / 2 + 1
    assert len(rows) > 30 and np.isnan(y).any()
    assert_close(jg.predict(model, windows, subset=rows), outputs * deviation + mean)
    errors = np.nanmean(np.abs(outputs - (y - mean) / deviation), axis=1)
    assert_close(jg.losses(model, windows, loss="mae", subset=rows), errors)


def test_a_column_with_no_value_yet_reaches_the_model_as_its_mean():
    series = np.c_[[np.nan] * 6 + [1000, 1002], np.arange(8)]
    windows = jg.Windows(series, length=3, horizon=1, on_nan="mask")

    class First(nnx.Module):
        def __call__(self, past, observed):
            return past[:, :, 0]

    found = jg.predict(jg.standardized(First(), windows, outputs=False), windows)
    assert found.tolist() == [[0] * 3] * 4 + [[-1] * 3]


@pytest.mark.slow
@pytest.mark.parametrize("per_window", [True, False])
def test_a_masked_model_saves_and_goes_to_pytorch(per_window, tmp_path):
    torch = pytest.importorskip("torch")

    class Forecaster(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.head = torch.nn.Linear(20, 3)

        def forward(self, past, observed, future, static):
            return self.head(torch.cat([past, ~observed], 2).flatten(1)) + future[..., 0] * static

    frame = panel(np.random.default_rng(2), 0.25)
    frame.loc[(frame.shop == 0) & (frame.day < DAYS[9]), "price"] = np.nan
    windows, module = jg.Windows(frame, "sold", **MASKED), Forecaster()
    model = jg.standardized(module, windows, per_window=per_window)
    jg.fit(model, windows, epochs=1, loss=torch.nn.L1Loss())
    expected = jg.predict(model, windows)
    jg.save(model, tmp_path / "model")
    assert_close(jg.predict(jg.load(tmp_path / "model"), windows), expected)
    x = {name: torch.tensor(v) for name, v in WindowRows(windows).example(len(windows)).items()}
    assert_close(jg.to_torch(model, like=module)(**x).detach().numpy(), expected)
