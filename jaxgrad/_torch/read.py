"""Reads a module as the definition of a graph.

For each mode, `_Decider` finds the path through the forward that suits all data, and
`for_any_size` turns that path into one program for every size of batch.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
import torch

from jaxgrad._aten.ir import Definition, GraphInput, Ref, Subgraph, Tensor
from jaxgrad._aten.run import is_draw, needs_key, refs_in, statistics_of, updates_statistics
from jaxgrad._aten.traits import changing
from jaxgrad._data.columns import to_numpy
from jaxgrad._engine.keys import digest
from jaxgrad._torch import batches, comparison
from jaxgrad._torch.batches import TorchBatch
from jaxgrad._torch.check import Trial, random_values, run_in_torch, widest
from jaxgrad._torch.errors import Refusal, refusal, state_refusal
from jaxgrad._torch.lower import (
    WITHOUT_VALUES,
    Branch,
    Replayed,
    Request,
    dtype_name,
    finished,
    replay,
)
from jaxgrad._torch.modules import Answers, UserModule, tensors_of
from jaxgrad._torch.record import Recording, record
from jaxgrad._torch.sandbox import QUESTIONS, Sandbox
from jaxgrad._torch.sizes import for_any_size, key_for_sizes

_MOST_PATHS = 200


class _EvenMasks(NamedTuple):
    """Some inputs, with one value in all their places."""

    names: tuple[str, ...]
    value: bool

    def put_in(self, batch: TorchBatch) -> TorchBatch:
        return _masked(batch, self.names, lambda places: torch.full_like(places, self.value))


class Premises(NamedTuple):
    """What the program of one mode rests on, besides a recording of the example."""

    answers: Answers
    """To the forward's branches on data."""
    other_paths: tuple[Answers, ...]
    short_cuts: tuple[_EvenMasks, ...]
    settled: tuple[str, ...]
    """The buffers whose values were read."""


class Evidence(NamedTuple):
    """How some `Premises` stand now."""

    key: Hashable
    arrays: dict[str, np.ndarray]
    """The constants that the forward brought along, by their digests."""


class TracedGraph(NamedTuple):
    definition: Definition
    constants: dict[str, np.ndarray]
    """The tensors that the module uses and has not registered, by the paths that they are given."""
    premises: dict[bool, Premises]
    """By `training`."""


def read(source: UserModule, recordings: Mapping[bool, Recording]) -> TracedGraph:
    """`recordings` has one of the example in each mode to read, by `training`."""
    batch = recordings[False].batch
    inputs = tuple(
        GraphInput(name, tuple(x.shape[1:]), dtype_name(x.dtype))
        for name, x in batches.named(batch).items()
    )
    if taken := [each.name for each in inputs if each.name in source.tensors]:
        raise refusal(
            f"{taken[0]!r}, which names both an input and a tensor", "Rename one of them."
        )
    # A parameter is frozen only if no mode gives it a gradient.
    trained = frozenset().union(*(each.reached for each in recordings.values()))
    if source.chosen:  # Some outputs may be read only to be looked at.
        trained &= {path for each in source.chosen.values() for path in each.weights}
    programs, premises, paths, constants = {}, {}, dict[str, str](), {}
    for training, natural in recordings.items():
        with naming_mode(training=training):
            decider = _Decider(Request(source, training, trained), natural)
            answers, recording = decider.decide()
            request = Request(source.with_answers(answers), training, trained)
            replayed = for_any_size(request, recording)
            for key, array in replayed.arrays.items():
                path = paths.setdefault(key, f"_constant{len(paths)}")  # Both modes share it.
                constants[path] = array
            program = finished(replayed.draft, Ref(inputs[0].name), paths)
            programs[training] = dataclasses.replace(program, form=request.form)
            # An operation that could not be written matters only if the program still reads it.
            needed = [node.refs for node in program.nodes], program.output, program.updates
            for ref in refs_in(needed):
                if ref in replayed.failures:
                    raise replayed.failures[ref]
            _refuse_changes(request, program)
        premises[training] = Premises(
            answers,
            tuple(decider.tried),
            tuple(dict.fromkeys(decider.short_cuts)),
            tuple(sorted(replayed.settled)),
        )

    nodes = [node for program in programs.values() for node in program.nodes]
    statistics = {ref.name for node in nodes for ref in statistics_of(node)}
    tensors = (
        *(_tensor(source, path, trained, statistics) for path in source.tensors),
        *(Tensor(path, a.shape, a.dtype.name, "constant") for path, a in constants.items()),
    )
    takes_keywords = isinstance(batch, dict)
    definition = Definition(inputs, takes_keywords, tensors, programs[False], programs.get(True))
    # A value that Python has read is fixed in the graph, so training must not move it.
    settled = {path for each in premises.values() for path in each.settled}
    if moved := settled.intersection(changing(definition)):
        with naming_mode(training=True):
            what = f"a branch on data, or a number, from {min(moved)!r}, which training changes"
            raise refusal(what, WITHOUT_VALUES)
    return TracedGraph(definition, constants, premises)


