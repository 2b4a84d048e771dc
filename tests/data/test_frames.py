"""Every kind of frame gives what plain NumPy arrays give, or an error that names the cause."""

import datetime
import decimal
import importlib.util
import io

import numpy as np
import pandas as pd
import pytest

import jaxgrad as jg
from jaxgrad._data.columns import Column
from jaxgrad._data.tables import as_table, flattened_column
from tests.helpers import mlp, slow_except

pa = pytest.importorskip("pyarrow")
pc = pytest.importorskip("pyarrow.compute")
pl = pytest.importorskip("polars")

ONE_STEP = {"length": 2, "horizon": 1}


class Stream:
    """Offers nothing but the Arrow stream interface."""

    def __init__(self, data):
        self.data = data

    def __arrow_c_stream__(self, requested_schema=None):
        return self.data.__arrow_c_stream__(requested_schema)


class Relation(Stream):
    """As in DuckDB, it has a length and is indexed by name."""

    def __len__(self):
        return len(self.data)

    def __getitem__(self, name):
        raise KeyError(name)


class LikePandas:
    """As Modin's frames are."""

    def __init__(self, frame):
        self.frame = frame

    columns = property(lambda self: self.frame.columns)

    def __len__(self):
        return len(self.frame)

    def __array__(self, dtype=None, copy=None):
        return self.frame.to_numpy()

    def __getitem__(self, key):
        return LikePandas(self.frame[key]) if isinstance(key, list) else self.frame[key]


def in_chunks(table):
    """Each with its own offset and, once it is encoded, its own dictionary."""
    return pa.concat_tables([table[:1], table[:0], table[1:3], table[3:]])


def encoded(table, encode):
    columns = [pa.chunked_array(map(encode, each.chunks)) for each in in_chunks(table).columns]
    return pa.table(columns, table.column_names)


def dictionaries(table):
    return encoded(table, pc.dictionary_encode)


def records(table):
    columns = {
        name: np.ma.array(np.array(each.fill_null(each.drop_null()[0]).to_pylist()))
        for name, each in zip(table.column_names, table.columns, strict=True)
    }
    array = np.ma.zeros(len(table), [(name, each.dtype) for name, each in columns.items()])
    for name, each in columns.items():
        array[name] = np.ma.masked_where(table[name].is_null().to_numpy(), each)
    return array if any(each.null_count for each in table.columns) else array.data


KINDS = {
    "table": in_chunks,
    "batch": lambda t: t.combine_chunks().to_batches()[0],
    "struct": lambda t: t.to_struct_array(),
    "dictionaries": dictionaries,
    "encoded nulls": lambda t: encoded(t, lambda a: a.dictionary_encode("encode")),
    "runs": lambda t: encoded(t, pc.run_end_encode),
    "reader": lambda t: dictionaries(t).to_reader(),
    "stream": lambda t: Stream(dictionaries(t)),
    "relation": Relation,
    "views": lambda t: Stream(pl.from_arrow(dictionaries(t))),
    "pandas": lambda t: t.to_pandas(),
    "pandas categories": lambda t: t.to_pandas().astype("category"),
    "pandas on arrow": lambda t: t.to_pandas(types_mapper=pd.ArrowDtype),
    "pandas on dictionaries": lambda t: dictionaries(t).to_pandas(types_mapper=pd.ArrowDtype),
    "like pandas": lambda t: LikePandas(t.to_pandas()),
    "polars": pl.from_arrow,
    "polars struct": lambda t: pl.from_arrow(t).to_struct(),
    "records": records,
}


@pytest.mark.parametrize("kind", KINDS)
def test_names_values_and_nulls(kind):
    rng = np.random.default_rng(list(KINDS).index(kind))
    types = ["i1", "u2", "i8", "f4", "f8", "?"]
    for _ in range(3):
        values, is_null = rng.integers(0, 3, (9, 6)), rng.random((9, 6)) < 0.3
        values[:, -1] %= 2
        is_null[4] = False
        columns = [
            pa.array(values[:, i].astype(t), mask=is_null[:, i]) for i, t in enumerate(types)
        ]
        table = as_table("x", KINDS[kind](pa.table(columns, types)))
        assert table.columns == tuple(types)
        np.testing.assert_array_equal(table.values, np.where(is_null, np.nan, values))


@pytest.fixture(scope="module")
def scaled():
    x = np.random.default_rng(0).normal([0, 50], size=(8, 2))
    return jg.standardized(mlp(2, depth=0), pd.DataFrame(x, columns=["a", "b"])), x


@pytest.mark.parametrize("kind", KINDS)
def test_a_standardized_model_holds_every_frame_to_its_columns(kind, scaled):
    model, x = scaled
    table = pa.table(list(x.T), ["a", "b"])
    for use in (jg.predict, type(model).__call__):
        np.testing.assert_array_equal(use(model, KINDS[kind](table)), use(model, x))
        with pytest.raises(ValueError, match="another order: 'b', 'a'"):
            use(model, KINDS[kind](table.select(["b", "a"])))


