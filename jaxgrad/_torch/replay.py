"""Plays a recording back under `Lowering`, which gives the nodes of a graph for that batch size."""

import contextlib
import functools
from collections.abc import Collection, Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch

from jaxgrad._aten.ir import Ref
from jaxgrad._base.types import External
from jaxgrad._torch import batches, compat, formulas
from jaxgrad._torch.errors import Refusal, refusal, state_refusal
from jaxgrad._torch.formulas import Formula, NoFormulaError, agree, at, formulas_in, outline
from jaxgrad._torch.lower import (
    FROM_THE_START,
    DependsOnData,
    Draft,
    LiveTensor,
    Lowering,
    Unsupported,
    Writer,
)
from jaxgrad._torch.modules import PrivateDraws, UserModule, copy_of
from jaxgrad._torch.record import (
    LITERALS,
    VALUE_READS,
    Call,
    Nest,
    Placeholder,
    Recording,
    Script,
    decode,
    key_of,
    record,
    rehearsed,
)
from jaxgrad._torch.sandbox import QUESTIONS, TorchFunction, tensors_in

# Plays a recording back under `Lowering`, which gives the nodes of a graph for that batch size.

WITHOUT_VALUES = (
    "A graph runs the same operations, on the same shapes, for all data. Use torch.where or a "
    "mask, and keep numbers in tensors."
)
_OTHER_OPERATIONS = "Write it with other operations, or write the model as an nnx.Module."


class Request(NamedTuple):
    """One mode of a module, to be read."""

    source: UserModule
    training: bool
    trained: Collection[str]
    """The parameters that get a gradient in some mode."""


class Branch(NamedTuple):
    """A question that the forward asks of values which vary."""

    number: int
    """Among all its `QUESTIONS`."""
    place: int
    """Among the calls."""
    origins: frozenset[str]
    """The inputs, parameters and random nodes that the answer comes from."""


class Replayed(NamedTuple):
    draft: Draft
    arrays: dict[str, np.ndarray]
    """The constants, by their digests."""
    settled: frozenset[str]
    """The buffers whose values were read, so that the graph holds only while they stay."""
    branches: list[Branch]
    failures: dict[Ref, Refusal]
    """What could not be written. That matters only if the graph needs it."""


def replay(request: Request, recording: Recording, general: Script | None = None) -> Replayed:
    """`general` is the script for any size of batch, which shows the numbers that vary."""
    return _Player(request, recording).play(general or recording.script)


