"""Notes the call that made some windows, and makes that call again for another frame."""

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from jaxgrad._base import checks
from jaxgrad._data.frames import Frame
from jaxgrad._data.questions import WindowSpec
from jaxgrad._windows.calendar import Calendar, EvenTimeline
from jaxgrad._windows.layout import Labels
from jaxgrad._windows.roles import ColumnRoles
from jaxgrad._windows.stored import StoredWindows

_SETTINGS = ("length", "horizon", "gap", "stride", "dilation", "on_nan", "min_length")
_NAMES = ("targets", "groups", "time", "inputs", "future", "static", "categorical")
_UNITS = {"day": "D", "business day": "B", "half month": "SMS", "month": "MS"}


def spec_of(roles: ColumnRoles, labels: Labels, **settings: Any) -> WindowSpec:
    calendar = labels.timeline.calendar if isinstance(labels.timeline, EvenTimeline) else None
    return WindowSpec(
        **settings,
        **roles.named,
        step=calendar.describe_step() if calendar else None,
        freq=_freq_of(calendar) if calendar and roles.time is not None else None,
    )


def _freq_of(calendar: Calendar) -> str | int | None:
    if calendar.times.kind == "number":
        return int(calendar.step)
    if calendar.unit == "offset" or calendar.holidays or calendar.weekmask != Calendar.weekmask:
        return None
    if calendar.unit in _UNITS:
        return f"{calendar.step}{_UNITS[calendar.unit]}"
    return f"{calendar.step * 1000 // calendar.times.microsecond}ns"


def lacks_labels(spec: WindowSpec, frame: Frame) -> bool:
    """Whether a classifier is given rows to label."""
    names = [spec.targets] if isinstance(spec.targets, str) else spec.targets
    return spec.horizon == 0 and _by_text(frame).keys().isdisjoint(names)


def arguments_like(spec: WindowSpec, frame: Frame, given: Mapping[str, Any]) -> dict[str, Any]:
    """For `Windows`, with the frame's own names. Those that are `given` come first."""
    if lacking := [option for option in spec.by_value if option not in given]:
        raise TypeError(
            f"The model's windows were given their {lacking[0]} as values, and not as a column's "
            f"name. Pass {lacking[0]}= to Windows.like too."
        )
    has_time = bool(spec.time) or "time" in spec.by_value
    if has_time and spec.freq is None and "freq" not in given:
        raise TypeError(
            f"The model's step, {spec.step}, follows an offset of pandas, which it does not keep. "
            "Pass that offset as freq= to Windows.like too."
        )
    columns = _by_text(frame)

    def column(name: str) -> Hashable:
        if name not in columns:
            raise ValueError(
                f"The model's windows read the column {name!r}, but the series has "
                f"{checks.listing(columns) or 'no columns'}."
            )
        return columns[name]

    # The step is passed on, since a few rows could suggest another: five business days are daily.
    arguments = {option: getattr(spec, option) for option in (*_SETTINGS, "freq")}
    for option in _NAMES:
        if option in given or not (names := getattr(spec, option)):
            continue
        # An array's positions can be named only one at a time.
        is_one = option in ("groups", "time") and not frame.has_names and len(names) == 1
        names = names[0] if is_one else names
        arguments[option] = column(names) if isinstance(names, str) else list(map(column, names))
    return arguments | dict(given)


def _by_text(frame: Frame) -> dict[str, Hashable]:
    return {str(name): name for name in (*frame.columns, *frame.levels)[::-1]}


def warn_if_sparser(windows: StoredWindows, step: str | None) -> None:
    """Daily rows keep to an hourly calendar too, as one row and 23 holes."""
    layout = windows.layout
    if layout.absent is None or step is None:
        return
    rows = np.flatnonzero(~layout.absent[:])
    gaps = np.diff(rows)[np.diff(layout.series_of(rows)) == 0]
    if len(gaps) and gaps.min() > 1:
        checks.warn(
            f"The model was trained on a step of {step}, but these rows are {gaps.min():,} or more "
            "such steps apart, so most of each window is missing. Pass rows at the model's step."
        )
