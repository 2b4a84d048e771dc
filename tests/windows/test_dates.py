"""Windows with `time`, on random panels, against a plain pandas oracle."""

import itertools
import warnings

import numpy as np
import pandas as pd
import pytest

import jaxgrad as jg
from jaxgrad._windows import calendar
from jaxgrad._windows.rows import WindowRows
from tests.helpers import slow_except

STEPS = 60
BERLIN = "Europe/Berlin"
CALENDARS = {
    "D": pd.date_range("2024-02-10", periods=STEPS),
    "B": pd.bdate_range("2023-12-01 16:00", periods=STEPS, normalize=False),
    "1B": pd.bdate_range("1969-11-20", periods=STEPS),
    "W": pd.date_range("2023-10-03", periods=STEPS, freq="W-TUE"),
    "MS": pd.date_range("1967-01-01", periods=STEPS, freq="MS"),
    "ME": pd.date_range("2020-01-31", periods=STEPS, freq="ME"),
    "1mo": pd.date_range("2020-01-01", periods=STEPS, freq="MS") + pd.Timedelta(days=14),
    "BME": pd.date_range("2020-01-31", periods=STEPS, freq="BME"),
    "QS": pd.date_range("2001-02-01", periods=STEPS, freq="QS-FEB"),
    "YE": pd.date_range("1950-12-31", periods=STEPS, freq="YE"),
    "15min": pd.date_range("2024-01-01 23:07", periods=STEPS, freq="15min"),
    "h": pd.date_range("2023-10-28", periods=STEPS, freq="h", tz=BERLIN),
    "1h": pd.date_range("2024-03-30", periods=STEPS, freq="h", tz=BERLIN),
    "1d": pd.date_range("2024-03-01", periods=STEPS, tz=BERLIN),
    "24h": pd.date_range("2024-03-01", periods=STEPS, tz="UTC").tz_convert(BERLIN),
    "6h": pd.date_range("2024-03-24", periods=STEPS, freq="6h").tz_localize(BERLIN),
    "2s": pd.timedelta_range(0, periods=STEPS, freq="2s"),
    5: pd.Index(np.arange(STEPS) * 5 - 40),
}
LIBRARIES = ["pandas", "levels", "polars"]
IDS = ["shop", "item"]


def panel(rng, times, has_holes):
    """Ragged series in shuffled rows. Each ends with rows whose sales are not known yet."""
    parts = []
    for number, (shop, item) in enumerate(itertools.product("ba", (7, 3))):
        own = times[rng.integers(0, 8) : STEPS - rng.integers(0, 8)]
        part = pd.DataFrame({"shop": shop, "item": item, "when": own, "size": number + 1})
        part["sales"], part["price"] = rng.normal(size=(2, len(own))).astype(np.float32)
        part["promo"] = rng.integers(0, 9, len(own))
        part.loc[len(own) - 5 :, ["sales", "price"]] = np.nan
        if has_holes:
            for column in ("sales", "price"):
                part.loc[rng.random(len(own)) < 0.02, column] = np.nan
            part = part[rng.random(len(own)) > 0.04]
        parts.append(part)
    return pd.concat(parts).sample(frac=1, random_state=rng).reset_index(drop=True)


def oracle(frame, times, *, length, horizon, gap, stride, dilation, on_nan, inputs):
    """Every window as a record, each series' last window, and each series' known rows."""
    windows, lasts, known = [], [], []
    for key, rows in frame.assign(row=frame.index).groupby(IDS, sort=False):
        own = times[(times >= rows.when.min()) & (times <= rows.when.max())]
        full = rows.set_index("when").reindex(own)
        end = np.flatnonzero(full.sales.notna())[-1] + 1
        filled = pd.concat([full[:end].ffill(), full[end:]]) if on_nan == "ffill" else full
        known.append(filled[:end].assign(target=full.sales[:end]))
        past, promo = filled[inputs].to_numpy(float), filled[["promo"]].to_numpy(float)
        reach = (length - 1) * dilation
        for start in [*range(0, end - reach - gap - horizon, stride), None]:
            first = end - 1 - reach if start is None else start
            at = first + reach + 1 + gap + np.arange(horizon)
            if at[-1] >= len(own):
                continue
            record = {
                "key": key,
                "past": past[first : first + reach + 1 : dilation],
                "future": promo[at],
                "static": [rows["size"].iloc[0]],
                "y": full.sales.to_numpy()[at],
                "start": filled.row.iloc[first],
                "rows": full.row.to_numpy()[at],
                "cutoff": own[first + reach],
                "times": own[at],
            }
            needed = ("past", "future") if start is None else ("past", "future", "y")
            if not any(np.isnan(record[name]).any() for name in needed):
                (lasts if start is None else windows).append(record)
    return windows, lasts, known