def hourly_panel(zone):
    """Two shops, newest first, with one value missing and an empty row. `v` is the hour."""
    hours = pd.date_range("2024-01-01", periods=48, freq="h", tz=zone)
    frame = pd.DataFrame({"shop": np.repeat(["b", "a"], 48), "t": hours.append(hours)})
    frame["v"] = pd.array([*range(48), *range(40), None, *range(41, 48)])
    return pa.Table.from_pandas(frame.reindex(range(97))[::-1]).replace_schema_metadata()


@pytest.mark.parametrize("kind", KINDS)
def test_windows_take_ids_and_times_in_their_zone(kind):
    frame = KINDS[kind](hourly_panel("America/New_York"))
    windows = jg.Windows(frame, "v", groups="shop", time="t", on_nan="skip", **ONE_STEP)
    later = windows.split("2024-01-02")[1]
    table = later.to_frame(np.zeros(len(later)))
    hours = [*range(24, 40), *range(43, 48), *range(24, 48)]
    assert table["v"].to_list() == hours
    assert table["shop"].to_list() == ["a"] * 21 + ["b"] * 24
    assert [time.hour + 24 for time in table["t"]] == hours


@pytest.mark.parametrize("zone", ["America/New_York", "+05:30", "-03:00", "UTC", None])
@pytest.mark.parametrize("form", [pa.array, lambda a: Stream(pa.chunked_array([a]))])
def test_times_and_ids_beside_the_series(zone, form):
    table = hourly_panel(zone)[1:]
    time, ids = (form(table[name].combine_chunks().dictionary_encode()) for name in ("t", "shop"))
    for groups in (ids, table.select(["shop"])):
        windows = jg.Windows(np.zeros(96), groups=groups, time=time, **ONE_STEP)
        for cut in ("2024-01-02", table["t"][23]):
            assert windows.split(cut)[1].target_rows[0] == 23


def test_arrow_columns_may_still_be_named_by_position():
    table = pa.table({"a": np.arange(5.0), "b": np.arange(5.0) * 10})
    x, y = jg.Windows(table, 0, inputs=[1], **ONE_STEP).batch(1)
    assert x.tolist() == [[10], [20]] and y.tolist() == [3]


HOLED = pa.chunked_array([pa.array([10, None, 20]).dictionary_encode()])


@pytest.mark.parametrize(
    "values",
    [
        HOLED,
        HOLED.chunk(0),
        Stream(HOLED),
        pd.Series(pd.arrays.ArrowExtensionArray(HOLED)),
        pd.arrays.ArrowExtensionArray(HOLED),
        pa.array([decimal.Decimal(10), None, decimal.Decimal(20)]),
        [HOLED] * 2,
        [pa.table({"a": HOLED})] * 2,
        [np.ma.masked_equal([10, 0, 20], 0)] * 2,
    ],
    ids=lambda values: type(values).__name__,
)
def test_a_null_in_one_column_or_in_a_list_of_rows(values):
    np.testing.assert_array_equal(as_table("y", values).values.ravel()[:3], [10, np.nan, 20])


@pytest.mark.parametrize("wrap", [pa.array, pl.Series, lambda v: pd.array(v, "Int64")])
def test_large_ids_stay_apart_beside_a_null(wrap):
    codes, _ = Column.of("id", wrap([2**60 + 1, None, 2**60, 2**60 + 1])).factorize()
    assert codes.tolist() == [0, -1, 1, 0]


@pytest.mark.parametrize("kind", slow_except(["table", "polars"], KINDS))
@pytest.mark.parametrize("ids", [[1, None, 1, 1], [1.0, np.nan, 1.0, 1.0], ["a", None, "a", "a"]])
def test_a_missing_id_is_refused(kind, ids):
    frame = KINDS[kind](pa.table({"id": ids, "v": np.arange(4.0)}))
    with pytest.raises(ValueError, match="'id' has none at row 1"):
        jg.Windows(frame, groups="id", **ONE_STEP)


ODD = {
    "list": pa.array([[1, 2], [3], None, []]),
    "struct": pa.array([{"a": i} for i in range(4)]),
    "clock": pa.array([datetime.time(i) for i in range(4)]),
    "bytes": pa.array([b"\xff", b"b", b"c", b"d"]),
    "date": pa.array([datetime.date(2024, 1, i) for i in range(1, 5)]),
}


