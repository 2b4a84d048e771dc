"""The factors of a whole pool, kept on the devices, and their products with a few other rows."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from jaxgrad._data.memory import nbytes, require_room
from jaxgrad._data.rows import Rows
from jaxgrad._engine.job import Job
from jaxgrad._engine.passes import require_finite, rows_of
from jaxgrad._engine.programs import PROGRAMS, compile_now, signature
from jaxgrad._engine.progress import Bar
from jaxgrad._engine.settings import settings
from jaxgrad._engine.threads import ordered_map
from jaxgrad._gradients.derivatives import Example, example_pass
from jaxgrad._gradients.factors import Factors
from jaxgrad._types import Wrt

Embedded = tuple[Factors, Any]
"""Rows' factors and their squared norms."""


class Embedding:
    """A gradient of each row, as factors."""

    def __init__(
        self, job: Job, gradient: Callable[[Example], Factors], wrt: Wrt, chunk_size: int | None
    ) -> None:
        def embed(example: Example) -> Embedded:
            factors = gradient(example)
            return factors, factors.squared_norm()

        self.job = job
        self.run = example_pass(job, gradient, embed, wrt, chunk_size)

    def few(self, positions: np.ndarray, count: int) -> Embedded:
        """The rows at `positions`, repeated to make `count`, on every device."""
        rows = self.job.rows.at(np.resize(positions, count))
        embedded = self.run.collect(rows, finite="The gradient")
        return self.job.placement.replicate(embedded)


class Pool:
    """The embedding of many rows, in blocks of one shape. Each device holds its share."""

    def __init__(self, embedding: Embedding, rows: Rows, bar: Bar) -> None:
        self._placement = placement = embedding.job.placement
        require_room(
            len(rows) * nbytes(embedding.run.row),
            f"The gradient factors of {len(rows):,} rows",
            "Take fewer parameters with wrt=, such as the last layer, or fewer rows with subset=.",
            free=placement.free_bytes(),
        )
        self.blocks: list[tuple[slice, Embedded]] = []
        self.squared_norms = np.empty(len(rows), embedding.run.row[1].dtype)
        for part, block in embedding.run.blocks(rows, fetch=False):
            self.squared_norms[part] = rows_of(placement.fetch(block[1]), part)
            require_finite("The gradient", self.squared_norms[part], rows.positions(part))
            self.blocks.append((part, block))
            bar.advance(part.stop - part.start)

    def against(
        self, function: Callable[[Embedded, Embedded], Any], few: Embedded
    ) -> Iterator[tuple[slice, Any]]:
        """Yields each block's slice of the pool, and `function(block, few)` for its rows."""
        if not self.blocks:
            return iter(())
        placement, first = self._placement, self.blocks[0][1]
        program = PROGRAMS.get(
            (function, signature((first, few)), placement, settings()),
            lambda: compile_now(function, first, few, out=placement.by_rows),
        )

        def run(item: tuple[slice, Embedded]) -> tuple[slice, Any]:
            part, block = item
            results = placement.fetch(program(block, few))
            return part, jax.tree.map(lambda a: rows_of(a, part), results)

        return ordered_map(run, self.blocks, placement.workers)
