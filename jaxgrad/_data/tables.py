"""Any array-like as a table of numbers, with errors that point at a row and column.

`as_table` gives a `Table`, which holds the caller's values as they came. A `TypedTable` reads some
of its rows in the form that a program takes, checks them, and warns of what the cast loses.
"""

import dataclasses
import math
import mmap
from collections.abc import Iterable, Mapping
from typing import ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxgrad._base import checks
from jaxgrad._base.machine import aligned_empty
from jaxgrad._base.types import Array, External, Shape
from jaxgrad._data.columns import library_of, to_numpy
from jaxgrad._data.fields import Field
from jaxgrad._data.frames import FOR_A_DICT, Frame
from jaxgrad._data.indices import spread_over
from jaxgrad._data.text import describe_text

_CURE = "or enable float64 in JAX and give the model float64 weights."
_SAVED_INDEX = ("Unnamed: 0", "", "__index_level_0__")
"""What readers call the index that `to_csv` and `to_parquet` write by default."""


@dataclasses.dataclass(frozen=True)
class Table:
    """The caller's data, not copied if it was already an array, and not yet checked for NaN."""

    name: str
    values: Array
    columns: tuple[str, ...] | None = None
    integer_columns: tuple[bool, ...] = ()
    """In a DataFrame of mixed types, which columns were integers before they became floats."""
    reported: set[str] = dataclasses.field(default_factory=set, compare=False)
    """The topics that have been warned of, since a table is read many times."""
    dataset: External = dataclasses.field(default=None, compare=False, repr=False, kw_only=True)
    """The Dataset that it is a part of, if any."""
    is_lazy: ClassVar[bool] = False
    """Whether reading a row runs the user's code, so that it is checked at every read."""
    is_checked: ClassVar[bool] = False
    """Whether what its rows are made from has been checked, so that they need not be."""

    def __len__(self) -> int:
        return len(self.values)

    @property
    def is_integer(self) -> bool:
        return self.values.dtype.kind in "iub"

    @property
    def field(self) -> Field:
        """A row as it was given."""
        return Field(self.values.shape[1:], np.dtype(self.values.dtype))

    @property
    def row_size(self) -> int:
        return math.prod(self.values.shape[1:])

    @property
    def is_streamed(self) -> bool:
        """Whether it may be larger than memory, so that it is only ever read in parts."""
        # A view of a memmap may be a plain array, so its chain of bases is followed.
        owner: object = self.values
        while isinstance(owner, np.ndarray):
            owner = owner.base
        return isinstance(owner, mmap.mmap)

    def take(self, positions: np.ndarray | slice) -> np.ndarray:
        """Some rows. For a slice they are a view, which the caller must not change."""
        values = np.asarray(self.values)
        if isinstance(positions, slice):
            return values[positions]
        if values.flags.c_contiguous and values.flags.aligned:
            # In its default mode `take` would fill a buffer of its own first.
            rows = aligned_empty((*positions.shape, *values.shape[1:]), values.dtype)
            return values.take(positions, axis=0, out=rows, mode="wrap")
        return values[positions]  # Slower, but `take` would first copy the whole array.

    def refuse(self, positions: np.ndarray | slice, bad: np.ndarray, expected: str) -> None:
        """Raises for the first true entry of `bad`, a mask over the rows at `positions`."""
        if bad.any():
            raise ValueError(f"{self.describe_first(positions, bad)}. {expected}")

    def describe_first(self, positions: np.ndarray | slice, mask: np.ndarray) -> str:
        """The value at the first true entry of `mask`, and where it is."""
        first, *column = (int(i) for i in np.unravel_index(mask.argmax(), mask.shape))
        row = positions.start + first if isinstance(positions, slice) else int(positions[first])
        place = f"row {row}"
        if len(column) == 1:
            place += f", column {self.column_name(column[0])}"
        elif column:
            place += f", position {tuple(column)}"
        value = str(self.take(np.array([row]))[(0, *column)])
        value = value.replace("nan", "NaN").replace("inf", "infinity")
        return f"{self.name} has {value} at {place}"

    def column_name(self, number: int) -> str:
        return repr(self.columns[number] if self.columns else number)

    def warn_once(self, topic: str, message: str | None) -> None:
        if message is not None and topic not in self.reported:
            self.reported.add(topic)
            checks.warn(message)


class VirtualTable(Table):
    """Its `take` makes the rows, and `values` is only a `placeholder`."""

    @property
    def is_streamed(self) -> bool:
        return True


def placeholder(rows: int, row_shape: Shape, dtype: np.dtype) -> np.ndarray:
    """One zero, broadcast, has the shape and dtype of a whole table and takes no memory."""
    return np.broadcast_to(np.zeros((), dtype), (rows, *row_shape))


