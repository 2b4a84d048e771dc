"""A run's state on disk: the file of `fit`, and the folder of `fit_many` or `fit_tree`.

A checkpoint is a saved model with more arrays, under the prefix `TRAINING`. It resumes only the
call that wrote it: the same model, the same `RunIdentity`, and weights that the run has had.
"""

import contextlib
import dataclasses
import hashlib
import json
import os
import re
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import jax.numpy as jnp
import numpy as np

from jaxgrad._base import checks
from jaxgrad._base.cache import notes_on
from jaxgrad._base.types import Array, FilePath, Json, Leaves
from jaxgrad._engine.keys import digest
from jaxgrad._files import container, graphs, recipes, schema
from jaxgrad._files.arrays import generators, repeated
from jaxgrad._files.container import BEST, TRAINING
from jaxgrad._models.questions import after_training
from jaxgrad._models.seen_columns import columns_of
from jaxgrad._training.history import History
from jaxgrad._training.identity import RunIdentity, identity_of, traced_model, warn_of_upgrade
from jaxgrad._training.optimizer import rescaled_adam
from jaxgrad._training.plan import Plan
from jaxgrad._training.shared import Shared
from jaxgrad._training.step import State, StateLike

_METRIC = f"{TRAINING}metric."
_MASTER = f"{TRAINING}master."
_OPTIMIZER = f"{TRAINING}optimizer."


@dataclasses.dataclass(frozen=True)
class Snapshot:
    """A run at the end of an epoch."""

    state: StateLike
    history: History
    best: list[Array] | None = None
    """The model's leaves at its best epoch, if they are needed and are not the latest."""
    is_stopped: bool = False
    """Whether `on_epoch` has ended the run."""
    schedule: Json = None
    """The position of a PyTorch optimizer's options and of its scheduler."""

    @property
    def epochs(self) -> int:
        return len(self.history.seconds)

    @property
    def best_leaves(self) -> list[Array]:
        return self.state.leaves if self.best is None else self.best


