"""Shows that padding changes no result, by computing some rows with it and without."""

import copy
import dataclasses
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgrad._base.types import Array, Leaves, PyTree
from jaxgrad._data.lengths import Size
from jaxgrad._data.padded import name_of
from jaxgrad._data.rows import Rows
from jaxgrad._data.tables import Table, TypedTable
from jaxgrad._engine.job import Job

if TYPE_CHECKING:
    from jaxgrad._engine.passes import Pass

SAMPLE_ROWS = 16
_UNPADDED_ROWS = 12

PAD_YOURSELF = "If the padding is meant to count, pad the rows yourself and pass arrays."
_IN_THE_MODEL = (
    "The model must leave padded positions out. Give it a mask or the lengths as an input, and use "
    "that in attention, in means and maxima over positions, and to find an RNN's last state. It "
    "must not take a row's length from x.shape."
)


class Sample(NamedTuple):
    """Some rows that fit a size below the longest. The first `unpadded` have just that size."""

    size: Size
    positions: np.ndarray
    unpadded: int


def at_size(job: Job, size: Size, positions: np.ndarray) -> Job:
    """The job for plain rows of one size. Those at `positions` fit it."""
    assert job.prepare_size is not None
    if size == job.lengths.longest:
        return dataclasses.replace(job, prepare_size=None)
    other = job.prepare_size(size, positions)
    # What a function has given the job since it left the door.
    loss = job.loss if job.rows.y_field is None else other.loss
    return dataclasses.replace(other, loss=loss, argument=job.argument, weights=job.weights)


def samples(job: Job) -> Iterator[Sample]:
    """The best first. Rows outside the subset serve too, so that every subset takes the same."""
    lengths, own = job.lengths, job.rows.positions()

    def is_readable(position: int) -> bool:
        try:
            job.rows.read(np.array([position]))
        except ValueError:  # If the row is in use, it is reported then.
            return False
        return True

    for size, exact in lengths.unpadded():
        exact = exact[np.argsort(~np.isin(exact, own), kind="stable")]
        unpadded = list(filter(is_readable, exact[:_UNPADDED_ROWS]))
        # These show a fault that spares some lengths, as a stride's may.
        shorter = own[lengths.fit_in(size, own) & lengths.own[own].all(axis=1)]
        shorter = shorter[~np.isin(shorter, exact)][: SAMPLE_ROWS - _UNPADDED_ROWS]
        if unpadded:
            yield Sample(size, np.array([*unpadded, *filter(is_readable, shorter)]), len(unpadded))


def enough_samples(job: Job) -> Iterator[Sample]:
    """Until each axis has been padded in one of them. As a rule the first does that."""
    is_left = job.lengths.is_ragged.copy()
    for sample in samples(job):
        is_padded = np.not_equal(sample.size, job.lengths.longest)
        if (is_left & is_padded).any():
            yield sample
        is_left &= ~is_padded
        if not is_left.any():
            return


def at_one_length(job: Job, make: Callable[[Job], "Pass"]) -> Job:
    """`job` for plain rows of the longest size, once padding is shown not to change a pass."""
    if job.prepare_size is None:
        return job
    longest = dataclasses.replace(job, prepare_size=None)
    for sample in enough_samples(job):
        unpadded = make(at_size(job, sample.size, sample.positions))
        require_same_results(job, sample, unpadded, make(longest))
    return longest


def require_no_positions(job: Job) -> None:
    """For a score over all of a row's outputs. Without targets, nothing marks those of padding."""
    if job.prepare_size is None or job.rows.y_field is not None:
        return
    for sample in enough_samples(job):
        if at_size(job, sample.size, sample.positions).output != job.output:
            raise ValueError(
                "Padding changes the results: the model has an output for each position, and those "
                "of the padding would count too. Pass the rows of each length as an array of their "
                f"own, or pool the outputs in the model. {PAD_YOURSELF}"
            )


def require_same_results(job: Job, sample: Sample, unpadded: "Pass", padded: "Pass") -> None:
    """Raises unless the two passes agree: one at the sample's size, and one at the longest."""
    short, long = held_rows(job.rows, sample, unpadded.job.rows)

    def results(run: "Pass", rows: Rows, leaves: Leaves | None = None) -> PyTree:
        if (weights := run.job.weights) is not None:  # Those of the sample may all be 0.
            run, ones = copy.copy(run), Table(weights.table.name, np.ones(len(rows)))
            run.job = dataclasses.replace(run.job, weights=weights._replace(table=ones))
        with np.errstate(invalid="ignore"):
            return run.fold(rows, leaves) if run.row is None else run.collect(rows, leaves)

    def nudged() -> PyTree:
        leaves = job.placement.replicate(_nudged(unpadded.job.network.leaves))
        return results(unpadded, short, leaves)

    found = difference(job, sample, results(unpadded, short), results(padded, long), nudged)
    if found is None:
        return
    rows = (
        "the sum over some rows" if unpadded.row is None else f"row {sample.positions[found.row]}"
    )
    raise ValueError(
        f"Padding changes the results: for {rows}, {found.unpadded:.6g} becomes "
        f"{found.padded:.6g}. {_cure(job)} {PAD_YOURSELF}"
    )


