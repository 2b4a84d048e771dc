"""Turns a range of steps for each network into a stack's inputs, on the devices."""

import dataclasses
import functools
import math
import mmap
from collections.abc import Sequence

import jax
import numpy as np

from jaxgrad._base.machine import cores
from jaxgrad._base.threads import ordered_map
from jaxgrad._base.types import Array, PyTree, Shape
from jaxgrad._data.resident import ResidentTable
from jaxgrad._data.rows import Payload, Rows
from jaxgrad._engine.feed import Residence
from jaxgrad._training.batches import Batches, Drawn, Shuffles
from jaxgrad._training.plan import Plan
from jaxgrad._training.stack.layout import StackLayout
from jaxgrad._training.staging import covering, real_dtype, row_weights
from jaxgrad._training.step import Steps

_MOST_THREADS = 8


@dataclasses.dataclass(frozen=True, eq=False)
class StepRanges:
    """For each slot, the numbers in its run of the steps that are staged together."""

    first: np.ndarray
    stop: np.ndarray
    ends_epochs: bool
    """Whether the next block starts a new epoch for every network."""


class StackFeed:
    """Blocks of rows for networks that each read a part of the same data, which is placed once."""

    def __init__(self, parts: dict[int, Rows], layout: StackLayout, residence: Residence) -> None:
        self._layout = layout
        whole = covering(list(parts.values()))
        self._rows = residence.place(whole, layout.placement)
        self._dtype = np.int32 if whole.total < 2**31 else np.int64
        self._subsets = {slot: part.subset for slot, part in parts.items()}
        if whole.subset is not None and self._rows.subset is None:  # Only those rows were placed.
            places = np.empty(whole.total, self._dtype)
            places[whole.subset] = np.arange(len(whole))
            self._subsets = {slot: places[subset] for slot, subset in self._subsets.items()}

    def blank(self) -> np.ndarray:
        return np.zeros(self._layout.shape, self._dtype)

    def positions(self, slot: int, at: np.ndarray) -> np.ndarray:
        """Where the rows numbered `at` among a network's own are, for `payload`."""
        subset = self._subsets[slot]
        return at if subset is None else subset.take(at)

    def payload(self, positions: np.ndarray, counts: np.ndarray) -> Payload:
        """The host reads only the first `counts` batches of each slot."""
        tables, arrays = self._rows.tables, dict[int, Array]()
        if resident := {i: t for i, (t, _) in enumerate(tables) if isinstance(t, ResidentTable)}:
            index = jax.device_put(positions)  # One copy serves x and y.
            for i, table in resident.items():
                arrays[i] = table.gather(index, tables[i].field, check=False)[0]
        blocks = {
            i: _mapped_zeros((*positions.shape, *field.shape), field.dtype)
            for i, (_, field) in enumerate(tables)
            if i not in resident
        }
        for slot in np.flatnonzero(counts) if blocks else ():
            own = positions[slot, : counts[slot]]
            for i, block in blocks.items():
                values = tables[i].read(own.reshape(-1), check=tables[i].table.is_lazy)
                block[slot, : len(own)] = values.reshape(*own.shape, *block.shape[3:])
        arrays.update(blocks)
        return self._layout.shard(tuple(arrays[i] for i in range(len(tables))))


def _mapped_zeros(shape: Shape, dtype: np.dtype) -> np.ndarray:
    """Memory that goes back to the system when it is freed.

    In the heap, the small arrays of finished networks would settle in the blocks' places, and
    every stack would need new ones.
    """
    count = math.prod(shape)
    pages = mmap.mmap(-1, max(count * dtype.itemsize, 1), access=mmap.ACCESS_COPY)
    return np.frombuffer(pages, dtype, count).reshape(shape)


class StackStager:
    """Gives each network the batches, weights, rates and keys that `Stager` would."""

    def __init__(self, plans: Sequence[Plan], layout: StackLayout, residence: Residence) -> None:
        self._plans, self._layout = plans, layout
        self._feed = StackFeed(
            {i: plan.job.rows for i, plan in enumerate(plans)}, layout, residence
        )
        self._real = real_dtype(plans[0].job)
        # Networks with one seed and as many rows have the same shuffles.
        self._shuffles = {batches: Shuffles(batches) for batches in {p.batches for p in plans}}
        seeds = np.zeros((layout.slots, 2), np.uint32)
        seeds[: len(plans)] = [plan.batches.key_bits for plan in plans]
        self._seeds = layout.shard(seeds)

        self._weights = [row_weights(p.job, p.batches, p.weights(), p.units) for p in plans]
        self._equal_weights: PyTree = None
        if not any(each.ndim for each in self._weights):
            equal = np.zeros(layout.shape, self._real)
            equal[: len(plans)] = np.reshape(self._weights, (-1, 1, 1))
            self._equal_weights = layout.shard(equal)

    def stage(self, block: StepRanges) -> Steps:
        layout, counts = self._layout, block.stop - block.first
        positions = self._feed.blank()
        sizes, rates = (np.zeros(layout.shape[:2], dtype) for dtype in (np.int32, self._real))
        weights = np.zeros(layout.shape, self._real) if self._equal_weights is None else None

        @functools.cache
        def draw(batches: Batches, steps: range) -> Drawn:
            return self._shuffles[batches].draw(steps)

        def fill(slots: np.ndarray) -> None:
            for slot in slots:
                plan, count = self._plans[slot], counts[slot]
                at, sizes[slot, :count] = draw(
                    plan.batches, range(block.first[slot], block.stop[slot])
                )
                positions[slot, :count] = self._feed.positions(slot, at)
                rates[slot, :count] = plan.rates.take(block.first[slot], count)
                if weights is not None:
                    own = self._weights[slot]
                    weights[slot, :count] = own.take(at) if own.ndim else own

        # An accelerator steps through a block faster than one core shuffles and copies it.
        threads = 1 if layout.placement.on_host else min(cores(), _MOST_THREADS)
        list(ordered_map(fill, np.array_split(np.flatnonzero(counts), threads), threads))
        spans = np.stack([block.first, counts], axis=1).astype(np.uint32)
        return Steps(
            payload=self._feed.payload(positions, counts),
            weights=self._equal_weights if weights is None else layout.shard(weights),
            sizes=layout.shard(sizes),
            rates=layout.shard(rates),
            seed=self._seeds,
            span=layout.shard(spans),
        )

    def close(self) -> None:
        for each in self._shuffles.values():
            each.close()