def in_library(frame, library):
    if library == "pandas":
        return frame
    if library == "levels":
        return frame.set_index(["when", *IDS])
    polars = pytest.importorskip("polars")
    columns = {name: frame[name].to_numpy() for name in frame if name not in ("shop", "when")}
    if getattr(frame.when.dtype, "tz", None) is None:
        when = polars.Series(frame.when.to_numpy())
    else:
        when = polars.Series(frame.when.dt.tz_convert(None).to_numpy())
        when = when.dt.replace_time_zone("UTC").dt.convert_time_zone(BERLIN)
    return polars.DataFrame({"shop": list(frame.shop), "when": when, **columns}, nan_to_null=True)


def assert_holds(windows, expected, gap, has_targets=True):
    assert len(windows) == len(expected)
    assert windows.starts.tolist() == [each["start"] for each in expected]
    if not expected:
        return
    x = WindowRows(windows).example(len(windows))
    for name in ("past", "future", "static"):
        np.testing.assert_array_equal(x[name], [each[name] for each in expected])
    if has_targets:
        assert windows.target_rows.tolist() == [each["rows"].tolist() for each in expected]
    horizon = len(expected[0]["y"])
    predictions = np.arange(len(expected) * horizon).reshape(-1, horizon)
    table = windows.to_frame(predictions)
    assert list(table.columns) == [*IDS, "cutoff", "when", "step", "sales", "sales_predicted"]
    found = list(zip(*(table[name].to_list() for name in table.columns[:5]), strict=True))
    assert [(*row[:2], instant(row[2]), instant(row[3]), row[4]) for row in found] == [
        (*each["key"], instant(each["cutoff"]), instant(time), gap + 1 + i)
        for each in expected
        for i, time in enumerate(each["times"])
    ]
    np.testing.assert_array_equal(table["sales"], np.ravel([each["y"] for each in expected]))
    np.testing.assert_array_equal(table["sales_predicted"], predictions.ravel())


def instant(time):
    """Python never calls a time in a repeated hour equal to one of another zone object."""
    return (time.timestamp(), time.utcoffset()) if getattr(time, "tzinfo", None) else time


def assert_statistics_end_at(part, known, cut, inputs):
    rows, before = WindowRows(part), pd.concat([each[each.index < cut] for each in known])
    for name, columns in (("past", inputs), ("future", ["promo"]), (None, ["target"])):
        seen = np.concatenate(list(rows.channels(targets=name is None, name=name)))
        wanted = before[columns].to_numpy(float)
        np.testing.assert_array_equal(seen[~np.isnan(seen)], wanted[~np.isnan(wanted)])


@pytest.mark.parametrize(
    ("freq", "library"),
    slow_except(
        [("B", "pandas"), ("ME", "levels"), ("h", "polars"), (5, "pandas")],
        itertools.product(CALENDARS, LIBRARIES),
    ),
)
def test_a_random_panel_equals_the_oracle(freq, library):
    seed = list(CALENDARS).index(freq), LIBRARIES.index(library)
    rng, times = np.random.default_rng(seed), CALENDARS[freq]
    options = {
        "length": int(rng.integers(1, 4)),
        "horizon": int(rng.integers(1, 4)),
        "gap": int(rng.integers(0, 2)),
        "stride": int(rng.choice([1, 1, 2])),
        "dilation": int(rng.integers(1, 3)),
        "on_nan": str(rng.choice(["raise", "skip", "ffill", "ffill"])),
        "inputs": [["sales", "price", "promo"], ["promo"]][rng.integers(2)],
    }
    frame, gap = panel(rng, times, options["on_nan"] != "raise"), options["gap"]
    windows = jg.Windows(
        in_library(frame, library),
        "sales",
        groups=IDS,
        time="when",
        freq=freq if rng.random() < 0.4 else None,
        future=["promo"],
        static=["size"],
        **options,
    )
    expected, lasts, known = oracle(frame, times, **options)
    assert_holds(windows, expected, gap)

    def between(low, high):
        return [each for each in expected if low <= each["times"][0] and each["times"][-1] < high]

    # The second cut falls between two steps.
    cuts = times[25], times[40] + (1 if freq == 5 else pd.Timedelta(milliseconds=1))
    bounds = [times[0], *cuts, times[-1]]
    parts = windows.split(*cuts)
    for part, (low, high) in zip(parts, itertools.pairwise(bounds), strict=True):
        assert_holds(part, between(low, high), gap)
    assert_statistics_end_at(parts[0], known, cuts[0], options["inputs"])

    end = times.get_loc(max(each.index[-1] for each in known)) + 1
    for i, (train, test) in enumerate(windows.folds(2, size=12)):
        low, high = times[end - 24 + 12 * i], times[end - 12 + 12 * i]
        assert_holds(train, between(times[0], low), gap)
        assert_holds(test, between(low, high), gap)
        assert_statistics_end_at(train, known, low, options["inputs"])

    with warnings.catch_warnings(record=True, action="always") as caught:
        ahead = windows.ahead()
    said = " ".join(str(each.message) for each in caught)
    assert (f"leaves out {4 - len(lasts)} of 4 series" in said) == (len(lasts) < 4)
    assert ("series end before" in said) == (len({each["cutoff"] for each in lasts}) > 1)
    assert len(caught) == said.count("leaves out") + said.count("series end before")
    np.testing.assert_array_equal(ahead.latest()["past"], [each["past"] for each in lasts])
    assert_holds(ahead, lasts, gap, has_targets=False)


