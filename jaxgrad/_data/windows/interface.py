"""Sliding windows over one or many series."""

import copy
import itertools
import numbers
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxgrad._data import checks
from jaxgrad._data import series as storage
from jaxgrad._data.geometry import Geometry, WindowSource
from jaxgrad._data.indices import in_range
from jaxgrad._data.tables import to_numpy
from jaxgrad._data.windows.arranging import check_time_index, layout_of
from jaxgrad._data.windows.roles import Names, assign_roles
from jaxgrad._data.windows.storing import StoredWindows, store_windows
from jaxgrad._types import Array, ArrayData, ModelInput, PyTree, Shape

_gather = jax.jit(WindowSource.gather)


@jax.tree_util.register_pytree_node_class
class Windows:
    """Sliding windows over a series, gathered on the device as they are needed.

    A `Windows` stands for both `x` and `y` in every function. For each start
    `s = 0, stride, ...` that fits, with `last = s + (length - 1) * dilation`, it holds

        x = series[s : last + 1 : dilation]
        y = targets[last + 1 + gap :][:horizon]     # targets[last] if horizon is 0

    Args:
        series: Rows in time order. They are copied once.
        targets: A row for each row of `series`, or the name or names of its columns. By default
            the series itself.
        length: The rows in an input window.
        horizon: The rows to forecast. With 0, a window is labelled by its own last row.
        gap: The rows skipped between a window and its targets.
        stride: The rows from one start to the next.
        dilation: The rows from one input row to the next.
        groups: Each row's series id, sorted or interleaved, or the name of the column that holds
            them, which is then not an input. No window crosses two series.
        inputs: The columns of `x`. By default all but those of `groups` and `static`.
        future: Columns that are known ahead. `x["future"]` holds them at the target steps.
        static: Columns that are constant within a series. `x["static"]` holds them once.
        on_nan: What to do about a window that reads a NaN. `"raise"` refuses it and `"skip"`
            leaves it out. `"ffill"` fills inputs from the past, and skips what stays missing and
            missing targets.

    Example:
        >>> w = jg.Windows(np.arange(10.0), length=3, horizon=2)
        >>> len(w)
        6
        >>> x, y = w.batch([5])
        >>> print(x, y)
        [[5. 6. 7.]] [[8. 9.]]
    """

    def __init__(
        self,
        series: ArrayData,
        targets: ArrayData | None = None,
        *,
        length: int,
        horizon: int,
        gap: int = 0,
        stride: int = 1,
        dilation: int = 1,
        groups: ArrayData | None = None,
        inputs: Names | None = None,
        future: Names | None = None,
        static: Names | None = None,
        on_nan: str = "raise",
    ) -> None:
        geometry = Geometry(
            length=checks.integer("length", length),
            horizon=checks.integer("horizon", horizon, minimum=0),
            gap=checks.integer("gap", gap, minimum=0),
            dilation=checks.integer("dilation", dilation),
        )
        stride = checks.integer("stride", stride)
        checks.choice("on_nan", on_nan, ("raise", "skip", "ffill"))
        if horizon == 0 and (targets is None or gap):
            raise ValueError(
                "horizon=0 labels each window by its own last row, so it needs targets and takes "
                "no gap. To forecast, pass horizon=1 or more."
            )

        roles = assign_roles(
            series,
            targets,
            groups=groups,
            time=None,
            inputs=inputs,
            future=future,
            static=static,
            is_labelled=horizon == 0,
        )
        ids = roles.groups[0].values if roles.groups else None
        layout = layout_of(ids, len(roles.targets))
        check_time_index(series, layout)
        stored = store_windows(
            roles, layout, geometry, stride=stride, on_nan=on_nan, describe_hole=str
        )
        self._source, self._layout, self._facts = stored.source, stored.layout, stored.facts
        self._hold(stored.starts, stored.own_rows)

    def __len__(self) -> int:
        return self._count

    def __repr__(self) -> str:
        count = len(self._layout.edges) - 1
        series = f" in {count:,} series" if count > 1 else ""
        return f"Windows({len(self):,} of {self.input_shape} -> {self.target_shape}{series})"

    @property
    def input_shape(self) -> Shape | dict[str, Shape]:
        """The shape of one window's `x`. With `future` or `static`, a dict of shapes."""
        shapes = self._source.input_shapes
        return shapes if len(shapes) > 1 else shapes["past"]

    @property
    def target_shape(self) -> tuple[int, ...]:
        """The shape of one window's `y`."""
        horizon, row = self._source.geometry.horizon, self._source.targets.shape[1:]
        return (horizon, *row) if horizon else row

    @property
    def starts(self) -> np.ndarray:
        """Each window's first row, as a position in the series as it was given."""
        return self._layout.given(self._stored_starts())

    @property
    def target_rows(self) -> np.ndarray:
        """The positions of each window's targets: (n, horizon), or (n,) if the horizon is 0."""
        geometry = self._source.geometry
        rows = self._layout.given(self._stored_starts()[:, None] + geometry.target_offsets)
        return rows if geometry.horizon else rows[:, 0]

    def batch(self, indices: ArrayData | int) -> tuple[ModelInput, jax.Array]:
        """The inputs and targets of the windows at `indices`. It also works inside `jax.jit`.

        An index out of range is refused. Where it is traced and so cannot be, it gives NaN, or
        for integer data the dtype's smallest value.
        """
        self._require_some()
        is_traced = any(isinstance(each, jax.core.Tracer) for each in jax.tree.leaves(indices))
        if is_traced:
            indices = jnp.asarray(indices)
        else:
            indices = in_range("indices", to_numpy("indices", indices), len(self))
        flat = indices.reshape(-1)
        batch = _gather(self._source, jnp.asarray(self._starts)[flat])
        if is_traced:
            batch = jax.tree.map(lambda a: _blank(a, (flat < 0) | (flat >= len(self))), batch)
        shape = indices.shape
        return jax.tree.map(lambda a: a.reshape(shape + a.shape[1:]), batch)

    def split(self, *cuts: float) -> tuple[Self, ...]:
        """Cuts each series in time. n cuts give n + 1 parts, which share this one's storage.

        A window belongs to the part that holds all its target rows, and to none if they straddle
        a cut. Its inputs may reach back into the part before.

        Args:
            cuts: Rising row positions within each series, or rising fractions of its rows.
        """
        bounds = self._cut_rows(cuts)
        starts, offsets = self._stored_starts(), self._source.geometry.target_offsets
        parts = []
        for low, high in itertools.pairwise(bounds):
            first = np.searchsorted(starts, (low - offsets[0]).astype(starts.dtype))
            stop = np.searchsorted(starts, (high - offsets[-1]).astype(starts.dtype))
            part = copy.copy(self)
            kept = np.concatenate([starts[a:b] for a, b in zip(first, stop, strict=True)])
            part._hold(kept, np.stack([low, high]))
            parts.append(part)
        return tuple(parts)

    def latest(self) -> np.ndarray | dict[str, np.ndarray]:
        """Each series' last input window, to forecast from: (number of series, *input_shape).

        It ends at the series' final row, or for a part of a split at the part's final row.
        """
        offsets = np.array(self._source.geometry.input_offsets)
        available = self._own[1] - self._layout.edges[:-1]
        if available.min() <= offsets[-1]:
            raise ValueError(
                f"An input window needs {offsets[-1] + 1} rows, but series {available.argmin()} "
                f"has {available.min()}."
            )
        rows = (self._own[1] - 1 - offsets[-1])[:, None] + offsets
        windows = np.asarray(self._source.series)[rows]
        missing = np.isnan(windows).reshape(*rows.shape, -1).any(axis=2)
        if missing.any():
            raise ValueError(
                f"The latest window has NaN at row {self._layout.given(rows[missing])[0]}. Fill "
                'it in, or pass on_nan="ffill" if it has a past to be filled from.'
            )
        return self._source.inputs_on_host(rows[:, 0])

    def tree_flatten(self) -> tuple[PyTree, PyTree]:
        return (self._source, self._starts, self._layout, self._own), (self._count, self._facts)

    @classmethod
    def tree_unflatten(cls, static: PyTree, children: PyTree) -> Self:
        self = cls.__new__(cls)
        self._source, self._starts, self._layout, self._own = children
        self._count, self._facts = static
        return self

    def _hold(self, starts: np.ndarray, own: np.ndarray) -> None:
        """Takes these stored starts, and rows own[0, i] to own[1, i] of each series i."""
        room = storage.padded(len(starts), (), np.int32)
        room[: len(starts)] = starts
        self._starts, self._count, self._own = jax.device_put(room), len(starts), own

    def _stored_starts(self) -> np.ndarray:
        return np.asarray(self._starts)[: self._count]

    def _cut_rows(self, cuts: tuple[float, ...]) -> np.ndarray:
        """The stored row of each cut in each series, between this part's own bounds."""
        low, high = self._own
        if not all(isinstance(cut, numbers.Real) for cut in cuts):
            raise TypeError(
                f"Cuts must be numbers, but got {cuts}. For a date, pass its row: "
                "frame.index.searchsorted(date)."
            )
        values = np.array([checks.number("A cut", cut) for cut in cuts])
        if not cuts or np.any(np.diff(values) <= 0):
            raise ValueError(
                f"split needs one or more rising cuts, but got {cuts}. Fractions are cumulative: "
                "split(0.6, 0.8) gives 60%, 20% and 20%."
            )
        whole = [isinstance(cut, numbers.Integral) for cut in cuts]
        if all(whole):
            longest = np.diff(self._layout.edges).max()
            if values[-1] > longest:
                raise ValueError(f"The cut {cuts[-1]} is past the end: there are {longest} rows.")
            rows = self._layout.edges[:-1] + values[:, None]
        elif not any(whole) and values[-1] <= 1:
            rows = low + np.floor(values[:, None] * (high - low) + 1e-6)  # 0.29 * 100 < 29.
        else:
            raise ValueError(
                f"Cuts must be all row positions or all fractions up to 1, but got {cuts}."
            )
        return np.concatenate([[low], np.clip(rows.astype(np.int64), low, high), [high]])

    def _require_some(self) -> None:
        if self._count:
            return
        geometry = self._source.geometry
        message = f"There are no windows. One needs {geometry.span} rows in a series"
        if not isinstance(self._own, jax.core.Tracer):
            longest = np.diff(self._layout.edges).max()
            message += f", and the longest has {longest}"
            if longest >= geometry.span:
                message += (
                    f". Those rows must hold no NaN, and the {len(geometry.target_offsets)} with "
                    f"its targets must lie in this part, which has {np.ptp(self._own, 0).max()}"
                )
        raise ValueError(message + ".")


def stored_windows(windows: Windows) -> StoredWindows:
    """A function, because every public name of a `Windows` is promised to users."""
    windows._require_some()
    starts = windows._stored_starts()
    return StoredWindows(windows._source, starts, windows._layout, windows._own, windows._facts)


def _blank(rows: jax.Array, is_outside: Array) -> jax.Array:
    is_float = jnp.issubdtype(rows.dtype, jnp.floating)
    filler = jnp.nan if is_float else jnp.iinfo(rows.dtype).min
    return jnp.where(is_outside.reshape((-1,) + (1,) * (rows.ndim - 1)), filler, rows)
