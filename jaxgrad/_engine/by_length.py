"""A pass over the rows of a `Padded`: one pass for each length, behind the face of one."""

from collections.abc import Callable, Hashable, Iterator
from typing import cast

import jax
import numpy as np

from jaxgrad._base.machine import nbytes, require_room
from jaxgrad._base.progress import Bar
from jaxgrad._base.types import PyTree
from jaxgrad._data.indices import spans
from jaxgrad._data.rows import Rows
from jaxgrad._engine.job import Job
from jaxgrad._engine.one_length import (
    ShortRows,
    at_one_length,
    at_size,
    enough_short_rows,
    measure_of,
    short_rows,
)
from jaxgrad._engine.passes import IN_PARTS, Pass

_BLOCK_BYTES = 2**27


def by_length(job: Job, make: Callable[[Job], Pass]) -> Pass:
    """`make(job)`, for rows of any lengths. `make` must take shapes from the job that it is given.

    The result has no `device_blocks`, whose shapes would differ. For those see `at_one_length`.
    """
    return make(job) if job.prepare_size is None else cast(Pass, _Passes(job, make))


class _Passes:
    """Its methods are those of `Pass`. Making one checks that padding changes nothing."""

    def __init__(self, job: Job, make: Callable[[Job], Pass]) -> None:
        self.job, self._make, self._lengths = job, make, job.lengths
        self._passes: dict[Hashable, Pass] = {}
        # The very programs that will do the work are compared, so as a rule none is added.
        longest = self._pass(at_one_length(job, lambda each: measure_of(self._pass(each))))
        self._longest, self.row, self.chunk_size = longest, longest.row, longest.chunk_size
        self.block_rows = max(longest.block_rows, _BLOCK_BYTES // max(nbytes(self.row), 1))
        self._followed = self._axes_of_positions()
        # Now, since the user's model may have changed by the time that `blocks` gets to a length.
        positions = job.rows.positions()
        for size, numbers in self._lengths.split(positions).items():
            at_size(job, size, positions[numbers])

    run = Pass.run  # It needs only `job` and `collect`.

    def collect(
        self,
        rows: Rows,
        *,
        bar: Bar | None = None,
        finite: str | None = None,
        way_out: str = IN_PARTS,
    ) -> PyTree:
        # Twice, for the results of one length beside the whole.
        needed = 2 * len(rows) * nbytes(self.row)
        require_room(needed, f"The results for {len(rows):,} rows", way_out)
        results = jax.tree.map(lambda a: np.zeros((len(rows), *a.shape), a.dtype), self.row)
        for numbers, each, part in self._parts(rows):
            found = each.collect(part, bar=bar, finite=finite)
            pairs = zip(jax.tree.leaves(results), jax.tree.leaves(found), strict=True)
            for leaf, (whole, values) in enumerate(pairs):
                self._clear_past_ends(leaf, values, whole.shape, part.positions())
                whole[numbers, *map(slice, values.shape[1:])] = values
        return results

    def fold(self, rows: Rows, *, bar: Bar | None = None) -> PyTree:
        total = self._longest.fold(rows.at(np.arange(0)))  # Zeros, of the right shapes.
        for _, each, part in self._parts(rows):
            total = jax.tree.map(np.add, total, each.fold(part, bar=bar))
        return total

    def blocks(self, rows: Rows) -> Iterator[tuple[slice, PyTree]]:
        for part in spans(len(rows), self.block_rows):
            yield part, self.collect(rows.at(rows.positions(part)))

    def _parts(self, rows: Rows) -> Iterator[tuple[np.ndarray, Pass, Rows]]:
        """For each length: the numbers of some of `rows`, their pass, and they as it takes them."""
        positions = rows.positions()
        for size, numbers in self._lengths.split(positions).items():
            each = self._pass(at_size(self.job, size, positions[numbers]))
            yield numbers, each, each.job.rows.at(positions[numbers])

    def _pass(self, job: Job) -> Pass:
        forms = job.rows.x_field, job.rows.y_field
        if forms not in self._passes:
            self._passes[forms] = self._make(job)
        return self._passes[forms]

    def _axes_of_positions(self) -> dict[tuple[int, int], int]:
        """For each axis of a result that grows with a row, the axis of the size that it follows.

        The keys are the result's place among the leaves, and the axis. Axes that shrink alike in
        the checked samples, as a source's and a target's may, are told apart by others.
        """
        lengths, longest = self._lengths, np.array(self._lengths.longest)
        # For each such key, a mask of the axes that have always shrunk by as much as it has.
        candidates: dict[tuple[int, int], np.ndarray] = {}

        def narrow(sample: ShortRows) -> None:
            row = self._pass(at_size(self.job, sample.size, sample.positions)).row
            pairs = zip(jax.tree.leaves(self.row), jax.tree.leaves(row), strict=True)
            for leaf, (long, short) in enumerate(pairs):
                for axis, lost in enumerate(np.subtract(long.shape, short.shape)):
                    if lost or (leaf, axis) in candidates:
                        fits = longest - sample.size == lost
                        candidates[leaf, axis] = candidates.get((leaf, axis), fits) & fits

        def is_ambiguous(fits: np.ndarray) -> bool:
            """Whether those axes disagree on where any row ends."""
            lost = (longest - lengths.own)[:, fits]
            return bool((lost != lost[:, :1]).any())

        for sample in enough_short_rows(self.job):
            narrow(sample)
        others = short_rows(self.job)
        while (undecided := next(filter(is_ambiguous, candidates.values()), None)) is not None:
            if (other := next(others, None)) is None:
                break
            if np.ptp((longest - other.size)[undecided]):  # Only then is it worth a program.
                narrow(other)
        if any(not fits.any() or is_ambiguous(fits) for fits in candidates.values()):
            raise ValueError(
                "The model has an output for each position, but not one more for each that a row "
                "is longer, as with a stride. So where a padded row's outputs end is not known. "
                "Pass the rows of each length as an array of their own."
            )
        return {place: int(fits.argmax()) for place, fits in candidates.items()}

    def _clear_past_ends(
        self, leaf: int, values: np.ndarray, whole: tuple[int, ...], positions: np.ndarray
    ) -> None:
        """What stands there depends on the padding."""
        for (own_leaf, axis), followed in self._followed.items():
            if own_leaf == leaf:
                lost = self._lengths.longest[followed] - self._lengths.own[positions, followed]
                by_position = np.moveaxis(values, 1 + axis, 1)
                by_position[np.arange(by_position.shape[1]) >= whole[1 + axis] - lost[:, None]] = 0