class Checkpoint:
    """The file of `fit`. It is saved after each epoch, before `on_epoch` is called."""

    saves_every_epoch = True

    def __init__(self, path: FilePath, plan: Plan, identity: RunIdentity, shared: Shared) -> None:
        self._path, self._placement = Path(path), plan.job.placement
        self._is_behind = False
        """Whether `on_epoch` has changed the run since it was saved."""
        self._identity, self._header = self._described(plan, identity, shared)
        self._network, self._loader = plan.job.network, plan.loader

    @property
    def _names(self) -> list[str]:
        return list(self._network.parts.to_save(self._network.leaves))

    def follow(self, plan: Plan, *, are_arrays_edited: bool = False) -> None:
        """`on_epoch` has changed the run. Its file is then that of the call as it would be now."""
        before, identity = self._header, dataclasses.replace(identity_of(plan), data={})
        _, header = self._described(plan, identity, Shared())
        old, new = before["training"], header["training"]
        header["training"] = old | {
            "identity": old["identity"] | new["identity"],
            "traced": new["traced"],
        }
        if are_arrays_edited or self._digest(header) != self._digest(before):
            header["training"].setdefault("first", self._digest(before))
            self._header, self._is_behind = header, True
        self._network = plan.job.network

    def fall_behind(self) -> None:
        """`on_epoch` has changed what a snapshot holds."""
        self._is_behind = True

    def _digest(self, header: dict[str, Json]) -> str:
        """Of all in a header that `on_epoch` can change."""
        training = header["training"]
        options = [training["identity"].get(name) for name in self._identity.options]
        text = json.dumps(
            [header["model"], options, training["traced"]], sort_keys=True, default=str
        )
        return hashlib.sha256(text.encode()).hexdigest()

    def _described(
        self, plan: Plan, identity: RunIdentity, shared: Shared
    ) -> tuple[RunIdentity, dict[str, Json]]:
        job, names = plan.job, plan.job.network.parts.names
        # A file names each array once, and keeps one prefix for the arrays of the run.
        clashes = [*repeated(names), *(n for n in names if n.startswith(TRAINING))]
        if clashes:
            raise container.unwritable(
                self._path, f"the model's path {clashes[0]!r} is taken. Rename it."
            )
        recipe = recipes.describe(job.model)
        if not (job.network.is_stock and _is_complete(recipe)):
            what = "model or Objective" if job.network.objective else "model"
            functions = {what: traced_model(job)} | identity.functions
            identity = dataclasses.replace(identity, functions=functions)
        training = {
            "start": digest(*job.network.parts.to_save(job.network.leaves).values()),
            # It is in the gradients that the default Adam's moments are made of.
            "loss_weight": plan.units.function_weight,
        } | identity.header(shared)
        if plan.loan:
            position = plan.loan.position()
            plan.loan.require_plain(position)
            training["schedule"] = training["schedule_start"] = _as_text(position)
        return identity, {
            "model": recipe,
            "metadata": {},
            "keys": generators(job.network.parts),
            "seen_columns": columns_of(job.rows)._asdict(),
            "training": training,
            **schema.question_entry(after_training(plan.model, job.question)),
        }

    @contextlib.contextmanager
    def opened(self, start: Snapshot) -> Iterator[Snapshot]:
        """Holds the path for this run. Gives where the file left off, or `start` without one."""
        processes = self._placement.processes
        data = b""
        with contextlib.ExitStack() as stack:
            with processes.agreement():
                if processes.is_leader:  # The others may not see its disk.
                    self._require_writable()
                    stack.enter_context(sole_writer(self._path))
                    data = container.read_bytes(self._path) if self._path.exists() else b""
            data = processes.share(data)[0]
            yield self._resumed(container.parse(data, self._path), start) if data else start

    def is_due(self) -> bool:
        """Whether to save now that `on_epoch` has been called."""
        if self._loader and self._loader.position() != self._header["training"].get("loader"):
            self._is_behind = True  # It has drawn from a generator that the next epoch draws from.
        return self._is_behind

    def catch_up(self, snapshot: Snapshot, *, before: Leaves) -> None:
        """Saves what has not been saved yet. A stopped run goes on if it is called again."""
        if self._is_behind:
            self.save(dataclasses.replace(snapshot, is_stopped=False), before=before)

    def save(self, snapshot: Snapshot, *, before: Leaves) -> None:
        """`before` is what the model keeps if this is interrupted. Either file then resumes."""
        placement, state = self._placement, snapshot.state

        def named(prefix: str, leaves: Leaves) -> dict[str, Array]:
            exact = self._network.with_exact_constants(placement.fetch(leaves))
            return {prefix + n: leaf for n, leaf in self._network.parts.to_save(exact).items()}

        self._header["training"]["before"] = digest(*named("", before).values())
        self._header["training"]["is_stopped"] = snapshot.is_stopped
        if self._loader:
            self._header["training"]["loader"] = self._loader.position()
        if snapshot.schedule is not None:
            training = self._header["training"]
            training["schedule_before"] = training["schedule"]
            training["schedule"] = _as_text(snapshot.schedule)
        tensors = named("", state.leaves)
        curves = {n: getattr(snapshot.history, n) for n in ("train_loss", "val_loss", "seconds")}
        tensors |= {_METRIC + name: values for name, values in snapshot.history.metrics.items()}
        tensors |= {TRAINING + name: v for name, v in curves.items() if v is not None}
        tensors |= {f"{_OPTIMIZER}{i}": array for i, array in enumerate(state.optimizer)}
        tensors |= {_MASTER + path: array for path, array in state.masters.items()}
        if snapshot.history.val_loss is not None:
            tensors |= named(BEST, snapshot.best_leaves)
        contents = container.Contents(self._header, placement.fetch(tensors))
        with placement.processes.agreement():
            if placement.processes.is_leader:
                self._write(contents)
        self._is_behind = False

    def _write(self, contents: container.Contents) -> None:
        container.write(self._path, contents)

    def _require_writable(self) -> None:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        if not os.access(self._path.parent, os.W_OK):
            raise PermissionError(f"Cannot write the checkpoint {str(self._path)!r}.")

    def _resumed(self, contents: container.Contents, start: Snapshot) -> Snapshot:
        with self._reading():
            self._require_same_run(contents)
            saved = contents.header["training"]
            # The first release weighted no loss function, so its moments may be on another scale.
            factor = self._header["training"]["loss_weight"] / saved.get("loss_weight", 1.0)
            snapshot = self._snapshot(contents.tensors, start, factor)
            if start.schedule is not None:
                snapshot = dataclasses.replace(snapshot, schedule=json.loads(saved["schedule"]))
            position = saved["loader"] if self._loader else {}
        if self._loader:
            self._loader.resume(position, snapshot.epochs)
        return dataclasses.replace(snapshot, is_stopped=bool(saved.get("is_stopped")))

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        """A header or an array that is missing or malformed becomes an error about the file."""
        try:
            yield
        except (KeyError, TypeError, AttributeError, ZeroDivisionError) as error:
            raise container.unreadable(
                self._path, f"it is no whole checkpoint ({error!r})."
            ) from error

    def _snapshot(self, tensors: dict[str, np.ndarray], start: Snapshot, factor: float) -> Snapshot:
        like = start.state
        saved = [
            tensors[f"{_OPTIMIZER}{i}"]
            for i in range(sum(n.startswith(_OPTIMIZER) for n in tensors))
        ]
        if list(map(_outline, saved)) != list(map(_outline, like.optimizer)):
            raise self._refusal("a run with another optimizer")
        # A file may hold a bfloat16 model's moments in bfloat16, and no float32 copy of it.
        optimizer = [a.astype(b.dtype) for a, b in zip(saved, like.optimizer, strict=True)]
        if factor != 1:
            optimizer = rescaled_adam(optimizer, factor)
        leaves = self._leaves_in(tensors, "")
        by_path = dict(zip(self._network.architecture.paths, leaves, strict=True))
        masters = {
            path: np.asarray(tensors.get(_MASTER + path, by_path[path]), array.dtype)
            for path, array in like.masters.items()
        }
        has_best = BEST + self._names[0] in tensors
        best = self._leaves_in(tensors, BEST) if has_best else None
        history = dataclasses.replace(
            start.history,
            train_loss=tensors[f"{TRAINING}train_loss"],
            val_loss=tensors.get(f"{TRAINING}val_loss"),
            seconds=tensors[f"{TRAINING}seconds"],
            metrics={name: tensors[_METRIC + name] for name in start.history.metrics},
        )
        state, best = self._placement.replicate(
            (State(list(leaves), list(optimizer), dict(masters)), best)
        )
        return Snapshot(state, history, best)

    def _leaves_in(self, tensors: dict[str, np.ndarray], prefix: str) -> list[Array]:
        parts, leaves = self._network.parts, list(self._network.leaves)
        for i in parts.saved:
            leaves[i] = tensors[prefix + parts.names[i]]
        return leaves

    def _require_same_run(self, contents: container.Contents) -> None:
        theirs = contents.header.get("training")
        if theirs is None:
            raise ValueError(
                f"{str(self._path)!r} was written by save, not by fit. Pass another path as the "
                "checkpoint. To train that model further, load it first."
            )
        if theirs.get("first") == self._digest(self._header) != self._digest(contents.header):
            theirs = self._without_changes(contents)
        elif contents.header["model"] != self._header["model"]:
            self._require_same_graphs(contents.header["model"], theirs)
        # After Ctrl-C, or a finished run, the same model is passed again with its later weights.
        later = [
            digest(*(contents.tensors.get(prefix + name, 0) for name in self._names))
            for prefix in ("", BEST)
        ]
        self._require_same_call(theirs, later)
        if "first" in theirs:  # So that the original call can still resume, later on.
            self._header["training"]["first"] = theirs["first"]

    def _without_changes(self, contents: container.Contents) -> dict[str, Json]:
        """For the call that began a run, whose variables lack what `on_epoch` did to them."""
        ours, theirs = self._header["training"], contents.header["training"]
        lost = (
            f"on_epoch had changed the run in {str(self._path)!r}, but this call has the model, "
            "loss and options that it began with."
        )
        cure = "Make the callback's changes so far before you call fit."
        is_fitting = ours["identity"]["wrt"] == theirs["identity"]["wrt"]
        if not (is_fitting and set(self._names) <= contents.tensors.keys()):
            raise ValueError(f"{lost} With those it has other arrays to train. {cure}")
        checks.warn(f"{lost} It resumes with those, until on_epoch changes them again. {cure}")
        return theirs | {
            "identity": theirs["identity"] | self._identity.options,
            "traced": ours["traced"],
        }

    def _require_same_graphs(self, recipe: Json, theirs: dict[str, Json]) -> None:
        """For a recipe that is not this run's. Another release may read a module as other nodes."""

        def differ(*, with_programs: bool) -> bool:
            own, other = (
                graphs.condensed(each, with_programs=with_programs)
                for each in (self._header["model"], recipe)
            )
            return own != other

        is_upgraded = theirs["versions"] != self._header["training"]["versions"]
        if not is_upgraded or differ(with_programs=False):
            raise self._refusal("a run of another model")
        if differ(with_programs=True):
            warn_of_upgrade(self._path, ["model"])

    def _require_same_call(self, theirs: dict[str, Json], later: list[str]) -> None:
        """`later` has the digests of weights that the run is known to have reached."""
        ours = self._header["training"]
        if difference := self._identity.difference(ours, theirs, self._path):
            raise self._refusal(f"a run with {difference}")
        if ours["start"] not in (theirs["start"], theirs.get("before"), *later):
            raise self._refusal(
                "a run with other starting weights", "or pass load(checkpoint) as its model"
            )
        ours["start"] = theirs["start"]  # So that the original call can still resume, later on.
        if "schedule" in ours:
            # Like the model, the same optimizer may be passed again, with its later rates. One
            # that has been given `on_epoch`'s changes need not be where the run ever was.
            known = map(theirs.get, ("schedule_start", "schedule_before", "schedule"))
            if ours["schedule"] not in known and "first" not in theirs:
                raise self._refusal("a run with other options in its optimizer or its scheduler")
            ours["schedule_start"] = theirs["schedule_start"]

    def _refusal(self, source: str, other_way: str = "") -> ValueError:
        to_resume = f"repeat that call, {other_way}" if other_way else "repeat that call"
        return ValueError(
            f"The checkpoint {str(self._path)!r} was written by {source}. To resume, {to_resume}. "
            "To start anew, or to load it and train further, pass another path."
        )


