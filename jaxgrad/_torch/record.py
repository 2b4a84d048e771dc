"""Records what a forward does: each of its calls into torch, with no weight and no row.

Python can read any global or attribute, so only running a module shows what it computes now. A
graph is made from recordings alone. So it can be kept under their keys, and never goes stale.

A *rehearsal* runs the forward's Python and answers each call into torch from a script. It shows
whether the forward still makes those calls, at the cost of no arithmetic and no copy of the
weights, however large the model or the batch that the script tells of.
"""

import contextlib
import ctypes
import dataclasses
import dis
import functools
import hashlib
import random
import types
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from jaxgrad._base.types import External, Shape
from jaxgrad._data.columns import to_numpy
from jaxgrad._engine.keys import digest
from jaxgrad._models.hidden_state import Inventory
from jaxgrad._models.outputs import Place, Returned
from jaxgrad._torch import batches, compat
from jaxgrad._torch.batches import TorchBatch
from jaxgrad._torch.errors import SeveralOutputs, refusal
from jaxgrad._torch.modules import UserModule, attributes_of, refuse_kept, tensors_of
from jaxgrad._torch.sandbox import (
    QUESTIONS,
    Caller,
    Sandbox,
    Tensors,
    TorchFunction,
    caller_in,
    calling_frame,
    is_torch_code,
    tensors_in,
)
from jaxgrad._torch.selections import Selections

_CUTS = ("__getitem__", "__setitem__", "split")
"""What torch makes of these depends on the length of the axis that they cut."""
LITERALS = (torch.tensor, torch.as_tensor, torch.asarray, torch.Tensor.new_tensor)
"""These make a tensor of Python's numbers."""
VALUE_READS = frozenset(
    "item tolist numpy __array__ __dlpack__ __int__ __float__ __index__ is_nonzero".split()
)
_NUMBERS = (int, float, tuple, list, np.ndarray)
_NOT_SIZES = ("dim", "ndim", "ndimension", "element_size", "get_device")
_PLAIN = (type(None), bool, int, float, complex, torch.dtype, torch.device, type(...))
_SMALL_BATCH = 128
_MT19937_BYTES = 4 * (624 + 1)
"""Its words, and its position among them."""


@dataclasses.dataclass(frozen=True)
class Placeholder:
    """Stands for a tensor. They are numbered as they first appear."""

    number: int
    axes_taken: int = dataclasses.field(default=1, compare=False, repr=False)
    """As an index. A mask takes as many as it has."""


@dataclasses.dataclass(frozen=True)
class _Opaque:
    """Any other object, which is known by its text."""

    text: str
    value: object = dataclasses.field(compare=False, repr=False)


class Nest(NamedTuple):
    """A list, tuple, size or slice."""

    kind: type
    items: tuple[External, ...]


class Call(NamedTuple):
    """One call into torch. Its arguments and result are encoded, so that it holds no tensor."""

    function: _Opaque
    args: tuple[External, ...]
    kwargs: tuple[tuple[str, External], ...]
    result: External
    shape: Shape
    """For one of the `_CUTS`, that of its tensor."""
    is_tracked: bool
    """False under `no_grad`."""
    layer: str

    @property
    def name(self) -> str:
        return self.function.text.rpartition(".")[2]


class Script(NamedTuple):
    """All that a forward did."""

    calls: tuple[Call, ...]
    constants: tuple[tuple[Placeholder, str], ...]
    """The tensors that it used and has not registered, with their digests."""
    outputs: tuple[Placeholder, ...]
    state: tuple[Placeholder, ...]
    """The module's tensors after the call. They start in the first slots, and the inputs follow."""
    cumulative: tuple[str, ...]
    """The BatchNorms with momentum=None, which ran with a momentum of 0."""


@dataclasses.dataclass(frozen=True)
class Recording:
    """A script, with the rows and constants that are needed to play it again."""

    batch: TorchBatch
    script: Script
    arrays: dict[str, np.ndarray]
    """The constants, by their digests."""
    reached: frozenset[str]
    """The parameters that get a gradient."""
    callers: dict[int, Caller]
    """Of the calls that handed Python a number, by their places."""
    suspects: frozenset[int] | None
    """If the user's own code read a size, the integers that it could compare that with."""
    second_call: Hashable
    """If the forward changed something in Python, the key of what it does next."""
    doubts: tuple[str, ...]
    """What may be state, though no call has shown that it is."""

    @property
    def reads_values(self) -> bool:
        """Whether Python was handed more than tensors, their shapes and their dtypes."""
        return any(
            call.name in VALUE_READS
            or call.function.value in QUESTIONS
            or type(call.result) is _Opaque
            for call in self.script.calls
        )

    @functools.cached_property
    def key(self) -> Hashable:
        form = batches.form_of(self.batch)
        suspects = None if self.suspects is None else sorted(self.suspects)
        skipped = [place for place, caller in self.callers.items() if caller.may_be_skipped]
        afterwards = self.second_call, self.doubts
        return key_of(self.script, form, sorted(self.reached), suspects, afterwards, skipped)


