"""An array or a column of any library as NumPy, with its nulls, its zone and its categories.

pandas, Polars and torch are never imported here. Whoever holds one of their objects has done that.
"""

import datetime
import sys
import zoneinfo
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from jaxgrad._base.types import External
from jaxgrad._data.arrow import (
    arrow_to_numpy,
    arrow_zone,
    decoded,
    factorize_arrow,
    is_arrow,
    read_arrow,
)

_LIBRARIES = ("pandas", "polars", "pyarrow", "torch")


def library_of(data: External) -> str | None:
    """Which library an object is from, told without importing any."""
    # The base classes count too, since a user's Dataset or module is defined in their own file.
    for cls in type(data).__mro__:
        if (root := cls.__module__.partition(".")[0]) in _LIBRARIES:
            return root
    return None


def to_numpy(name: str, data: External) -> np.ndarray:
    """An array of any dtype. A missing number is NaN, and times with a zone are in UTC."""
    if type(data) is np.ndarray:
        return data
    library = library_of(data)
    if library == "torch" and hasattr(data, "detach"):
        data = data.detach().cpu()
        if str(data.dtype) == "torch.bfloat16":  # NumPy has no such type of its own.
            data = data.float()
        return data.numpy(force=True)
    if library == "pandas" and getattr(data, "ndim", 0) == 1:
        return _from_pandas(data)
    if library not in ("pandas", "polars") and is_arrow(data):
        return arrow_to_numpy(read_arrow(name, data))
    if hasattr(data, "toarray"):
        raise TypeError(f"{name} is a sparse matrix. Pass {name}.toarray().")
    # `np.asarray` would drop the mask, and give whatever lies under it.
    if isinstance(data, np.ma.MaskedArray) and not data.dtype.names and np.ma.is_masked(data):
        return _from_masked(data)
    if isinstance(data, list | tuple) and data and _needs_reading(data[0]):
        data = [to_numpy(name, row) for row in data]
    try:
        return np.asarray(data)
    except ValueError as error:
        raise ValueError(
            f"The rows of {name} must all have one shape: {error} For rows of different lengths, "
            "wrap the list, or the whole dict, in jg.Padded."
        ) from error


def _needs_reading(row: External) -> bool:
    """NumPy cannot read a tensor that needs gradients or is on a GPU, and would misread a null."""
    return library_of(row) in ("torch", "pyarrow") or isinstance(row, np.ma.MaskedArray)


def _from_pandas(values: External) -> np.ndarray:
    dtype = values.dtype
    if _is_arrow_backed(values):
        return arrow_to_numpy(_arrow_of(values))
    if type(dtype).__name__ == "PeriodDtype":
        return np.asarray(_bare(values).to_timestamp())
    if getattr(dtype, "tz", None):
        return values.to_numpy(dtype.base)
    if type(dtype).__name__ == "SparseDtype" or dtype.kind not in "iufb":
        return np.asarray(values)
    plain = getattr(dtype, "numpy_dtype", dtype)
    is_nullable = plain is not dtype
    if is_nullable and values.isna().any():
        return values.to_numpy(np.float64, na_value=np.nan)
    return values.to_numpy(plain)


def _is_arrow_backed(values: External) -> bool:
    return hasattr(values.dtype, "pyarrow_dtype")


def _arrow_of(values: External) -> External:
    return _bare(values).__arrow_array__()


def _bare(values: External) -> External:
    """The extension array in a Series or an Index."""
    return getattr(values, "array", values)


def _from_masked(values: np.ma.MaskedArray) -> np.ndarray:
    if values.dtype.kind in "mM":
        return np.where(values.mask, np.array("NaT", values.dtype), values.data)
    if values.dtype.kind in "OUST":
        return np.where(values.mask, np.array(None), values.data.astype(object))
    return np.ma.filled(values.astype(np.float64), np.nan)