def evidence_for(
    premises: Premises, source: UserModule, natural: Recording, *, training: bool
) -> Evidence:
    """If its key is as it was when a program was read, so is the program."""
    keys: list[Hashable] = [digest(to_numpy(p, source.tensors[p])) for p in premises.settled]
    recordings: dict[Answers, Recording] = {(): natural}
    # The example takes one side of each branch, so a change to the other would go unseen.
    for answers in dict.fromkeys([*premises.other_paths, premises.answers]):
        if answers:
            try:
                forced = source.with_answers(answers)
                recordings[answers] = record(forced, natural.batch, training=training)
                keys.append(recordings[answers].key)
            except Exception as error:  # The user's forward may raise anything.
                keys.append(type(error).__name__)
    for masks in premises.short_cuts:
        with contextlib.suppress(Exception):  # Then its absence is what the key says.
            keys.append(record(source, masks.put_in(natural.batch), training=training).key)
    taken = recordings.get(premises.answers, natural)
    if taken.suspects is not None:
        forced = source.with_answers(premises.answers)
        keys.append(key_for_sizes(forced, taken, training=training))
    return Evidence((natural.key, *keys), taken.arrays)


@contextlib.contextmanager
def naming_mode(*, training: bool) -> Iterator[None]:
    """Evaluation mode is always read first, so a refusal in training mode has a way out."""
    try:
        yield
    except Refusal as error:
        if not training:
            raise
        raise type(error)(
            f"{error} This is only so in training mode: to predict or score, pass the module "
            "itself to those functions."
        ) from error.__cause__


def _refuse_changes(request: Request, program: Subgraph) -> None:
    for path, _ in program.updates:
        if path in request.source.parameters:
            raise refusal(
                f"a forward that changes the parameter {path!r}",
                "Only the optimizer may. Use a parametrization for a constraint like max_norm.",
            )
    if request.training:
        return
    if request.source.is_loss:
        return _refuse_impure_loss(program)
    for node in program.nodes:
        where = request.source.describe(node.layer)
        if updates_statistics(node):
            raise refusal(
                f"{where}, which stays in training mode after eval()",
                "jaxgrad scores in evaluation mode. Let eval() reach that layer.",
            )
        # A draw is part of some models, such as a VAE. Dropout that stays on is a slip.
        if needs_key(node) and not is_draw(node):
            raise refusal(
                f"the random operation {node.op!r}, in {where}, in evaluation mode",
                "Scores are taken without dropout. Pass training=self.training to F.dropout: "
                'predict(samples=) and select(method="bald") turn it on by themselves.',
            )
    if program.updates:
        path, _ = program.updates[0]
        raise state_refusal(f"{path!r}, which forward changes in evaluation mode")