class Precedent(NamedTuple):
    """A recording in which the forward read no values, without its rows and constants."""

    script: Script
    reached: frozenset[str]
    key: Hashable


def record(source: UserModule, batch: TorchBatch, *, training: bool) -> Recording:
    """Runs the forward on copies of its tensors, and refuses one that no graph could repeat."""
    before = _random_states()
    recorder = _Recorder(source, tensors_of(source), batch, training=training)
    recording = recorder.record()
    shape = tuple(recorder.tensor_in(recording.script.outputs[0]).shape)
    # Only at the example's size: on one row, a bare `squeeze()` rightly drops the axis.
    is_example = batches.row_count(batch) == batches.ROWS
    if recorder.chosen is None and is_example and shape[:1] != (batches.ROWS,):
        if not (shape or source.takes_logits):
            raise SeveralOutputs("Cannot convert a forward that returns a scalar.")
        hint = "" if shape else ' (if that is its loss, pass the module with loss="model")'
        raise ValueError(f"it gives an output of shape {shape}, not one for each row{hint}")
    # Another thread may have moved the states, so that alone is only a suspicion.
    if _random_states() != before and _draws_in_python(source, batch, training=training):
        raise refusal(
            f"a {type(source.module).__name__} that draws from Python's or NumPy's random numbers",
            "A graph would keep one draw for good. Draw with torch, and only in training mode.",
        )
    return recording


def rehearsed(source: UserModule, batch: TorchBatch, script: Script, *, training: bool) -> Script:
    """What the forward does if torch answers as in `script`, up to where it departs from that."""
    rehearsal, outputs = _Rehearsal(source, batch, script, training=training), []
    with contextlib.suppress(Exception):  # The user's forward may raise anything.
        outputs = rehearsal.call_on(rehearsal.inputs)
    return rehearsal.script(outputs)


def returned_by(source: UserModule, batch: TorchBatch, *, training: bool) -> Returned:
    """All that the forward returns, with the parameters behind each tensor."""
    tensors, trials = tensors_of(source), {}
    for rows in (batches.ROWS, batches.ROWS + 1):
        sandbox = Sandbox(source, tensors, source.dtype, training=training)
        trials[rows] = batches.taken_apart(sandbox.forward(batches.resized(batch, rows)))

    def weights(place: Place) -> frozenset[object]:
        leaves = _leaves([trials[rows][1][place]])
        return frozenset(path for path in source.parameters if id(tensors[path]) in leaves)

    return Returned.of(trials, weights)._replace(training=training)


def repeated(
    source: UserModule, batch: TorchBatch, last: Precedent, *, training: bool
) -> Recording | None:
    """What `record` would give, if that is `last` again."""
    before = _random_states()
    try:
        found = _Rehearsal(source, batch, last.script, training=training).record()
    except Exception:  # It has departed, and a real recording will say how.
        return None
    # Nothing was computed, so there is no autograd graph to tell the parameters that it reaches.
    found = dataclasses.replace(found, reached=last.reached)
    return found if found.key == last.key and _random_states() == before else None


def key_of(script: Script, *more: object) -> Hashable:
    """A function that is not torch's own stands in it as itself, and keeps it off the disk."""
    functions = [call.function for call in script.calls]
    foreign = tuple(each.value for each in functions if not each.text.startswith("torch."))
    return hashlib.sha256(repr((script, more)).encode()).hexdigest(), foreign


def decode(value: External, tensor_in: Callable[[Placeholder], torch.Tensor]) -> External:
    if isinstance(value, Placeholder):
        return tensor_in(value)
    if isinstance(value, Nest):
        items = [decode(each, tensor_in) for each in value.items]
        return slice(*items) if value.kind is slice else value.kind(items)
    return value.value if isinstance(value, _Opaque) else value


