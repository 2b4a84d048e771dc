"""Which rows each step sees, and what each one weighs."""

import dataclasses
import functools
import math
import threading
from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from jaxgrad._base.threads import Prefetcher
from jaxgrad._base.types import ArrayData
from jaxgrad._data.rows import Rows
from jaxgrad._data.tables import as_table

MOST_LISTED_WINDOWS = 2**27
"""A list of their order takes 512 MiB. More windows than this get `ComputedBatches`."""
_MOST_ROWS_AHEAD = 2**26
_FEISTEL_ROUNDS = 4


class Drawn(NamedTuple):
    """The batches of some steps that one program takes."""

    steps: np.ndarray
    """Their numbers in the run, ascending."""
    at: np.ndarray
    """The numbers of their rows, with shape (steps, rows that the program takes)."""
    sizes: np.ndarray
    """How many rows at the start of each batch count. The rest have weight zero."""
    rows: Rows | None = None
    """What `at` counts among, if not the job's own rows. Their shapes may be other ones."""
    numbers: np.ndarray | None = None
    """What the steps' keys are made from, if not `steps`."""

    def by_size(self) -> list["Drawn"]:
        """The same steps with nothing to top them up."""
        parts = []
        for size in np.unique(self.sizes).tolist():
            here = self.sizes == size
            numbers = None if self.numbers is None else self.numbers[here]
            at = self.at[here, :size]
            parts.append(Drawn(self.steps[here], at, self.sizes[here], self.rows, numbers))
        return parts


class Draws(Protocol):
    """The batches of one run, while it lasts."""

    def draw(self, steps: range) -> list[Drawn]:
        """Each step is in one of them. It may be asked for again, and on any thread."""

    def close(self) -> None: ...


class Batches(Protocol):
    """Which rows each step sees. Networks of a stack whose `Batches` are equal share the draws."""

    @property
    def size(self) -> int:
        """The rows that the usual step takes."""

    @property
    def per_epoch(self) -> int: ...

    @property
    def share(self) -> float:
        """What a row's loss is multiplied by."""

    def draws(self, steps: int, threads: int) -> Draws:
        """For a run of `steps`. So many `threads` are free to draw ahead."""


