"""The orders of a run's epochs, each made once and, where it pays, before it is needed."""

import functools
import threading

import numpy as np

from jaxgrad._engine.threads import Prefetcher
from jaxgrad._training.batches import Batches, Drawn


class Shuffles:
    """Draws batches. For a run of known `steps` it can shuffle `ahead` groups of epochs early."""

    def __init__(self, batches: Batches, steps: int | None = None, ahead: int = 0) -> None:
        self._batches, self._ahead = batches, ahead if batches.shuffle else 0
        self._groups = -(-(steps or 0) // batches.steps_per_group)
        self._shuffler = Prefetcher(
            functools.partial(batches.orders, steps=steps), max(self._ahead, 1)
        )
        self._latest: dict[int, np.ndarray] = {}
        self._lock = threading.Lock()

    def draw(self, steps: range) -> Drawn:
        return self._batches.draw(steps, self._orders)

    def close(self) -> None:
        self._shuffler.close()

    def _orders(self, group: int) -> np.ndarray:
        if not self._batches.shuffle:
            group = 0  # They are all the same.
        with self._lock:  # Two ranges of steps may be staged at once.
            if group not in self._latest:
                self._latest.clear()  # First, so that two long orders are not held together.
                upcoming = range(group + 1, self._groups)[: self._ahead]
                self._latest[group] = self._shuffler.get(group, upcoming)
            return self._latest[group]
