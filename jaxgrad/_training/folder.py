"""The checkpoint of many networks: a folder with a file for each, and one that names the call.

Every file is written atomically, and a network's course depends on no other's. So the files need
not be of one moment, and a kill at any point leaves a folder that resumes.
"""

import contextlib
import hashlib
import json
import os
import re
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from jaxgrad._base import checks
from jaxgrad._files import container
from jaxgrad._training.checkpoint import Checkpoint, Snapshot
from jaxgrad._training.identity import RunIdentity
from jaxgrad._training.lock import sole_writer
from jaxgrad._training.plan import Plan
from jaxgrad._training.shared import Shared
from jaxgrad._types import FilePath, Json, Leaves

_CALL = "call.safetensors"
_LOCK = f".{_CALL}.lock"
_DRAFT = re.compile(r"\.(call|network-\d+)\.safetensors\.[0-9a-f]+\.tmp")
"""What a kill in the middle of a write leaves."""

_SECONDS_BETWEEN_SAVES = 5.0
_SECONDS_FOR_EACH_IN_A_STACK = 0.1
"""A stack waits while each of its networks is saved, so a large one is saved less often."""


class NetworkFile(Checkpoint):
    """One network's file. It is saved at intervals, and however its run ends, short of a kill."""

    saves_every_epoch = False

    def __init__(
        self, folder: Path, plan: Plan, identity: RunIdentity, shared: Shared, slots: int
    ) -> None:
        """`slots` is the size of its stack, or 1."""
        super().__init__(folder / f"network-{plan.index}.safetensors", plan, identity, shared)
        self._index = plan.index
        self._interval = max(_SECONDS_BETWEEN_SAVES, _SECONDS_FOR_EACH_IN_A_STACK * slots)
        self._saved_at, self._saved_epochs = 0.0, 0

    def summary(self) -> dict[str, Json]:
        """What tells this run from others while it has no file."""
        recipe = json.dumps(self._header["model"], sort_keys=True, default=str)
        return self._header["training"] | {"model": hashlib.sha256(recipe.encode()).hexdigest()}

    def require_same(self, summary: dict[str, Json] | None) -> None:
        """Compares with the file, or without one with the `summary` of the call that began it."""
        with self._reading():
            if self._path.exists():
                self._require_same_run(container.read(self._path))
            elif summary is not None:
                # A digest cannot show that two releases read a module alike. The network has not
                # begun, so nothing is lost, and its starting weights are still compared.
                is_upgraded = summary["versions"] != self.summary()["versions"]
                if summary["model"] != self.summary()["model"] and not is_upgraded:
                    raise self._refusal("a run of another model")
                self._require_same_call(summary, later=[])

    @contextlib.contextmanager
    def opened(self, start: Snapshot) -> Iterator[Snapshot]:
        """The folder's lock covers this file."""
        if self._path.exists():
            start = self._resumed(container.read(self._path), start)
        self._saved_at, self._saved_epochs = time.monotonic(), len(start.history.seconds)
        yield start

    def is_due(self) -> bool:
        return time.monotonic() - self._saved_at >= self._interval

    def catch_up(self, snapshot: Snapshot, *, before: Leaves) -> None:
        if len(snapshot.history.seconds) > self._saved_epochs:
            self.save(snapshot, before=before)

    def save(self, snapshot: Snapshot, *, before: Leaves) -> None:
        super().save(snapshot, before=before)
        self._saved_at, self._saved_epochs = time.monotonic(), len(snapshot.history.seconds)

    def _refusal(self, source: str, other_way: str = "") -> ValueError:
        return _of_another_call(self._path.parent, f"whose network {self._index} was {source}")


class Folder:
    """A folder that this call alone may write to. `call` has the options that are no run's own."""

    def __init__(self, path: Path, call: dict[str, Json]) -> None:
        self.path, self._call, self._is_claimed = path, call, False

    def admit(self, files: Sequence[NetworkFile]) -> None:
        """Raises before anything is written, unless all these networks go on from what is there.

        The first networks to be admitted stand for the call.
        """
        saved = None if self._is_claimed else self._saved_summaries(len(files))
        for i, file in enumerate(files):
            file.require_same(saved[i] if saved else None)
        if self._is_claimed:
            return
        if saved is None:
            header = {"call": self._call, "networks": [file.summary() for file in files]}
            count = {"count": np.array(len(files))}  # safetensors needs at least one array.
            container.write(self.path / _CALL, container.Contents(header, count))
        for name in filter(_DRAFT.fullmatch, os.listdir(self.path)):
            (self.path / name).unlink()
        self._is_claimed = True

    def _saved_summaries(self, count: int) -> list[dict[str, Json]] | None:
        if not (self.path / _CALL).exists():
            return None
        header = container.read(self.path / _CALL).header
        call, summaries = header.get("call"), header.get("networks")
        if not isinstance(call, dict) or not isinstance(summaries, list):
            raise _of_other_files(self.path, [_CALL])
        theirs = call | {"number of networks": len(summaries)}
        for name, value in (self._call | {"number of networks": count}).items():
            if theirs.get(name) != value:
                values = "" if name == "data" else f" ({theirs.get(name)!r}, not {value!r})"
                raise _of_another_call(self.path, f"which differs in its {name}{values}")
        return summaries


@contextlib.contextmanager
def locked_folder(given: FilePath | None, call: dict[str, Json]) -> Iterator[Folder | None]:
    if given is None:
        yield None
        return
    is_path = isinstance(given, str | os.PathLike) and os.fspath(given) != ""
    if not is_path or (os.path.exists(given) and not os.path.isdir(given)):
        raise ValueError(f"checkpoint must be a folder's path here, but got {given!r}.")
    path = Path(given).absolute()  # A callback may change the working folder.
    path.mkdir(parents=True, exist_ok=True)
    others = sorted(n for n in os.listdir(path) if n != _LOCK and not _DRAFT.fullmatch(n))
    if others and _CALL not in others:
        raise _of_other_files(path, others)
    with sole_writer(path / _CALL):
        yield Folder(path, call)


def _of_other_files(path: Path, names: list[str]) -> ValueError:
    return ValueError(
        f"The folder {str(path)!r} is no checkpoint of fit_many or fit_tree: it holds "
        f"{checks.listing(names, 3)}. Pass a new or empty folder."
    )


def _of_another_call(path: Path, difference: str) -> ValueError:
    return ValueError(
        f"The checkpoint {str(path)!r} was written by another call, {difference}. To resume, "
        "repeat that call. To start anew, pass another folder."
    )