@dataclasses.dataclass(frozen=True)
class EvenBatches:
    """A function of the seed and the step alone, so a run can be cut anywhere and resumed.

    An epoch's steps differ by at most one row, because one short batch makes a noisy update.
    Each is topped up to `size` with the rows that follow it, at weight zero: shapes stay fixed,
    and BatchNorm sees only real rows.

    Checkpoints hold no generator state, so these draws are part of the file format.
    """

    rows: int
    size: int
    shuffle: bool
    seed: int

    @property
    def per_epoch(self) -> int:
        return -(-self.rows // self.size)

    @property
    def share(self) -> float:
        """A row's share of an average step, so that every row of an epoch counts alike."""
        return self.per_epoch / self.rows

    @property
    def epochs_per_group(self) -> int:
        """Short epochs are shuffled many at a time, from one seed."""
        return min(max(2**15 // self.rows, 1), 512)

    @property
    def steps_per_group(self) -> int:
        return self.epochs_per_group * self.per_epoch

    def bounds(self, batches: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Where some batches start and stop in their epoch's order."""
        # Rounded down from even shares, which spreads the remainder over the epoch.
        return batches * self.rows // self.per_epoch, (batches + 1) * self.rows // self.per_epoch

    def draws(self, steps: int, threads: int) -> Draws:
        return _Shuffles(self, steps, ahead=min(threads, _MOST_ROWS_AHEAD // self.rows))

    def orders(self, group: int, steps: int | None = None) -> np.ndarray:
        """The order of each epoch in a group, followed by its start again for the last top-up.

        Epochs are shuffled in turn, so those past the end of a run of `steps` can be left out.
        """
        count = self.epochs_per_group
        if steps is not None:
            count = min(count, -(-(steps - group * self.steps_per_group) // self.per_epoch))
        shape = count, self.rows + self.size
        orders = np.empty(shape, np.min_scalar_type(self.rows))
        epochs, top_up = orders[:, : self.rows], orders[:, self.rows :]
        for start in range(0, self.rows, 2**20):  # In parts, so that no second copy is held.
            part = epochs[:, start : start + 2**20]
            part[:] = np.arange(start, start + part.shape[1], dtype=orders.dtype)
        if self.shuffle:
            # NumPy shuffles tens of times faster than `jax.random.permutation` on a CPU.
            np.random.default_rng([self.seed, group]).permuted(epochs, axis=1, out=epochs)
        # It wraps round more than once if there are fewer rows than a batch has.
        top_up[:] = epochs[:, np.arange(self.size) % self.rows]
        return orders

    def draw(self, steps: range, orders: Callable[[int], np.ndarray]) -> Drawn:
        """The batches of `steps`. `orders` is `self.orders`, or a function that remembers it."""
        numbers = np.arange(steps.start, steps.stop)
        groups, within = np.divmod(numbers, self.steps_per_group)
        epochs, batches = np.divmod(within, self.per_epoch)
        starts, stops = self.bounds(batches)
        at = np.empty((len(steps), self.size), np.int32 if self.rows < 2**31 else np.int64)
        for group in range(groups[0], groups[-1] + 1):
            # A batch is a slice of its epoch's order, so drawing it is one copy.
            slices, here = sliding_window_view(orders(group), self.size, axis=1), groups == group
            at[here] = slices[epochs[here], starts[here]]
        return Drawn(numbers, at, stops - starts)


class ComputedBatches(EvenBatches):
    """The same, with no list of an epoch's order, which can be as large as a narrow series."""

    def draws(self, steps: int, threads: int) -> Draws:
        return _ComputedShuffles(self)


def read_weights(
    sample_weight: ArrayData | None, rows: Rows, name: str = "sample_weight"
) -> np.ndarray | None:
    """A weight for each of `rows`, scaled to mean 1."""
    if sample_weight is None:
        return None
    table = as_table(name, sample_weight)
    if len(table) != rows.total or table.values.size != rows.total:
        raise ValueError(
            f"{name} must have one number for each of the {rows.total} rows, in subset or "
            f"not, but has shape {table.values.shape}."
        )
    positions = rows.positions()
    weights = table.take(positions).astype(np.float64)
    is_valid = np.isfinite(weights) & (weights >= 0)
    table.refuse(positions, ~is_valid, "Weights must be finite and not negative.")
    if not weights.any():
        raise ValueError(f"{name} is 0 for every row in use, so there is no mean loss.")
    return weights.reshape(-1) / weights.mean()


class _Shuffles:
    """Draws the batches of a run of `steps`. Each group of epochs is shuffled once.

    Up to `ahead` groups are shuffled on threads, before they are needed.
    """

    def __init__(self, batches: EvenBatches, steps: int, ahead: int) -> None:
        self._batches = batches
        self._ahead = ahead if batches.shuffle else 0
        self._groups = -(-steps // batches.steps_per_group)
        self._shuffler = Prefetcher(
            functools.partial(batches.orders, steps=steps), max(self._ahead, 1)
        )
        self._latest: dict[int, np.ndarray] = {}
        self._lock = threading.Lock()

    def draw(self, steps: range) -> list[Drawn]:
        return [self._batches.draw(steps, self._orders)]

    def close(self) -> None:
        self._shuffler.close()

    def _orders(self, group: int) -> np.ndarray:
        if not self._batches.shuffle:
            group = 0  # They are all the same.
        with self._lock:  # Two ranges of steps may be staged at once.
            if group not in self._latest:
                self._latest.clear()  # First, so that two long orders are not held together.
                upcoming = range(group + 1, self._groups)[: self._ahead]
                self._latest[group] = self._shuffler.get(group, upcoming)
            return self._latest[group]


class _ComputedShuffles(NamedTuple):
    batches: EvenBatches

    def draw(self, steps: range) -> list[Drawn]:
        batches, numbers = self.batches, np.arange(steps.start, steps.stop)
        epochs, within = np.divmod(numbers, batches.per_epoch)
        starts, stops = batches.bounds(within)
        at = (starts[:, None] + np.arange(batches.size)) % batches.rows
        for epoch in np.unique(epochs) if batches.shuffle else ():
            here, rng = epochs == epoch, np.random.default_rng([batches.seed, epoch])
            at[here] = _permuted(at[here], batches.rows, rng)
        return [Drawn(numbers, at, stops - starts)]

    def close(self) -> None:
        """It has no threads."""


def _permuted(places: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Some entries of a random permutation of `count`, by a Feistel network.

    A number is a cell of a square. Each round turns every row of the square by a random amount, and
    then transposes it. A cell that ends past `count` goes through again, until it is inside.
    """
    side = math.isqrt(count - 1) + 1
    rounds = rng.integers(side, size=(_FEISTEL_ROUNDS, side))
    places, is_pending = places.copy(), np.ones(places.shape, bool)
    while is_pending.any():
        row, column = np.divmod(places[is_pending], side)
        for turns in rounds:
            row, column = (column + turns[row]) % side, row
        places[is_pending] = row * side + column
        is_pending = places >= count
    return places
