"""What is slow to make, kept by key: in memory, and for some caches on disk too."""

import collections
import contextlib
import pickle
import threading
import weakref
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any, TypeVar

from jaxgrad._base import disk, waiting
from jaxgrad._base.naming import name_of

T = TypeVar("T")


class _Entry:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.value: Any = None


class Cache:
    """Keeps the values used last. Threads that want the same one wait for a single build."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._slots: collections.OrderedDict[Hashable, _Entry] = collections.OrderedDict()
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return len(self._slots)

    def clear(self) -> None:
        with self._lock:
            self._slots.clear()

    def get(self, key: Hashable, build: Callable[[], T]) -> T:
        slot = self._slot(key)
        with slot.lock:
            if slot.value is None:
                slot.value = self._make(key, build)
            return slot.value

    def _slot(self, key: Hashable) -> _Entry:
        with self._lock:
            slot = self._slots.setdefault(key, _Entry())
            self._slots.move_to_end(key)
            while len(self._slots) > self.capacity:
                self._slots.popitem(last=False)
        return slot

    def _make(self, key: Hashable, build: Callable[[], T]) -> T:
        return build()


class LastingCache(Cache):
    """Later processes find its values on disk. They must hold no weights and no rows."""

    def __init__(self, capacity: int, *, doing: str) -> None:
        """`doing` tells a waiting user what a build is. It also tells the caches apart on disk."""
        super().__init__(capacity)
        self._doing = doing
        _LASTING.add(self)

    def holds(self, key: Hashable) -> bool:
        """Whether `get` would build nothing."""
        slot = self._slot(key)
        if slot.value is None:
            slot.value = self._load(key) or slot.value  # Another thread may have built it by now.
        return slot.value is not None

    def _make(self, key: Hashable, build: Callable[[], T]) -> T:
        value = self._load(key)
        if value is None:
            with waiting.stage(self._doing):
                value = build()
            self._store(key, value)
        return value

    # Whatever keeps a value from going to disk or coming back, such as a callback in a program,
    # costs only the time to build it.

    def _load(self, key: Hashable) -> Any:
        if (entry := self._entry(key)) and (stored := disk.read(*entry)):
            with contextlib.suppress(Exception):
                return pickle.loads(stored)
        return None

    def _store(self, key: Hashable, value: object) -> None:
        if entry := self._entry(key):
            with contextlib.suppress(Exception):
                disk.write(*entry, pickle.dumps(value))

    def _entry(self, key: Hashable) -> tuple[Path, str] | None:
        folder = disk.folder()
        name = name_of((self._doing, key)) if folder else None
        return (folder, name) if folder and name else None


_LASTING: weakref.WeakSet[LastingCache] = weakref.WeakSet()


def clear_cache() -> None:
    """Deletes the conversions and compiled programs that jaxgrad keeps, on disk and in memory.

    Nothing needs this for a right result: it only frees space, or shows what a first run costs.
    The folder is the platform's cache folder for the user, or the one that the environment variable
    `JAXGRAD_CACHE_DIR` names. Other files in it stay.
    """
    for cache in list(_LASTING):
        cache.clear()
    if folder := disk.folder():
        disk.clear(folder)