@pytest.mark.parametrize("freq", CALENDARS)
@pytest.mark.parametrize("options", [{"time": "when"}, {}])
def test_ahead_goes_on_with_the_calendar(freq, options):
    times = CALENDARS[freq].rename("when")
    series = pd.Series(np.arange(45.0), times[:45], name="level")
    table = jg.Windows(series, length=2, horizon=15, **options).ahead().to_frame(np.ones((1, 15)))
    assert table.when.tolist() == times[45:].tolist() and table.when.dtype == times.dtype
    assert (table.cutoff == times[44]).all() and table.level.isna().all()


@pytest.mark.parametrize(
    ("times", "freq"),
    [
        (pd.period_range("2020-01", periods=30, freq="M"), None),
        (pd.period_range("2020Q1", periods=30, freq="Q"), "Q"),
        (pd.date_range("2024-01-01", periods=30, freq="250ns"), None),
        (pd.date_range("2024-01-01", periods=30, freq="90min"), pd.Timedelta("90min")),
        (pd.date_range("2024-01-01", periods=30, freq="2D"), np.timedelta64(2, "D")),
        (pd.date_range("2024-01-01", periods=30, freq="BMS"), pd.offsets.BMonthBegin()),
        # Midnight did not exist in São Paulo on 4 November 2018.
        (
            pd.date_range("2018-10-25", periods=30).tz_localize(
                "America/Sao_Paulo", nonexistent="shift_forward"
            ),
            None,
        ),
        (
            pd.date_range(
                "2024-12-02",
                periods=30,
                freq=(open_days := pd.offsets.CDay(weekmask="1111110", holidays=["2024-12-25"])),
            ),
            open_days,
        ),
    ],
)
def test_rarer_calendars(times, freq):
    frame = pd.DataFrame({"when": times[:20], "v": np.arange(20.0)})[::-1]
    windows = jg.Windows(frame, "v", length=2, horizon=10, time="when", freq=freq)
    assert windows.ahead().to_frame(np.ones((1, 10))).when.tolist() == times[20:].tolist()
    assert windows.split(times[5])[1].to_frame(np.ones((6, 10))).when[0] == times[5]


def test_weekly_series_may_fall_on_different_days():
    days = [pd.date_range(first, periods=6, freq="7D") for first in ("2024-01-01", "2024-01-04")]
    frame = pd.DataFrame({"id": [0] * 6 + [1] * 6, "day": days[0].append(days[1]), "v": 0.0})
    windows = jg.Windows(frame, length=2, horizon=1, groups="id", time="day")
    assert windows.split("2024-01-30")[1].target_rows.ravel().tolist() == [5, 10, 11]
    assert windows.folds(1)[0][1].target_rows.ravel().tolist() == [5, 11]


