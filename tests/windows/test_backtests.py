"""`backtest` against merges and loops in plain pandas."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest

import jaxgrad as jg
from tests.helpers import assert_close, compiles, mlp, slow_except

DAYS = pd.date_range("2024-01-01", periods=70)
LEVELS = [0.1, 0.5, 0.9]
OPTIONS = {"epochs": 2, "learning_rate": 0.01}


def sales(seed=0, holes=0.15):
    """Among the shops are a new one, one that has closed, and one whose sales never change."""
    rng = np.random.default_rng(seed)
    spans = {"old": DAYS, "big": DAYS[9:], "new": DAYS[58:], "shut": DAYS[:63], "flat": DAYS}
    frame = pd.concat(pd.DataFrame({"shop": shop, "date": days}) for shop, days in spans.items())
    rates = np.where(frame["shop"] == "big", 900, 6) * (1 + 0.1 * frame["date"].dt.day_of_week)
    frame["sold"] = np.where(frame["shop"] == "flat", 2.0, rng.poisson(rates))
    frame["sold"] = frame["sold"].mask(
        (rng.random(len(frame)) < holes) & (frame["date"] < DAYS[-1])
    )
    return frame.sample(frac=1, random_state=seed).reset_index(drop=True)


def in_library(frame, library):
    if library == "pandas":
        return frame
    table = pytest.importorskip("pyarrow").Table.from_pandas(frame)
    return table if library == "arrow" else pytest.importorskip("polars").from_arrow(table)


def windows_of(frame, **options):
    options = {"on_nan": "mask", "min_length": 2} | options
    return jg.Windows(frame, "sold", length=8, horizon=4, groups="shop", time="date", **options)


def maker(*levels, made=None):
    def make_model(train):
        inner = mlp(train.input_shape, (*train.target_shape, *levels), depth=1, batch_norm=False)
        model = jg.standardized(inner, train, per_window=True)
        if made is not None:
            made.append((train, model))
        return model

    return make_model


def scores_by_hand(frame, table, start, season):
    """Of one fold, whose training data end before `start`."""
    known = frame.dropna().set_index(["shop", "date"])["sold"].to_dict()
    day, table = pd.Timedelta(days=1), table.dropna(subset="sold")

    def naive(row):
        past = [date for shop, date in known if shop == row.shop and date <= row.cutoff]
        in_season = [date for date in past if (row.date - date).days % season == 0]
        return known[row.shop, max(in_season or past)]

    changes = [
        (shop, abs(sold - known[shop, date - season * day]))
        for (shop, date), sold in known.items()
        if date < start and (shop, date - season * day) in known
    ]
    scale = pd.DataFrame(changes).groupby(0)[1].mean().replace(0, np.nan)
    scores = {}
    for prefix, forecast in (("", table["sold_q0.5"]), ("naive_", table.apply(naive, axis=1))):
        errors = (table["sold"] - forecast).abs()
        by_shop = errors.groupby(table["shop"]).mean() / scale
        scores[f"{prefix}mae"], scores[f"{prefix}mase"] = errors.mean(), by_shop.mean()
        scores[f"{prefix}rmse"], scores["mase_series"] = (
            np.sqrt((errors**2).mean()),
            by_shop.count(),
        )
    errors = {q: table["sold"] - table[f"sold_q{q}"] for q in LEVELS}
    scores["pinball"] = np.mean([np.maximum(q * e, (q - 1) * e).mean() for q, e in errors.items()])
    scores["coverage"] = table["sold"].between(table["sold_q0.1"], table["sold_q0.9"]).mean()
    return scores


CASES = [("pandas", 0, 6, 3), ("polars", 2, 4, 7), ("arrow", 0, 5, 1)]


@pytest.mark.parametrize(("library", "gap", "size", "season"), slow_except(CASES[:1], CASES))
def test_the_table_and_the_scores_are_those_made_by_hand(library, gap, size, season):
    frame, made = sales(seed=size), []
    options = OPTIONS | {"loss": jg.Quantiles(LEVELS)}
    windows = windows_of(in_library(frame, library), gap=gap)
    make_model = maker(3, made=made)
    result = jg.backtest(make_model, windows, folds=2, size=size, season=season, **options)
    assert type(result.table) is type(result.scores)
    assert type(result.table).__module__.startswith("polars" if library == "polars" else "pandas")
    table, scores = (
        pd.DataFrame({c: each[c].to_numpy() for c in each.columns})
        for each in (result.table, result.scores)
    )
    assert list(table)[:3] == ["fold", "shop", "cutoff"] and list(scores["fold"]) == [0, 1]

    for fold, start in enumerate(DAYS[[-2 * size, -size]]):
        end, cutoff = start + pd.Timedelta(days=size), start - pd.Timedelta(days=gap)
        train, _, test, _ = windows_of(frame, gap=gap).split(
            cutoff - pd.Timedelta(hours=1), start, end
        )
        model = maker(3)(train)
        jg.fit(model, train, **options)
        expected = test.to_frame(jg.predict(model, test))
        own = table[table["fold"] == fold].drop(columns="fold").reset_index(drop=True)
        pd.testing.assert_frame_equal(own, expected, check_dtype=False, rtol=1e-4)
        trained_on = frame["date"].reindex(np.unique(made[fold][0].target_rows))
        assert trained_on.max() <= own["cutoff"].min()

        by_hand = scores_by_hand(frame, expected, cutoff, season)
        period = frame[frame["date"].between(start, end, inclusive="left")].dropna()
        by_hand["scored"] = len(own.dropna().drop_duplicates(["shop", "date"])) / len(period)
        found = scores.drop(columns=["fold", "target"]).iloc[fold].to_dict()
        assert found == pytest.approx(by_hand, rel=1e-4)


@pytest.mark.slow
def test_each_column_of_a_plain_array_has_its_scores():
    series = np.random.default_rng(0).poisson([5, 70], (60, 2))
    make_model = lambda train: mlp((6, 2), (3, 2), depth=0)
    windows = jg.Windows(series, length=6, horizon=3)
    result = jg.backtest(make_model, windows, folds=1, season=2, **OPTIONS)
    forecast = result.table.filter(like="_predicted").to_numpy()
    scale = np.abs(series[2:57] - series[:55]).mean(axis=0)
    for name, values in (("mase", forecast), ("naive_mase", series[[55, 56, 55]])):
        assert_close(result.scores[name], np.abs(values - series[57:]).mean(axis=0) / scale)
    assert "coverage" not in result.scores and "1 fold," in repr(result)
    ax = result.plot(target=result.scores["target"][1])
    np.testing.assert_array_equal(ax.lines[-1].get_xydata(), np.c_[51:60, series[51:, 1]])
    plt.close(ax.figure)


@pytest.mark.slow
def test_a_new_fold_compiles_nothing():
    frame, counts = sales(), []
    frame["kind"] = np.where(frame["date"] < DAYS[61], "usual", frame["shop"])
    options = {"loss": jg.Quantiles(LEVELS), "validation": 8, "calibrate": True} | OPTIONS

    def make_model(train):
        counts.append(len(seen))
        return maker(3)(train)

    with compiles() as seen:
        jg.backtest(make_model, windows_of(frame, static=["shop"]), folds=3, **options)
    assert counts[1] == len(seen)


@pytest.mark.parametrize("gap", slow_except([2], [0, 2]))
def test_a_fold_knows_no_later_category_and_its_repr_says_what_was_not_scored(gap):
    frame, made = sales(holes=0), []
    frame["kind"] = frame["date"].dt.strftime("%b %d").where(frame["date"] > DAYS[61], "usual")
    windows = windows_of(frame, gap=gap, min_length=None)
    result = jg.backtest(maker(made=made), windows, folds=1, **OPTIONS)
    known = ["usual", *DAYS[62 : 66 - gap].strftime("%b %d")]
    assert made[0][0].categories == {"kind": known}
    assert jg.Windows.like(made[0][1], frame).categories == {"kind": known}
    # Of the four shops that are open, the new one has 8 rows before the test.
    assert repr(result).endswith(", on 75.0% of the known values)") == bool(gap)


@pytest.mark.slow
def test_validation_weights_and_calibration_are_each_folds_own():
    windows, made = windows_of(sales()), []
    weights = np.random.default_rng(0).random(len(windows))
    options = OPTIONS | {"loss": jg.Quantiles([0.2, 0.8]), "patience": 1}
    chosen = {"validation": 9, "calibrate": True, "sample_weight": weights}
    result = jg.backtest(maker(2, made=made), windows, folds=1, **chosen, **options)
    train, val, test = windows.split(DAYS[-13], DAYS[-4])
    table = lambda part: part.to_frame(np.zeros((len(part), 4)))[::4][["shop", "cutoff"]]
    own = table(train).merge(table(windows).assign(weight=weights))["weight"]
    model = maker(2)(train)
    jg.fit(model, train, validation=val, sample_weight=own, **options)
    expected = jg.predict(jg.calibrated(model, val), test).reshape(-1, 2)
    assert_close(result.table[["sold_q0.2", "sold_q0.8"]], expected)
    errors = result.table["sold"] - expected.mean(axis=1)  # The median lies half way.
    assert_close(result.scores["mae"], [errors.abs().mean()])


@pytest.mark.slow
def test_counts_are_forecast_as_means_and_skipped_values_are_told_of():
    windows, made = windows_of(sales(holes=0.04), on_nan="skip", min_length=None), []
    with pytest.warns(UserWarning, match=r"scores as few as \d+\.\d% of a fold's known"):
        result = jg.backtest(maker(made=made), windows, folds=1, loss="poisson", **OPTIONS)
    logs = jg.predict(made[0][1], windows.folds(1)[0][1])
    assert_close(result.table["sold_predicted"], np.exp(logs).ravel())


def test_a_plot_has_one_series_with_its_forecasts_end_to_end():
    frame, options = sales(seed=6), OPTIONS | {"loss": jg.Quantiles(LEVELS)}
    result = jg.backtest(maker(3), windows_of(frame), folds=2, size=8, **options)
    ax = result.plot("big")
    table = result.table.query("shop == 'big'")
    table = table[table["cutoff"].isin(DAYS[-17::4])]
    np.testing.assert_array_equal(ax.lines[0].get_xdata()[8:], table["date"])
    np.testing.assert_allclose(ax.lines[0].get_ydata(), [np.nan] * 8 + [*table["sold_q0.5"]])
    band = ax.collections[0].get_paths()[0].vertices[:, 1]
    assert set(band) == {*table["sold_q0.1"], *table["sold_q0.9"]}
    truth = frame.query("shop == 'big'").sort_values("date")["sold"][-24:]
    np.testing.assert_array_equal(ax.lines[-1].get_ydata(), truth)
    assert ax.get_title() == "shop big" and [e.get_xdata()[0] for e in ax.lines[1:3]] == [
        *DAYS[-16::8]
    ]
    plt.close(ax.figure)
    with pytest.raises(ValueError, match="no forecasts for 'small', but only for series"):
        result.plot("small")


def test_mistakes_are_refused_before_any_model_is_made():
    windows, never = windows_of(sales()), lambda train: pytest.fail("A model was made.")
    for options, message in (
        ({"validation": windows}, "the steps that each fold holds out"),
        ({"validation": 3}, "at least 4"),
        ({"validation": 90}, "validation=90 leaves fold 0 no window .* has 58 steps"),
        ({"validation": 4, "calibrate": True}, "Quantiles"),
        ({"checkpoint": "run"}, "belongs to one run"),
        ({"sample_weight": [1.0]}, "1 entries"),
        ({"loss": "cross_entropy"}, "For labels"),
        ({"season": 0}, "season must be"),
        ({"lr": 0.1}, "backtest does not take lr="),
        ({"steps": 5}, "either epochs or steps"),
        ({"patience": 2}, "needs validation="),
        ({"mesh": 2}, "mesh must be"),
    ):
        with pytest.raises((TypeError, ValueError), match=message):
            jg.backtest(never, windows, epochs=1, **options)
    with pytest.raises(TypeError, match="a new model for each fold"):
        jg.backtest(mlp(), windows, epochs=1)
    named = jg.Windows(pd.DataFrame({"fold": np.arange(30.0)}), length=3, horizon=1)
    with pytest.raises(ValueError, match="two columns named 'fold'"):
        jg.backtest(never, named, epochs=1)


def test_a_model_that_may_have_seen_the_test_is_warned_of():
    windows = jg.Windows(np.sin(np.arange(60.0)), length=4, horizon=2)
    jg.fit(model := mlp(4, 2, depth=0), windows, epochs=1)
    for make_model in (lambda train: model, lambda train: jg.standardized(model, train)):
        with pytest.warns(match="make_model gave a model that has been trained before"):
            jg.backtest(make_model, windows, folds=1, epochs=1)
