"""Warns of what a frame picks up on its way through pandas and files."""

from collections.abc import Hashable, Sequence

from jaxgrad._data import checks
from jaxgrad._data.tables import library_of
from jaxgrad._data.windows.frames import Frame
from jaxgrad._types import External

_SAVED_INDEX = ("Unnamed: 0", "")
"""What pandas and Polars call the index that `to_csv` writes by default."""


def warn_if_misaligned(option: str, values: External, series: External) -> None:
    """pandas would match rows by label, so its users may sort one table and not the other."""
    if not all(library_of(each) == "pandas" and hasattr(each, "iloc") for each in (values, series)):
        return
    own, other = values.index, series.index
    if len(own) != len(other) or own.nlevels != other.nlevels or own.equals(other):
        return
    if own.isin(other).all() and other.isin(own).all():
        checks.warn(
            f"{option} has the index of series in another order, but rows are matched by "
            f"position. Make it a column of the series and pass its name. If the positions do "
            f"match, pass {option}.to_numpy()."
        )


def warn_of_saved_index(frame: Frame, input_names: Sequence[Hashable]) -> None:
    if frame.has_names and input_names[0] in _SAVED_INDEX:
        checks.warn(
            f"The column {input_names[0]!r} looks like an index that was saved with the file, and "
            "the model would take it as an input. Drop it, or name the columns in inputs=."
        )
