"""A run's state on disk, and the check that a call is the one that wrote it."""

import dataclasses
import hashlib
import importlib.metadata
import os
import re
from pathlib import Path
from typing import Any

import jax

from jaxgrad._data.rows import Rows
from jaxgrad._engine.fingerprint import digest, of_jaxpr, raw_bytes
from jaxgrad._engine.job import Job
from jaxgrad._files import container, recipes
from jaxgrad._files.saving import TRAINING
from jaxgrad._training.history import History
from jaxgrad._training.stepper import State
from jaxgrad._types import Array


@dataclasses.dataclass(frozen=True)
class Snapshot:
    """A run at the end of an epoch."""

    state: State
    history: History
    best: list[Array] | None = None
    """With `patience`, the model's leaves at its best epoch."""


class Checkpoint:
    """`identity` names the run's data and options, and `traced` the functions among them."""

    def __init__(
        self, path: Any, model: Any, job: Job, identity: dict[str, Any], traced: dict[str, Any]
    ) -> None:
        self._path, self._job = Path(path), job
        self._names = job.network.parts.names
        traced = {"model": _traced_forward(job)} | traced
        self._header: dict[str, Any] = {
            "model": recipes.describe(model),
            "metadata": {},
            "training": {
                "start": digest(*job.network.leaves),
                "identity": identity,
                "traced": {name: _digest_key(key) for name, key in traced.items()},
                "versions": [_version(name) for name in ("jaxgrad", "jax", "optax")],
            },
        }

    def resume(self, start: Snapshot) -> Snapshot:
        """Where the file left off, or `start` if there is no file yet."""
        placement, data = self._job.placement, b""
        with placement.processes.agreement():
            if placement.processes.is_leader:  # The others may not see its disk.
                data = self._read()
        data = placement.processes.share(data)[0]
        if not data:
            return start
        contents = container.parse(data[1:], self._path)
        self._require_same_run(contents)
        tensors, like = contents.tensors, start.state.optimizer
        optimizer = [tensors.get(f"{TRAINING}optimizer.{i}") for i in range(len(like))]
        if [getattr(array, "shape", None) for array in optimizer] != [
            array.shape for array in like
        ]:
            raise self._refusal("another optimizer")

        def leaves(prefix: str) -> list[Array]:
            return placement.replicate([tensors[prefix + name] for name in self._names])

        history = (tensors.get(TRAINING + field.name) for field in dataclasses.fields(History))
        has_best = f"{TRAINING}best.{self._names[0]}" in tensors
        return Snapshot(
            State(leaves(""), placement.replicate(optimizer)),
            History(*history),  # type: ignore[arg-type]
            leaves(f"{TRAINING}best.") if has_best else None,
        )

    def save(self, snapshot: Snapshot, *, before: Snapshot) -> None:
        """If this is interrupted, the model is left as it was `before`, whichever file remains."""
        placement = self._job.placement
        self._header["training"]["before"] = digest(*placement.fetch(before.state.leaves))
        extra = {name: v for name, v in vars(snapshot.history).items() if v is not None}
        extra |= {f"optimizer.{i}": v for i, v in enumerate(snapshot.state.optimizer)}
        extra |= {f"best.{n}": v for n, v in zip(self._names, snapshot.best or (), strict=False)}
        tensors = dict(zip(self._names, snapshot.state.leaves, strict=True))
        tensors = placement.fetch(tensors | {TRAINING + name: v for name, v in extra.items()})
        with placement.processes.agreement():
            if placement.processes.is_leader:
                container.write(self._path, container.Contents(self._header, tensors))

    def _read(self) -> bytes:
        """The file behind one marker byte, so that an empty file differs from none."""
        self._path.parent.mkdir(parents=True, exist_ok=True)
        if not os.access(self._path.parent, os.W_OK):
            raise PermissionError(f"Cannot write the checkpoint {str(self._path)!r}.")
        return b"+" + self._path.read_bytes() if self._path.exists() else b""

    def _require_same_run(self, contents: container.Contents) -> None:
        ours, theirs = self._header["training"], contents.header.get("training")
        if theirs is None:
            raise ValueError(
                f"{str(self._path)!r} was written by save, not by fit. Pass another path as the "
                "checkpoint. To train that model further, load it first."
            )
        if contents.header["model"] != self._header["model"]:
            raise self._refusal("a run of another model")
        for name, value in ours["identity"].items():
            if (other := theirs["identity"].get(name)) != value:
                values = "" if len(str(value)) == 64 else f" ({other!r}, not {value!r})"
                raise self._refusal(f"a run with other {name}{values}")
        # Traces differ between releases, and an upgrade must not strand a run.
        for name, value in ours["traced"].items() if ours["versions"] == theirs["versions"] else ():
            if theirs["traced"].get(name) != value:
                raise self._refusal(f"a run with another {name}")

        # After Ctrl-C, or a finished run, the same model is passed again with its later weights.
        later = [
            digest(*(contents.tensors.get(prefix + name, 0) for name in self._names))
            for prefix in ("", f"{TRAINING}best.")
        ]
        if ours["start"] not in (theirs["start"], theirs["before"], *later):
            raise self._refusal("a run with other starting weights")
        ours["start"] = theirs["start"]

    def _refusal(self, source: str) -> ValueError:
        return ValueError(
            f"The checkpoint {str(self._path)!r} was written by {source}. To resume, repeat that "
            "call. To start anew, or to load it and train further, pass another path."
        )


def digest_rows(rows: Rows) -> str:
    """It does not depend on how the rows are cut into slabs."""
    hashers = hashlib.sha256(), hashlib.sha256()
    for pair in rows.contents():
        for hasher, slab in zip(hashers, pair, strict=True):
            hasher.update(raw_bytes(slab))
    return hashlib.sha256(hashers[0].digest() + hashers[1].digest()).hexdigest()


def _traced_forward(job: Job) -> Any:
    """Tells models of one class and shape apart, such as by their dropout."""
    field = job.rows.x_field
    batch = jax.ShapeDtypeStruct((2, *field.shape), field.dtype)
    forward = lambda leaves, x: job.network.train(leaves, x, jax.random.key(0))
    with jax.default_matmul_precision(None):  # A setting is no part of the model.
        closed = jax.make_jaxpr(forward)(job.network.leaves, batch)
    return of_jaxpr(closed), digest(*closed.consts)


def _digest_key(key: Any) -> str:
    """A compile cache key as it would read in any process."""
    return hashlib.sha256(re.sub(r"0x[0-9a-f]+", "", repr(key)).encode()).hexdigest()


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None
