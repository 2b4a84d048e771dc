"""Which columns of a frame hold categories, and the values that they have."""

import dataclasses
from collections.abc import Hashable, Iterable, Sequence

import numpy as np

from jaxgrad._base import checks
from jaxgrad._data.columns import Column, plain_value
from jaxgrad._data.frames import Frame
from jaxgrad._data.indices import spread_over
from jaxgrad._data.questions import Category
from jaxgrad._data.tables import Table, as_table
from jaxgrad._data.text import first_misfit, kind_of_text
from jaxgrad._windows.ids import as_seen
from jaxgrad._windows.times import readings_of

IF_CATEGORY = "If it holds categories, name it in categorical=."
_CATEGORICAL_TYPES = ("category", "Categorical", "Enum", "dictionary")
"""How their names begin in pandas, Polars and Arrow."""
_NEARLY_ALL = 0.9
_FEW_CELLS = 10
"""So few may all differ by chance."""


@dataclasses.dataclass(frozen=True)
class CategoryColumn:
    """A column of categories, with its rows as they were given."""

    values: tuple[Category, ...]
    places: np.ndarray
    """Each row's place among `values`, counted from 1. It is 0 if the row has none."""
    roles: tuple[str, ...] = ()
    """Of "past", "future", "static" and "targets"."""

    def as_table(self, option: str, name: str, *, is_flat: bool = False) -> Table:
        """The places, with NaN for a missing value, as numbers have."""
        places = np.where(self.places > 0, self.places, np.nan)
        return Table(option, places if is_flat else places[:, None], (name,))


def find_categories(
    frame: Frame,
    names: Sequence[Hashable],
    *,
    named: Sequence[Hashable],
    static: Sequence[Hashable],
    targets: Sequence[Hashable],
) -> dict[Hashable, CategoryColumn]:
    """Among the columns `names`. Other text is left for `as_table` to refuse, with its cell."""
    found = {name: read_categories(frame.column(name)) for name in named}
    of_numbers = []
    for column in _untyped(frame, [name for name in names if name not in found]):
        has_type, name = is_categorical(frame, column), column.name
        if holds_numbers(column):  # Only in pandas does that type say more than how it is stored.
            is_pandas = has_type and frame.library == "pandas"
            is_integer = is_pandas and column.values.cat.categories.dtype.kind in "iu"
            if is_integer and name not in targets:
                of_numbers.append(name)
        elif each := text_categories(column, has_type, name in static):
            found[name] = each
    if of_numbers and not found:  # Such a call is older than categories, and keeps its result.
        checks.warn(
            f"Column {of_numbers[0]!r} is categorical, but its values are numbers, so it is read "
            f"as a quantity. {IF_CATEGORY} Otherwise convert it with astype."
        )
        return {}
    return found | {name: read_categories(frame.column(name)) for name in of_numbers}


def read_categories(column: Column) -> CategoryColumn:
    """Values that read the same are one, such as 7, 7.0 and "7 ". A blank is missing."""
    try:
        codes, distinct = column.factorize()
    except TypeError:
        raise TypeError(
            f"Column {column.name!r} holds lists or values of mixed types, which are no "
            "categories. Convert it to text."
        ) from None
    values: dict[str, tuple[int, Category]] = {}
    places = np.zeros(len(distinct) + 1, np.int32)  # The code of a missing value, -1, is the last.
    for code, value in enumerate(map(_plain, distinct)):
        if value != "":
            places[code], _ = values.setdefault(str(value), (len(values) + 1, value))
    return CategoryColumn(tuple(value for _, value in values.values()), places[codes])


