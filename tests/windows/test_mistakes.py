"""Frames as people hold them: each gives the right windows, a warning, or an error with a cure."""

import io
import tracemalloc

import numpy as np
import pandas as pd
import pytest

import jaxgrad as jg

DAYS = pd.date_range("2024-01-01", periods=40, name="date")
ONE_STEP = {"length": 2, "horizon": 1}


def two_shops():
    starts = {"a": "2023-01-01", "b": "2023-02-20"}
    shops = [
        pd.DataFrame({"shop": shop, "v": 1.0}, pd.date_range(start, "2023-04-10", name="date"))
        for shop, start in starts.items()
    ]
    return pd.concat(shops).sort_index(kind="stable")


@pytest.mark.parametrize("options", [{}, {"time": "date"}])
def test_a_date_is_one_moment_for_all_and_other_cuts_warn(options):
    frame = two_shops()
    windows = jg.Windows(frame, length=7, horizon=1, groups="shop", **options)
    day = pd.Timestamp("2023-03-01")
    for cut in ("2023-03-01", "1 March 2023", "2023-03", day, day.date(), day.to_datetime64()):
        train, test = (frame.index[part.target_rows[:, 0]] for part in windows.split(cut))
        assert (train.max(), test.min()) == (pd.Timestamp("2023-02-28"), day)
    with pytest.warns(
        UserWarning, match="runs to 2023-04-10, and a later one starts at 2023-03-10"
    ):
        windows.split(frame.index.searchsorted("2023-03-01"))
    with pytest.warns(UserWarning, match="overlap in time") as caught:
        assert [len(part) for part in windows.split(0.8)] == [106, 30]
    assert caught[0].filename == __file__
    jg.Windows(frame["2023-02-20":], length=7, horizon=1, groups="shop", **options).split(0.8)


@pytest.mark.parametrize(
    ("cuts", "message"),
    [
        (["01/03/2023"], "read in two ways"),
        (["soon"], "cannot be read as a date"),
        (["2032-03-01"], "outside the series, which runs from 2023-01-01 to 2023-04-10"),
        (["2023-03-01", "2023-02-01"], "rising"),
        (["2023-03-01", 0.9], "all times or all fractions"),
        (["2023-03-01T00:00Z"], "has a time zone"),
        ([pd.NaT], "not a date"),
        ([pd.Timedelta(days=3)], "not a date"),
    ],
)
def test_bad_date_cuts(cuts, message):
    with pytest.raises((ValueError, TypeError), match=message):
        jg.Windows(two_shops(), groups="shop", time="date", **ONE_STEP).split(*cuts)


def test_a_cut_without_a_zone_is_local_and_a_whole_number_can_be_a_time():
    hours = pd.date_range("2024-07-01", periods=48, freq="h", tz="Asia/Tokyo")
    windows = jg.Windows(np.zeros(48), time=hours, **ONE_STEP)
    assert windows.split("2024-07-02")[1].target_rows[0] == 24
    assert windows.split("2024-07-02T00:00Z")[1].target_rows[0] == 33
    years = jg.Windows(np.zeros(20), time=np.arange(2000, 2020), **ONE_STEP)
    assert years.split(2015)[1].target_rows[0] == 15
    with pytest.raises(ValueError, match="a time here, not a row"):
        years.split(15)
    with pytest.raises(TypeError, match="pass time="):
        jg.Windows(np.zeros(20), **ONE_STEP).split("2024-01-01")


def test_a_label_among_the_inputs_warns_until_inputs_are_named():
    frame = pd.DataFrame({"v": np.arange(8.0), "label": [0, 1] * 4})
    array = frame.to_numpy()
    for data in ((frame, "label"), (frame, frame.label), (array, array[:, 1])):
        with pytest.warns(UserWarning, match="is that label.*inputs="):
            assert jg.Windows(*data, length=4, horizon=0).input_shape == (4, 2)
    assert jg.Windows(frame, "label", length=4, horizon=0, inputs=["v"]).input_shape == (4, 1)
    assert jg.Windows(array, array[:, 1], length=4, horizon=0, inputs=[0]).input_shape == (4, 1)
    jg.Windows(frame, "label", length=4, horizon=0, inputs=["v", "label"])
    for targets in ("label", frame.label):
        with pytest.raises(ValueError, match="its own answer"):
            jg.Windows(frame, targets, future=["label"], **ONE_STEP)


