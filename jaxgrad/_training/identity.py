"""What makes a run this run, so that a checkpoint resumes only the call that wrote it."""

import collections
import dataclasses
import functools
import hashlib
import importlib.metadata
import re
from collections.abc import Hashable, Iterable
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

from jaxgrad._base import checks
from jaxgrad._base.types import Json
from jaxgrad._data.datasets import is_random
from jaxgrad._data.fields import Field
from jaxgrad._data.indices import spans
from jaxgrad._data.rows import ArrayRows, Rows
from jaxgrad._data.tables import TypedTable
from jaxgrad._engine.job import Job
from jaxgrad._engine.keys import digest, of_jaxpr, raw_bytes
from jaxgrad._training.plan import Plan
from jaxgrad._training.shared import Shared, data_key

TRACE_VERSION = 3
"""Raised by any change to jaxgrad that makes the same model, loss or optimizer trace differently.

Under one version, another trace means that the user changed something, and the run is refused.
Across versions it may be jaxgrad's doing, so the run resumes with a warning.
"""
_UNRECORDED: dict[str, Json] = {
    "privacy": None,
    "frozen_stats": [],
    "metrics": {},
    "monitor": None,
    "validation weights": None,
}
"""What a run had, if its file is older than the option. Other such entries are not compared."""
_TRACING_LIBRARIES = ("jaxgrad", "jax", "optax", "flax", "numpy", "torch")


@dataclasses.dataclass(frozen=True)
class RunIdentity:
    options: dict[str, Json]
    """Plain values. They mean the same in every release, so they must always be equal."""
    data: dict[str, Rows | None]
    functions: dict[str, Hashable]
    """What the user's own functions compute, by their traces."""

    def header(self, shared: Shared) -> dict[str, Json]:
        """Its entries in a checkpoint's `training` header."""

        def read_once(rows: Rows) -> _Digests:
            subset = None if rows.subset is None else digest(rows.subset)
            key = "digest", data_key(rows), subset
            return shared.once(key, lambda: _digests(rows), about=rows)

        found = {name: read_once(rows) for name, rows in self.data.items() if rows is not None}
        data = dict.fromkeys(self.data) | {name: each.whole for name, each in found.items()}
        return {
            "identity": self.options | data,
            "parts": {name: each.parts for name, each in found.items() if each.parts},
            "traced": {name: digest_key(key) for name, key in self.functions.items()},
            "versions": [*map(_version, _TRACING_LIBRARIES), TRACE_VERSION],
        }

    def difference(self, ours: dict[str, Json], theirs: dict[str, Json], path: Path) -> str | None:
        """How the run of the header `theirs` differs from this one, whose header is `ours`."""
        for name, value in ours["identity"].items():
            other = theirs["identity"].get(name, _UNRECORDED.get(name, value))
            is_same = other == value
            if name in self.data and None not in (value, other):
                is_same = self._has_same_rows(name, ours, theirs, path)
            if is_same:
                continue
            # The message shows no digests, which would tell the user nothing.
            is_digest = name in (*self.data, "sample_weight", "validation weights")
            return f"other {name}" + ("" if is_digest else f" ({other!r}, not {value!r})")

        changed = [
            name for name, own in ours["traced"].items() if theirs["traced"].get(name) != own
        ]
        if changed and ours["versions"] == theirs["versions"]:
            return f"another {changed[0]}"
        if changed:
            warn_of_upgrade(path, changed)
        return None

    def _has_same_rows(
        self, name: str, ours: dict[str, Json], theirs: dict[str, Json], path: Path
    ) -> bool:
        own, other = ours["parts"].get(name, []), theirs.get("parts", {}).get(name, [])
        # Rare augmentation may show itself to only one of the two calls.
        if len(own) == len(other) and None in own + other:
            return all(a == b or None in (a, b) for a, b in zip(own, other, strict=True))
        recorded = theirs["identity"][name]
        if recorded == ours["identity"][name] or self._was_read_as_floats(name, recorded):
            return True
        if None in own and "parts" not in theirs:  # A file without them may digest one such read.
            warn_of_upgrade(path, [name])
            return True
        return False

    def _was_read_as_floats(self, name: str, recorded: Json) -> bool:
        """The first release read ids as floats, for any model that did not refuse those."""
        rows = self.data.get(name)
        if not isinstance(rows, ArrayRows) or not isinstance(rows.x_field, Field):
            return False
        if not rows.x_field.is_integer:
            return False
        (table, field), *others = rows.tables
        floats = TypedTable(table, dataclasses.replace(field, dtype=np.dtype(np.float32)))
        return recorded == _digests(rows.with_tables([floats, *others], keep_positions=True)).whole


