"""Arrow data as a pyarrow `Table` or `ChunkedArray`, in types that NumPy can be trusted with.

`np.asarray` of an Arrow column is no way in: it gives a null in a dictionary some other row's
value, and drops the time zone.
"""

import datetime
import importlib
import importlib.util
import sys
import zoneinfo

import numpy as np

from jaxgrad._base.types import External


def offers_arrow(data: External) -> bool:
    return hasattr(data, "__arrow_c_stream__") or hasattr(data, "__arrow_c_array__")


def is_arrow(data: External) -> bool:
    """Whether to read it as Arrow. Without pyarrow, its own way into NumPy will have to do."""
    return offers_arrow(data) and (not hasattr(data, "__array__") or _has_pyarrow())


def _has_pyarrow() -> bool:
    return importlib.util.find_spec("pyarrow") is not None


def read_arrow(name: str, data: External) -> External:
    """A `Table` if its values have named fields, and otherwise a `ChunkedArray`."""
    if not _has_pyarrow():
        raise ImportError(f"{name} is Arrow data, which needs pyarrow: `pip install pyarrow`.")
    pyarrow = importlib.import_module("pyarrow")
    if isinstance(data, pyarrow.Table):
        return data
    if isinstance(data, pyarrow.ChunkedArray):
        values = data
    elif hasattr(data, "__arrow_c_stream__"):
        values = pyarrow.chunked_array(data)
    else:
        values = pyarrow.chunked_array([pyarrow.array(data)])
    if not len(values) and not hasattr(data, "__len__"):
        raise ValueError(
            f"{name} is an Arrow stream with no rows left. A stream may be readable only once, so "
            f"keep its rows first, as with pyarrow.table({name})."
        )
    if not pyarrow.types.is_struct(values.type):
        return values
    return pyarrow.Table.from_arrays(values.flatten(), [field.name for field in values.type])


def decoded(values: External) -> External:
    """A `ChunkedArray` with a plain value or a null in each row."""
    pyarrow, kind = sys.modules["pyarrow"], values.type
    if pyarrow.types.is_dictionary(kind):
        # Each chunk has a dictionary of its own, which may be encoded in its turn.
        plain = decoded(pyarrow.chunked_array([], kind.value_type)).type
        chunks = []
        for chunk in values.chunks:
            dictionary = decoded(pyarrow.chunked_array([chunk.dictionary]))
            chunks += dictionary.take(chunk.indices).chunks
        return pyarrow.chunked_array(chunks, plain)
    if pyarrow.types.is_run_end_encoded(kind):
        return decoded(importlib.import_module("pyarrow.compute").run_end_decode(values))
    if isinstance(kind, pyarrow.BaseExtensionType):
        # As pyarrow reads it where the type is not registered. A period of pandas is a count.
        stored = [chunk.storage for chunk in values.chunks]
        return decoded(pyarrow.chunked_array(stored, kind.storage_type))
    if str(kind) in ("string_view", "binary_view"):  # pyarrow cannot take rows of these.
        return values.cast("large_" + str(kind).removesuffix("_view"))
    return values


def arrow_to_numpy(data: External) -> np.ndarray:
    """Of what `read_arrow` gives. A null is NaN, NaT or None, and times with a zone are in UTC."""
    if hasattr(data, "column_names"):
        return np.stack([arrow_to_numpy(column) for column in data.columns], axis=1)
    return decoded(data).to_numpy()


def arrow_zone(kind: External) -> datetime.tzinfo | None:
    zone = getattr(kind, "tz", None)
    if zone and zone[0] in "+-":
        return datetime.datetime.strptime(zone, "%z").tzinfo
    return zoneinfo.ZoneInfo(zone) if zone else None


def factorize_arrow(values: External) -> tuple[np.ndarray, np.ndarray]:
    """`Column.factorize` of a decoded column. Integers stay exact, even beside a null."""
    compute = importlib.import_module("pyarrow.compute")
    # To Arrow a NaN is a value like any other.
    distinct = values.unique()
    distinct = distinct.filter(compute.invert(distinct.is_null(nan_is_null=True)))
    codes = compute.index_in(values, value_set=distinct).fill_null(-1)
    return codes.to_numpy(), distinct.to_numpy(zero_copy_only=False)