def held_rows(rows: Rows, sample: Sample, short: Rows) -> tuple[Rows, Rows]:
    """The sample, typed as `short` and as `rows`. It is read once, for the sake of augmentation."""
    count = len(sample.positions)
    values = [table.take(sample.positions) for table, _ in rows.tables]

    def like(other: Rows) -> Rows:
        tables = [
            TypedTable(Table(table.name, _cropped(array, (count, *table.values.shape[1:]))), field)
            for array, (table, field) in zip(values, other.tables, strict=True)
        ]
        return other.at(sample.positions).with_tables(tables)

    return like(short), like(rows)


class Difference(NamedTuple):
    row: int
    unpadded: float
    padded: float


def difference(
    job: Job, sample: Sample, unpadded: PyTree, padded: PyTree, noisy: Callable[[], PyTree]
) -> Difference | None:
    """One that is not rounding. `noisy` gives `unpadded` again, as it might have come out too."""
    expected = [np.asarray(each, np.float64) for each in jax.tree.leaves(unpadded)]
    actual = [np.asarray(each, np.float64) for each in jax.tree.leaves(padded)]
    dtypes = [each.dtype for each in job.network.leaves if _is_real(each)]
    tolerance = float(max(jnp.finfo(each).eps for each in (np.float32, *dtypes))) ** 0.5
    # A gradient that is 0 in theory, as that of attention's key bias, is nothing but rounding.
    floor = 0.01 * max(map(_largest, expected), default=0)
    others: list[np.ndarray] = []
    for number, (ours, theirs) in enumerate(zip(expected, actual, strict=True)):
        if ours.shape != theirs.shape:  # By position, and past a row's end anything may stand.
            ours = ours[: sample.unpadded]
            theirs = _cropped(theirs, ours.shape)
        with np.errstate(invalid="ignore"):
            gap = np.where(np.isfinite(ours), np.nan_to_num(abs(theirs - ours), nan=np.inf), 0)
            allowed = tolerance * max(_largest(ours), floor)
            if gap.max(initial=0) > allowed:
                # The errors of a close fit are small differences, which magnify rounding.
                others = others or jax.tree.leaves(noisy())
                allowed += 4 * _largest(others[number] - expected[number])
        if gap.max(initial=0) > allowed:
            at = np.unravel_index(gap.argmax(), gap.shape)
            return Difference(int(at[0]) if at else 0, ours[at], theirs[at])
    return None


def _cure(job: Job) -> str:
    """Targets that are padded come first, since their fill is the likeliest cause."""
    lengths = job.lengths
    is_ragged = lengths.shapes(tuple(lengths.is_ragged))
    targets = [
        path
        for path in is_ragged
        if any(is_ragged[path]) and (path[0] == 1 or name_of(path) in ("labels", "label", "target"))
    ]
    if not targets or (job.rows.y_field is None and targets[0][0] == 1):
        return _IN_THE_MODEL
    name, fill = name_of(targets[0]), lengths.items.entries[targets[0]].fill
    if fill.dtype.kind == "f":
        cure = f"The loss must leave out the positions where {name!r} is its fill, {fill}."
    elif fill != -100:
        cure = f"For the loss to ignore padded labels, pass Padded(..., fill={{{name!r}: -100}})."
    else:
        cure = "The loss must leave out the labels that are -100, in its sum and in its count."
    return f"{cure} {_IN_THE_MODEL}"


def _nudged(leaves: Leaves) -> list[Array]:
    generator = np.random.default_rng(0)

    def nudge(leaf: Array) -> Array:
        step = min(16 * float(jnp.finfo(leaf.dtype).eps), 0.01)
        return (np.asarray(leaf) * generator.uniform(1 - step, 1 + step, leaf.shape)).astype(
            leaf.dtype
        )

    return [nudge(leaf) if _is_real(leaf) else leaf for leaf in leaves]


def _is_real(leaf: Array) -> bool:
    return jnp.issubdtype(leaf.dtype, jnp.floating)


def _largest(values: np.ndarray) -> float:
    return float(np.abs(values).max(where=np.isfinite(values), initial=0))


def _cropped(array: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    return array[tuple(map(slice, shape))]
