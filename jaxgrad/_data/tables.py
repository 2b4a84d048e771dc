"""Any array-like as a NumPy array of numbers, with errors that point at a row and column."""

import dataclasses
import math
import mmap
from collections.abc import Mapping

import jax.numpy as jnp
import numpy as np

from jaxgrad._base import checks
from jaxgrad._base.types import Array, External
from jaxgrad._data.fields import Field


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
    def is_lazy(self) -> bool:
        """Whether reading a row runs the user's code, so that it is checked at every read."""
        return False

    @property
    def row_size(self) -> int:
        return math.prod(self.values.shape[1:])

    @property
    def is_streamed(self) -> bool:
        """Whether it may be larger than memory, so that it is only ever read in parts."""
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
            return values.take(positions, axis=0)
        return values[positions]  # Slower, but `take` would first copy the whole array.

    def refuse(self, positions: np.ndarray | slice, bad: np.ndarray, expected: str) -> None:
        """Raises for the first true entry of `bad`, a mask over the rows at `positions`."""
        if not bad.any():
            return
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
        return (
            f"{self.name} has {value.replace('nan', 'NaN').replace('inf', 'infinity')} at {place}"
        )

    def column_name(self, number: int) -> str:
        return repr(self.columns[number] if self.columns else number)

    def warn_once(self, topic: str, message: str | None) -> None:
        if message is not None and topic not in self.reported:
            self.reported.add(topic)
            checks.warn(message)


def as_table(name: str, data: External) -> Table:
    library = library_of(data)
    columns = None
    integer_columns: tuple[bool, ...] = ()
    require_loaded(name, data)
    if library in ("pandas", "polars") and hasattr(data, "columns"):
        columns = tuple(str(column) for column in data.columns)
        values, integer_columns = _from_frame(name, data)
    else:
        values = _numeric(name, to_numpy(name, data))
    if values.ndim == 0:
        raise TypeError(f"{name} must have a row for each example, but got the scalar {data!r}.")
    return Table(name, values, columns, integer_columns)


def require_loaded(name: str, data: External) -> None:
    kind = type(data).__name__
    if library_of(data) == "polars" and kind == "LazyFrame":
        raise TypeError(f"{name} is a LazyFrame. Pass {name}.collect().")
    require_no_loader(name, data)
    if library_of(data) == "torch" and not hasattr(data, "detach"):
        raise TypeError(f"{name} must be an array or a tensor here, but is a {kind}.")
    if isinstance(data, Mapping):
        raise TypeError(f"{name} must be one array here, but is a {kind}.")


def require_no_loader(name: str, data: External) -> None:
    if library_of(data) == "torch" and hasattr(data, "batch_sampler"):
        raise TypeError(
            f"{name} is a {type(data).__name__}. Pass loader.dataset: batches are made for you."
        )


def library_of(data: External) -> str | None:
    """Which library an object is from, told without importing any."""
    roots = (cls.__module__.partition(".")[0] for cls in type(data).__mro__)
    return next((root for root in roots if root in ("pandas", "polars", "torch")), None)


def to_numpy(name: str, data: External) -> np.ndarray:
    """An array of any dtype. Missing numbers become NaN."""
    library = library_of(data)
    if library == "torch" and hasattr(data, "detach"):
        data = data.detach().cpu()
        return (data.float() if str(data.dtype) == "torch.bfloat16" else data).numpy(force=True)
    if library == "pandas" and type(getattr(data, "dtype", None)).__name__ == "SparseDtype":
        return np.asarray(data)
    if library == "pandas" and data.ndim == 1 and data.dtype.kind in "iufb":
        plain = getattr(data.dtype, "numpy_dtype", data.dtype)
        missing = plain is not data.dtype and data.isna().any()
        return data.to_numpy(np.float64, na_value=np.nan) if missing else data.to_numpy(plain)
    if hasattr(data, "toarray"):
        raise TypeError(f"{name} is a sparse matrix. Pass {name}.toarray().")
    if isinstance(data, np.ma.MaskedArray) and np.ma.is_masked(data):
        return np.ma.filled(data.astype(np.float64), np.nan)
    if isinstance(data, list | tuple) and data and library_of(data[0]) == "torch":
        data = [to_numpy(name, row) for row in data]
    try:
        return np.asarray(data)
    except ValueError as error:
        raise ValueError(f"The rows of {name} must all have one shape: {error}") from error


def _from_frame(name: str, frame: External) -> tuple[np.ndarray, tuple[bool, ...]]:
    """The values, and which columns were integers."""
    dtypes = set(frame.dtypes)
    if len(dtypes) == 1 and isinstance(only := dtypes.pop(), np.dtype) and only.kind in "iufb":
        return frame.to_numpy(), ()
    series = frame.items() if hasattr(frame, "items") else frame.to_dict().items()
    columns = [_numeric(name, to_numpy(name, values), label) for label, values in series]
    values = np.stack(columns, axis=1) if columns else np.empty((len(frame), 0))
    return values, tuple(column.dtype.kind in "iu" for column in columns)


def _numeric(name: str, values: np.ndarray, column: object = None) -> np.ndarray:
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
            raise TypeError(
                f"{subject} holds text, such as {str(text)!r}. Encode labels with `classes, codes "
                f"= np.unique({source}, return_inverse=True)`, and features with "
                "`pandas.get_dummies` or Polars' `to_dummies`. If it marks a missing number, "
                "give it to the reader as `na_values` or `null_values`."
            )
        try:
            items = [np.nan if type(item).__name__ == "NAType" else item for item in values.flat]
            numbers = np.array(items).reshape(values.shape)
            return _numeric(name, numbers.astype(float) if numbers.dtype == object else numbers)
        except (TypeError, ValueError):
            pass
    found = type(values.flat[0]).__name__ if values.size else values.dtype
    raise TypeError(f"{subject} must be an array of real numbers, but holds {found}.")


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