class _Recorder(Sandbox):
    def __init__(
        self, source: UserModule, tensors: Tensors, batch: TorchBatch, *, training: bool
    ) -> None:
        self._own, self._batch = tensors, batch
        # The run's own size is always a suspect, though the forward's code may not name it.
        self._batch_sizes = [source.batch_size] if training and source.batch_size else []
        self.inputs = batches.each(torch.clone, batch)
        self.tensors = dict(enumerate([*tensors.values(), *batches.named(self.inputs).values()]))
        """By the numbers of their slots."""
        self._slots: dict[int, Placeholder] = {}
        # This gives them the first slots, in their order.
        self.encode(list(self.tensors.values()))
        self.calls: list[Call] = []
        self._constants: list[tuple[Placeholder, str]] = []
        self._arrays: dict[str, np.ndarray] = {}
        self._callers: dict[int, Caller] = {}
        self._suspects: dict[object, list[int]] = {}
        # Not sooner: it calls the module's `train`, whose calls into torch are recorded too.
        super().__init__(source, tensors, source.dtype, training=training)
        norms = {p: m for p, m in self.layers.items() if isinstance(m, compat.BatchNormBase)}
        self._cumulative = tuple(path for path, norm in norms.items() if norm.momentum is None)
        for path in self._cumulative:
            norms[path].momentum = 0.0  # Its forward would read its count into Python.

    def record(self) -> Recording:
        before = inventory_of(self)
        outputs = self.call_on(self.inputs)
        script, leaves = self.script(outputs), _leaves(outputs)
        reached = frozenset(p for p in self.source.parameters if id(self._own[p]) in leaves)
        suspects = None
        if self._suspects:
            suspects = frozenset(self._batch_sizes).union(*self._suspects.values())
        after = inventory_of(self)
        again, moving = self._second_call(after) if after.changed_since(before) else (None, [])
        # Code that draws mostly does so in training mode alone.
        doubts = (*moving, *after.unseen()) if self.training else tuple(moving)
        return Recording(
            self._batch, script, self._arrays, reached, self._callers, suspects, again, doubts
        )

    def rewriting(self) -> contextlib.AbstractContextManager[object]:
        # Losses, also a model's own. An output with rows could itself be a selection.
        if self.chosen and all(
            each.axis is None and not each.shape for each in self.chosen.outputs
        ):
            return Selections(lambda tensor: id(tensor) in self._varying)
        return super().rewriting()

    def _second_call(self, before: Inventory) -> tuple[Hashable, list[str]]:
        """Its key, and what may be state. Refuses what surely is."""
        outputs = []
        with contextlib.suppress(Exception):  # `refuse_state` judges it.
            outputs = self.call_on(batches.each(torch.clone, self._batch))
        after, attributes = inventory_of(self), attributes_of(self.layers)
        kept = after.kept_since(before, training=self.training)
        # A layer's own count is there for others to read, such as a loss or a schedule.
        counts = [p for p in after.changed_since(before) if type(attributes.get(p)) in (int, float)]
        refuse_kept(self.source.module, kept._replace(values=[*kept.values, *counts]))
        return key_of(self.script(outputs)), kept.doubts

    def script(self, outputs: Sequence[torch.Tensor]) -> Script:
        """Of the calls so far."""
        state = list(self.state().values())
        self._note_constants()
        results = tuple(map(self.encode, outputs)), tuple(map(self.encode, state))
        return Script(tuple(self.calls), tuple(self._constants), *results, self._cumulative)

    def perform(
        self, func: TorchFunction, args: Sequence[External], kwargs: dict[str, External]
    ) -> tuple[External, Shape]:
        """The result, and the `shape` of the call."""
        shape = tuple(args[0].shape) if _named(func).text.endswith(_CUTS) and args else ()
        return super().run(func, args, kwargs), shape

    def run(
        self, func: TorchFunction, args: Sequence[External], kwargs: dict[str, External]
    ) -> External:
        self._note_constants()
        function = _named(func)
        given = tuple(map(self.encode, args))
        keywords = tuple((name, self.encode(value)) for name, value in kwargs.items())
        result, shape = self.perform(func, args, kwargs)
        made = self.encode(result, is_result=True)
        call = Call(function, given, keywords, made, shape, torch.is_grad_enabled(), self.layer())
        if func in LITERALS:  # A kept graph then finds their values here, and need not hold them.
            keep_array(result, self._arrays)
        elif isinstance(result, _NUMBERS) and not tensors_in(result):
            self._note_caller(call, result)
        self.calls.append(call)
        return result

    def encode(self, value: object, *, is_result: bool = False) -> External:
        """A value as a script holds it: its text is the same in every process."""
        if isinstance(value, torch.Tensor):
            axes = value.ndim if value.dtype == torch.bool else 1
            slot = self._slots.setdefault(id(value), Placeholder(len(self._slots), axes))
            self.tensors[slot.number] = value  # Held, so that no id is used twice.
            return slot
        if type(value) in _PLAIN:
            return value
        if isinstance(value, list | tuple):
            return Nest(type(value), tuple(self.encode(each) for each in value))
        if isinstance(value, slice):
            return Nest(slice, tuple(map(self.encode, (value.start, value.stop, value.step))))
        if isinstance(value, np.ndarray):
            return _Opaque(digest(value), value.copy())
        if isinstance(value, np.integer | np.floating):
            return value.item()
        # The text of a result, such as a `grad_fn` or what `print` shows, changes with each run.
        return _Opaque(type(value).__name__ if is_result else repr(value), value)

    def tensor_in(self, slot: Placeholder) -> torch.Tensor:
        return self.tensors[slot.number]

    def _note_constants(self) -> None:
        while self.constants:
            tensor = self.constants.pop(0)
            self._constants.append((self.encode(tensor), keep_array(tensor, self._arrays)))

    def _note_caller(self, call: Call, result: External) -> None:
        if call.name in _NOT_SIZES:
            return
        frame = calling_frame()
        self._callers[len(self.calls)] = caller = caller_in(frame)
        is_size = type(result) is int or isinstance(result, tuple)
        # torch's own layers are trusted to do the same for any batch of several rows.
        if is_size and not caller.is_torch:
            if frame.f_code not in self._suspects:
                self._suspects[frame.f_code] = list(_integers_in(frame))
            self._suspects[frame.f_code] += result if isinstance(result, tuple) else [result]


