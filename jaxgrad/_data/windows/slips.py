"""Warns of what a frame picks up on its way through pandas and files."""

from collections.abc import Hashable, Sequence

from jaxgrad._data import checks
from jaxgrad._data.windows.frames import Frame

_SAVED_INDEX = ("Unnamed: 0", "")
"""What pandas and Polars call the index that `to_csv` writes by default."""


def warn_of_saved_index(frame: Frame, input_names: Sequence[Hashable]) -> None:
    if frame.has_names and input_names[0] in _SAVED_INDEX:
        checks.warn(
            f"The column {input_names[0]!r} looks like an index that was saved with the file, and "
            "the model would take it as an input. Drop it, or name the columns in inputs=."
        )
