"""Which rows a window reads, and the gather that reads them on the device."""

import dataclasses

import jax
import numpy as np


@dataclasses.dataclass(frozen=True)
class Geometry:
    """The shape of a window. Offsets count from its first row."""

    length: int
    horizon: int
    gap: int
    dilation: int

    @property
    def input_offsets(self) -> range:
        return range(0, (self.length - 1) * self.dilation + 1, self.dilation)

    @property
    def target_offsets(self) -> range:
        last = self.input_offsets[-1]
        if self.horizon == 0:
            return range(last, last + 1)
        return range(last + 1 + self.gap, last + 1 + self.gap + self.horizon)

    @property
    def span(self) -> int:
        """The rows that one window and its targets need."""
        return self.target_offsets[-1] + 1


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class WindowSource:
    """The series on the device. Its shapes do not tell how many windows there are."""

    series: jax.Array
    targets: jax.Array
    geometry: Geometry = dataclasses.field(metadata={"static": True})

    def gather(self, starts: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The inputs and the targets of the windows that start at these stored rows."""
        x = _slices(self.series, starts, self.geometry.input_offsets)
        y = _slices(self.targets, starts, self.geometry.target_offsets)
        return x, y if self.geometry.horizon else y[:, 0]


def touches(marked: np.ndarray, starts: np.ndarray, offsets: range) -> np.ndarray:
    """For each start, whether it has a marked row at one of `offsets`."""
    if not marked.any():
        return np.zeros(len(starts), bool)
    return _window_any(marked, offsets)[offsets[0] :][starts]


def rows_read(total: int, starts: np.ndarray, offsets: range) -> np.ndarray:
    """A mask of the rows that lie at one of `offsets` from one of `starts`."""
    firsts = np.zeros(total, bool)
    firsts[offsets[0] :][starts] = True
    return _window_any(firsts[::-1], offsets)[::-1]


def _window_any(marked: np.ndarray, offsets: range) -> np.ndarray:
    """Whether any of marked[i], marked[i + step], ... is set, in log(len(offsets)) passes."""
    found, covered = marked.copy(), 1
    while covered < len(offsets):
        more = min(covered, len(offsets) - covered)
        shift = more * offsets.step
        found[:-shift] |= found[shift:]
        covered += more
    return found


def _slices(array: jax.Array, starts: jax.Array, offsets: range) -> jax.Array:
    # One contiguous copy a window is many times faster than indexing row by row.
    def window(start: jax.Array) -> jax.Array:
        size = offsets[-1] - offsets[0] + 1
        rows = jax.lax.dynamic_slice_in_dim(array, start + offsets[0], size)
        return jax.lax.slice_in_dim(rows, 0, size, offsets.step)

    return jax.vmap(window)(starts)