class _Departed(Exception):
    """The forward has made another call than the script's next."""


class _Rehearsal(_Recorder):
    def __init__(
        self, source: UserModule, batch: TorchBatch, script: Script, *, training: bool
    ) -> None:
        self._script = script
        self._blanks = _blanks()
        tensors = {path: next(self._blanks) for path in source.tensors}
        super().__init__(source, tensors, batch, training=training)

    def perform(
        self, func: TorchFunction, args: Sequence[External], kwargs: dict[str, External]
    ) -> tuple[External, Shape]:
        calls, place = self._script.calls, len(self.calls)
        if place >= len(calls) or calls[place].function.value != func:
            raise _Departed
        call = calls[place]
        if func is compat.SET_GRAD_MODE:  # Each call notes the mode that it ran in.
            return super().perform(func, args, kwargs)
        if func in LITERALS and not isinstance(args[-1], torch.Tensor):
            return super().perform(func, args, kwargs)  # The graph needs their values.
        return self._admit(decode(call.result, self.tensor_in)), call.shape

    def as_asked(self, *call: External) -> None:
        return None

    def tensor_in(self, slot: Placeholder) -> torch.Tensor:
        return self.tensors[slot.number] if slot.number in self.tensors else next(self._blanks)


def _blanks() -> Iterator[torch.Tensor]:
    """Nothing reads these. They only need identities of their own, and come quickest by the lot.

    They are complex, so that they may require a gradient and are still never recast.
    """
    while True:
        yield from torch.empty(64, 0, dtype=torch.complex64).unbind()


def inventory_of(sandbox: Sandbox, *, with_tensors: bool = False) -> Inventory:
    """Tensors count by their identity, unless `with_tensors`. A rehearsal's have no values."""

    def content(value: object) -> Hashable:
        if not (with_tensors and isinstance(value, torch.Tensor)):
            return None
        own = sandbox.stand_in_for(value)
        return None if own is None else digest(to_numpy("a tensor", own))

    # Any thread may move the global generators, so `_draws_in_python` judges those.
    shared = random.random.__self__, np.random.rand.__self__  # type: ignore[attr-defined]
    return Inventory(attributes_of(sandbox.layers), sandbox.layers.values(), content, shared)


def keep_array(tensor: torch.Tensor, arrays: dict[str, np.ndarray]) -> str:
    """Adds a constant to `arrays` under its digest, which it returns."""
    array = to_numpy("a constant", tensor).copy()  # The forward may go on to write into it.
    key = digest(array)
    arrays[key] = array
    return key


