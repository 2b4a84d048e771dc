"""Runs a forward's Python without computing anything: each call into torch is answered by a script.

It shows whether the forward still makes the calls of that script. That costs no arithmetic and no
copy of the weights, however large the model or the batch that the script tells of.
"""

import contextlib
import dataclasses
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import torch

from jaxgrad._torch.graphs import python_draws
from jaxgrad._torch.graphs.batches import TorchBatch
from jaxgrad._torch.graphs.recording import (
    LITERALS,
    Placeholder,
    Recorder,
    Recording,
    Script,
    decode,
)
from jaxgrad._torch.graphs.sandbox import TorchFunction
from jaxgrad._torch.graphs.source import UserModule
from jaxgrad._types import External, Shape


class Precedent(NamedTuple):
    """A recording in which the forward read no values, without its rows and constants."""

    script: Script
    reached: frozenset[str]
    key: Hashable


class _Departed(Exception):
    pass


class _Rehearsal(Recorder):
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
        call = (
            self._script.calls[len(self.calls)]
            if len(self.calls) < len(self._script.calls)
            else None
        )
        if call is None or call.function.value != func:
            raise _Departed
        if func in LITERALS and not isinstance(args[-1], torch.Tensor):
            return super().perform(func, args, kwargs)  # The graph needs their values.
        return self._admit(decode(call.result, self.tensor_in)), call.shape

    def as_asked(self, *call: External) -> None:
        return None

    def tensor_in(self, slot: Placeholder) -> torch.Tensor:
        return self.tensors[slot.number] if slot.number in self.tensors else next(self._blanks)


def rehearsed(source: UserModule, batch: TorchBatch, script: Script, *, training: bool) -> Script:
    """What the forward does if torch answers as in `script`, up to where it departs from that."""
    rehearsal, output = _Rehearsal(source, batch, script, training=training), None
    with contextlib.suppress(Exception):  # The user's forward may raise anything.
        output = rehearsal.call(rehearsal.inputs)
    return rehearsal.script(output)


def repeated(
    source: UserModule, batch: TorchBatch, last: Precedent, *, training: bool
) -> Recording | None:
    """What `record` would give, if that is `last` again."""
    before = python_draws.states()
    try:
        found = _Rehearsal(source, batch, last.script, training=training).record()
    except Exception:  # It has departed, and a real recording will say how.
        return None
    found = dataclasses.replace(found, reached=last.reached)
    return found if found.key == last.key and python_draws.states() == before else None


def _blanks() -> Iterator[torch.Tensor]:
    """Nothing reads these. They only need identities of their own, and come quickest by the lot.

    They are complex, so that they may require a gradient and are still never recast.
    """
    while True:
        yield from torch.empty(64, 0, dtype=torch.complex64).unbind()