HOLIDAYS = ["2024-01-15", "2024-02-29", "2024-04-01"]
OFFSETS = [
    *(pd.DateOffset(**{unit: 2}) for unit in ("n", "years", "months", "weeks", "hours")),
    pd.DateOffset(months=1),
    pd.DateOffset(n=2, years=1, months=1),
    pd.DateOffset(hours=1, minutes=30),
    pd.DateOffset(months=1, days=3),
    pd.DateOffset(months=1, day=20),
    pd.offsets.SemiMonthEnd(day_of_month=10),
    pd.offsets.BusinessHour(start=["08:00", "14:00"], end=["12:00", "18:00"]),
    pd.offsets.BusinessHour(start="22:00", end="06:00"),
    pd.offsets.CustomBusinessHour(weekmask="1111110", holidays=["2024-02-01"]),
    pd.offsets.CustomBusinessDay(calendar=np.busdaycalendar("1111001", HOLIDAYS)),
    pd.offsets.CustomBusinessMonthBegin(holidays=HOLIDAYS),
    pd.offsets.FY5253Quarter(),
    pd.offsets.Easter(),
    *("SMS", "SME", "2SMS", "SMS-20", "bh", "3bh", "WOM-3FRI", "LWOM-MON", "1h30min", "1.5h"),
]


@pytest.mark.parametrize("freq", OFFSETS, ids=str)
def test_any_offset_steps_as_it_does_in_pandas(freq):
    rng = np.random.default_rng(OFFSETS.index(freq))
    zone = rng.choice([None, BERLIN])
    times = pd.date_range("2024-01-31 10:00", periods=60, freq=freq).tz_localize(zone)
    kept = np.delete(np.arange(45), rng.integers(5, 40, 2))
    frame = pd.DataFrame({"when": times[kept], "v": kept, "id": 0})
    frame = pd.concat([frame, frame[3:].assign(id=1)]).sample(frac=1, random_state=rng)
    options = {"length": 1, "horizon": 15, "groups": "id", "time": "when", "on_nan": "skip"}
    windows = jg.Windows(frame, freq=freq, **options)
    assert windows.ahead().to_frame(np.ones((2, 15))).when.tolist() == times[45:].tolist() * 2

    windows = jg.Windows(frame, freq=freq, **options | {"horizon": 1})
    for cut in (times[20], times[19] + pd.Timedelta(seconds=1)):
        later = windows.split(cut)[1]
        table = later.to_frame(np.ones(len(later)))
        assert set(table.v) == {i for i in kept if i >= 20 and i - 1 in kept}
        assert table.when.tolist() == times[table.v].tolist()


@pytest.mark.parametrize("freq", [*OFFSETS, "B"], ids=str)
def test_an_index_brings_its_own_freq(freq):
    times = pd.date_range("2024-01-29", periods=20, freq=freq, name="when")[:12]
    series = pd.Series(0.0, times[:4], name="v")
    for data, time in ((series, None), (series[::-1], "when")):
        ahead = jg.Windows(data, length=2, horizon=8, time=time).ahead()
        assert ahead.to_frame(np.ones((1, 8))).when.tolist() == times[4:].tolist()


@pytest.mark.parametrize("freq", ["SMS", "SME", "SMS-16", "2W", "15D"])
def test_half_months_are_told_from_fortnights(freq):
    times = pd.date_range("2023-12-01", periods=30, freq=freq)
    windows = jg.Windows(np.zeros(20), length=2, horizon=10, time=list(times[:20]))
    assert windows.ahead().to_frame(np.ones((1, 10))).time.tolist() == times[20:].tolist()


@pytest.mark.parametrize(
    ("freq", "message"),
    [
        ("bh", "steps of bh: it has 2024-01-01 17:00 at row 8"),
        ("SMS", "steps of 1 half month"),
        (pd.DateOffset(day=1), "does not move"),
        (pd.DateOffset(months=-1), "does not move"),
        *((each, "not a step") for each in ("m", "0h", "-1h", "-1bh")),
    ],
)
def test_a_freq_that_does_not_fit(freq, message):
    hours = pd.date_range("2024-01-01 09:00", periods=12, freq="h")
    with pytest.raises(ValueError, match=message):
        jg.Windows(np.zeros(12), length=2, horizon=1, time=hours, freq=freq)


def test_a_stray_year_is_not_reached_step_by_step(monkeypatch):
    monkeypatch.setattr(calendar, "_MOST_LISTED", 100)
    hours = ["2024-01-01 09:00", "2024-01-01 10:00", "9024-01-01 11:00"]
    with pytest.raises(ValueError, match=r"to 9024-01-01.*stray"):
        jg.Windows(np.zeros(3), length=1, horizon=1, time=hours, freq="bh")