def _as_text(position: Json) -> str:
    """A header may not hold infinity, which is where a plateau's best value starts."""
    return json.dumps(position, sort_keys=True)


def _outline(array: Array) -> tuple[tuple[int, ...], bool]:
    """The checksum of a file from the first release does not cover its dtypes."""
    return array.shape, jnp.issubdtype(array.dtype, jnp.inexact)


def _is_complete(recipe: dict[str, Json]) -> bool:
    """Whether a recipe says all that its model computes, so that no trace need be compared."""
    inner = recipe.get("members") or [recipe[key] for key in ("model", "networks") if key in recipe]
    return recipe["kind"] != "custom" and all(map(_is_complete, inner))


# The checkpoint of many networks: a folder with a file for each, and one that names the call.
#
# Every file is written atomically, and a network's course depends on no other's. So the files need
# not be of one moment, and a kill at any point leaves a folder that resumes.

_CALL = "call.safetensors"
_NO_USERS_FILE = re.compile(r"\..*|Thumbs\.db|desktop\.ini|lost\+found")
"""Our own lock and drafts, and what systems and notebooks put into a folder that looks empty."""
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
        # A model is trained even if the disk is full, and is then ahead of its file. What could not
        # be written stays with the model, by path, so that the same call goes on from there.
        self._unwritten = notes_on(plan.model).setdefault("unwritten", {})
        self._ahead: container.Contents | None = None

    def summary(self) -> dict[str, Json]:
        """What tells this run from others while it has no file."""
        recipe = json.dumps(self._header["model"], sort_keys=True, default=str)
        return self._header["training"] | {"model": hashlib.sha256(recipe.encode()).hexdigest()}

    def require_same(self, summary: dict[str, Json] | None) -> None:
        """Compares with the file, or without one with the `summary` of the call that began it."""
        with self._reading():
            if summary is not None and self._path in self._unwritten:  # A new folder starts anew.
                self._ahead = self._unwritten[self._path]
                self._require_same_run(self._ahead)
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
        if self._ahead is not None:
            start = self._resumed(self._ahead, start)
        elif self._path.exists():
            start = self._resumed(container.read(self._path), start)
            self._saved_epochs = start.epochs
        self._saved_at = time.monotonic()
        yield start

    def is_due(self) -> bool:
        return time.monotonic() - self._saved_at >= self._interval

    def catch_up(self, snapshot: Snapshot, *, before: Leaves) -> None:
        if self._is_behind or snapshot.epochs > self._saved_epochs:
            self.save(snapshot, before=before)

    def save(self, snapshot: Snapshot, *, before: Leaves) -> None:
        super().save(snapshot, before=before)
        self._saved_at, self._saved_epochs = time.monotonic(), snapshot.epochs

    def _write(self, contents: container.Contents) -> None:
        self._unwritten[self._path] = contents
        super()._write(contents)
        del self._unwritten[self._path]

    def _refusal(self, source: str, other_way: str = "") -> ValueError:
        return _of_another_call(self._path.parent, f"whose network {self._index} was {source}")


