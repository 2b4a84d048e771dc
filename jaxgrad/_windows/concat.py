"""Joins several windows into one, whose series are those of each part in turn."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxgrad._data.columns import Column
from jaxgrad._data.questions import Categories
from jaxgrad._windows.calendar import EvenTimeline, ListedCalendar, Timeline
from jaxgrad._windows.codes import categories_of, extended
from jaxgrad._windows.layout import Labels, SeriesLayout
from jaxgrad._windows.lazy import HostArray, LazyArray, StoredArray, index_dtype, joined, rows_at
from jaxgrad._windows.source import WindowSource, searchable, written_out
from jaxgrad._windows.starts import Starts
from jaxgrad._windows.stored import StoredWindows, TableNotes, WindowFacts


def concat(
    parts: Sequence[StoredWindows], labels: Sequence[Labels]
) -> tuple[StoredWindows, Labels, Categories]:
    """With the categories that are to have codes."""
    _require_alike(parts, labels)
    shifts = np.cumsum([0, *(part.layout.edges[-1] for part in parts)])
    moved = list(zip(parts, shifts.tolist(), strict=False))
    layout, whole_labels = _layout(parts, shifts), _labels(parts, labels)
    source = _source(parts, shifts, [_new_places(each, whole_labels.values) for each in labels])
    if source.static is not None:
        source = dataclasses.replace(source, edges=searchable(layout.edges))
    windows = StoredWindows(
        source.placed(),
        Starts.joined([part.starts.shifted(shift) for part, shift in moved]),
        layout if source.is_streamed else layout.written_out(),
        np.concatenate([part.own_rows + shift for part, shift in moved], axis=1),
        _facts(parts),
    )
    if windows.facts.keeps_codes:
        return windows, whole_labels, categories_of(parts[0].source.coded, labels[0])
    return windows, whole_labels, windows.categories_seen(whole_labels)


def _require_alike(parts: Sequence[StoredWindows], labels: Sequence[Labels]) -> None:
    first, *others = map(_description, parts, labels)
    for number, other in enumerate(others, 1):
        for name, value in first.items():
            if other[name] != value:
                raise ValueError(
                    f"concat joins windows that are alike, but parts 0 and {number} differ in "
                    f"{name}: {value!r} and {other[name]!r}. Make them with the same arguments, "
                    "from the same columns in the same order."
                )


def _description(windows: StoredWindows, labels: Labels) -> dict[str, object]:
    source, facts = windows.source, windows.facts
    return dataclasses.asdict(source.geometry) | {
        "stride": facts.spec.stride,
        "on_nan": facts.spec.on_nan,
        "min_length": facts.spec.min_length,
        "having targets": facts.has_targets,
        "having times": facts.has_time,
        "their step": facts.spec.step if facts.has_time else None,
        "input_shape": {name: tuple(shape) for name, shape in source.input_shapes.items()},
        "target_shape": source.target_shape,
        "their columns": {name: notes.columns for name, notes in facts.input_notes},
        "their targets": labels.target_names,
        "their categories": {name: column.roles for name, column in source.coded.items()},
        "groups": [column.name for column in _own_ids(labels)],
    }


def _facts(parts: Sequence[StoredWindows]) -> WindowFacts:
    every = [part.facts for part in parts]

    def notes(of_each: Sequence[TableNotes]) -> TableNotes:
        return next((each for each in of_each if each.lost_in_float32), of_each[0])

    first, channels = every[0], {each.target_channels for each in every}
    names = [name for name, _ in first.input_notes]
    dropped: collections.Counter[str] = collections.Counter()
    for each in every:
        dropped.update(dict(each.dropped))
    is_repeated = len({id(part.source.series) for part in parts}) < len(parts)
    return dataclasses.replace(
        first,
        input_notes=tuple((n, notes([dict(f.input_notes)[n] for f in every])) for n in names),
        target_notes=notes([each.target_notes for each in every]),
        target_channels=channels.pop() if len(channels) == 1 else None,
        given_rows=sum(each.given_rows for each in every),
        dropped=tuple(sorted(dropped.items())),
        keeps_codes=all(each.keeps_codes for each in every),
        has_copies=is_repeated or any(each.has_copies for each in every),
    )


def _source(
    parts: Sequence[StoredWindows], shifts: np.ndarray, places: Sequence[dict[str, np.ndarray]]
) -> WindowSource:
    """`places` takes each part's places of categories to those of the whole."""
    sources = [part.source for part in parts]
    first, is_streamed = sources[0], any(each.is_streamed for each in sources)

    def join(arrays: Sequence[StoredArray], edges: np.ndarray = shifts) -> LazyArray:
        # One file's counts may be integers, and another's floats because of a NaN.
        dtype = jax.dtypes.canonicalize_dtype(np.result_type(*{each.dtype for each in arrays}))
        return joined(arrays, edges, dtype)

    def recoded(name: str, stored: Sequence[StoredArray]) -> np.ndarray:
        arrays = []
        for array, new in zip(stored, places, strict=True):
            old = np.asarray(array)  # A label's places are floats, with NaN for none.
            arrays.append(np.where(old > 0, new[name][np.nan_to_num(old).astype(int)], old))
        return written_out(joined(arrays, shifts, stored[0].dtype))

    arrays: dict[str, HostArray] = {}
    is_shared = all(each.targets is each.series for each in sources)
    for name in ("series", "future", "observed", "targets"):
        if name == "targets" and first.label is not None:
            arrays[name] = recoded(first.label, [each.targets for each in sources])
        elif name == "targets" and is_shared:
            arrays[name] = arrays["series"]
        elif getattr(first, name) is not None:
            whole = join([getattr(each, name) for each in sources])
            arrays[name] = whole if is_streamed else written_out(whole)
    if first.static is not None:
        counts = np.cumsum([0, *(len(part.layout.ends) for part in parts)])
        arrays["static"] = written_out(join([each.array("static") for each in sources], counts))
    coded = {
        name: dataclasses.replace(c, places=recoded(name, [s.coded[name].places for s in sources]))
        for name, c in first.coded.items()
    }
    return WindowSource(geometry=first.geometry, coded=coded, **arrays)


