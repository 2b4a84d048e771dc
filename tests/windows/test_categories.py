"""Columns of categories, against plain pandas."""

import io
import warnings

import jax
import numpy as np
import pandas as pd
import pytest
from flax import nnx

import jaxgrad as jg
from jaxgrad._data.fields import codes_below
from tests.helpers import assert_close, assert_same_model, compiles, last_program, mlp, slow_except

DAYS = pd.date_range("2024-01-01", periods=30)
ROLES = {"groups": "store", "time": "day", "future": ["event"], "static": ["region"]}
OPTIONS = {"length": 4, "horizon": 2, "categorical": ["store"], **ROLES}


def stores(seed=0, holes=0.0):
    """Stores that open on different days. Some winds and events come only late."""
    rng, parts = np.random.default_rng(seed), []
    for store, first in zip((7, 3, 5, 9), (0, 0, rng.integers(1, 8), 22), strict=True):
        days = DAYS[first:]
        late = (days >= DAYS[20]).astype(int)
        part = {
            "store": store,
            "day": days,
            "sold": rng.normal(size=len(days)),
            "wind": np.array(["NW", "SE", "cv", "E"])[rng.integers(3 + late)],
            "event": np.array(["none", "sale", "fair"])[rng.integers(2 + late)],
            "region": {7: "west", 3: "east", 5: "west", 9: "coast"}[store],
        }
        parts.append(pd.DataFrame(part))
    frame = pd.concat(parts, ignore_index=True)
    is_inner = frame.groupby("store").cumcount(ascending=False) > 0
    for name in ("wind", "event", "region"):
        frame[name] = frame[name].mask(rng.random(len(frame)) < holes)
    is_absent = (rng.random(len(frame)) < holes / 2) & is_inner
    return frame[~is_absent].sample(frac=1, random_state=seed).reset_index(drop=True)


def in_library(frame, library):
    texts = ["wind", "event", "region"]
    if library.endswith("categorical"):
        frame = frame.astype(dict.fromkeys(texts, "category"))
    if library.startswith("pandas"):
        return frame
    if library == "records":
        return frame.astype(dict.fromkeys(texts, object)).to_records(index=False)
    table = pytest.importorskip("pyarrow").Table.from_pandas(frame, preserve_index=False)
    return table if library.startswith("arrow") else pytest.importorskip("polars").from_arrow(table)


LIBRARIES = [
    *(name + kind for name in ("pandas", "polars", "arrow") for kind in ("", " categorical")),
    "records",
]


def vocabulary(frame, before=None):
    frame = frame.assign(region=frame.groupby("store")["region"].transform("first"))
    frame = frame if before is None else frame[frame.day < before]
    return {
        name: frame.dropna(subset=name).sort_values(["day", name])[name].unique().tolist()
        for name in ("event", "region", "store", "wind")
    }


def expected(frame, known, on_nan, min_length=4):
    """The codes of each window that is kept, by its store and its last input day."""
    found = {}
    for store, rows in frame.groupby("store"):
        rows = rows.set_index("day").sort_index().asfreq("D")
        region = next(iter(rows["region"].dropna()), None)
        inputs = rows.ffill() if on_nan == "ffill" else rows
        for last in rows.index[min_length - 1 : -2]:
            past = inputs[last - pd.Timedelta(days=3) : last]
            later = slice(last + pd.Timedelta(days=1), last + pd.Timedelta(days=2))
            read = [past[["sold", "wind", "event"]], inputs["event"][later], rows["sold"][later]]
            if on_nan == "mask":
                if past["sold"].isna().all() or rows["sold"][later].isna().all():
                    continue
            elif region is None or any(each.isna().any(axis=None) for each in read):
                continue
            padding = [None] * (4 - len(past))
            values = {
                "wind": [*padding, *past["wind"]],
                "event": [*padding, *past["event"], *inputs["event"][later]],
                "region": [region],
                "store": [store],
            }
            found[store, last] = {
                name: [known[name].index(v) + 1 if v in known[name] else 0 for v in each]
                for name, each in values.items()
            }
    return found


def codes_of(windows):
    table = windows.to_frame(np.zeros((len(windows), 2)))
    keys = zip(table["store"].to_list(), map(pd.Timestamp, table["cutoff"].to_list()), strict=True)
    x = jax.device_get(windows.batch(np.arange(len(windows)))[0])
    assert all(x[name].dtype == np.int32 for name in windows.categories)
    return {
        key: {name: x[name][i].reshape(-1).tolist() for name in windows.categories}
        for i, key in enumerate(list(keys)[::2])
    }


CASES = [(library, on_nan) for library in LIBRARIES for on_nan in ("skip", "ffill", "mask")]