class Folder:
    """A folder that this call alone may write to. `call` has the options that are no run's own."""

    def __init__(self, path: Path, call: dict[str, Json]) -> None:
        self.path, self._call = path, call
        self._is_claimed = False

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
        # Only now is the folder known to be this call's, and its drafts safe to remove.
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
    others = sorted(n for n in os.listdir(path) if not _NO_USERS_FILE.fullmatch(n))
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


@contextlib.contextmanager
def sole_writer(checkpoint: Path) -> Iterator[None]:
    """Raises if another run, in any thread or process, is inside this block for the same file.

    The lock is the operating system's, on a hidden file beside the checkpoint. It ends with the
    process that holds it, so a killed run leaves nothing in the way.
    """
    import filelock  # It is slow to import, and only a run with a checkpoint needs it.

    target = Path(os.path.realpath(checkpoint))  # A link and its target share one lock.
    path = target.with_name(f".{target.name[:200]}.lock")  # A name has at most 255 bytes.
    # A soft lock is the file's existence, which would outlast a killed run.
    lock = filelock.FileLock(path, blocking=False, fallback_to_soft=False)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise ValueError(
            f"Another run is writing the checkpoint {str(checkpoint)!r}. Give each run a "
            "path of its own, or wait until that one has ended."
        ) from None
    except OSError as error:
        if error.filename is not None:  # It was opening the file that failed, not locking it.
            raise
        checks.warn(
            f"The file system cannot lock {str(checkpoint)!r} ({error.strerror}), so nothing "
            "stops a second run from overwriting it."
        )
    owner = os.getpid()
    try:
        yield
    finally:
        if os.getpid() == owner:  # A forked worker must leave its parent's lock alone.
            # Removed while it is held, or it might be the next run's lock that is removed.
            with contextlib.suppress(OSError):  # Windows removes no open file.
                path.unlink()
            lock.release()