@pytest.mark.parametrize("names", [("id", "t"), (None, None)])
def test_a_multiindex_of_ids_and_times(names):
    frame = pd.DataFrame(
        {"v": 0.0}, pd.MultiIndex.from_product([list("abc"), range(6)], names=names)
    )
    ids, time = names if names[0] else ("level_0", "level_1")
    with pytest.warns(UserWarning, match=rf"groups=\['{ids}'\], time='{time}'"):
        assert len(jg.Windows(frame, length=3, horizon=1)) == 15
    assert len(jg.Windows(frame, length=3, horizon=1, groups=ids)) == 9
    assert len(jg.Windows(frame.v[::-1], length=3, horizon=1, groups=[ids], time=time)) == 9
    with pytest.raises(ValueError, match=r"repeated in the series, at rows 0 and 6.*groups="):
        jg.Windows(frame, length=3, horizon=1, time=time)


@pytest.mark.parametrize("index", [[0, 1, 2] * 2, list("aaabbb")])
def test_an_index_that_repeats_warns_until_groups_explain_it(index):
    series = pd.Series(0.0, index)
    with pytest.warns(UserWarning, match="index repeats.*groups="):
        jg.Windows(series, **ONE_STEP)
    jg.Windows(series, groups=[0, 0, 0, 1, 1, 1], **ONE_STEP)


def test_an_unused_date_column_matters_only_if_the_index_has_no_dates():
    frame = pd.DataFrame({"v": 0.0, "due": DAYS[::-1]}, DAYS)
    jg.Windows(frame, inputs="v", **ONE_STEP)
    with pytest.warns(UserWarning, match="time='due'"):
        jg.Windows(frame.reset_index(drop=True).rename_axis("No"), inputs="v", **ONE_STEP)


def test_plain_row_numbers_prove_nothing():
    for index in ([3, 1, 2, 0], [0, 1, 5, 6], list("wxyz"), [0.1, 0.2, 0.5, 0.6]):
        assert len(jg.Windows(pd.Series(0.0, index), **ONE_STEP)) == 2


@pytest.mark.parametrize(
    "index",
    [
        pd.Index([f"2024-03-0{day}" for day in range(5, 0, -1)]),
        pd.Index([f"03/{day}/2024" for day in range(15, 10, -1)], name="Date"),
        pd.Index(DAYS[4::-1].date),
        pd.Index(range(2024, 2019, -1), name="year"),
    ],
)
def test_a_file_with_the_newest_row_first(index):
    series, name = pd.Series([5.0, 4, 3, 2, 1], index), index.name or "index"
    with pytest.warns(UserWarning, match=f"time order.*time='{name}'"):
        assert jg.Windows(series, **ONE_STEP).latest().tolist() == [[2, 1]]
    assert jg.Windows(series, time=name, **ONE_STEP).latest().tolist() == [[4, 5]]
    frame = series.rename("v").reset_index()
    if name != "year":
        with pytest.warns(UserWarning, match="time order"):
            jg.Windows(frame, inputs=["v"], **ONE_STEP)
        with pytest.raises(TypeError, match=f"holds dates.*time='{name}'"):
            jg.Windows(frame, **ONE_STEP)