class _Player:
    def __init__(self, request: Request, recording: Recording) -> None:
        self._source, self._recording = request.source, recording
        source, inputs = request.source, batches.named(recording.batch)
        self._writer = Writer(varying={*inputs, *source.parameters})
        self._writer.attached.update(map(Ref, [*inputs, *request.trained]))
        self._lowering = Lowering(self._writer)
        self._branches: list[Branch] = []
        self._failures: dict[Ref, Refusal] = {}
        self._questions = 0

        self._tensors: dict[Placeholder, torch.Tensor] = {}
        self._own: dict[str, LiveTensor] = {}
        for number, (name, given) in enumerate((source.tensors | inputs).items()):
            self._tensors[Placeholder(number)] = tensor = copy_of(given, source.dtype)
            ref = Ref(name)
            if name in request.trained and name not in recording.reached:
                ref = self._writer.detach(ref)
            self._lowering[tensor] = self._own[name] = LiveTensor(ref, tensor.shape)

    def play(self, general: Script) -> Replayed:
        script, lowering = self._recording.script, self._lowering
        with compat.below_autograd(), PrivateDraws():
            for place, (call, in_general) in enumerate(
                zip(script.calls, general.calls, strict=True)
            ):
                self._writer.layer, lowering.is_tracked = call.layer, call.is_tracked
                try:
                    self._play(place, call, in_general)
                except DependsOnData as error:
                    where = self._source.describe(call.layer)
                    what = f"{error}, whose result or its shape depends on the data, in {where}"
                    raise refusal(what, WITHOUT_VALUES) from None

        own = {path: self._own[path] for path in self._source.tensors}
        updates = {path: lowering.memory.read(value) for path, value in own.items() if value.writes}
        for number, (path, slot) in enumerate(zip(own, script.state, strict=True)):
            if slot != Placeholder(number):  # The forward has assigned another tensor.
                if self._tensor_in(slot).shape != own[path].shape:
                    raise state_refusal(f"{path!r}, to which forward gives another shape")
                updates[path] = self._ref_of(self._tensors[slot])
        assert script.output is not None
        draft = self._writer.draft(self._ref_of(self._tensor_in(script.output)), updates)
        settled = frozenset(lowering.settled & own.keys())
        return Replayed(draft, lowering.arrays, settled, self._branches, self._failures)

    def _play(self, place: int, call: Call, in_general: Call) -> None:
        func: External = call.function.value
        tensor_in = functools.partial(self._tensor_in, is_fresh="lift_fresh" in call.function.text)
        args = [decode(each, tensor_in) for each in call.args]
        kwargs = {name: decode(each, tensor_in) for name, each in call.kwargs}
        if type(call.result) is bool and func in QUESTIONS:
            self._ask(place, tensors_in(args))
        elif call.name in VALUE_READS and not isinstance(call.result, Placeholder):
            self._lowering.settle(call.name, tensors_in(args))
        elif any(_slots_in(call.result)) or _writes_in_place(call):
            self._lowering.settle(call.name, _read_as_numbers(call, args))
            self._lower(call, *self._as_lowered(func, args, kwargs, in_general))

    def _tensor_in(self, slot: Placeholder, *, is_fresh: bool = False) -> torch.Tensor:
        """One that no call has made is a constant. `Lowering` copies a fresh one by itself."""
        if slot not in self._tensors:
            key = dict(self._recording.script.constants)[slot]
            self._tensors[slot] = constant = torch.from_numpy(self._recording.arrays[key].copy())
            if not is_fresh:
                self._lowering.add_constant(constant)
                with self._lowering:  # Dropout's keys count nodes, and saved runs have this one.
                    self._tensors[slot] = constant.to(constant.dtype, copy=True)
        return self._tensors[slot]

    def _ask(self, place: int, tensors: Sequence[torch.Tensor]) -> None:
        try:
            self._lowering.settle("bool", tensors)
        except DependsOnData as error:
            self._branches.append(Branch(self._questions, place, error.origins))
        self._questions += 1

    def _as_lowered(
        self, func: TorchFunction, args: list[External], kwargs: dict[str, External], general: Call
    ) -> tuple[TorchFunction, list[External], dict[str, External]]:
        """The call in a form in which torch shows all of it, whatever the size of the batch."""
        if general.name == "data":  # The check runs the real thing, and sees where it differs.
            return torch.Tensor.detach, args, kwargs
        if general.name == "item":  # `Sandbox.run` has left it a tensor.
            return lambda tensor: tensor.detach().reshape(()), args, kwargs
        if general.name == "set_data":
            self._lowering.is_tracked = False
            return torch.Tensor.copy_, args, kwargs
        if func is torch.tensor and isinstance(general.args[0], Formula):
            dtype = kwargs.get("dtype") or torch.tensor(args[0]).dtype
            return torch.scalar_tensor, args[:1], {"dtype": dtype}
        if general.name in ("__getitem__", "__setitem__") and type(args[1]) is tuple:
            index = list(args[1])
            for place, *_ in varying_slices(general):
                if not index[place].start:  # torch would skip one that takes in this whole batch.
                    index[place] = slice(FROM_THE_START, index[place].stop, index[place].step)
            args[1] = tuple(index)
        elif general.name == "batch_norm" and general.layer in self._recording.script.cumulative:
            count = self._own.get(f"{general.layer}.num_batches_tracked".lstrip("."))
            self._lowering.count = count.ref if count else None
        return func, args, kwargs

    def _lower(
        self, call: Call, func: TorchFunction, args: list[External], kwargs: dict[str, External]
    ) -> None:
        try:
            with self._lowering:
                result = func(*args, **kwargs)
                self._fill(call.result, result)
        except (Unsupported, RuntimeError) as error:
            reason = str(error).partition("\n")[0]
            what = (
                f"the operation {self._lowering.latest!r}, in {self._source.describe(call.layer)}"
            )
            failure = refusal(what, f"{reason} {_OTHER_OPERATIONS}")
            if _writes_in_place(call) or isinstance(error, RuntimeError):
                raise failure from error
            ref = self._writer.unknown()
            self._failures[ref] = failure
            self._fill(call.result, func(*args, **kwargs))
            for slot in _slots_in(call.result):
                self._lowering[self._tensors[slot]] = LiveTensor(ref, self._tensors[slot].shape)

    def _fill(self, slots: External, result: External) -> None:
        if isinstance(slots, Placeholder):
            is_real = result.dtype in self._source.floats and result.dtype != self._source.dtype
            self._tensors[slots] = result.to(self._source.dtype) if is_real else result
        elif isinstance(slots, Nest):
            for each, item in zip(slots.items, result, strict=True):
                self._fill(each, item)

    def _ref_of(self, tensor: torch.Tensor) -> Ref:
        return self._lowering.memory.read(self._lowering[tensor])