def _refuse_impure_loss(program: Subgraph) -> None:
    cure = 'Call its eval() if that stops it, or move it into the model and pass loss="model".'
    norms = filter(updates_statistics, program.nodes)
    statistics = [ref.name for node in norms for ref in statistics_of(node)]
    if changed := [*statistics, *dict(program.updates)]:
        raise refusal(f"a loss that changes its own {changed[0].removeprefix('loss.')!r}", cure)
    if node := next(filter(needs_key, program.nodes), None):
        raise refusal(f"a loss with the random operation {node.op!r}", cure)


def _tensor(source: UserModule, path: str, trained: frozenset[str], statistics: set[str]) -> Tensor:
    tensor = source.tensors[path]
    dtype = dtype_name(source.dtype if tensor.is_floating_point() else tensor.dtype)
    shape, aliases = tuple(tensor.shape), source.aliases[path]
    if path in source.parameters:
        return Tensor(path, shape, dtype, "parameter" if path in trained else "frozen", aliases)
    return Tensor(path, shape, dtype, "statistic" if path in statistics else "buffer", aliases)


@dataclasses.dataclass(frozen=True)
class _Path:
    """One way through a forward."""

    answers: Answers
    recording: Recording
    replayed: Replayed

    def program(self) -> Subgraph:
        """Without the numbers of its nodes, which count those that were dropped."""
        # The first pass drops what nothing needs, and the second numbers the rest without gaps.
        program = finished(self.replayed.draft, Ref(""), {})
        nodes = tuple((n.name, n.op, n.arguments, n.layer) for n in program.nodes)
        draft = self.replayed.draft._replace(
            nodes=nodes, output=program.output, updates=program.updates
        )
        return finished(draft, Ref(""), {})