class Column(NamedTuple):
    """One column: a Series of pandas or Polars, a decoded Arrow array, or a NumPy array."""

    name: Hashable
    values: External

    @classmethod
    def of(cls, name: Hashable, values: External) -> "Column":
        library, subject = library_of(values), f"Column {name!r}"
        if library == "pandas":
            pandas = sys.modules["pandas"]
            if _is_arrow_backed(values):
                values = pandas.arrays.ArrowExtensionArray(decoded(_arrow_of(values)))
            return cls(name, values if hasattr(values, "iloc") else pandas.Series(values))
        if library == "polars":
            return cls(name, values)
        if is_arrow(values):
            # A column of records stays one column, where `read_arrow` would give a table.
            values = values if hasattr(values, "chunks") else read_arrow(subject, values)
            return cls(name, decoded(values))
        return cls(name, to_numpy(subject, values))

    def numpy(self) -> np.ndarray:
        return to_numpy(f"Column {self.name!r}", self.values)

    @property
    def is_typed(self) -> bool:
        """Whether its type is one of numbers or times, and not of text, objects or categories."""
        values, library = self.values, library_of(self.values)
        if library == "polars":
            return values.dtype.is_numeric() or values.dtype.is_temporal()
        if library == "pyarrow":
            return sys.modules["pyarrow"].types.is_primitive(values.type)
        return values.dtype.kind in "iufMm" or type(values.dtype).__name__ == "PeriodDtype"

    @property
    def zone(self) -> datetime.tzinfo | None:
        """The time zone that its type names."""
        values, library = self.values, library_of(self.values)
        if library == "pyarrow":
            return arrow_zone(values.type)
        if _is_arrow_backed(values):
            return arrow_zone(values.dtype.pyarrow_dtype)
        if library == "polars" and getattr(values.dtype, "time_zone", None):
            return zoneinfo.ZoneInfo(values.dtype.time_zone)
        return plain_zone(getattr(values.dtype, "tz", None))

    def take(self, rows: np.ndarray) -> "Column":
        library = library_of(self.values)
        if library == "pandas":
            return Column(self.name, self.values.iloc[rows].reset_index(drop=True))
        taken = self.values.take(rows) if library == "pyarrow" else self.values[rows]
        return Column(self.name, taken)

    def item(self, row: int) -> object:
        """One value, as a plain Python object where there is one."""
        is_pandas = library_of(self.values) == "pandas"
        return plain_value(self.values.iloc[row] if is_pandas else self.values[int(row)])

    def factorize(self) -> tuple[np.ndarray, np.ndarray]:
        """Each row's place among the distinct values, or -1 if it has none, and those values.

        They come in order of first appearance. Values that cannot be compared are a `TypeError`.
        """
        values, library = self.values, library_of(self.values)
        if library == "pyarrow" or _is_arrow_backed(values):
            values = values if library == "pyarrow" else _arrow_of(values)
            if values.type.num_fields:
                raise TypeError(f"Column {self.name!r} holds {values.type}.")
            return factorize_arrow(values)
        if library == "pandas":
            codes, distinct = values.factorize()
            return codes, np.asarray(distinct)
        if library == "polars" and values.dtype.is_nested():
            raise TypeError(f"Column {self.name!r} holds {values.dtype}.")
        if library == "polars" and str(values.dtype) != "Object":
            return _factorize_polars(values)
        return _factorize_array(self.numpy())


def plain_value(value: External) -> object:
    """A scalar of NumPy or Arrow as Python's own. NumPy's times stay, since they may be finer."""
    if isinstance(value, np.number | np.str_ | np.bool_) and not isinstance(value, np.timedelta64):
        return value.item()
    return value.as_py() if library_of(value) == "pyarrow" else value


def plain_zone(zone: External) -> datetime.tzinfo | None:
    """The zones of pytz, which pandas 2 uses, give wrong offsets through `replace`."""
    return zoneinfo.ZoneInfo(zone.zone) if getattr(zone, "zone", None) else zone


def _factorize_polars(values: External) -> tuple[np.ndarray, np.ndarray]:
    """Polars has no `factorize`, and its own hashing is far faster than sorting text in NumPy."""
    polars = sys.modules["polars"]
    if values.dtype in (polars.Categorical, polars.Enum):
        values = values.cast(polars.String)
    elif values.dtype.is_float():
        # To Polars a NaN is a value like any other.
        values = values.fill_nan(None)
    distinct = values.drop_nulls().unique(maintain_order=True)
    if len(distinct) == 0:
        return np.full(len(values), -1), np.empty(0, object)
    places = polars.Series(np.arange(len(distinct), dtype=np.int32))
    codes = values.replace_strict(distinct, places, default=-1, return_dtype=polars.Int32)
    return codes.to_numpy(), distinct.to_numpy()


def _factorize_array(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    is_there = values == values  # False for NaN and NaT.
    if values.dtype == object:
        is_there &= np.not_equal(values, np.array(None))
    present = values[is_there]
    _, first, by_value = np.unique(present, return_index=True, return_inverse=True)
    codes = np.full(len(values), -1)
    # `np.unique` numbers by value. The rank of each first place numbers by appearance.
    codes[is_there] = np.argsort(np.argsort(first))[by_value]
    return codes, present[np.sort(first)]
