"""Decides the branches on data that a graph can do without, and refuses the others.

Libraries guard such branches with `is_compiling()`, and a tracer then never sees them. Here they
run, so each must be shown to be harmless. Two kinds are:

- a check, whose other side only warns or raises;
- a short cut for a mask that is all true or all false, with the same results as the long way.
"""

import dataclasses
from collections.abc import Callable, Collection
from typing import NamedTuple

import torch

from jaxgrad._models.program import Ref, Subgraph
from jaxgrad._torch import comparison
from jaxgrad._torch.errors import Refusal, refusal
from jaxgrad._torch.graphs import batches, torch_side, trials
from jaxgrad._torch.graphs.batches import TorchBatch
from jaxgrad._torch.graphs.recording import Recording, record
from jaxgrad._torch.graphs.replay import WITHOUT_VALUES, Branch, Replayed, Request, replay
from jaxgrad._torch.graphs.sandbox import QUESTIONS, Sandbox
from jaxgrad._torch.graphs.source import Answers, UserModule, tensors_of
from jaxgrad._torch.graphs.trials import Trial
from jaxgrad._torch.graphs.writing import finished

_MOST_PATHS = 200


@dataclasses.dataclass(frozen=True)
class Path:
    """One way through a forward."""

    answers: Answers
    recording: Recording
    replayed: Replayed

    def program(self) -> Subgraph:
        """Without the numbers of its nodes, which count those that were dropped."""
        program = finished(self.replayed.draft, Ref(""), {})
        nodes = tuple((n.name, n.op, n.arguments, n.layer) for n in program.nodes)
        draft = self.replayed.draft._replace(
            nodes=nodes, output=program.output, updates=program.updates
        )
        return finished(draft, Ref(""), {})


class EvenMasks(NamedTuple):
    """Some inputs, with one value in all their places."""

    names: tuple[str, ...]
    value: bool

    def put_in(self, batch: TorchBatch) -> TorchBatch:
        return _masked(batch, self.names, lambda places: torch.full_like(places, self.value))


class Decider:
    def __init__(self, request: Request, natural: Recording) -> None:
        self._request, self._natural = request, natural
        self.tried: list[Answers] = []
        """The other paths that were run. The verdict holds while they do the same."""
        self.short_cuts: list[EvenMasks] = []
        """Likewise, the masks for which the forward takes a short cut."""

    def decide(self) -> tuple[Answers, Recording]:
        """The answers that suit all data, and what the forward does with them."""
        if not any(call.function.value in QUESTIONS for call in self._natural.script.calls):
            return (), self._natural
        path = self._decided(Path((), self._natural, replay(self._request, self._natural)))
        return path.answers, path.recording

    def _decided(self, path: Path) -> Path:
        """`path`, or a better one, with an answer for each of its branches."""
        branch = next(
            (b for b in path.replayed.branches if b.number not in dict(path.answers)), None
        )
        if branch is None:
            return path
        answer = path.recording.script.calls[branch.place].result
        own = dataclasses.replace(path, answers=(*path.answers, (branch.number, answer)))
        opposite = (*path.answers, (branch.number, not answer))

        general = self._for_ragged_masks(path, branch)
        if general is not None:
            taken = own if general == answer else self._followed(opposite)
            if taken is not None and self._suits_even_masks(taken := self._decided(taken), branch):
                return taken
        if path.recording.callers[branch.place].may_be_skipped and len(self.tried) < _MOST_PATHS:
            own, other = self._decided(own), self._followed(opposite)
            if other is None or self._decided(other).program() == own.program():
                return own
        raise self._refusal(path.recording, branch)

    def _followed(self, answers: Answers) -> Path | None:
        """None if the forward then raises by its own choice."""
        self.tried.append(answers)
        source, training = self._with(answers), self._request.training
        try:
            recording = record(source, self._natural.batch, training=training)
        except Exception as error:  # The user's forward may raise anything.
            if isinstance(error, Refusal) or _came_from_torch(error):
                raise self._failure(error) from error
            return None
        return Path(answers, recording, replay(self._request, recording))

    def _for_ragged_masks(self, path: Path, branch: Branch) -> bool | None:
        """The answer, if the branch reads only masks and gives one for all that are uneven."""
        inputs = batches.named(self._natural.batch)
        if not all(name in inputs and _is_mask(inputs[name]) for name in branch.origins):
            return None
        patterns = [
            lambda i: i > 0,
            lambda i: i == 0,
            lambda i: i < i.max(),
            lambda i: i == i.max(),
        ]
        ragged = [_masked(self._natural.batch, branch.origins, each) for each in patterns]
        answers = {self._answer(path, branch, each) for each in ragged}
        return answers.pop() if len(answers) == 1 else None

    def _suits_even_masks(self, path: Path, branch: Branch) -> bool:
        """Whether some even mask takes the other side, and each that does gets the same results."""
        taken, batch = dict(path.answers)[branch.number], self._natural.batch
        evens = [EvenMasks(tuple(sorted(branch.origins)), value) for value in (True, False)]
        others = [each for each in evens if self._answer(path, branch, each.put_in(batch)) != taken]
        self.short_cuts += others
        return bool(others) and all(self._is_same(path, each.put_in(batch)) for each in others)

    def _is_same(self, path: Path, batch: TorchBatch) -> bool:
        forced, training = self._with(path.answers), self._request.training
        batch, dtype = trials.widest(forced, batch, training=training)
        trial = Trial(trials.random_values(forced, dtype), batch, dtype, training)
        try:
            theirs = torch_side.run(self._with(()), trial)
        except Exception as error:  # The user's forward may refuse such a mask.
            return not _came_from_torch(error)
        ours = torch_side.run(forced, trial)
        nudged = lambda: torch_side.run(self._with(()), trial, nudge=True)
        return ours.output.shape == theirs.output.shape and not comparison.first_difference(
            ours, theirs, nudged, trial.tolerance
        )

    def _answer(self, path: Path, branch: Branch, batch: TorchBatch) -> bool | None:
        source = self._with(path.answers)
        sandbox = Sandbox(source, tensors_of(source), source.dtype, training=self._request.training)
        try:
            sandbox.call(batches.each(torch.clone, batch))
        except Exception:  # It may still have asked.
            pass
        return dict(enumerate(sandbox.asked)).get(branch.number)

    def _with(self, answers: Answers) -> UserModule:
        return dataclasses.replace(self._request.source, answers=answers)

    def _refusal(self, recording: Recording, branch: Branch) -> Refusal:
        text = recording.callers[branch.place].text
        where = self._request.source.describe(recording.script.calls[branch.place].layer)
        return refusal(f"a branch on data{text and f' at `{text}`'}, in {where}", WITHOUT_VALUES)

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
    while trace is not None and trace.tb_frame.f_code is not Sandbox.run.__code__:
        trace = trace.tb_next
    return trace is not None and not isinstance(error, AssertionError)
