"""The factors of a whole pool, kept on the devices, and their products with a group of rows."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import numpy as np

from jaxgrad._data import checks
from jaxgrad._data.indices import spans
from jaxgrad._data.memory import nbytes, require_room
from jaxgrad._data.rows import Rows
from jaxgrad._engine.job import Job
from jaxgrad._engine.passes import require_finite, rows_of
from jaxgrad._engine.programs import call_compiled
from jaxgrad._engine.progress import Bar
from jaxgrad._engine.threads import ordered_map
from jaxgrad._gradients.derivatives import Example, example_pass
from jaxgrad._gradients.factors import Factors
from jaxgrad._types import PyTree, Wrt

_GROUP_BYTES = 2**25


class Embedded(NamedTuple):
    """Some rows' gradients. Leading axes count the rows."""

    factors: Factors
    squared_norms: jax.Array

    def squared_distances(self, group: "Embedded") -> jax.Array:
        """To each row of `group`, on a last axis: |a|^2 + |b|^2 - 2 <a, b>."""
        norms = self.squared_norms[..., None] + group.squared_norms
        return jax.numpy.maximum(norms - 2 * self.factors.inner(group.factors), 0)

    def take(self, numbers: jax.Array) -> "Embedded":
        """The rows with these numbers, from arrays of shape (chunks, rows of a chunk, ...)."""
        chunk, row = jax.numpy.divmod(numbers, self.squared_norms.shape[1])
        return jax.tree.map(lambda array: array[chunk, row], self)


class Embedding:
    """A gradient of each row, as factors."""

    way_out = "Take fewer parameters with wrt=, such as the last layer, or fewer rows with subset=."

    def __init__(
        self, job: Job, gradient: Callable[[Example], Factors], wrt: Wrt, chunk_size: int | None
    ) -> None:
        def embed(example: Example) -> Embedded:
            factors = gradient(example).compact()
            return Embedded(factors, factors.squared_norm())

        self.placement = job.placement
        self._pass = example_pass(job, gradient, embed, wrt, chunk_size)
        self.block_rows = self._pass.block_rows
        self.row_bytes = nbytes(self._pass.row)
        self.dtype = self._pass.row.squared_norms.dtype
        self._largest: float | None = None

    def group_size(self, most: int) -> int:
        """The rows to put in a group: fewer than `most` where each holds a large dense gradient."""
        return max(1, min(most, _GROUP_BYTES // self.row_bytes))

    def warn_if_vanished(self, what: str) -> None:
        """Warns if the squares of all the gradients so far were too small for their dtype."""
        if self._largest is not None and self._largest < 1e6 * np.finfo(self.dtype).tiny:
            checks.warn(
                f"{what} not reliable: every row's gradient is 0, or so small that its square is "
                f"at the end of {self.dtype}'s range. If wrt reaches parameters that the outputs "
                "depend on, rescale the outputs, or enable float64 in JAX."
            )

    def require_room(self, count: int, room: int) -> None:
        """Refuses `count` rows if `room` of them, with their padding, cannot be kept."""
        require_room(
            room * self.row_bytes,
            f"The gradient factors of {count:,} rows",
            self.way_out,
            free=self.placement.free_bytes(),
        )

    def blocks(self, rows: Rows) -> Iterator[tuple[slice, Embedded, np.ndarray]]:
        """Yields a slice of `rows`, its block on the devices, and its squared norms in NumPy."""
        for part, block in self._pass.device_blocks(rows):
            squared_norms = rows_of(self.placement.fetch(block.squared_norms), part)
            require_finite("The gradient", squared_norms, rows, part)
            self._largest = max(self._largest or 0.0, float(squared_norms.max()))
            yield part, block, squared_norms

    def groups(self, rows: Rows, width: int) -> Iterator[tuple[slice, Embedded]]:
        """Yields a slice of `rows` and its group: `width` rows that every device holds.

        A short group is filled up by repeating it.
        """
        for part, block, _ in self.blocks(rows):
            for span in spans(part.stop - part.start, width):
                numbers = np.resize(np.arange(span.start, span.stop, dtype=np.int32), width)
                group = call_compiled(Embedded.take, block, numbers, out=self.placement.whole)
                yield slice(part.start + span.start, part.start + span.stop), group


class Pool:
    """The embedding of many rows, in blocks of one shape. Each device holds its share."""

    def __init__(self, embedding: Embedding, rows: Rows, bar: Bar) -> None:
        embedding.require_room(len(rows), len(rows))
        self._placement = embedding.placement
        self.blocks: list[tuple[slice, Embedded]] = []
        self.squared_norms = np.empty(len(rows), embedding.dtype)
        for part, block, squared_norms in embedding.blocks(rows):
            self.squared_norms[part] = squared_norms
            self.blocks.append((part, block))
            bar.advance(part.stop - part.start)

    def map(
        self, function: Callable[[Embedded, Embedded], PyTree], group: Embedded
    ) -> Iterator[tuple[slice, PyTree]]:
        """Yields each block's slice of the pool, and `function(block, group)` for its rows."""
        placement = self._placement

        def run(item: tuple[slice, Embedded]) -> tuple[slice, PyTree]:
            part, block = item
            results = call_compiled(function, block, group, out=placement.by_rows)
            return part, rows_of(placement.fetch(results), part)

        return ordered_map(run, self.blocks, placement.workers)
