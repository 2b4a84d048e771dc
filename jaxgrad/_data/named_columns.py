"""A frame that holds its own targets, and perhaps columns that are no inputs."""

from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from jaxgrad._base import checks
from jaxgrad._base.types import External
from jaxgrad._data.arrow import offers_arrow
from jaxgrad._data.columns import to_numpy
from jaxgrad._data.frames import Frame
from jaxgrad._data.roles import USUAL_INDICES, Signature, TargetName, is_name, is_numbers
from jaxgrad._data.text import kind_of_text


class SplitFrame(NamedTuple):
    x: External
    """A frame of the inputs, or a dict of columns for a model that takes them by name."""
    y: External
    target_name: TargetName | list[TargetName] | None
    hint: str


def is_frame(data: External) -> bool:
    if isinstance(data, np.ndarray):
        return data.dtype.names is not None
    kind = type(data)
    is_column = hasattr(kind, "dtype") or hasattr(kind, "type")
    return hasattr(kind, "columns") or (offers_arrow(data) and not is_column)


def are_names(y: object) -> bool:
    return isinstance(y, list | tuple) and bool(y) and all(isinstance(each, str) for each in y)


def split_frame(name: str, x: External, y: External, signature: Signature) -> SplitFrame | None:
    """None if `x` is no frame."""
    if not is_frame(x):
        return None
    is_list = are_names(y)
    is_named = is_list or is_name(y)
    frame = Frame(name, x)  # An Arrow stream can be read only once, so its data are passed on.
    if not frame.has_names:
        return None if is_named else SplitFrame(frame.data, y, None, "")

    targets, target_name = [], None
    if is_named:
        targets = list(y) if is_list else [y]
        if lacking := [each for each in targets if not frame.has(each)]:
            raise ValueError(
                f"y names {checks.listing(lacking, 3)}, but the columns of {name} are "
                f"{checks.listing(frame.columns)}."
            )
        target_name = targets if is_list else y
        y = frame.select(targets) if is_list else frame.column(y).values
    rest = [each for each in frame.columns if each not in targets]
    if _are_arguments(frame, rest, signature):
        columns = {str(each): _rows_of(frame, each) for each in rest}
        return SplitFrame(columns, y, target_name, "")

    if not is_named:
        rest = _as_in_training(frame, signature)
        if len(rest) == len(frame.columns):
            return SplitFrame(frame.data, y, None, "")
    labels = [each for each in rest if _is_label(frame, each)]
    if len(rest) > len(labels) + 1:  # A sole column of numbers is the input, whatever its name.
        labels += [each for each in rest if each not in labels and _is_id(frame, each, signature)]
    if not (inputs := [each for each in rest if each not in labels]):
        raise ValueError(f"Besides the target, {name} has no column of numbers.")
    hint = f" The inputs are the columns {checks.listing(inputs, 12)}."
    if labels:
        hint += f" Text, dates and ids were left out: {checks.listing(labels, 12)}."
    return SplitFrame(frame.select(inputs), y, target_name, hint)


def _are_arguments(frame: Frame, columns: list[Hashable], signature: Signature) -> bool:
    """A model of one input takes all the columns, even if one has its argument's name."""
    named = [each for each in columns if each in signature.names]
    if not signature.takes_keywords or not named:
        return False
    if signature.least > 1 or not signature.takes_array:
        return True
    first = frame.column(named[0]).values[:1]
    return len(frame) > 0 and np.ndim(_stacked(first)) > 1


def _rows_of(frame: Frame, column: Hashable) -> External:
    values = frame.column(column).values
    return _stacked(values) if is_numbers(values) else values


def _stacked(values: External) -> External:
    """A column of arrays, such as token ids, as one array."""
    array = to_numpy("x", values)
    if array.dtype == object and array.size and isinstance(array.flat[0], list | np.ndarray):
        return list(array)
    return array


def _as_in_training(frame: Frame, signature: Signature) -> list[Hashable]:
    """The columns that the model was trained on, if all others are its targets, text or ids."""
    seen = signature.columns or ()
    inputs = [each for each in frame.columns if str(each) in seen]
    if len(inputs) != len(seen) or not seen:
        return frame.columns
    targets = str(signature.target), *(signature.target_columns or ())
    others = (each for each in frame.columns if str(each) not in (*seen, *targets))
    are_extra = all(_is_label(frame, each) or _is_id(frame, each, signature) for each in others)
    return inputs if are_extra else frame.columns


def _is_id(frame: Frame, name: Hashable, signature: Signature) -> bool:
    """Named like one, with another integer in each row. One that repeats may be for an embedding.

    A few rows may differ by chance, so a model that was trained on a frame goes by that.
    """
    if str(name).lower() not in USUAL_INDICES:
        return False
    if signature.columns:
        return str(name) not in signature.columns
    values = frame.column(name).numpy()
    return values.dtype.kind in "iu" and len(np.unique(values)) == len(values)


def _is_label(frame: Frame, name: Hashable) -> bool:
    """Text or dates. Amounts that were read as text are meant as an input, and are refused."""
    values = frame.column(name).numpy()
    if values.dtype.kind not in "OUS":
        return values.dtype.kind == "M"
    present = (each for each in values.flat if each is not None and type(each).__name__ != "NAType")
    first = next((each for each in present if not isinstance(each, float)), None)
    return first is not None and not is_numbers(first) and kind_of_text(values) != "amounts"
