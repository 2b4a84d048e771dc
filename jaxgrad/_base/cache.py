"""What is slow to make, kept by key: in memory, and for some caches on disk too."""

import collections
import contextlib
import hashlib
import os
import pickle
import re
import stat
import tempfile
import threading
import time
import warnings
import weakref
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any, TypeVar

import platformdirs

from jaxgrad._base import waiting
from jaxgrad._base.naming import name_of

T = TypeVar("T")

_MOST_BYTES = 2**30
_OURS = re.compile(r"[0-9a-f]{64}\.(jaxgrad|\w+\.draft)")
"""The user may name a folder that holds other files too, and those are never touched."""
_CHECKSUM_BYTES = hashlib.sha256().digest_size
_SECONDS_TO_WRITE = 3600
"""An older draft was left by a process that was killed."""


class _Slot:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.value: Any = None


class Cache:
    """Keeps the values used last. Threads that want the same one wait for a single build."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._slots: collections.OrderedDict[Hashable, _Slot] = collections.OrderedDict()
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return len(self._slots)

    def clear(self) -> None:
        with self._lock:
            self._slots.clear()

    def get(self, key: Hashable, build: Callable[[], T]) -> T:
        slot = self._slot(key)
        with slot.lock:  # Each key has its own, so that different values are built side by side.
            if slot.value is None:
                slot.value = self._make(key, build)
            return slot.value

    def _slot(self, key: Hashable) -> _Slot:
        with self._lock:
            slot = self._slots.setdefault(key, _Slot())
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
        if (entry := self._entry(key)) and (stored := _read(*entry)):
            with contextlib.suppress(Exception):
                return pickle.loads(stored)
        return None

    def _store(self, key: Hashable, value: object) -> None:
        if entry := self._entry(key):
            with contextlib.suppress(Exception):
                _write(*entry, pickle.dumps(value))

    def _entry(self, key: Hashable) -> tuple[Path, str] | None:
        folder = cache_folder()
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
    if folder := cache_folder():
        with contextlib.suppress(OSError):
            _shrink(folder, room=-1)


class _Notes(weakref.ref[Any]):
    """A weak reference with a dict. Python lists an object's weak references, so it is found."""

    contents: dict[str, Any]


def notes_on(owner: object) -> dict[str, Any]:
    """A dict that lives as long as `owner`, for an object that must not be given an attribute.

    A `WeakKeyDictionary` would not do: arrays have no hash, and a model may define equality.
    """
    for reference in weakref.getweakrefs(owner):
        if type(reference) is _Notes:
            return reference.contents
    notes = _Notes(owner)
    notes.contents = {}
    weakref.finalize(owner, lambda: notes)  # This holds the notes until their owner is gone.
    return notes.contents


# The folder holds named blobs that many processes read and write, and any of which may be lost.
# Nothing below raises for its state: what cannot be read is a miss, and what cannot be written is
# left out.


def cache_folder() -> Path | None:
    """Where the cache is, or None if it is off or cannot be trusted."""
    named = os.environ.get("JAXGRAD_CACHE_DIR")
    if named == "":
        return None
    try:
        path = Path(named or platformdirs.user_cache_dir("jaxgrad", appauthor=False)).expanduser()
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        if _is_private(path.stat()):
            return path
    except (OSError, RuntimeError):  # The second is for a user without a home.
        return None
    warnings.warn(
        f"Other users can write to {str(path)!r}, so jaxgrad keeps no programs there, and compiles "
        "in every run. Make it yours alone with chmod 700, or set JAXGRAD_CACHE_DIR.",
        stacklevel=1,  # Python then shows it once, and not for each line that calls jaxgrad.
    )
    return None


def _read(folder: Path, name: str) -> bytes | None:
    path = folder / f"{name}.jaxgrad"
    try:
        with path.open("rb") as file:
            if not _is_private(os.fstat(file.fileno())):
                return None
            checksum, contents = file.read(_CHECKSUM_BYTES), file.read()
    except OSError:
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # An entry's time is that of its last use.
    return contents if checksum == _checksum(name, contents) else None


def _write(folder: Path, name: str, contents: bytes) -> None:
    """An entry appears whole or not at all."""
    size = _CHECKSUM_BYTES + len(contents)
    if size > _MOST_BYTES:
        return
    with contextlib.suppress(OSError):
        _shrink(folder, _MOST_BYTES - size)
        descriptor, draft = tempfile.mkstemp(prefix=f"{name}.", suffix=".draft", dir=folder)
        try:
            with open(descriptor, "wb") as file:
                file.writelines([_checksum(name, contents), contents])
            os.replace(draft, folder / f"{name}.jaxgrad")
        finally:
            Path(draft).unlink(missing_ok=True)


def _is_private(status: os.stat_result) -> bool:
    """An entry is code, so whoever can write one can run anything as this user."""
    if os.name == "nt":  # Windows has no such bits, and keeps a profile's folders private itself.
        return True
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _checksum(name: str, contents: bytes) -> bytes:
    """It covers the name, so that no entry can stand in for another."""
    hasher = hashlib.sha256(name.encode())
    hasher.update(contents)
    return hasher.digest()


def _shrink(folder: Path, room: int) -> None:
    """Drops abandoned drafts, and the entries that were used longest ago until the rest fit."""
    files = []
    for entry in os.scandir(folder):
        with contextlib.suppress(FileNotFoundError):  # Another process has just dropped it.
            if _OURS.fullmatch(entry.name):
                files.append((entry.stat().st_mtime, entry.stat().st_size, Path(entry)))
    for used_at, size, path in sorted(files, reverse=True):
        room -= size
        if room < 0 or (path.suffix == ".draft" and time.time() - used_at > _SECONDS_TO_WRITE):
            path.unlink(missing_ok=True)