@pytest.mark.parametrize(("library", "on_nan"), slow_except(CASES[:3], CASES))
def test_codes_are_those_of_plain_pandas(library, on_nan):
    seed = CASES.index((library, on_nan))
    frame, cut, min_length = stores(seed, holes=0.1), DAYS[18], 2 + seed % 3
    options = OPTIONS | {"on_nan": on_nan, "min_length": None if min_length == 4 else min_length}
    windows = jg.Windows(in_library(frame, library), "sold", **options)
    assert windows.categories == vocabulary(frame)
    assert codes_of(windows) == expected(frame, vocabulary(frame), on_nan, min_length)
    if on_nan != "mask":
        fitting = (frame.groupby("store")["day"].agg(np.ptp).dt.days - min_length).sum()
        assert len(windows) + sum(windows.dropped.values()) == fitting

    known = vocabulary(frame, before=cut)
    wanted = expected(frame, known, on_nan, min_length)
    for part in windows.split(cut, DAYS[24]):
        assert part.categories == known and 9 not in known["store"]
        assert not len(part) or codes_of(part).items() <= wanted.items()
    for (train, test), first in zip(windows.folds(2, 10), DAYS[10::10], strict=True):
        assert train.categories == test.categories == vocabulary(frame, before=first)


@pytest.mark.parametrize("on_nan", ["skip", "ffill", "mask"])
def test_a_forecast_has_the_codes_of_its_cutoff(on_nan):
    frame = stores(1, holes=0.08)
    windows = jg.Windows(frame, "sold", **OPTIONS, on_nan=on_nan)
    wanted = expected(frame, vocabulary(frame), on_nan)
    for cutoff in sorted({last for _, last in wanted})[::5]:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "ahead.. leaves out")
            ahead = windows.ahead(cutoff=cutoff)
        at_cutoff = {key: codes for key, codes in wanted.items() if key[1] == cutoff}
        assert at_cutoff and at_cutoff.items() <= codes_of(ahead).items()
        for name, values in ahead.latest().items():
            np.testing.assert_array_equal(values, ahead.batch(np.arange(len(ahead)))[0][name])


def test_each_role_gives_its_steps():
    frame = stores()
    windows = jg.Windows(frame, **OPTIONS)
    shapes = {"past": (4, 1), "event": (6,), "region": (), "store": (), "wind": (4,)}
    assert windows.input_shape == shapes and windows.target_shape == (2, 1)
    assert jg.Windows(frame, **OPTIONS, inputs=["sold"]).input_shape["event"] == (2,)
    assert "store" not in jg.Windows(frame, length=4, horizon=2, **ROLES).input_shape
    with pytest.raises(ValueError, match="future columns are not known"):
        windows.ahead()
    x, _ = jax.jit(lambda w, i: w.batch(i))(windows, np.array([3]))
    assert x["wind"].tolist() == windows.batch([3])[0]["wind"].tolist()

    array = np.stack([np.arange(9.0), [5, 2, 5] * 3], axis=1)
    by_position = jg.Windows(array, length=3, horizon=1, categorical=[1])
    assert by_position.categories == {"1": [5, 2]}
    assert by_position.batch(0)[0]["1"].tolist() == [1, 2, 1]


@pytest.mark.parametrize("cutoff", [None, DAYS[-4]])
def test_a_column_of_holidays_may_be_blank_in_the_rows_to_come(cutoff):
    frame = pd.DataFrame({"day": DAYS, "sold": [1.0] * 27 + [np.nan] * 3, "holiday": None})
    frame.loc[[2, 28], "holiday"] = "Easter"
    options = {"length": 4, "horizon": 3, "time": "day", "future": "holiday", "on_nan": "mask"}
    tomorrow = lambda frame: jg.Windows(frame, "sold", **options).ahead(cutoff=cutoff)
    assert tomorrow(frame)[0]["holiday"].tolist() == [0, 0, 0, 0, 0, 1, 0]
    forgotten = frame.assign(holiday=["none"] * 27 + [None] * 3)
    for lacking in (forgotten, frame.drop(27), frame[:-1]):
        with pytest.raises(ValueError, match="future columns are not known"):
            tomorrow(lacking)


def forecaster(windows, **options):
    network = mlp(windows.input_shape, windows.target_shape, depth=1)
    return jg.standardized(network, windows, **options)