class TypedTable(NamedTuple):
    """A table, and the form in which its rows are read."""

    table: Table
    field: Field

    @property
    def row_bytes(self) -> int:
        return math.prod(self.field.shape) * self.field.dtype.itemsize

    def read(self, positions: np.ndarray | slice, *, check: bool = True) -> np.ndarray:
        """Some rows, on the host. The result may be a view of the caller's data."""
        raw = self.table.take(positions)
        # What the cast spoils is reported by `_check`, with its row.
        with np.errstate(over="ignore", invalid="ignore"):
            values = raw.astype(self.field.dtype, copy=False)
        if check and len(raw) and not self.table.is_checked:
            self._check(positions, raw, values)
        return values.reshape(len(raw), *self.field.shape)

    def _check(self, positions: np.ndarray | slice, raw: np.ndarray, values: np.ndarray) -> None:
        table, dtype, constraint = self.table, self.field.dtype, self.field.constraint
        if raw.dtype.kind == "f":
            # A cast to integers hides a NaN, and one to narrower floats can make an infinity.
            is_finite = np.isfinite(raw if dtype.kind in "iu" else values)
            if self.field.allows_nan:
                is_finite |= np.isnan(raw)
            if not is_finite.all():
                advice = "Fill it in, or leave the row out with subset=."
                if table.name.split()[-1] == "y" and np.isnan(raw[~is_finite][0]):
                    advice += ' To pass over unknown targets, wrap the loss, as in Masked("mse").'
                table.refuse(positions, ~is_finite, f"Values must be finite in {dtype}. {advice}")
        if constraint is not None:
            table.refuse(positions, constraint.violations(raw), constraint.message)
        if dtype.kind in "iu" and not np.can_cast(raw.dtype, dtype):
            table.refuse(positions, values != raw, f"Values must be whole and fit in {dtype}.")
        if dtype.kind == "f":
            table.warn_once("cast", rounded_integer(table, positions, raw, self.field))


def as_table(name: str, data: External) -> Table:
    """`name` is what errors call the data. An array of numbers is not copied."""
    frame = Frame(name, data)
    if frame.has_names:
        table = _from_frame(frame)
        if saved := [label for label in _SAVED_INDEX if label in frame.columns]:
            checks.warn(
                f"Column {saved[0]!r} of {name} looks like an index that was saved with the file, "
                "but is read as data. Drop it, or if it is data, rename it."
            )
        return table
    values = _numeric(name, to_numpy(name, frame.data))
    if values.ndim == 0:
        raise TypeError(f"{name} must have a row for each example, but got the scalar {data!r}.")
    return Table(name, values)


def _from_frame(frame: Frame) -> Table:
    name, labels = frame.name, tuple(str(label) for label in frame.columns)
    dtypes = set(frame.data.dtypes) if frame.library == "pandas" else set()
    if len(dtypes) == 1 and isinstance(only := dtypes.pop(), np.dtype) and only.kind in "iufb":
        return Table(name, frame.data.to_numpy(), labels)
    # Column by column, since a library may make Python objects of a frame of mixed types, and so
    # that an error can name the column.
    columns = [_numeric(name, column.numpy(), column.name) for column in frame.each_column()]
    if len({column.shape for column in columns}) > 1:
        widest = max(range(len(columns)), key=lambda i: columns[i].shape)
        raise TypeError(
            f"Column {labels[widest]!r} of {name} has shape {columns[widest].shape}, unlike the "
            "rest. Give each of its values a column, or pass it as an input of its own."
        )
    values = np.stack(columns, axis=1) if columns else np.empty((len(frame), 0))
    return Table(name, values, labels, tuple(column.dtype.kind in "iu" for column in columns))


def _numeric(name: str, values: np.ndarray, column: object = None) -> np.ndarray:
    """The values as numbers that NumPy can compute with, or an error that says how to get some."""
    kind = values.dtype.kind
    if kind in "iufb":
        return values
    if jnp.issubdtype(values.dtype, jnp.floating):  # bfloat16 and its kin.
        return values.astype(np.float32)
    subject = name if column is None else f"Column {column!r} of {name}"
    source = name if column is None else f"{name}[{column!r}]"
    if kind in "mM":
        raise TypeError(
            f"{subject} holds dates or durations, not numbers. Drop it, or convert it to a "
            "number such as the hours since the first row."
        )
    if kind in "OUST":
        text = next((item for item in values.flat if isinstance(item, str | bytes)), None)
        if text is not None:
            raise TypeError(describe_text(subject, source, values, str(text)))
        try:
            # NumPy casts None to NaN, but not pandas' NA.
            items = [np.nan if type(item).__name__ == "NAType" else item for item in values.flat]
            numbers = np.array(items).reshape(values.shape)
            return _numeric(name, numbers.astype(float) if numbers.dtype == object else numbers)
        except (TypeError, ValueError):
            pass
    found = type(values.flat[0]).__name__ if values.size else values.dtype
    cure = f" Join its rows with np.stack({source}.to_numpy())." if found == "ndarray" else ""
    if found in ("ndarray", "list", "Tensor"):
        cure += f" For rows of different lengths, pass jg.Padded({name})."
    elif values.size and isinstance(values.flat[0], Mapping):
        cure = f" {FOR_A_DICT}"
    elif values.ndim == 0 and isinstance(values.item(), Iterable):
        cure = (
            " If that wraps a DataLoader, as tqdm does, pass the loader itself. For other batches, "
            "pass DataLoader(an_iterable_dataset, batch_size=None)."
        )
    raise TypeError(f"{subject} must be an array of real numbers, but holds {found}.{cure}")


