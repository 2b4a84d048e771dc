"""Which rows a window reads, and the gather that reads them on the device."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from jaxgrad._types import ModelInput, Shape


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
    def target_steps(self) -> Shape:
        """The axis of steps in a window's targets. A label has none."""
        return (self.horizon,) if self.horizon else ()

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
    future: jax.Array | None = None
    static: jax.Array | None = None
    """A row for each series."""
    edges: jax.Array | None = None
    """The first row of each series, by which a window finds its row of `static`."""

    @property
    def input_shapes(self) -> dict[str, Shape]:
        """One window's "past", and its "future" and "static" if it has them."""
        shapes = {"past": (self.geometry.length, *self.series.shape[1:])}
        if self.future is not None:
            shapes["future"] = (*self.geometry.target_steps, *self.future.shape[1:])
        if self.static is not None:
            shapes["static"] = self.static.shape[1:]
        return shapes

    def array(self, name: str) -> jax.Array:
        """What is stored of one of the inputs, or of "targets"."""
        return self.series if name == "past" else getattr(self, name)

    def gather(self, starts: jax.Array) -> tuple[ModelInput, jax.Array]:
        """The inputs and the targets of the windows that start at these stored rows."""
        x = {"past": _slices(self.series, starts, self.geometry.input_offsets)}
        if self.future is not None:
            x["future"] = self._at_targets(self.future, starts)
        if self.static is not None and self.edges is not None:
            after = jnp.searchsorted(self.edges, starts, side="right", method="scan_unrolled")
            x["static"] = self.static[after - 1]
        return x if len(x) > 1 else x["past"], self._at_targets(self.targets, starts)

    def inputs_on_host(self, starts: np.ndarray) -> np.ndarray | dict[str, np.ndarray]:
        """The inputs that `gather` gives, with nothing compiled."""
        x = {}
        for name, shape in self.input_shapes.items():
            if name == "static":
                rows = np.searchsorted(np.asarray(self.edges), starts, side="right") - 1
            elif name == "future":
                rows = starts[:, None] + self.geometry.target_offsets
            else:
                rows = starts[:, None] + self.geometry.input_offsets
            x[name] = np.asarray(self.array(name))[rows].reshape(len(starts), *shape)
        return x if len(x) > 1 else x["past"]

    def _at_targets(self, array: jax.Array, starts: jax.Array) -> jax.Array:
        rows = _slices(array, starts, self.geometry.target_offsets)
        return rows if self.geometry.horizon else rows[:, 0]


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