@pytest.mark.parametrize("as_dates", [True, False])
def test_months_with_a_hole(as_dates):
    months = [1, 2, 3, 6, 7, 8]
    index = pd.to_datetime([f"2024-0{month}-01" for month in months]) if as_dates else months
    series = pd.Series(months, pd.Index(index, name="month"))
    with pytest.warns(UserWarning, match="not evenly spaced.*at row 3.*time='month'"):
        by_row = jg.Windows(series, **ONE_STEP)
    assert len(by_row) == 4
    assert by_row.folds(1, size=2)[0][1].target_rows.tolist() == [[4], [5]]
    assert by_row.to_frame(np.ones(4)).month.tolist() == list(index[2:])
    with pytest.raises(ValueError, match="past its end are not known"):
        by_row.ahead().to_frame(np.ones(1))
    with pytest.raises(ValueError, match=r"no row for (2024-04-01|4) in the series, after row 2"):
        jg.Windows(series, time="month", **ONE_STEP)
    skipped = jg.Windows(series, time="month", on_nan="skip", **ONE_STEP)
    assert skipped.target_rows.tolist() == [[2], [5]]
    x, y = jg.Windows(series, time="month", on_nan="ffill", **ONE_STEP).batch(np.arange(4))
    assert x.tolist() == [[1, 2], [3, 3], [3, 6], [6, 7]] and y.tolist() == [[3], [6], [7], [8]]
    assert x.dtype == np.int32


def clean_file():
    frame = pd.DataFrame({"shop": np.repeat(["a", "b"], 40), "date": DAYS.append(DAYS)})
    return frame.assign(v=np.arange(80.0))


def read(text, library):
    return pytest.importorskip(library).read_csv(io.StringIO(text))


def assert_as_clean(frame):
    windows = jg.Windows(frame, "v", groups="shop", time="date", **ONE_STEP).split("2024-02-01")[1]
    table, wanted = windows.to_frame(np.ones(18)), clean_file().query("date >= '2024-02-01'")
    assert table["v"].to_list() == wanted.v.tolist()
    assert [str(day)[:10] for day in table["date"]] == [str(day)[:10] for day in wanted.date]


@pytest.mark.parametrize("library", ["pandas", "polars"])
@pytest.mark.parametrize(
    "spelling",
    [
        *("%Y-%m-%d", " %Y-%m-%d ", "%Y/%m/%d", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%d-%b-%Y"),
        *("%B %d, %Y", "%Y-%m-%dT09:30:00Z", "%Y-%m-%d 09:30:00+05:30", "%m/%d/%Y 9:30 PM"),
    ],
)
def test_dates_as_files_spell_them(spelling, library):
    lines = clean_file().to_csv(index=False, date_format=spelling).splitlines()
    assert_as_clean(read("\n".join([*lines[:30], ",,", *lines[30:], ",,", ",,"]), library))


@pytest.mark.parametrize("library", ["pandas", "polars"])
@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("a,2024-01-05", "a,05/01/2024", "'05/01/2024' at row 4, which cannot be read"),
        ("a,2024-01-05", "a,2024-02-30", "'2024-02-30' at row 4"),
        ("a,2024-01-05", "a,", "missing at row 4"),
        ("a,2024-01-05", "a,2024-01-04", "2024-01-04 is repeated in series 'a', at rows 3 and 4"),
        ("a,2024-01-05", "a,2024-01-05 00:07", "steps of 1 day: it has 2024-01-05 00:07 at row 4"),
        ("a,2024-01-05", "a,2024-01-05T00:00Z", "row 4, but some times have a zone"),
        ("a,2024-01-05", "a,2204-01-05", "2204-01-05 at row 4 is far from all the rest"),
        ("a,2024-01-05", "a,1970-01-01", "1970-01-01 at row 4 is far from all the rest"),
        ("a,2024-01-05", "a ,2024-01-05", "'a' at row 0 and 'a ' at row 4.*padding"),
        ("a,2024-01-05", ",2024-01-05", "missing ids.*row 4"),
        ("a,2024-01-05", " ,2024-01-05", "missing ids.*row 4"),
        ("-", "", r'look like dates.*"%Y%m%d"'),
        ("2024-", "24-", "at row 0, which can be read in two ways"),
    ],
)
def test_a_slip_in_a_file_is_named(old, new, message, library):
    frame = read(clean_file().to_csv(index=False).replace(old, new), library)
    with pytest.raises(ValueError, match=message):
        jg.Windows(frame, groups="shop", time="date", on_nan="ffill", **ONE_STEP)


