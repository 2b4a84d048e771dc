"""A DataLoader's batches, as they come.

Any loader can be run as PyTorch's own loop would run it. One that only gathers from tensors in
memory is asked for its indices alone, and its rows are then read as those of arrays are.

Either way it draws in the caller's own thread, and never past an epoch that may be the last. So its
generators are left where that loop would leave them.
"""

import collections
import itertools
import os
import zlib
from collections.abc import Hashable, Iterator
from typing import NamedTuple

import jax
import numpy as np

from jaxgrad._base import checks
from jaxgrad._base.machine import free_bytes, nbytes
from jaxgrad._base.types import External, Json, PyTree
from jaxgrad._data import loaders, sampling
from jaxgrad._data.indices import power_of_two_above, spans
from jaxgrad._data.roles import Signature, TargetName, is_name
from jaxgrad._data.rows import Rows
from jaxgrad._data.torch_data import is_loader, is_stream, is_torch
from jaxgrad._engine.keys import raw_bytes
from jaxgrad._engine.placement import place
from jaxgrad._files import container
from jaxgrad._torch.own_loss import with_labels_as_input
from jaxgrad._training.batches import Drawn
from jaxgrad._training.loader_rows import (
    InMemory,
    arrays_of,
    as_array_rows,
    in_memory,
    joined,
    length_of,
    roles_of,
    shapes_of,
    warn_of_many_shapes,
)
from jaxgrad._training.loader_validation import validation_batches
from jaxgrad._training.options import Options
from jaxgrad._windows.rows import codes_behind

_MOST_IDLE_ROWS = 2**16
"""A `batch_size` that is far beyond the data is not topped up to."""
_MOST_COUNTED_BATCHES, _MOST_COUNTED_BYTES = 100_000, 2**30
"""So much of a stream is held in memory, to find where it ends."""
_RANGES_KEPT = 4
"""A round that diverges is replayed from its start, which is at most this many draws back."""
_END = object()


class _Order(NamedTuple):
    """One epoch's indices."""

    places: np.ndarray
    """Among the rows."""
    sizes: np.ndarray
    edges: np.ndarray
    """Where each batch starts among `places`, and where the last ends."""
    first_number: int
    """Of `Drawn.numbers`, which count on from it."""