def text_categories(
    column: Column, has_type: bool = False, is_static: bool = False
) -> CategoryColumn | None:
    """Of a column that nobody named. None if it holds times, numbers as text, or other objects."""
    try:
        found = read_categories(column)
    except TypeError:
        return None
    counts = np.bincount(found.places, minlength=len(found.values) + 1)[1:]
    if holds_times(column) or not len(counts):
        return None
    if not has_type:
        is_text = isinstance(column.item(int(np.argmax(found.places > 0))), str)
        if not is_text or kind_of_text(np.array(found.values, object)) != "labels":
            return None
        _require_labels(column, found, counts, is_static)
    spellings: dict[str, Category] = {}
    for value in found.values:
        if (twin := spellings.setdefault(loosely(value), value)) != value:
            checks.warn(
                f"Column {column.name!r} has {twin!a} and {value!a}, which look alike but are two "
                "categories. Write them alike, or if they are two, name it in categorical=."
            )
            break
    return found


def _require_labels(
    column: Column, found: CategoryColumn, counts: np.ndarray, is_static: bool
) -> None:
    """By how often each value comes. A column of mostly 0 may have many marks and few numbers."""
    order = np.argsort(-counts, kind="stable")
    commonest = order[: np.searchsorted(counts[order].cumsum(), counts.sum() / 2) + 1]
    is_numeric = kind_of_text(np.array(found.values, object)[commonest]) == "amounts"
    if is_numeric and (misfit := first_misfit(column.numpy())):
        raise TypeError(
            f"Column {column.name!r} holds mostly numbers, but has the text {misfit[1]!r} at row "
            f"{misfit[0]}. If that marks a missing number, give it to the reader as `na_values` or "
            f"`null_values`. {IF_CATEGORY}"
        )
    cells = len(found.places) if is_static else counts.sum()  # One row of a series may have it.
    if cells >= _FEW_CELLS and len(counts) > _NEARLY_ALL * cells:
        row = int(np.argmax(found.places > 0))
        raise TypeError(
            f"Column {column.name!r} has text that seldom repeats, such as {column.item(row)!r} at "
            f"row {row}: {len(counts):,} values in {cells:,} cells. Leave it out with inputs=. "
            f"{IF_CATEGORY}"
        )


def loosely(value: Category) -> str:
    """The same for two spellings of one value. A spreadsheet turns "007" into 7."""
    if isinstance(value, float):  # float32 moves its last digits.
        return f"{value:.6g}"
    text = as_seen(str(value)).lower().removesuffix(".0")
    return text.lstrip("0") if text.isdigit() else text


def holds_numbers(column: Column) -> bool:
    try:
        as_table("series", column.values)
    except TypeError:
        return False
    return True


def holds_times(column: Column) -> bool:
    try:
        sample = column.take(spread_over(len(column.values), 16))
        return readings_of(sample)[0].type.kind != "number"
    except ValueError:
        return False


def _untyped(frame: Frame, names: Sequence[Hashable]) -> Iterable[Column]:
    if not names or (not frame.has_names and frame.data.dtype.kind not in "OUST"):
        return []
    if not frame.has_names:
        return map(frame.column, names)
    columns = Frame(frame.name, frame.select(names)).each_column()  # Quick in a wide frame.
    return (column for column in columns if not column.is_typed)


def is_categorical(frame: Frame, column: Column) -> bool:
    kind = getattr(column.values, "dtype", "")
    if frame.library == "pyarrow" and frame.has(column.name):  # Its `Column` has been decoded.
        kind = frame.data.schema.types[frame.columns.index(column.name)]
    return str(kind).startswith(_CATEGORICAL_TYPES)


def _plain(value: object) -> Category:
    """As a file can hold it. A missing value turns a column's integers into floats."""
    value = plain_value(value)
    if isinstance(value, float):
        if np.isnan(value):
            return ""
        return int(value) if value.is_integer() else value
    if isinstance(value, np.datetime64):  # Libraries differ in the unit.
        return str(np.datetime_as_string(value, unit="auto"))
    if isinstance(value, bytes):
        value = value.decode(errors="backslashreplace")
    return value if isinstance(value, int) else str(value).strip()