def warn_if_misaligned(name: str, data: External, other_name: str, other: External) -> None:
    """pandas would match rows by label, so its users may sort one table and not the other."""
    if not all(library_of(each) == "pandas" and hasattr(each, "iloc") for each in (data, other)):
        return
    ours, theirs = data.index, other.index
    if len(ours) != len(theirs) or ours.nlevels != theirs.nlevels or ours.equals(theirs):
        return
    if ours.isin(theirs).all() and theirs.isin(ours).all():
        checks.warn(
            f"{name} has the index of {other_name} in another order, but rows are matched by "
            f"position. Pass {name}.loc[{other_name}.index], or if the positions do match, "
            f"{name}.to_numpy()."
        )


def rounded_integer(
    table: Table, positions: np.ndarray | slice, raw: np.ndarray, field: Field
) -> str | None:
    """Names the first whole number among `raw`, the rows at `positions`, that the cast changes.

    Floats count as whole numbers in a DataFrame's integer columns, and where they serve as ids.
    """
    if raw.dtype.itemsize < 4 or raw.dtype == field.dtype or raw.size == 0:
        return None
    is_integer = table.is_integer or field.holds_ids or table.integer_columns
    if not np.any(is_integer):
        return None
    # Up to this size every whole number is exact, so most data need no closer look.
    limit = 2 ** (np.finfo(field.dtype).nmant + 1)
    if -limit <= np.fmin.reduce(raw, None) <= np.fmax.reduce(raw, None) <= limit:
        return None
    with np.errstate(over="ignore", invalid="ignore"):
        rounded = raw.astype(field.dtype)
        is_lost = (rounded.astype(raw.dtype) != raw) & (raw % 1 == 0) & np.asarray(is_integer)
    if not is_lost.any():
        return None
    return (
        f"{table.describe_first(positions, is_lost)}, which the cast to {field.dtype} rounds to "
        f"{rounded.flat[is_lost.argmax()]:.0f}. Give ids to the model as integers, with nothing "
        f"else in x, or number them from 0. From other values subtract an offset, {_CURE}"
    )


def flattened_column(table: Table, positions: np.ndarray, dtype: np.dtype) -> str | None:
    """Names a column whose variation over the rows at `positions` the cast hides."""
    if not _can_lose(table, dtype) or len(positions) < 2:
        return None
    exact = _exact(table, positions)
    with np.errstate(all="ignore"):
        spread = np.fmax.reduce(exact) - np.fmin.reduce(exact)
        error = np.fmax.reduce(np.abs(_as_computed(exact, dtype) - exact))
        # A column that varies only by float64's own rounding is a constant one.
        varies = spread > 1e-14 * np.fmax.reduce(np.abs(exact))
        is_lost = (error > 0.01 * spread) & varies & np.isfinite(error)
    if not is_lost.any():
        return None
    column = int(is_lost.argmax())
    return (
        f"Column {table.column_name(column)} of {table.name} varies by {spread[column]:.3g}, and "
        f"the cast to {dtype} rounds it by {error[column]:.3g}. Subtract its offset (for "
        f"timestamps, the first one) or rescale it, {_CURE}"
    )


def merged_neighbours(table: Table, dtype: np.dtype) -> str | None:
    """Names a column of a series in which the cast makes most neighbouring rows equal."""
    if not _can_lose(table, dtype) or len(table) < 2:
        return None
    positions = spread_over(len(table) - 1)
    first, second = _exact(table, positions), _exact(table, positions + 1)
    with np.errstate(all="ignore"):
        differs = np.abs(second - first) > 1e-13 * np.abs(first)  # By more than float64's rounding.
        merges = differs & (_as_computed(first, dtype) == _as_computed(second, dtype))
    is_lost = 2 * merges.sum(axis=0) > differs.sum(axis=0)
    if not is_lost.any():
        return None
    return (
        f"Column {table.column_name(int(is_lost.argmax()))} of {table.name} changes so little "
        f"from row to row that the cast to {dtype} makes neighbours equal. Subtract its offset "
        f"(for timestamps, the first one), {_CURE}"
    )


def _can_lose(table: Table, dtype: np.dtype) -> bool:
    return dtype.itemsize < 8 and table.values.dtype.itemsize >= 4 and table.values.dtype != dtype


def _exact(table: Table, positions: np.ndarray) -> np.ndarray:
    return table.take(positions).reshape(len(positions), -1).astype(np.float64)


def _as_computed(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """XLA takes the numbers below the normal range for zero."""
    return np.where(np.abs(values) < np.finfo(dtype).tiny, 0, values).astype(dtype)
