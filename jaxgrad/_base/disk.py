"""The cache's folder: named blobs that many processes read and write, and any of which may be lost.

Nothing here raises for the state of the folder. What cannot be read is a miss, and what cannot be
written is left out.
"""

import contextlib
import hashlib
import os
import re
import stat
import tempfile
import time
import warnings
from pathlib import Path

import platformdirs

MOST_BYTES = 2**30
_OURS = re.compile(r"[0-9a-f]{64}\.(jaxgrad|\w+\.draft)")
"""The user may name a folder that holds other files too, and those are never touched."""
_CHECKSUM_BYTES = hashlib.sha256().digest_size
_SECONDS_TO_WRITE = 3600
"""An older draft was left by a process that was killed."""


def folder() -> Path | None:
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


def read(folder: Path, name: str) -> bytes | None:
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


def write(folder: Path, name: str, contents: bytes) -> None:
    """An entry appears whole or not at all."""
    size = _CHECKSUM_BYTES + len(contents)
    if size > MOST_BYTES:
        return
    with contextlib.suppress(OSError):
        _shrink(folder, MOST_BYTES - size)
        descriptor, draft = tempfile.mkstemp(prefix=f"{name}.", suffix=".draft", dir=folder)
        try:
            with open(descriptor, "wb") as file:
                file.writelines([_checksum(name, contents), contents])
            os.replace(draft, folder / f"{name}.jaxgrad")
        finally:
            Path(draft).unlink(missing_ok=True)


def clear(folder: Path) -> None:
    with contextlib.suppress(OSError):
        _shrink(folder, -1)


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