def test_one_saturday_does_not_make_holes_of_all_weekends():
    days = pd.bdate_range("2024-01-01", periods=100).append(pd.to_datetime(["2024-01-06"]))
    options = {"time": days, "on_nan": "ffill"} | ONE_STEP
    with pytest.raises(ValueError, match=r"1 business day: it has 2024-01-06 at row 100.*freq="):
        jg.Windows(np.zeros(101), **options)
    assert len(jg.Windows(np.zeros(101), freq="D", **options)) == 99


def test_years_of_two_digits_still_show_that_time_runs_backwards():
    with pytest.warns(UserWarning, match="time order"):
        jg.Windows(pd.Series(0.0, ["3/15/24", "3/14/24", "3/13/24"]), **ONE_STEP)


def test_columns_without_names_and_ids_as_an_index():
    frame = clean_file()
    assert len(jg.Windows(frame.set_axis([0, 1, 2], axis=1), 2, groups=0, time=1, **ONE_STEP)) == 76
    ids = pd.MultiIndex.from_arrays([frame.shop, frame.date.dt.month])
    assert len(jg.Windows(frame.v, groups=ids, **ONE_STEP)) == 72


@pytest.mark.parametrize(
    ("slip", "options", "how"),
    [("A", {"time": "date"}, "case"), ("A", {}, "case"), (" a", {}, "padding")],
)
def test_ids_that_are_nearly_equal_warn_where_they_are_not_refused(slip, options, how):
    frame = clean_file().set_index("date")
    frame["shop"] = [slip, *frame.shop[1:]]
    with pytest.warns(UserWarning, match=f"at row 0 and 'a' at row 1, which differ only by {how}"):
        assert len(jg.Windows(frame, groups="shop", **options, **ONE_STEP)) == 75


def test_text_that_can_be_read_in_two_ways_is_refused():
    with pytest.raises(ValueError, match="two ways: as 2024-02-01 or as 2024-01-02"):
        jg.Windows(np.zeros(4), time=[f"01/0{i}/2024" for i in range(1, 5)], **ONE_STEP)


def test_categories_and_date_objects():
    frame = clean_file()
    shops = pd.Categorical(frame.shop, ["unused", "b", "a"])
    assert_as_clean(frame.assign(shop=shops, date=frame.date.dt.date))
    assert_as_clean(frame.assign(shop=frame.shop + "  ", date=frame.date.astype("category")))
    polars = pytest.importorskip("polars")
    text = read(frame.to_csv(index=False), "polars")
    typed = text.with_columns(
        polars.col("shop").cast(polars.Categorical), text["date"].str.to_date()
    )
    assert_as_clean(typed)
    table = jg.Windows(typed, groups="shop", time="date", **ONE_STEP).ahead().to_frame(np.ones(2))
    assert table.schema["shop"] == polars.Categorical and table.schema["date"] == polars.Date
    assert table["v"].null_count() == 2
    with pytest.raises(ValueError, match="mixed types"):
        jg.Windows(frame.assign(shop=[1] * 40 + ["1"] * 40), groups="shop", time="date", **ONE_STEP)


@pytest.mark.parametrize("freq", ["h", "D"])
def test_local_times_saved_across_a_clock_change(freq):
    times = pd.date_range("2023-10-27", periods=90, freq=freq, tz="Europe/Berlin")
    frame = read(pd.DataFrame({"t": times, "v": 0.0}).to_csv(index=False), "pandas")
    windows = jg.Windows(frame, time="t", **ONE_STEP)
    assert len(windows) == 88
    if freq == "h":
        with pytest.raises(ValueError, match="needs one too"):
            windows.split("2023-10-30")
    assert windows.split(times[80] if freq == "h" else times[80].date())[1].target_rows[0] == 80


