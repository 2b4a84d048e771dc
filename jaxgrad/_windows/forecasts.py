"""Forecasts as a long table, with their ids, times and true values."""

import importlib.util
from collections.abc import Hashable, Sequence
from types import ModuleType
from typing import Protocol

import numpy as np

from jaxgrad._base import checks
from jaxgrad._base.types import ArrayData, External, Shape
from jaxgrad._data.columns import library_of, to_numpy
from jaxgrad._data.questions import Category, codes_differ, same_levels
from jaxgrad._windows.calendar import TimeType
from jaxgrad._windows.codes import categories_of
from jaxgrad._windows.layout import Labels
from jaxgrad._windows.lazy import on_host
from jaxgrad._windows.stored import StoredWindows


class HasLevels(Protocol):
    """The `Quantiles` loss."""

    @property
    def levels(self) -> Sequence[float]: ...


def long_table(
    windows: StoredWindows,
    labels: Labels,
    predictions: ArrayData,
    quantiles: Sequence[float] | HasLevels | None,
) -> External:
    """A row for each window and step, with its ids, times, true values and predictions."""
    geometry, layout = windows.source.geometry, windows.layout
    offsets, last_input = np.array(geometry.target_offsets), geometry.input_offsets[-1]
    shape = windows.source.target_shape
    values = to_numpy("predictions", predictions)
    levels = _levels_of(values.shape[1:], shape, quantiles, labels.usage.levels)
    _check_shape(values.shape, len(windows.starts), shape, levels)
    if hash(values[:1].tobytes()) in labels.usage.logs:
        checks.warn(
            "These predictions are the logs of means, as a Poisson loss takes them. For a table "
            "of the means, pass np.exp(predictions)."
        )
    suffixes = ["predicted"] if levels is None else [f"q{level:.10g}" for level in levels]
    values = values.reshape(-1, len(labels.target_names), len(suffixes))

    library = frame_library(labels)
    firsts = windows.starts[:]
    series = np.repeat(layout.series_of(firsts), len(offsets))
    starts = np.repeat(firsts, len(offsets))
    rows = starts + np.tile(offsets, len(windows.starts))

    def times_at(stored: np.ndarray) -> External:
        places = stored - layout.firsts[series]
        if labels.timeline is None:
            return places
        return _as_times(library, labels.timeline.moments(series, places), labels.timeline.times)

    columns: list[tuple[Hashable, External]] = []
    for column in labels.ids:
        ids = column.take(series).values
        columns.append((column.name, ids if _is_of(library, ids) else to_numpy("groups", ids)))
    columns += [
        ("cutoff", times_at(starts + last_input)),
        (labels.time_name, times_at(rows)),
        ("step", rows - starts - last_input),
    ]
    truth = true_values(windows, series, rows)
    if (label := windows.source.label) is not None:
        truth = _decoded(np.nan_to_num(truth), labels.values[label])
        if values.dtype.kind in "iu":
            values = _decoded(values, _classes(windows, labels, label))
    for i, target in enumerate(labels.target_names):
        columns.append((target, truth[:, i]))
        columns += [(f"{target}_{suffix}", values[:, i, j]) for j, suffix in enumerate(suffixes)]
    return as_frame(library, columns)


def note_logs(labels: Labels, predictions: np.ndarray) -> None:
    """An array does not show whether `np.exp` has been applied to it since."""
    labels.usage.logs.add(hash(predictions[:1].tobytes()))


def _levels_of(
    row: Shape, target: Shape, quantiles: External, known: set[tuple[float, ...]]
) -> list[float] | None:
    """`known` are those of the models that have been given the windows."""
    fitting = sorted(levels for levels in known if row[-1:] == (len(levels),))
    if quantiles is None:
        has_levels = len(fitting) == 1 and checks.squeezed(row) != checks.squeezed(target)
        return list(fitting[0]) if has_levels else None
    levels = _levels(quantiles)
    if fitting and not any(same_levels(tuple(levels), each) for each in fitting):
        checks.warn(
            f"The columns are named for the levels {levels}, but the model that predicted these "
            f"windows was trained on {list(fitting[0])}. Pass those, or leave quantiles out."
        )
    return levels


