"""Finds a forward that draws from Python's or NumPy's global generator.

Any thread may move those generators. But others run only where this one lets go of the GIL, and
the forward draws at the same place each time. So the states are read between its calls into torch,
in a way that keeps the GIL.
"""

import ctypes
import random
from collections.abc import Hashable

import numpy as np
import torch

from jaxgrad._torch.graphs import batches
from jaxgrad._torch.graphs.batches import TorchBatch
from jaxgrad._torch.graphs.sandbox import Sandbox
from jaxgrad._torch.graphs.source import UserModule, tensors_of
from jaxgrad._types import External

_MT19937_BYTES = 4 * (624 + 1)
"""Its words, and its position among them."""


def states() -> Hashable:
    generator = np.random.get_bit_generator()  # type: ignore[attr-defined]
    if type(generator) is not np.random.MT19937:
        return random.getstate(), repr(generator.state)
    # Its `state` would allocate an array, for which NumPy lets go of the GIL.
    return random.getstate(), ctypes.string_at(generator.ctypes.state_address, _MT19937_BYTES)


def are_made(source: UserModule, batch: TorchBatch, *, training: bool) -> bool:
    def moves() -> set[int]:
        # Of two calls, since NumPy draws normal numbers in pairs.
        listeners = (
            _Listener(source, tensors_of(source), source.dtype, training=training) for _ in range(2)
        )
        return {stretch for each in listeners for stretch in each.moves_in(batch)}

    always = moves()
    for _ in range(8):
        always = always and always & moves()
    return bool(always)


class _Listener(Sandbox):
    """Notes the stretches between two calls into torch in which a state has moved."""

    _moved: tuple[bool, ...] = ()
    _states: Hashable = None

    def moves_in(self, batch: TorchBatch) -> set[int]:
        batch = batches.each(torch.clone, batch)
        self._moved, self._states = (), states()
        self.call(batch)
        moved = *self._moved, states() != self._states
        return {stretch for stretch, has_moved in enumerate(moved) if has_moved}

    def __torch_function__(self, *call: External, **keywords: External) -> External:
        self._moved += (states() != self._states,)
        try:
            return super().__torch_function__(*call, **keywords)
        finally:
            self._states = states()