@pytest.mark.parametrize(("strays", "message"), [(1, "at row 77 is far"), (900, "longest hole")])
def test_stray_years_are_refused_before_they_take_memory(strays, message):
    minutes = pd.Series(pd.date_range("2024-01-01", periods=10_000, freq="min"))
    minutes[77 : 77 + strays] += pd.DateOffset(years=180)
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=message):
            jg.Windows(np.zeros(10_000), time=minutes, on_nan="skip", **ONE_STEP)
        assert tracemalloc.get_traced_memory()[1] < 2**23
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"time": None}, "Column 'date' of series holds dates.*time='date'"),
        ({"groups": None}, "is repeated in the series.*groups="),
        ({"groups": ["shop", "item"]}, "groups names 'item', but the series has the columns"),
        ({"time": ["date", "v"]}, "must name one column"),
        ({"time": "shop"}, "time and groups both name 'shop'"),
        ({"time": np.arange(80) / 2, "inputs": "v"}, "0.5 at row 1, which is not a whole number"),
        ({"time": None, "inputs": "v", "freq": "D"}, "needs time="),
        ({"freq": "fortnight"}, "is not a step"),
        ({"freq": 1}, "is not a step"),
        ({"freq": "W"}, "steps of 7 days: it has 2024-01-02 at row 1"),
        ({"freq": "B"}, "steps of 1 business day: it has 2024-01-06 at row 5"),
        ({"categorical": "date"}, "time and categorical both name 'date'"),
        ({"static": "v", "inputs": "v"}, "changes within a series: it has 0.0 at row 0 and 39.0"),
        ({"inputs": []}, "No column is left"),
        ({"inputs": {"v"}}, "not a set"),
        ({"future": "v"}, "name the column to forecast"),
    ],
)
def test_bad_roles(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jg.Windows(clean_file(), **ONE_STEP | {"groups": "shop", "time": "date"} | options)


def daily():
    return pd.DataFrame({"date": DAYS, "v": np.arange(40.0), "shop": np.arange(40) // 20})


@pytest.mark.parametrize(
    ("option", "name"), [("targets", "v"), ("groups", "shop"), ("time", "date")]
)
def test_a_column_from_before_a_sort_warns(option, name):
    frame = daily()
    backwards = frame[["v"]][::-1]
    with pytest.warns(UserWarning, match=f"{option} has the index of series in another order"):
        jg.Windows(backwards, **ONE_STEP, **{option: frame[name]})
    jg.Windows(backwards, **ONE_STEP, **{option: frame[name][::-1]})
    jg.Windows(frame[["v"]][:-1], **ONE_STEP, **{option: frame[name][1:]})


def test_a_copy_of_a_named_target_is_refused_in_future():
    frame = daily().assign(plan=np.arange(40.0))
    with pytest.raises(ValueError, match="'plan' of future equals the targets"):
        jg.Windows(frame, "v", **ONE_STEP, time="date", future="plan")


@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_an_index_that_was_saved_with_the_file_warns(library):
    frame = pytest.importorskip(library).read_csv(io.StringIO(daily().to_csv()))
    with pytest.warns(UserWarning, match="an index that was saved with the file"):
        jg.Windows(frame, "v", **ONE_STEP, time="date")
    jg.Windows(frame, "v", **ONE_STEP, time="date", inputs=["v"])


@pytest.mark.parametrize("options", [{}, {"time": "index"}])
def test_an_index_of_trading_days_brings_its_holidays(options):
    trading = pd.offsets.CustomBusinessDay(holidays=["2024-01-15", "2024-01-22"])
    days = pd.date_range("2024-01-02", "2024-01-19", freq=trading)
    frame = pd.DataFrame({"v": np.arange(13.0)}, days)
    windows = jg.Windows(frame, **ONE_STEP, **options)
    assert len(windows) == 11
    assert windows.ahead().to_frame(np.zeros(1))["index"].item() == pd.Timestamp("2024-01-23")
    with pytest.raises(ValueError, match=r"no row for 2024-01-15.*CustomBusinessDay"):
        jg.Windows(frame.reset_index(), **ONE_STEP, time="index")


@pytest.mark.parametrize("columns", [[5, 7, 9], [("a", "x"), ("a", "y"), ("b", "x")], list("abc")])
def test_columns_are_named_by_any_label(columns):
    values = np.arange(30.0).reshape(10, 3)
    frame = pd.DataFrame(values, columns=pd.Index(columns))
    for names in (columns[1:], frame.columns[1:]):
        table = jg.Windows(frame, names, **ONE_STEP).to_frame(np.zeros((8, 1, 2)))
        np.testing.assert_array_equal(table[[str(each) for each in columns[1:]]], values[2:, 1:])


def test_having_no_window_is_put_down_to_its_cause():
    frame, options = daily(), {"length": 7, "horizon": 1, "time": "date", "on_nan": "skip"}
    cases = {
        "column 'note' of series has no value": frame.assign(note=np.nan),
        "column 'v' of targets has no value": frame.assign(v=np.nan),
        "5 of the 40 steps have no row": frame[DAYS.day_of_week != 6],
    }
    for message, spoiled in cases.items():
        with pytest.raises(ValueError, match=message):
            jg.Windows(spoiled, "v", **options).batch(0)
    unsold = frame.assign(v=frame["v"].where(frame["shop"] == 0))
    with pytest.warns(UserWarning, match="after the last known target do not count"):
        jg.Windows(unsold, "v", groups="shop", **options).ahead()


def test_local_steps_saved_without_their_zone_are_refused_with_that_cause():
    times = pd.date_range("2023-03-24", "2023-03-28", freq="6h").tz_localize("Europe/Berlin")
    with pytest.raises(ValueError, match="convert it to its time zone"):
        jg.Windows(np.arange(17.0), **ONE_STEP, time=times.astype(str))


@pytest.mark.parametrize("cuts", [["2024-01-20"], (0.5, 0.8), DAYS[20:22]])
def test_a_list_of_cuts_is_refused(cuts):
    with pytest.raises(TypeError, match=r"split\(\*cuts\)"):
        jg.Windows(daily(), **ONE_STEP, time="date").split(cuts)


@pytest.mark.parametrize("zone", ["Europe/Berlin", "Europe/London", "America/New_York"])
@pytest.mark.parametrize("freq", ["6h", "D", "B", "W", "SMS", "MS", "QS"])
def test_local_midnights_in_utc_are_not_to_be_rounded(freq, zone):
    local = pd.date_range("2024-03-01", periods=130 if freq == "6h" else 40, freq=freq)
    local = local.tz_localize(zone)
    values, utc = np.zeros(len(local)), local.tz_convert("UTC")
    for times in (utc, utc.tz_localize(None)):
        with pytest.raises(ValueError, match=r"stored in UTC.*to its time zone") as info:
            jg.Windows(values, time=times, **ONE_STEP)
        assert "round" not in str(info.value)
    with pytest.warns(UserWarning, match="stored in UTC"):
        jg.Windows(pd.Series(values, utc), **ONE_STEP)
    assert len(jg.Windows(values, time=utc.tz_convert(zone), **ONE_STEP)) == len(local) - 2


def test_one_row_an_hour_late_is_no_change_of_clocks():
    days = DAYS.to_series()
    days.iloc[7] += pd.Timedelta(hours=1)
    with pytest.raises(ValueError, match=r"at row 7.*Correct or round"):
        jg.Windows(np.zeros(40), time=days, **ONE_STEP)
    tokyo = pd.bdate_range("2024-01-01", periods=40, tz="Asia/Tokyo").tz_convert("UTC")
    with pytest.raises(ValueError, match=r"in UTC.*to its time zone"):
        jg.Windows(np.zeros(40), time=tokyo, freq="B", **ONE_STEP)


@pytest.mark.parametrize("options", [{}, {"time": "date"}])
@pytest.mark.parametrize(
    ("usual", "slip"),
    [
        ("New York", "New\xa0York"),
        ("New York", "New  York"),
        ("New York", "\ufeffNew York"),
        ("New York", "New York\u200b"),
        ("Malm\xf6", "Malmo\u0308"),
        ("O'Hare A-1", "O\u2019Hare A\u20131"),
        ("12", "\uff10\uff11\uff12"),
    ],
)
def test_ids_that_only_look_alike_warn_and_show_how_they_differ(usual, slip, options):
    frame = pd.DataFrame({"shop": [usual] * 30 + [slip] * 10, "v": 0.0}, DAYS)
    with pytest.warns(UserWarning, match="look alike") as caught:
        jg.Windows(frame, groups="shop", **options, **ONE_STEP)
    assert f"{usual!a} at row 0 and {slip!a} at row 30" in str(caught[0].message)


@pytest.mark.parametrize("groups", [[], (), pd.Index([])])
def test_no_groups_are_one_series(groups):
    assert len(jg.Windows(daily(), groups=groups, time="date", **ONE_STEP)) == 38


YEARS = np.arange(2024, 2012, -1)


@pytest.mark.parametrize("library", ["pandas", "polars"])
@pytest.mark.parametrize(
    ("name", "times"),
    [
        ("year", YEARS),
        ("Jahr", YEARS),
        ("census", 2020.0 - 10 * np.arange(12)),
        ("fiscal", np.repeat(YEARS[:3], 4)),
        ("Year", np.tile(YEARS[5::-1], 2)),
        ("trade_date", 202412 - np.arange(12)),
        ("time", np.linspace(1, 0, 12)),
    ],
)
def test_numbers_that_are_times_warn_if_they_run_backwards(name, times, library):
    frame = pytest.importorskip(library).DataFrame({name: times, "v": np.arange(12.0)})
    order = np.argsort(times)
    rising = frame[order] if library == "polars" else frame.iloc[order]
    for options in ({"inputs": "v"}, {"targets": "v"}, {}):
        with pytest.warns(UserWarning, match=f"time order.*time='{name}'") as caught:
            jg.Windows(frame, **options, **ONE_STEP)
        assert len(caught) == 1
        jg.Windows(rising, **options, **ONE_STEP)


def test_years_in_an_array_an_unnamed_index_or_several_series():
    array = np.stack([YEARS, np.arange(12)], axis=1)
    with pytest.warns(UserWarning, match="2023 at row 1 follows 2024 at row 0.*time=0"):
        jg.Windows(array, **ONE_STEP)
    assert jg.Windows(array, time=0, **ONE_STEP).latest().tolist() == [[[1], [0]]]
    with pytest.warns(UserWarning, match="time='index'"):
        jg.Windows(pd.Series(0.0, YEARS), **ONE_STEP)
    frame = pd.DataFrame({"id": [0, 1] * 12, "year": np.repeat(YEARS, 2), "v": 0.0})
    with pytest.warns(UserWarning, match="2023 at row 2 follows 2024 at row 0"):
        jg.Windows(frame, groups="id", **ONE_STEP)
    jg.Windows(frame.sort_values(["id", "year"]), groups="id", **ONE_STEP)


def test_other_numbers_may_fall():
    columns = {
        "cycles_left": np.arange(12)[::-1],
        "time_to_failure": np.arange(12)[::-1],
        "month": [12] * 6 + [1] * 6,
        "staff": 2100 - np.arange(12) ** 2,
        "pressure": np.linspace(2000, 1990, 12),
        "built": np.resize([1990, 1975, 2001], 12),
        "time": np.linspace(10, 9.6, 12),
    }
    assert len(jg.Windows(pd.DataFrame(columns), "time", **ONE_STEP)) == 10
    assert len(jg.Windows(pd.DataFrame({"year": YEARS}, DAYS[:12]), **ONE_STEP)) == 10


def test_times_in_their_own_zone_are_not_said_to_be_in_utc():
    fridays = pd.date_range("2021-03-01", periods=20, freq="WOM-3FRI", tz="America/New_York")
    with pytest.raises(ValueError, match="pass freq= if the step is another"):
        jg.Windows(np.arange(20.0), time=fridays, length=2, horizon=1)