def _classes(windows: StoredWindows, labels: Labels, label: str) -> tuple[Category, ...]:
    """What predicted codes stand for. An array does not show which model it came from."""
    if not labels.usage.classes:
        if not windows.facts.keeps_codes and label not in labels.usage.handed_out:
            checks.warn(
                "No model was given these windows, so the classes are named by their own codes, "
                "and a model's may differ. Call to_frame on the windows that you gave to predict."
            )
        return categories_of(windows.source.coded, labels)[label]
    *others, latest = labels.usage.classes
    if any(codes_differ(each, latest) for each in others):
        checks.warn(
            f"Models with different codes for {label!r} were given these windows, and the classes "
            "are named by the latest one's. Give each its own Windows.like(model, frame)."
        )
    return latest


def _decoded(codes: np.ndarray, values: tuple[Category, ...]) -> np.ndarray:
    """None for a code that stands for no value."""
    return np.array([None, *values, None], object)[codes.astype(int).clip(0, len(values) + 1)]


def _levels(quantiles: External) -> list[float]:
    levels = np.ravel(quantiles.levels if hasattr(quantiles, "levels") else quantiles)
    is_numeric = levels.dtype.kind == "f" and len(levels)
    if not is_numeric or not np.all((levels > 0) & (levels < 1)):
        raise ValueError(
            "quantiles must be the Quantiles loss, or its levels between 0 and 1, but got "
            f"{quantiles!r}."
        )
    return [float(str(level)) for level in levels]  # 0.1 in float32 is still called 0.1.


def _check_shape(found: Shape, count: int, row: Shape, levels: list[float] | None) -> None:
    wanted = (count, *row) if levels is None else (count, *row, len(levels))
    if found[:1] == (count,) and checks.squeezed(found[1:]) == checks.squeezed(wanted[1:]):
        return
    if found[:1] != (count,):
        hint = " Predict on these same windows, without a subset."
    elif levels is None and checks.squeezed(found[1:-1]) == checks.squeezed(row):
        hint = (
            " If the last axis holds quantiles, pass their levels as quantiles=. If it holds "
            "classes, pass predictions.argmax(-1)."
        )
    else:
        hint = "" if levels is None else " The last axis has one value for each quantile."
    raise ValueError(f"predictions must have shape {wanted}, but has {found}.{hint}")


def true_values(windows: StoredWindows, series: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """With NaN where they are unknown, as where `ahead` reaches past the data."""
    is_beyond = rows >= windows.layout.edges[series + 1]
    rows = np.where(is_beyond, 0, rows)
    truth = on_host(windows.source.targets)[rows].reshape(len(rows), -1)
    is_unknown = is_beyond | windows.is_blank("targets", rows)
    return np.where(is_unknown[:, None], np.nan, truth) if is_unknown.any() else truth


def frame_library(labels: Labels) -> ModuleType:
    """The caller's, or for plain arrays whichever is installed."""
    for name in [labels.library] if labels.library else ["pandas", "polars"]:
        if importlib.util.find_spec(name):
            return importlib.import_module(name)
    raise ImportError("to_frame needs pandas or Polars. Install one, as with `pip install pandas`.")


def _is_of(library: ModuleType, values: External) -> bool:
    return library_of(values) == library.__name__


def _as_times(library: ModuleType, moments: np.ndarray, times: TimeType) -> External:
    """In the dtype of the caller's column, if that was one of dates or durations."""
    values = library.Series(times.as_numpy(moments))
    if library.__name__ == "polars":
        if times.zone is not None:
            zone = getattr(times.zone, "key", "UTC")
            values = values.dt.replace_time_zone("UTC").dt.convert_time_zone(zone)
        return values.cast(times.dtype) if _is_of(library, times.dtype) else values
    if times.zone is not None:
        values = values.dt.tz_localize("UTC").dt.tz_convert(times.zone)
    if type(times.dtype).__name__ == "PeriodDtype":
        return values.dt.to_period(times.dtype.freq)
    is_own = isinstance(times.dtype, np.dtype) or _is_of(library, times.dtype)
    return values.astype(times.dtype) if is_own else values


def _for_polars(values: External) -> External:
    """It finds the type of a list, and not always that of an array of objects."""
    return values.tolist() if getattr(values, "dtype", None) is np.dtype(object) else values


def as_frame(library: ModuleType, columns: list[tuple[Hashable, External]]) -> External:
    names = [name for name, _ in columns]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise ValueError(
            f"The table would have two columns named {repeated[0]!r}. Rename that column of the "
            "series."
        )
    if library.__name__ == "polars":
        # Polars takes only text as names, and marks what is missing with null.
        named = {str(name): _for_polars(values) for name, values in columns}
        return library.DataFrame(named, nan_to_null=True)
    return library.DataFrame(dict(columns))