@pytest.mark.parametrize("kind", ["table", "pandas", "pandas on arrow", "polars"])
@pytest.mark.parametrize("odd", ODD)
def test_a_column_of_another_type_is_named_and_can_be_left_out(kind, odd):
    frame = KINDS[kind](pa.table({"v": np.arange(4.0), "odd": ODD[odd]}))
    with pytest.raises(TypeError, match="Column 'odd' of series"):
        jg.Windows(frame, **ONE_STEP)
    assert len(jg.Windows(frame, inputs="v", **ONE_STEP)) == 2


def test_what_cannot_be_read_says_why(monkeypatch):
    table = pa.table({"a": [1.0, 2.0]})
    reader = table.to_reader()
    assert len(as_table("x", reader)) == 2
    with pytest.raises(ValueError, match="readable only once"):
        as_table("x", reader)
    with pytest.raises(TypeError, match=r"x\.to_table\(\)"):
        as_table("x", pytest.importorskip("pyarrow.dataset").dataset(table))
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(ImportError, match="pip install pyarrow"):
        as_table("x", Stream(table))


def test_periods_in_arrow_are_counts():
    months = pd.period_range("2024-11", periods=4, freq="M")[::-1]
    table = pa.table(pd.DataFrame({"month": months, "v": [3.0, 2.0, 1.0, 0.0]}))
    np.testing.assert_array_equal(as_table("x", table).values[:, 0], months.asi8)
    x, y = jg.Windows(table["v"], time=table["month"], **ONE_STEP).batch([0, 1])
    assert (x.tolist(), y.tolist()) == ([[0, 1], [1, 2]], [[2], [3]])


def test_an_index_that_was_saved_as_a_column_is_pointed_out():
    frame = pd.DataFrame({"v": [0.0, 1.0, 2.0, 3.0]}, index=[0, 1, 5, 7])
    for saved in (pa.table(frame), pd.read_csv(io.StringIO(frame.to_csv()))):
        with pytest.warns(UserWarning, match="an index that was saved"):
            assert jg.Windows(saved, **ONE_STEP).input_shape == (2, 2)
        with pytest.warns(UserWarning, match="of x looks like an index that was saved"):
            assert as_table("x", saved).values.shape == (4, 2)
        assert jg.Windows(saved, inputs=["v"], **ONE_STEP).input_shape == (2, 1)


def test_shares_that_sum_to_one_are_a_constant_column():
    amounts = np.random.default_rng(0).random((200, 5))
    total = (amounts / amounts.sum(axis=1, keepdims=True)).sum(axis=1)
    assert np.ptp(total) > 0
    assert flattened_column(as_table("x", total), np.arange(200), np.dtype("float32")) is None


def test_records_as_numpy_reads_them_from_a_file():
    text = "shop,day,v\n" + "".join(f"{s},2024-01-0{d},{d}\n" for s in "ab" for d in (3, 2, 1))
    for dtype in (None, "S1,S10,f8", "U1,M8[D],i8"):
        frame = np.genfromtxt(io.StringIO(text), dtype, delimiter=",", names=True)
        windows = jg.Windows(frame, "v", groups="shop", time="day", **ONE_STEP)
        assert windows.latest().tolist() == [[[2], [3]]] * 2


@pytest.mark.parametrize("kind", ["table", "pandas", "polars"])
@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["900.5", None, "1,200.5", "7"], "the text '1,200.5' at row 2.*thousands="),
        (["1.200,5", "12,5", "3", "4"], "the text '1.200,5' at row 0.*decimal="),
        (["$12", "$1,300.00", "($4)", "$5"], r"the text '\$12' at row 0.*remove the signs"),
        (["12 kg", "1.5 kg", "3 kg", "4 kg"], "the text '12 kg' at row 0.*units"),
        (["1.5", "1.5", "#DIV/0!", "1.5"], "the text '#DIV/0!' at row 2.*na_values"),
        (["-", "-", "-", "2"], "the text '-' at row 0.*na_values"),
    ],
)
def test_amounts_with_text_among_them_are_not_called_labels(kind, cells, message):
    frame = KINDS[kind](pa.table({"v": np.arange(4.0), "amount": cells}))
    for read in (lambda: as_table("series", frame), lambda: jg.Windows(frame, **ONE_STEP)):
        with pytest.raises(TypeError, match=f"'amount' of series holds numbers.*{message}") as info:
            read()
        assert "labels" not in str(info.value) and "groups" not in str(info.value)


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["1.5", "2", "007"], "numbers as text.*to_numeric"),
        (["31.01.2024", "01.02.2024"], "dates as text"),
        (["2024-01-31 10:00"], "dates as text"),
        (["1st", "2nd", "3"], "Encode labels"),
        ([None, "checked"] + [None] * 2000, "Encode labels"),
        ([[1.0, 2.0], [3.0, "n/a"]], "'n/a' at row 1"),
    ],
)
def test_other_text_gets_its_own_advice(cells, message):
    with pytest.raises(TypeError, match=message):
        as_table("x", cells)