def identity_of(plan: Plan) -> RunIdentity:
    options, optimizer = plan.options, plan.optimizer
    functions: dict[str, Hashable] = {}
    if not isinstance(options.loss, str):
        functions["loss"] = plan.loss_key
    if plan.loan:  # Its state and its numbers move with the run, so the checkpoint compares those.
        functions["optimizer"] = optimizer.key
    elif options.optimizer is not None:
        functions["optimizer"] = optimizer.key, digest(*optimizer.start)
    if callable(options.learning_rate):
        # A schedule may be plain Python, so it is known by its values and not by a trace.
        parts = spans(plan.steps, 2**16)
        rates = (plan.rates.take(part.start, part.stop - part.start) for part in parts)
        functions["learning_rate"] = digest(*(each.astype(np.float32) for each in rates))
    scores = plan.validator.functions if plan.validator else {}
    for name, given in options.known_metrics.items():
        if name in scores and not isinstance(given, str):  # A `WholeSet` cannot be traced.
            functions[f"metric {name!r}"] = scores[name].full_key
    held = plan.validation_batches
    validation = plan.validator.rows if plan.validator and not (held and held.is_collated) else None
    # Such a loader's rows cannot be read without drawing. Its last epoch is compared on resuming.
    data = {"data": None if plan.is_collated else plan.job.rows, "validation": validation}
    return RunIdentity(plan.plain_options, data, functions)


def warn_of_upgrade(path: Path, changed: list[str]) -> None:
    """Traces and graphs differ between releases, and an upgrade must not strand a run."""
    checks.warn(
        f"The checkpoint {str(path)!r} was written with other versions of jaxgrad, JAX, Flax, "
        f"optax, NumPy or torch, so the {' and '.join(changed)} of this call cannot be shown to be "
        "the same. The run resumes. If you changed it, pass another checkpoint."
    )


def traced_model(job: Job) -> Hashable:
    """Tells models of one class and shape apart, such as by their dropout."""
    batch = job.batch(2)
    # Not `trial_train`: checkpoints hold digests of this trace, with JAX's default kind of key.
    forward = lambda leaves, x: job.network.train(leaves, x, jax.random.key(0))
    with jax.default_matmul_precision(None):  # A setting is no part of the model.
        closed = jax.make_jaxpr(forward)(job.network.leaves, batch)
    return of_jaxpr(closed), digest(*closed.consts)


def digest_key(key: Hashable) -> str:
    """A compile cache key as it would read in any process."""
    # The `repr` of an object may hold its address.
    return hashlib.sha256(re.sub(r"0x[0-9a-f]+", "", repr(key)).encode()).hexdigest()


class _Digests(NamedTuple):
    whole: str
    """Of the rows' values, or if those change from read to read, of their positions."""
    parts: list[str | None]
    """For a Dataset: of the positions, and then of each table, or None for one that changes."""


def _digests(rows: Rows) -> _Digests:
    if not any(table.is_lazy for table, _ in rows.tables):
        return _Digests(_joined(_hashed(rows.contents())), [])
    positions = _joined(_hashed([(rows.positions(),)]))
    if any(is_random(table) for table, _ in rows.tables):  # This spares it two slow passes.
        return _Digests(positions, [positions, *(None for _ in rows.tables)])
    first, second = _hashed(rows.contents()), _hashed(rows.contents())
    steady = [a.hex() if a == b else None for a, b in zip(first, second, strict=True)]
    return _Digests(_joined(first) if first == second else positions, [positions, *steady])


def _hashed(contents: Iterable[tuple[np.ndarray, ...]]) -> list[bytes]:
    """A hash of each stream, which does not depend on how it is cut into slabs."""
    hashers: dict[int, hashlib._Hash] = collections.defaultdict(hashlib.sha256)
    for slabs in contents:
        for stream, slab in enumerate(slabs):
            hashers[stream].update(raw_bytes(slab))
    return [each.digest() for each in hashers.values()]


def _joined(hashes: list[bytes]) -> str:
    return hashlib.sha256(b"".join(hashes)).hexdigest()


@functools.cache
def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None
