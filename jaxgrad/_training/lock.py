"""Keeps two runs from writing one checkpoint.

The lock is the operating system's, on a hidden file beside the checkpoint. It ends with the
process that holds it, so a killed run leaves nothing in the way.
"""

import contextlib
import errno
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from jaxgrad._base import checks

_HELD: set[int] = set()
"""The descriptors of this process's locks."""


@contextlib.contextmanager
def sole_writer(checkpoint: Path) -> Iterator[None]:
    """Raises if another run, in any thread or process, is inside this block for the same file."""
    target = Path(os.path.realpath(checkpoint))
    path = target.with_name(f".{target.name[:200]}.lock")
    descriptor = _acquire(path, checkpoint)
    try:
        yield
    finally:
        if descriptor in _HELD:  # In a forked child it is not.
            _HELD.discard(descriptor)
            with contextlib.suppress(OSError):  # Windows removes no open file.
                path.unlink()
            os.close(descriptor)


def _acquire(path: Path, checkpoint: Path) -> int:
    while True:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            _lock(descriptor)
        except OSError as error:
            if error.errno in (errno.EAGAIN, errno.EACCES):
                os.close(descriptor)
                raise ValueError(
                    f"Another run is writing the checkpoint {str(checkpoint)!r}. Give each run a "
                    "path of its own, or wait until that one has ended."
                ) from None
            checks.warn(
                f"The file system cannot lock {str(checkpoint)!r} ({error.strerror}), so nothing "
                "stops a second run from overwriting it."
            )
        # The last holder may have removed the file between our opening and our locking it.
        with contextlib.suppress(FileNotFoundError):
            if os.path.samestat(os.fstat(descriptor), path.stat()):
                _HELD.add(descriptor)
                return descriptor
        os.close(descriptor)


def _close_in_child() -> None:
    """A forked worker would otherwise keep the lock after its parent was killed."""
    while _HELD:
        os.close(_HELD.pop())


if sys.platform == "win32":
    import msvcrt

    def _lock(descriptor: int) -> None:
        msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)

else:
    import fcntl

    def _lock(descriptor: int) -> None:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)

    os.register_at_fork(after_in_child=_close_in_child)