class LoaderBatches:
    """The `Batches` of a DataLoader. It is its own `Draws`, since a loader cannot begin again."""

    share = 1.0
    """The step itself divides by the rows that it has."""

    def __init__(
        self, loader: External, y: External, signature: Signature, options: Options
    ) -> None:
        _require_alone(y, options)
        if (loader.batch_size or 1) > 1 and loaders.padded_behind(loader) is not None:
            raise TypeError(
                "fit takes a DataLoader's batches as they come, and the default collation does not "
                "pad the items of a Padded. Pass loader.dataset, with batch_size=, or give the "
                "loader a collate_fn that pads."
            )
        self._loader, self._options, self._signature = loader, options, signature
        self._target: TargetName | None = y
        self.isolates_single_rows = False
        """Whether a batch of one row is not topped up, since BatchNorm may have to refuse it."""
        self._orders: dict[int, _Order] = {}
        self._asked: collections.deque[int] = collections.deque(maxlen=_RANGES_KEPT)
        self._batches: Iterator[PyTree] | None = None
        """What is left of the epoch that has begun."""
        self._first_number: int | None = None
        """Of that epoch's `Drawn.numbers`. None if it drew no seed, and they are its steps."""
        self._shapes: set[Hashable] = set()
        self._first_states: dict[str, Json] = {}
        self._states: dict[str, Json] = {}
        """Of the generators as the latest epoch began, for a checkpoint."""
        self._checksum = 0
        """Of that epoch's batches, for the same."""

        length, may_change = length_of(loader), options.on_epoch is not None
        if length == 0:
            raise _empty()
        self._memory = in_memory(loader, self._target, signature, may_change) if length else None
        self._is_endless = length is None and options.steps is not None
        if self._memory is None:
            self.rows, length = self._start(length)
        else:
            self.rows, self._roles = self._memory.rows, self._memory.roles
        assert length is not None
        self.per_epoch: int = length
        self.size: int = self._usual_size()
        self.validation = validation_batches(y, signature, options)
        """Those of a loader that is validated on, which are taken as they come too."""

    @property
    def is_collated(self) -> bool:
        """Whether the loader itself is run. `rows` are then only those of its first batch."""
        return self._memory is None

    @property
    def last_size(self) -> int:
        """Of an epoch's last batch, as far as that can be told."""
        sampler = sampling.sampler_of(self._loader)
        is_plain = not is_stream(self._loader) and is_torch(sampler, "BatchSampler")
        if not is_plain or sampler.drop_last or length_of(sampler) is None:
            return self.size
        return (len(sampler.sampler) - 1) % sampler.batch_size + 1

    def summary(self) -> dict[str, Json]:
        """What stands for `batch_size` and `shuffle` among a run's options."""
        loader, sampler = self._loader, sampling.sampler_of(self._loader)
        size = getattr(sampler, "batch_size", None)
        name = type(getattr(sampler, "sampler", sampler)).__name__
        items = f" on {len(loader.dataset)} items" if hasattr(loader.dataset, "__len__") else ""
        return {
            "batch_size": size if isinstance(size, int) else None,
            "shuffle": f"by a DataLoader's {name}, in {self.per_epoch} batches{items}",
        }

    def draws(self, steps: int, threads: int) -> "LoaderBatches":
        return self

    def draw(self, steps: range) -> list[Drawn]:
        may_have_changed = self._options.on_epoch and steps.start % self.per_epoch == 0
        if self._memory and may_have_changed and self._memory.is_outdated():
            self._memory = None
        return self._gathered(steps, self._memory) if self._memory else self._collated(steps)

    def close(self) -> None:
        self._batches = None  # This ends its workers.

    def position(self) -> dict[str, Json]:
        """Between two epochs: what a checkpoint keeps. A generator that is not used is left out."""
        now = sampling.states(self._loader)
        used = [name for name in now if now[name] != self._states[name]]
        moments = {"first": self._first_states, "before": self._states, "after": now}
        kept = {key: {name: states[name] for name in used} for key, states in moments.items()}
        return kept | {"checksum": self._checksum}

    def resume(self, position: dict[str, Json], epochs: int) -> None:
        """Goes on after `epochs`. The last is drawn again, which shows whether that can be done."""
        self.close()
        sampling.restore(self._loader, position["before"])
        if self._loader.persistent_workers and epochs == 1:  # They have been started already.
            sampling.draw_seed(self._loader.generator)
        first = (epochs - 1) * self.per_epoch
        for part in spans(self.per_epoch, 16):
            self.draw(range(first + part.start, first + part.stop))
        if self.validation:
            self.validation.resume()
        self._first_states = self._first_states | position["first"]
        sampling.restore(self._loader, position["after"])
        if self._checksum != position["checksum"]:
            checks.warn(
                "The DataLoader does not repeat the last epoch of the checkpoint, so the run "
                "resumes with other batches than an unbroken one would have. Either its data have "
                "changed, or it has state that cannot be restored: persistent workers, or a "
                "counter or generator in its sampler or data set. Draw from the global generators "
                "of torch, NumPy or Python, or from the loader's own."
            )

    # Indices alone.

    def _gathered(self, steps: range, memory: InMemory) -> list[Drawn]:
        # An epoch cannot be drawn twice, so its order is kept while a replay may ask for it.
        self._asked.append(steps.start // self.per_epoch)
        self._orders = {i: each for i, each in self._orders.items() if i >= min(self._asked)}
        places, sizes, numbers = [], [], []
        for epoch in range(self._asked[-1], (steps.stop - 1) // self.per_epoch + 1):
            if epoch not in self._orders:
                self._orders[epoch] = self._sampled(epoch, memory)
            own, first = self._orders[epoch], epoch * self.per_epoch
            start, stop = max(steps.start - first, 0), min(steps.stop - first, self.per_epoch)
            places.append(own.places[own.edges[start] : own.edges[stop]])
            sizes.append(own.sizes[start:stop])
            numbers.append(np.arange(own.first_number + start, own.first_number + stop))
        parts = map(np.concatenate, (places, sizes, numbers))
        return self._topped_up(np.arange(steps.start, steps.stop), *parts)

    def _sampled(self, epoch: int, memory: InMemory) -> _Order:
        self._begin()
        first_number = sampling.seed_state(self._loader)
        indices, sizes = sampling.sample(self._loader)
        self._note(indices, sizes)
        self._end(epoch, len(sizes))
        edges = np.concatenate([[0], sizes.cumsum()])
        return _Order(memory.places(indices), sizes, edges, first_number)

    # The loader itself.

    def _start(self, length: int | None) -> tuple[Rows, int]:
        """Begins the first epoch, for the rows of a batch and the number of batches.

        Reading any other item would draw from the generators of its transforms.
        """
        loader, path = self._loader, self._options.checkpoint
        if path is not None and os.path.exists(path):
            # The model is read at the shapes of the first batch, so that must be the run's own.
            position = container.read(path).header.get("training", {}).get("loader", {})
            sampling.restore(loader, position.get("first", {}))
        batches = self._iterated()
        if (first := next(batches, _END)) is _END:
            raise _empty()
        self._roles = roles_of(loader, first, self._target, self._signature)
        held, self._batches = [self._split(first)], map(self._split, batches)
        if self._is_endless:
            length = self._options.steps
        # Each worker ends with a short batch of its own, which `len` does not count.
        elif length is None or (loader.num_workers and is_stream(loader)):
            length = _counted(self._batches, held) or length
        if length is None:
            raise ValueError(
                f"The DataLoader has no length, and has not ended after {len(held):,} batches. "
                "Give its data set a __len__, or if it never ends, pass steps= and not epochs=."
            )
        self._batches = itertools.chain(held, self._batches)
        rows = as_array_rows(held[0], self._roles, self._target, "the DataLoader's first batch")
        rows.item_codes = codes_behind(loader)
        return rows, length

    def _iterated(self) -> Iterator[External]:
        self._begin()
        before = sampling.seed_state(self._loader)
        batches = iter(self._loader)
        # So dropout follows torch's seed, and a second `fit` does not repeat the first's masks.
        self._first_number = None if sampling.seed_state(self._loader) == before else before
        if self._is_endless:
            return itertools.islice(_repeated(self._loader, batches), self._options.steps)
        return batches

    def _collated(self, steps: range) -> list[Drawn]:
        by_shape: dict[Hashable, list[tuple[int, int, PyTree]]] = {}
        for step in steps:
            epoch, within = divmod(step, self.per_epoch)
            if self._batches is None:
                self._batches = map(self._split, self._iterated())
            if (batch := next(self._batches, None)) is None:
                self._end(epoch, within)  # It raises, since that is too early.
            self._note(*jax.tree.leaves(batch))
            number = step if self._first_number is None else self._first_number + within
            by_shape.setdefault(shapes_of(batch), []).append((step, number, batch))
            if within == self.per_epoch - 1:  # A sampler may draw once more as it ends.
                has_more = next(self._batches, None) is not None
                self._end(epoch, self.per_epoch + 1 if has_more else self.per_epoch)
        before, self._shapes = self._shapes, self._shapes | by_shape.keys()
        warn_of_many_shapes("the DataLoader", len(before), len(self._shapes))

        drawn = []
        name = f"the DataLoader's batches from step {steps.start} on"
        for own in by_shape.values():
            own_steps, numbers, batches = zip(*own, strict=True)
            arrays, sizes = joined(list(batches))
            rows = as_array_rows(arrays, self._roles, self._target, name)
            if self._options.loss == "model":
                rows = with_labels_as_input(rows, self._signature)
            parts = np.array(own_steps), np.arange(len(rows)), sizes, np.array(numbers)
            drawn += [each._replace(rows=rows) for each in self._topped_up(*parts)]
        return drawn

    def _split(self, batch: External) -> PyTree:
        return arrays_of(self._loader, self._roles, batch)

    # What the two have in common.

    def _begin(self) -> None:
        if self._options.checkpoint is not None:
            self._states, self._checksum = sampling.states(self._loader), 0
            self._first_states = self._first_states or self._states

    def _note(self, *arrays: np.ndarray) -> None:
        if self._options.checkpoint is not None:
            for each in arrays:
                self._checksum = zlib.crc32(raw_bytes(each), self._checksum)

    def _end(self, epoch: int, count: int) -> None:
        self._batches = None
        if count != self.per_epoch:
            found = count if count < self.per_epoch else "more"
            raise ValueError(
                f"The DataLoader has {self.per_epoch} batches, but gave {found} in epoch {epoch}. "
                "A run's epochs are of one length, which len(loader) must give. Where it changes, "
                "call fit once for each epoch."
            )
        given = self._options.validation_data
        # The user's loop goes through it too, and so draws, even if its rows are read otherwise.
        if given and is_loader(given.x) and self.validation is None:
            sampling.pass_over(given.x, is_first=epoch == 0)

    def _usual_size(self) -> int:
        """The rows that the main program takes."""
        size = getattr(sampling.sampler_of(self._loader), "batch_size", None)
        if self.is_collated:  # Its `collate_fn` may make more rows, or a stream have no size.
            size = max(size or 0, len(self.rows)) if isinstance(size, int) else len(self.rows)
        elif not isinstance(size, int):
            size = power_of_two_above(-(-len(self.rows) // self.per_epoch))
        if self.per_epoch == 1:
            size = min(size, max(power_of_two_above(len(self.rows)), _MOST_IDLE_ROWS))
        return max(size, 1)

    def _topped_up(
        self, steps: np.ndarray, places: np.ndarray, sizes: np.ndarray, numbers: np.ndarray
    ) -> list[Drawn]:
        """Each batch repeats its last row, so that the model sees nothing unusual."""
        if sizes.min() == 0:
            raise ValueError(
                f"The DataLoader's batch for step {steps[sizes.argmin()]} has no rows, and so no "
                "mean loss. Leave such batches out."
            )
        stops, widths = sizes.cumsum(), np.full(len(sizes), self.size)
        is_large = sizes > self.size  # Each width is a program, so these are rounded up.
        widths[is_large] = [power_of_two_above(int(size)) for size in sizes[is_large]]
        if self.isolates_single_rows:
            widths[sizes == 1] = 1
        drawn = []
        for width in set(widths.tolist()):
            here = widths == width
            at = np.minimum((stops - sizes)[here, None] + np.arange(width), stops[here, None] - 1)
            drawn.append(Drawn(steps[here], places.take(at), sizes[here], numbers=numbers[here]))
        return drawn


def _counted(batches: Iterator[PyTree], held: list[PyTree]) -> int | None:
    """Moves the rest of a stream to `held`, and gives their number, unless they are too many."""
    room = min(_MOST_COUNTED_BYTES, free_bytes() / 4)
    for batch in batches:
        held.append(batch)
        room -= nbytes(batch)
        if room < 0 or len(held) >= _MOST_COUNTED_BATCHES:
            return None
    return len(held)


def _repeated(loader: External, batches: Iterator[External]) -> Iterator[External]:
    """It ends only if a pass is empty."""
    while (first := next(batches, _END)) is not _END:
        yield first
        yield from batches
        batches = iter(loader)


# What cannot go with a loader.


def _empty() -> ValueError:
    return ValueError(
        "The DataLoader has no batches to train on. It has no rows, or with drop_last=True, fewer "
        "than its batch_size."
    )


def _require_alone(y: object, options: Options) -> None:
    cures = {
        "an array as y": (y is not None and not is_name(y), "Put the targets in its items."),
        "subset": (options.subset is not None, "Give the loader a Subset of its data set."),
        "sample_weight": (
            options.sample_weight is not None,
            "Give the loader a WeightedRandomSampler, or pass loader.dataset as x.",
        ),
        "rows of x as validation": (
            options.holds_rows_out,
            "Divide its data set with random_split, and pass one part as validation.",
        ),
        "a mesh of several processes": (
            place(options.mesh).processes.are_several,
            "Pass loader.dataset as x, which every process then shuffles alike.",
        ),
    }
    for name, (is_given, cure) in cures.items():
        if is_given:
            raise ValueError(
                f"A DataLoader decides what each batch holds, so fit cannot take {name} beside "
                f"one. {cure}"
            )
