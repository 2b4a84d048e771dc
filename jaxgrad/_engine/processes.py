"""What several processes say to each other, so that they keep in step and fail together."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator

import jax
import numpy as np
from jax.experimental import multihost_utils


@dataclasses.dataclass
class Agreement:
    """What a process says of its work at the end of `Processes.agreement`."""

    view: str = ""


@dataclasses.dataclass(frozen=True)
class Processes:
    """The processes that share a piece of work. Alone, a process says nothing to anyone."""

    are_several: bool = False

    @property
    def is_leader(self) -> bool:
        """Whether this is the process that writes files and draws bars."""
        return not self.are_several or jax.process_index() == 0

    def share(self, message: bytes) -> list[bytes]:
        """Every process's message, in order of rank. All must call this at the same point."""
        if not self.are_several:
            return [message]
        own = np.frombuffer(message, np.uint8)
        lengths = multihost_utils.process_allgather(np.int32(len(own)))
        room = 2 ** math.ceil(math.log2(max(lengths.max(), 1024)))  # Few sizes, few compiles.
        rows = multihost_utils.process_allgather(np.pad(own, (0, room - len(own))))
        return [row[:length].tobytes() for row, length in zip(rows, lengths, strict=True)]

    @contextlib.contextmanager
    def agreement(self) -> Iterator[Agreement]:
        """Raises in every process if the block fails in one, or if they give different views.

        Otherwise the rest would wait for ever in their next collective.
        """
        agreement = Agreement()
        try:
            yield agreement
        except Exception as error:
            self.share(f"{type(error).__name__}: {error}".encode())
            raise
        views = [view.decode() for view in self.share(agreement.view.encode())]
        if len(set(views)) > 1:
            raise ValueError(
                "Every process must pass the same model, data and options, but they differ."
                + "".join(f"\n  Process {i}: {view or 'no error'}" for i, view in enumerate(views))
            )