@functools.lru_cache(1024)
def _named(func: External) -> _Opaque:
    """By a name that is the same in every process, and that starts with "torch." for its own."""
    if isinstance(func, compat.Overload | compat.Packet):
        return _Opaque(f"torch.ops.{func}" if str(func).startswith("aten.") else str(func), func)
    if func.__name__ in ("__get__", "__set__"):  # Of a property, such as `shape`.
        owner = func.__self__
        name = getattr(owner, "__name__", None) or owner.fget.__name__
        return _Opaque(f"torch.Tensor.{'set_' if func.__name__ == '__set__' else ''}{name}", func)
    # A method written in C has no module of its own, but its class has.
    module = getattr(func, "__objclass__", func).__module__
    # Several functions that torch makes from one template differ only in their own names.
    return _Opaque(f"{module}.{func.__qualname__}.{func.__name__}", func)


def _leaves(outputs: Sequence[torch.Tensor]) -> set[int]:
    """The ids of the tensors that a backward pass from `outputs` would reach."""
    seen, pending = set(), [each.grad_fn for each in outputs]
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            pending += [following for following, _ in node.next_functions]
    # Only the nodes that accumulate a leaf's gradient have a `variable`.
    leaves = [node.variable for node in seen if hasattr(node, "variable")]
    return {id(each) for each in (*leaves, *outputs)}  # A parameter may be returned as it is.


def _integers_in(frame: types.FrameType) -> Iterator[int]:
    """Those that its code can compare a size with: `100`, `BATCH`, or `self.config.batch_size`.

    The functions that it names may do the comparing, so theirs count too. Code that compares
    may also compute its bound, so for that every small batch is a suspect.
    """
    values = _named_by(frame.f_code, frame.f_globals, frame.f_locals.values())
    helpers = [each for each in values if isinstance(each, types.FunctionType)]
    for each in dict.fromkeys(h for h in helpers if not is_torch_code(h.__globals__)):
        values += _named_by(each.__code__, each.__globals__, each.__defaults__ or ())
    # Every instruction has two bytes, of which the first is its opcode.
    if dis.opmap["COMPARE_OP"] in frame.f_code.co_code[::2]:
        values += range(_SMALL_BATCH)
    return (value for value in values if type(value) is int)


def _named_by(
    code: types.CodeType, globals_: dict[str, Any], own: Iterable[object]
) -> list[object]:
    # Strings count as names, for `config["batch_size"]`.
    names = [*code.co_names, *(each for each in code.co_consts if type(each) is str)]
    found = values = [*code.co_consts, *own, *map(globals_.get, names)]
    for _ in range(2):  # As deep as `self.config.batch_size`.
        owners = [each for value in values for each in (value, type(value))]
        spaces = [each if type(each) is dict else getattr(each, "__dict__", {}) for each in owners]
        values = [space[name] for space in spaces for name in names if name in space]
        found = found + values
    return found


def _random_states() -> Hashable:
    generator = np.random.get_bit_generator()  # type: ignore[attr-defined]
    if type(generator) is not np.random.MT19937:
        return random.getstate(), repr(generator.state)
    # Its `state` would allocate an array, for which NumPy lets go of the GIL.
    return random.getstate(), ctypes.string_at(generator.ctypes.state_address, _MT19937_BYTES)


def _draws_in_python(source: UserModule, batch: TorchBatch, *, training: bool) -> bool:
    """Whether the forward itself draws from Python's or NumPy's global generator.

    Any thread may move those generators. But others run only where this one lets go of the GIL, and
    the forward draws at the same place each time. So the states are read between its calls into
    torch, in a way that keeps the GIL.
    """

    def moves() -> set[int]:
        # Of two calls, since NumPy draws normal numbers in pairs.
        listeners = (
            _Listener(source, tensors_of(source), source.dtype, training=training) for _ in range(2)
        )
        return {stretch for each in listeners for stretch in each.moves_in(batch)}

    # Another thread's draws fall now here and now there, and drop out of the intersection.
    always = moves()
    for _ in range(8):
        if not always:
            break
        always &= moves()
    return bool(always)


class _Listener(Sandbox):
    """Notes the stretches between two calls into torch in which a state has moved."""

    _moved: tuple[bool, ...] = ()
    _states: Hashable = None

    def moves_in(self, batch: TorchBatch) -> set[int]:
        batch = batches.each(torch.clone, batch)  # First, since it lets go of the GIL.
        self._moved, self._states = (), _random_states()
        self.call_on(batch)
        moved = *self._moved, _random_states() != self._states
        return {stretch for stretch, has_moved in enumerate(moved) if has_moved}

    def __torch_function__(self, *call: External, **keywords: External) -> External:
        self._moved += (_random_states() != self._states,)
        try:
            return super().__torch_function__(*call, **keywords)
        finally:
            self._states = _random_states()