@pytest.mark.parametrize("cut", slow_except(["2024-01-19"], ["2024-01-19", 0.6]))
def test_no_value_after_a_cut_changes_a_weight_or_a_category_or_compiles(cut):
    frame, results = stores(), []
    if cut == 0.6:  # It falls on another day in each store.
        is_later = frame.groupby("store")["day"].rank(pct=True) > 0.6
    else:
        is_later = frame["day"] >= cut
    other = frame.copy()
    other.loc[is_later, ["sold", "wind", "event"]] = 1e3, "A", "fair"
    other.loc[is_later & (frame["store"] == 7), ["wind", "event"]] = "cv", "a"
    for each in (frame, other):
        with warnings.catch_warnings(), compiles() as compiled:
            warnings.filterwarnings("ignore", "Rows and fractions count within each series")
            train, _ = jg.Windows(each, "sold", **OPTIONS).split(cut)
            jg.fit(model := forecaster(train), train, epochs=2, batch_size=8)
        results.append((model, train.categories))
    assert_same_model(results[0][0], results[1][0])
    assert results[0][1] == results[1][1] and not compiled
    assert np.any(model.model.embeddings[3][1:4]) and not np.any(model.model.embeddings[3][4:])


def test_a_new_fold_compiles_nothing_and_a_new_store_adds_nothing():
    windows = jg.Windows(stores(), "sold", **OPTIONS, on_nan="mask", min_length=1)
    for train, test in windows.folds(2, 4)[::-1]:
        with compiles() as compiled:
            model = forecaster(train, per_window=True)
            jg.fit(model, train, epochs=2, batch_size=8, validation=test)
            predictions = jg.predict(model, test)
    assert not compiled and 9 not in train.categories["store"]
    x, _ = test.batch(np.arange(len(test)))
    assert x["store"].min() == 0
    assert_close(predictions, model(x))
    # The whole has a code for the new store, which the model is not given.
    table = windows.to_frame(jg.predict(model, windows))
    both = test.to_frame(predictions).merge(table, on=["store", "cutoff", "day"])
    assert len(both) == predictions.size
    assert_close(both["sold_predicted_x"], both["sold_predicted_y"])


@pytest.mark.slow
def test_an_mlp_learns_what_only_categories_tell():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"shop": np.repeat(list("abcdefgh"), 200), "noise": rng.normal(size=1600)})
    frame["event"] = rng.choice(["none", "sale", "shut"], 1600)
    level = frame["shop"].map(dict(zip("abcdefgh", rng.normal(size=8), strict=True)))
    frame["sold"] = level + frame["event"].map({"none": 0, "sale": 1, "shut": -2})
    roles = {"groups": "shop", "categorical": "shop", "inputs": "noise", "future": "event"}
    train, test = jg.Windows(frame, "sold", length=3, horizon=1, **roles).split(0.8)
    model = jg.standardized(mlp(train.input_shape, 1, width=32), train)
    jg.fit(model, train, epochs=40, batch_size=64)
    assert jg.losses(model, test).mean() < 0.02 * frame["sold"].var()


@pytest.mark.slow
def test_gradients_are_those_of_plain_autodiff_and_scatter_rows():
    windows = jg.Windows(stores(), "sold", **OPTIONS, on_nan="mask")
    members = [mlp(windows.input_shape, 2, seed=i, depth=i, batch_norm=False) for i in range(2)]
    jg.fit(model := jg.standardized(jg.Ensemble(members), windows), windows, epochs=1)
    x, y = windows.batch(np.arange(len(windows)))
    graphdef, params, rest = nnx.split(model, nnx.Param, ...)

    def loss(params, row, target):
        batch = jax.tree.map(lambda each: each[None], row)
        return ((nnx.merge(graphdef, params, rest, copy=True)(batch) - target) ** 2).mean()

    gradients = jax.tree.leaves(jax.jit(jax.vmap(jax.grad(loss), (None, 0, 0)))(params, x, y))
    squares = sum(np.square(each).reshape(len(y), -1).sum(axis=1) for each in gradients)
    assert_close(jg.grad_norms(model, windows).norm, np.sqrt(squares))

    # A dense gradient for each of these rows would be 16 MiB, and all together 1 GiB.
    large = mlp(windows.input_shape | {"store": codes_below(2**19, ())}, 2, depth=0)
    jg.grad_norms(large, windows, chunk_size=64)
    assert last_program().held_bytes < 2**26


def test_labels_of_text_are_coded_and_come_back_as_text():
    frame = pd.DataFrame({"speed": np.arange(12.0), "gait": ["walk", "run", None, "run"] * 3})
    frame.loc[10, "gait"] = "crawl"
    for labels in ("gait", frame["gait"]):
        windows = jg.Windows(frame, labels, length=2, horizon=0, inputs="speed", on_nan="skip")
        assert windows.categories == {"gait": ["walk", "run", "crawl"]}
        train, test = windows.split(8)
        assert test.batch(np.arange(4))[1].tolist() == [1, 2, 0, 2]
    assert jg.Windows(frame, "gait", length=2, horizon=0, on_nan="skip").input_shape == (2, 1)
    with pytest.warns(match="column 'gait' of the inputs is that label"):
        jg.Windows(frame, frame["gait"], length=2, horizon=0, on_nan="skip")
    x, y = jg.Windows(frame, frame["gait"].shift(-1), length=1, horizon=0, on_nan="skip").batch(0)
    assert x["gait"].tolist() == [1] and y == 1  # "walk", and then "run" as the first label.
    table = test.to_frame(np.array([2, 1, 0, 1]))
    assert table["gait"].tolist() == ["walk", "run", "crawl", "run"]
    assert table["gait_predicted"].fillna("").tolist() == ["run", "walk", "", "walk"]

    model = jg.standardized(mlp(train.input_shape, 3, depth=0), train)
    jg.fit(model, train, epochs=1, loss="cross_entropy", validation=test)
    new = jg.Windows.like(model, frame[["speed"]])
    classes = jg.predict(model, new).argmax(axis=1)
    table = new.to_frame(classes)
    assert len(new) == 11 and table["gait"].isna().all()
    assert table["gait_predicted"].fillna("").tolist() == [["", "walk", "run"][i] for i in classes]