def _new_places(labels: Labels, values: Categories) -> dict[str, np.ndarray]:
    tables = {}
    for name, every in values.items():
        places = {str(value): place for place, value in enumerate(every, 1)}
        tables[name] = np.array([0, *(places[str(value)] for value in labels.values[name])])
    return tables


def _layout(parts: Sequence[StoredWindows], shifts: np.ndarray) -> SeriesLayout:
    layouts = [part.layout for part in parts]
    moved = list(zip(layouts, shifts.tolist(), strict=False))

    def join(rows: Callable[[SeriesLayout], np.ndarray]) -> np.ndarray:
        return np.concatenate([rows(layout) + shift for layout, shift in moved])

    def has(name: str) -> bool:
        return any(getattr(layout, name) is not None for layout in layouts)

    order = absent = None
    if has("order"):
        given = np.cumsum([0, *(part.facts.given_rows for part in parts)])
        dtype = index_dtype(given[-1])
        readers = (functools.partial(_given, *pair) for pair in zip(layouts, given, strict=False))
        order = joined([LazyArray((0,), dtype, read) for read in readers], shifts, dtype)
    if has("absent"):
        none = np.broadcast_to(False, shifts[-1])
        masks = [none if layout.absent is None else layout.absent for layout in layouts]
        absent = joined(masks, shifts, none.dtype)
    spoiled = collections.defaultdict(list)
    for layout, shift in moved:
        for cause, starts in (layout.spoiled or {}).items():
            spoiled[cause].append(starts.shifted(shift))
    return SeriesLayout(
        edges=np.append(join(lambda layout: layout.edges[:-1]), shifts[-1]),
        ends=join(lambda layout: layout.ends),
        order=order,
        absent=absent,
        origins=join(lambda layout: layout.firsts) if has("origins") else None,
        lasts=join(lambda layout: layout.known_ends) if has("lasts") else None,
        spoiled={cause: Starts.joined(each) for cause, each in spoiled.items()},
    )


def _given(layout: SeriesLayout, before: int, starts: np.ndarray, offsets: range) -> np.ndarray:
    return before + layout.given(rows_at(starts, offsets))


def _labels(parts: Sequence[StoredWindows], labels: Sequence[Labels]) -> Labels:
    numbers, count = [], 0
    for part, each in zip(parts, labels, strict=True):
        own = each.ids[0].numpy() if each.parts else np.zeros(len(part.layout.ends), int)
        numbers.append(count + own)
        count += each.parts or 1
    ids = [Column("part", np.concatenate(numbers))]
    for columns in zip(*map(_own_ids, labels), strict=True):
        values = [column.numpy() for column in columns]
        # NumPy would make text of numbers that are joined with text.
        dtype = None if len({each.dtype.kind for each in values}) == 1 else object
        ids.append(Column(columns[0].name, np.concatenate(values, dtype=dtype)))
    levels = set().union(*(each.usage.levels for each in labels))
    return dataclasses.replace(
        labels[0],
        ids=ids,
        timeline=_timeline([each.timeline for each in labels], has_time=parts[0].facts.has_time),
        values={
            name: functools.reduce(extended, (each.values[name] for each in labels))
            for name in labels[0].values
        },
        usage=dataclasses.replace(labels[0].usage, levels=levels),
        parts=count,
    )


def _own_ids(labels: Labels) -> list[Column]:
    return labels.ids[1:] if labels.parts else labels.ids


def _timeline(timelines: Sequence[Timeline | None], *, has_time: bool) -> Timeline | None:
    """Times that were only found in an index are left out unless they follow one calendar."""
    even = [each for each in timelines if isinstance(each, EvenTimeline)]
    if len(even) == len(timelines) and all(_calendar(each) == _calendar(even[0]) for each in even):
        return EvenTimeline(even[0].calendar, np.concatenate([each.firsts for each in even]))
    if has_time:
        raise ValueError(
            "concat needs the parts' times on one calendar, but they differ in their zone, their "
            "precision or the days on which they fall, or follow an offset of pandas. Convert "
            "them alike, or join the frames and tell them apart with groups=."
        )
    return None


def _calendar(timeline: EvenTimeline) -> Any:
    """Equal where counts mean the same moments. A listed one counts from its own first row."""
    calendar = timeline.calendar
    if isinstance(calendar, ListedCalendar):
        return id(calendar)
    return dataclasses.replace(calendar, times=dataclasses.replace(calendar.times, dtype=None))