class _Decider:
    """Decides the branches on data that a graph can do without, and refuses the others.

    Libraries guard such branches with `is_compiling()`, and a tracer then never sees them. Here
    they run, so each must be shown to be harmless. Two kinds are:

    - a check, whose other side only warns or raises;
    - a short cut for a mask that is all true or all false, with the same results as the long way.
    """

    def __init__(self, request: Request, natural: Recording) -> None:
        self._request, self._natural = request, natural
        self.tried: list[Answers] = []
        """The other paths that were run. The verdict holds while they do the same."""
        self.short_cuts: list[_EvenMasks] = []
        """Likewise, the masks for which the forward takes a short cut."""

    def decide(self) -> tuple[Answers, Recording]:
        """The answers that suit all data, and what the forward does with them."""
        if not any(call.function.value in QUESTIONS for call in self._natural.script.calls):
            return (), self._natural
        path = self._decided(_Path((), self._natural, replay(self._request, self._natural)))
        return path.answers, path.recording

    def _decided(self, path: _Path) -> _Path:
        """`path`, or a better one, with an answer for each of its branches."""
        answered = dict(path.answers)
        branch = next((b for b in path.replayed.branches if b.number not in answered), None)
        if branch is None:
            return path
        answer = path.recording.script.calls[branch.place].result
        own = dataclasses.replace(path, answers=(*path.answers, (branch.number, answer)))
        opposite = (*path.answers, (branch.number, not answer))

        # A short cut: the long way is the one that every uneven mask takes.
        general = self._for_ragged_masks(path, branch)
        if general is not None:
            taken = own if general == answer else self._followed(opposite)
            if taken is not None:
                taken = self._decided(taken)
                if self._suits_even_masks(taken, branch):
                    return taken
        # A check: its other side raises, or comes to the same program.
        if path.recording.callers[branch.place].may_be_skipped and len(self.tried) < _MOST_PATHS:
            own, other = self._decided(own), self._followed(opposite)
            if other is None or self._decided(other).program() == own.program():
                return own
        raise self._refusal(path.recording, branch)

    def _followed(self, answers: Answers) -> _Path | None:
        """None if the forward then raises by its own choice."""
        self.tried.append(answers)
        source, training = self._with(answers), self._request.training
        try:
            recording = record(source, self._natural.batch, training=training)
        except Exception as error:  # The user's forward may raise anything.
            if isinstance(error, Refusal) or _came_from_torch(error):
                raise self._failure(error) from error
            return None
        return _Path(answers, recording, replay(self._request, recording))

    def _for_ragged_masks(self, path: _Path, branch: Branch) -> bool | None:
        """The answer, if the branch reads only masks and gives one for all that are uneven."""
        inputs = batches.named(self._natural.batch)
        if not all(name in inputs and _is_mask(inputs[name]) for name in branch.origins):
            return None
        # All but the first place, the first alone, all but the last, and the last alone.
        patterns = [
            lambda i: i > 0,
            lambda i: i == 0,
            lambda i: i < i.max(),
            lambda i: i == i.max(),
        ]
        ragged = [_masked(self._natural.batch, branch.origins, each) for each in patterns]
        answers = {self._answer(path, branch, each) for each in ragged}
        return answers.pop() if len(answers) == 1 else None

    def _suits_even_masks(self, path: _Path, branch: Branch) -> bool:
        """Whether some even mask takes the other side, and each that does gets the same results."""
        taken, batch = dict(path.answers)[branch.number], self._natural.batch
        evens = [_EvenMasks(tuple(sorted(branch.origins)), value) for value in (True, False)]
        others = [each for each in evens if self._answer(path, branch, each.put_in(batch)) != taken]
        self.short_cuts += others
        return bool(others) and all(self._is_same(path, each.put_in(batch)) for each in others)

    def _is_same(self, path: _Path, batch: TorchBatch) -> bool:
        forced, training = self._with(path.answers), self._request.training
        batch, dtype = widest(forced, batch, training=training)
        trial = Trial(random_values(forced, dtype), batch, dtype, training)
        try:
            theirs = run_in_torch(self._with(()), trial)
        except Exception as error:  # The user's forward may refuse such a mask.
            return not _came_from_torch(error)
        # Both sides are torch's: the module held to the long way, and the module left to itself.
        ours = run_in_torch(forced, trial)
        nudged = lambda: run_in_torch(self._with(()), trial, nudge=True)
        return ours.output.shape == theirs.output.shape and not comparison.first_difference(
            ours, theirs, nudged, trial.tolerance
        )

    def _answer(self, path: _Path, branch: Branch, batch: TorchBatch) -> bool | None:
        source = self._with(path.answers)
        sandbox = Sandbox(source, tensors_of(source), source.dtype, training=self._request.training)
        try:
            sandbox.call(batch)
        except Exception:  # It may still have asked.
            pass
        return dict(enumerate(sandbox.asked)).get(branch.number)

    def _with(self, answers: Answers) -> UserModule:
        return self._request.source.with_answers(answers)

    def _refusal(self, recording: Recording, branch: Branch) -> Refusal:
        text = recording.callers[branch.place].text
        line = f" at `{text}`" if text else ""  # A notebook or a prompt may keep no source.
        where = self._request.source.describe(recording.script.calls[branch.place].layer)
        return refusal(f"a branch on data{line}, in {where}", WITHOUT_VALUES)

    def _failure(self, error: Exception) -> Refusal:
        return refusal(f"a branch on data, whose other side fails ({error})", WITHOUT_VALUES)


def _masked(
    batch: TorchBatch, names: Collection[str], pattern: Callable[[torch.Tensor], torch.Tensor]
) -> TorchBatch:
    """`batch`, with each named mask true where `pattern` says of its places."""
    inputs = {
        name: pattern(torch.arange(x.numel())).view(x.shape).to(x.dtype) if name in names else x
        for name, x in batches.named(batch).items()
    }
    return inputs if isinstance(batch, dict) else inputs["input"]


def _is_mask(x: torch.Tensor) -> bool:
    return bool(((x == 0) | (x == 1)).all())


def _came_from_torch(error: Exception) -> bool:
    """An operation may fail only because these rows do not belong on that side."""
    trace = error.__traceback__
    # Every call into torch passes through `Sandbox.run`, and the forward's own `raise` does not.
    while trace is not None and trace.tb_frame.f_code is not Sandbox.run.__code__:
        trace = trace.tb_next
    return trace is not None and not isinstance(error, AssertionError)