def varying_slices(general: Call) -> Iterator[tuple[int, Formula | int, Sequence[External]]]:
    """Each slice of an index that varies, or whose axis does: its place, size and bounds."""
    index = general.args[1]
    items = index.items if isinstance(index, Nest) and index.kind is tuple else (index,)
    axes = [_axes_taken(item) for item in items]
    axis = 0
    for place, item in enumerate(items):
        if isinstance(item, Nest) and item.kind is slice and axis < len(general.shape):
            if any(formulas_in((general.shape[axis], item))):
                yield place, general.shape[axis], item.items
        axis += len(general.shape) - sum(axes) if item is ... else axes[place]


def _axes_taken(item: External) -> int:
    if isinstance(item, Placeholder):
        return item.axes_taken
    return 0 if item is None or item is ... or type(item) is bool else 1


def _read_as_numbers(call: Call, args: Sequence[External]) -> list[torch.Tensor]:
    """torch makes one tensor of a list of tensors by reading each, out of any mode's sight."""
    if call.function.value in LITERALS:
        return tensors_in([each for each in args if not isinstance(each, torch.Tensor)])
    if call.name in ("__getitem__", "__setitem__") and type(args[1]) is tuple:
        return tensors_in([each for each in args[1] if type(each) is list])
    return []


def _writes_in_place(call: Call) -> bool:
    is_marked = call.name.endswith("_") and not call.name.endswith("__")
    return is_marked or call.name in ("__setitem__", "set_data")


def _slots_in(value: External) -> Iterator[Placeholder]:
    if isinstance(value, Placeholder):
        yield value
    elif isinstance(value, Nest):
        for item in value.items:
            yield from _slots_in(item)


# Reads a forward for a batch of any size, from recordings at a few.
#
# Numbers that differ between the recordings become formulas. Those are then put to the test at many
# more sizes, in rehearsals that compute nothing. A size that fails is recorded too, which either
# corrects a formula or shows that the forward does something else there.

_FIRST_SIZES = (4, 7)
"""With the example's own, they fix a + b n and confirm it."""
_SIZES_FOR_CURVES = (2, 5, 6, 8, 9, 16, 17, 33)
_LARGEST = 2**20 + 1
_REHEARSED = (*range(2, 10), *(2**n for n in range(4, 21)), _LARGEST)
_MOST_RECORDED_ROWS = 4097
_MOST_RECORDINGS = 24


def for_any_size(request: Request, first: Recording) -> Replayed:
    """The replay of `first`, with formulas in its draft."""
    reader = _SizeReader(request, first)
    wanted = list(_FIRST_SIZES)
    while wanted:
        for rows in wanted:
            reader.record(rows)
        general = reader.generalised({n: each.script for n, each in reader.recordings.items()})
        wanted = reader.unrecorded(_sizes_that_cut(general)) or reader.failed_rehearsal(general)
        if not wanted:
            replayed = reader.replay(general)
            if not all(map(formulas.is_linear, formulas.formulas_in((general, replayed.draft)))):
                wanted = reader.unrecorded(_SIZES_FOR_CURVES)
    return replayed


def key_for_sizes(source: UserModule, first: Recording, *, training: bool) -> Hashable:
    """What one recording cannot show of a forward that reads sizes: if 3 was `len(x)`, say."""
    scripts = {batches.ROWS: first.script}
    for rows in (1, _FIRST_SIZES[0]):
        with contextlib.suppress(Exception):  # Then its absence is what the key says.
            scripts[rows] = record(
                source, batches.resized(first.batch, rows), training=training
            ).script
    two = {rows: script for rows, script in scripts.items() if rows > 1}
    if len(two) == 2 and outline(first.script) == outline(two[_FIRST_SIZES[0]]):
        general = formulas.generalised(two)
        scripts[_LARGEST] = rehearsed(source, first.batch, at(general, _LARGEST), training=training)
    is_on_one_row = training and source.batch_size == 1  # Only then is that size binding.
    return is_on_one_row, *((rows, key_of(script)) for rows, script in scripts.items())