REFUSALS = [
    (["1.5", "2", "#DIV/0!", "4"] * 5, {}, "the text '#DIV/0!' at row 2.*categorical="),
    (["0"] * 17 + ["-", "n/a", "?"], {}, "the text '-' at row 17.*categorical="),
    (["2024-01-31", "2024-02-01"] * 10, {}, "dates or durations.*'2024-01-31' at row 0"),
    (["Jan 5, 2024", "Feb 5, 2024"] * 10, {}, "dates or durations"),
    ([f"note {i}" for i in range(20)], {}, "seldom repeats, such as 'note 0' at row 0"),
    (["a", "b"] * 10, {"targets": "c"}, "target 'c' holds categories, such as 'a' at row 0"),
    ([1, 2] * 10, {"targets": "c", "categorical": "c"}, "only numbers can be forecast"),
    (["a", "b"] * 10, {"static": "c"}, "changes within a series.*'a' at row 0 and 'b' at row 1"),
    (["a", "b", " ", "b"] * 5, {}, "NaN at row 2, column 'c'.*on_nan"),
    ([None] * 20, {"static": "c", "categorical": "c"}, "Its series has no value"),
    (["a", "b"] * 10, {"inputs": "c", "targets": "v"}, "need a column of numbers"),
    (["a", "b"] * 10, {"categorical": "d"}, "categorical names 'd'"),
]


@pytest.mark.parametrize("library", ["pandas", "polars", "pyarrow"])
@pytest.mark.parametrize(("cells", "options", "message"), REFUSALS)
def test_what_is_no_category_is_refused(library, cells, options, message):
    module = pytest.importorskip(library)
    make = module.table if library == "pyarrow" else module.DataFrame
    frame = make({"v": np.arange(20.0), "c": cells})
    with pytest.raises((TypeError, ValueError), match=message):
        jg.Windows(frame, length=2, horizon=1, **options)
    if not options and " " not in cells:
        named = jg.Windows(frame, length=2, horizon=1, categorical="c")
        assert named.categories == {"c": list(dict.fromkeys(cells))}


def test_likely_slips_warn():
    def windows(cells, **options):
        frame = pd.DataFrame({"v": np.arange(20.0), "c": cells})
        return jg.Windows(frame, "v", length=2, horizon=1, **options)

    assert windows(["a", " a ", "b", "a"] * 5).categories == {"c": ["a", "b"]}
    with pytest.warns(match="'north' and 'North', which look alike"):
        windows(["north", "North"] * 10)
    with pytest.warns(match="one run of rows.*groups="):
        windows(["a"] * 10 + ["b"] * 10)
    with pytest.warns(match="its values are numbers"):
        assert windows(pd.Categorical([4, 2] * 10)).input_shape == (2, 2)
    assert windows(pd.Categorical([4, 2] * 10), categorical="c").categories == {"c": [4, 2]}
    with pytest.raises(ValueError, match="'past' has another meaning"):
        jg.Windows(pd.DataFrame({"v": range(8), "past": list("ab") * 4}), length=2, horizon=1)
    with pytest.warns(match="remembers no codes"), pytest.warns(match="codes of 'c' as quantities"):
        jg.predict(mlp({"past": (2, 1), "c": 2}, 1, depth=0), windows(["a", "b"] * 10))


@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_a_file_with_text_and_missing_numbers_is_taken_as_it_is(library):
    rows = [f"{i + 1},{'NA' if i < 2 else 100 + i},{['NW', 'cv', 'SE'][i % 3]}" for i in range(12)]
    file, module = io.StringIO("\n".join(["No,pm2.5,cbwd", *rows])), pytest.importorskip(library)
    frame = module.read_csv(file, **({"null_values": "NA"} if library == "polars" else {}))
    windows = jg.Windows(frame, "pm2.5", length=3, horizon=1, time="No", on_nan="mask")
    assert windows.categories == {"cbwd": ["NW", "cv", "SE"]} and len(windows) == 9
