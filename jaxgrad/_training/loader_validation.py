"""A DataLoader that is validated on, beside one that is trained on.

Its batches are taken as they come, after each epoch. So its sampler, transforms and `collate_fn`
draw what they would in PyTorch's own loop, and leave the same numbers to the other loader.
"""

import copy
import dataclasses
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator

import numpy as np

from jaxgrad._base.machine import nbytes
from jaxgrad._base.types import External, Leaves, PyTree
from jaxgrad._data import loaders, sampling
from jaxgrad._data.fields import row_count
from jaxgrad._data.roles import Signature, TargetName, is_name
from jaxgrad._data.rows import Rows
from jaxgrad._data.torch_data import is_loader
from jaxgrad._engine.feed import check_every_row
from jaxgrad._losses.kinds import ignored_label
from jaxgrad._losses.targets import ClassRange
from jaxgrad._torch.own_loss import with_labels_as_input
from jaxgrad._training import loader_rows
from jaxgrad._training.options import Options
from jaxgrad._training.shapes import form_of
from jaxgrad._training.validation import Pair, Tally, Validator
from jaxgrad._windows.rows import codes_behind

_NAME = "the validation DataLoader"
_BYTES_AT_ONCE = 2**26
_END = object()


def validation_batches(
    y: TargetName | None, signature: Signature, options: Options
) -> "ValidationBatches | None":
    """None unless the run validates on a loader that PyTorch's loop could take as it is."""
    given: External = options.validation_data
    if not (given and is_loader(given.x)) or loaders.padded_behind(given.x) is not None:
        return None
    if given.weights is not None or not (given.y is None or is_name(given.y)):  # They go by row.
        return None
    if y is not None:
        signature = dataclasses.replace(signature, target=y)
    return ValidationBatches(given.x, y if given.y is None else given.y, signature, options)


class ValidationBatches:
    def __init__(
        self, loader: External, y: TargetName | None, signature: Signature, options: Options
    ) -> None:
        self._loader, self._target, self._signature, self._options = loader, y, signature, options
        self._may_change = options.on_epoch is not None
        if (length := loader_rows.length_of(loader)) == 0:
            raise _empty()
        self._memory = None
        if length:
            self._memory = loader_rows.in_memory(loader, y, signature, self._may_change)
        if self._memory:
            self.rows, self._roles = self._memory.rows, self._memory.roles
            return
        once = copy.copy(loader)  # Workers that last draw their seed only as they are started.
        vars(once)["persistent_workers"] = False
        with loader_rows.undoing_draws(loader):
            first = next(iter(once), _END)
        if first is _END:
            raise _empty()
        self._roles = loader_rows.roles_of(loader, first, y, signature)
        self.rows = self._as_rows(loader_rows.arrays_of(loader, self._roles, first))
        self.rows.item_codes = codes_behind(loader)

    @property
    def is_collated(self) -> bool:
        """Whether the loader itself is run. `rows` are then only those of its first batch."""
        return self._memory is None

    def resume(self) -> None:
        """Starts workers that would be running. The caller sets the generators afterwards."""
        if self._loader.persistent_workers:
            with loader_rows.undoing_draws(self._loader):
                iter(self._loader)

    def one_pass(self, rows: Rows) -> Iterator[tuple[Rows, np.ndarray]]:
        """Runs of batches, each with their sizes. `rows` are its own, wherever they now are."""
        if self._memory and self._may_change and self._memory.is_outdated():
            self._memory = None
        if self._memory:
            indices, sizes = sampling.sample(self._loader)
            places = self._memory.places(indices)
            is_in_order = np.array_equal(places, np.arange(len(rows)))  # No gather is needed then.
            if len(places):
                yield rows if is_in_order else rows.at(rows.positions(places)), sizes[sizes > 0]
            return
        batches = (loader_rows.arrays_of(self._loader, self._roles, each) for each in self._loader)
        for _, alike in itertools.groupby(filter(row_count, batches), loader_rows.shapes_of):
            for first in alike:
                more = itertools.islice(alike, _BYTES_AT_ONCE // nbytes(first))  # noqa: B031
                arrays, sizes = loader_rows.joined([first, *more])
                yield self._as_rows(arrays), sizes

    def _as_rows(self, arrays: PyTree) -> Rows:
        rows = loader_rows.as_array_rows(arrays, self._roles, self._target, f"batches of {_NAME}")
        if self._options.loss != "model":
            return rows
        return with_labels_as_input(rows, self._signature, keep_targets=bool(self._options.metrics))


class LoaderValidator(Validator):
    """`like` gives a validator for rows of another form, since a module is read for one."""

    def __init__(
        self, batches: ValidationBatches, like: Callable[[Rows], Validator], *arguments: External
    ) -> None:
        super().__init__(*arguments)
        self._batches, self._like = batches, like
        self._others: dict[Hashable, Validator] = {}

    def _tallies(self, rows: Rows, leaves: Leaves) -> Iterable[Tally]:
        tallies = []
        for part, sizes in self._batches.one_pass(rows):
            own = self._for(part)
            if self._batches.is_collated:
                x_field, metrics = own.rows.x_field, own.metrics | own.whole_metrics
                for each in metrics.values():
                    if each.target.constraint is not None:
                        check_every_row(part.typed(x_field, each.target))
                part = part.typed(x_field, own.rows.y_field)
            tallies.append(own.tally(part, sizes.tolist(), leaves))
        if not tallies:
            raise _empty()
        return tallies

    def _for(self, rows: Rows) -> Validator:
        form = form_of(rows), rows.y_is_integer
        if form == (form_of(self.rows), self.rows.y_is_integer):
            return self
        if form not in self._others:
            loader_rows.warn_of_many_shapes(_NAME, len(self._others) + 1, len(self._others) + 2)
            self._others[form] = self._like(rows)
        return self._others[form]

    def _joined(self, name: str, pairs: list[Pair]) -> Pair:
        """Batches of several lengths are padded to the longest, as the loader would pad one."""
        outputs, targets = zip(*pairs, strict=True)
        rule = self.rows.y_field.constraint if self.rows.y_field else None
        ignored = rule.ignored if isinstance(rule, ClassRange) else ignored_label("cross_entropy")
        is_ragged = len({(own.shape[1:], y.shape[1:]) for own, y in pairs}) > 1
        if is_ragged and not any((each == ignored).any() for each in targets):
            raise ValueError(
                f"metrics[{name!r}] takes all rows at once, but the batches of {_NAME} differ in "
                f"length, and are not padded with the label {ignored}, which the loss ignores. "
                "Pad them all to one length, or pass validation=jg.Padded(loader.dataset)."
            )
        return _padded(outputs, 0), _padded(targets, ignored)


def _padded(parts: tuple[np.ndarray, ...], fill: int) -> np.ndarray:
    shape = np.max([each.shape for each in parts], axis=0)

    def longest(part: np.ndarray) -> np.ndarray:
        margins = [(0, 0), *((0, size) for size in (shape - part.shape)[1:])]
        return np.pad(part, margins, constant_values=fill) if np.any(margins) else part

    return np.concatenate(list(map(longest, parts)))


def _empty() -> ValueError:
    return ValueError(
        "The validation DataLoader gave no rows. It has none, or with drop_last=True, fewer than "
        "its batch_size."
    )