class _SizeReader:
    def __init__(self, request: Request, first: Recording) -> None:
        self._request, self._first = request, first
        self.recordings = {batches.ROWS: first}
        self._tried = {batches.ROWS}

    def unrecorded(self, sizes: Iterator[int] | Sequence[int]) -> list[int]:
        return sorted(set(sizes) - self._tried)

    def record(self, rows: int) -> None:
        request, first = self._request, self._first
        self._tried.add(rows)
        if rows > _MOST_RECORDED_ROWS or len(self._tried) > _MOST_RECORDINGS:
            raise self._refusal(rows)
        try:
            batch = batches.resized(first.batch, rows)
            recording = record(request.source, batch, training=request.training)
        except Exception as error:  # The user's forward may raise anything.
            return self._differs(rows, error)
        if outline(recording.script) != outline(first.script):
            if request.training and rows == request.source.batch_size:
                raise self._refusal(rows)
            return self._differs(rows)
        self.recordings[rows] = recording

    def replay(self, general: Script) -> Replayed:
        by_rows = {n: replay(self._request, each, general) for n, each in self.recordings.items()}
        first = by_rows[batches.ROWS]
        drafts = {}
        for rows, each in by_rows.items():
            if outline(each.draft) == outline(first.draft):
                drafts[rows] = each.draft
            else:
                self._differs(rows)
        return first._replace(draft=self.generalised(drafts))

    def generalised(self, by_rows: dict[int, External]) -> External:
        try:
            return formulas.generalised(by_rows)
        except NoFormulaError:
            raise self._refusal(max(by_rows)) from None

    def failed_rehearsal(self, general: Script) -> list[int]:
        """The least size at which the forward departs from `general`, if there is one."""
        request, first = self._request, self._first
        if first.suspects is None:
            return []
        counts = (call.result for call in first.script.calls if call.name == "numel")
        per_row = {1, *(max(count // batches.ROWS, 1) for count in counts)}
        sizes = {abs(suspect) // count for suspect in first.suspects for count in per_row}
        near = {size + step for size in sizes for step in (-1, 0, 1)}
        for rows in self.unrecorded([1, *_REHEARSED, *(n for n in near if 1 < n < _LARGEST)]):
            with contextlib.suppress(ZeroDivisionError):  # As n / (n - 1) does for one row.
                script = at(general, rows)
                if not agree(
                    rehearsed(request.source, first.batch, script, training=request.training),
                    script,
                ):
                    return [rows]
        return []

    def _differs(self, rows: int, cause: Exception | None = None) -> None:
        # On one row torch itself takes other paths. `refuse_mixing_rows` judges that by results.
        if rows > 1:
            raise self._refusal(rows) from cause

    def _refusal(self, rows: int) -> Refusal:
        replay(self._request, self._first)  # It raises if the data, and not the size, is the cause.
        own = (each for each in self._first.callers.values() if not each.is_torch)
        lines = list(dict.fromkeys(f"{each.file}:{each.line}" for each in own))
        where = f" (it reads a size at {', '.join(lines[:3])})" if lines else ""
        size = "1 row" if rows == 1 else f"{rows} rows"
        return refusal(
            f"a forward that does something else for {size} than for {batches.ROWS}{where}",
            "jaxgrad chooses the size of a batch. Use x.shape[0] only as a size: do not loop over "
            "it, branch on it or split the batch.",
        )


def _sizes_that_cut(general: Script) -> Iterator[int]:
    """The least sizes at which a fixed bound falls inside the batch, as 65 does for `x[:64]`."""
    for call in general.calls:
        cuts: list[tuple[External, Sequence[External]]] = []
        if call.name in ("__getitem__", "__setitem__"):
            cuts = [(size, bounds) for _, size, bounds in varying_slices(call)]
        elif call.name == "split":
            given = dict(zip(("split_size", "dim"), call.args[1:], strict=False)) | dict(
                call.kwargs
            )
            cuts = [(call.shape[given.get("dim", 0)], [given.get("split_size")])]
        for size, bounds in cuts:
            for bound in bounds:
                if isinstance(size, Formula) and type(bound) is int and abs(bound) < _LARGEST:
                    sizes = range(batches.ROWS, _LARGEST)
                    yield next((n for n in sizes if at(size, n) > abs(bound)), batches.ROWS)
