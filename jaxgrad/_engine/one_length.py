"""The rows of a `Padded` at one length, once padding is shown to change no result.

That is shown by computing some rows with it and without. The caller says what to compute, as the
files of this name in `_gradients/` and `_training/` do.
"""

import copy
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxgrad._base.types import Array, Leaves, PyTree, Shape
from jaxgrad._data.fields import Field
from jaxgrad._data.lengths import Size
from jaxgrad._data.padded import entry_name
from jaxgrad._data.rows import Rows
from jaxgrad._data.tables import Table, TypedTable
from jaxgrad._engine.job import Job
from jaxgrad._engine.passes import Pass

Measure: TypeAlias = Callable[[Rows, Leaves], PyTree]
"""Numbers that padding must not change, from some rows and the model's arrays."""

SAMPLE_ROWS = 16
_UNPADDED_ROWS = 12

PAD_YOURSELF = "If the padding is meant to count, pad the rows yourself and pass arrays."
_IN_THE_MODEL = (
    "The model must leave padded positions out. Give it a mask or the lengths as an input, and use "
    "that in attention, in means and maxima over positions, and to find an RNN's last state. It "
    "must not take a row's length from x.shape."
)


class ShortRows(NamedTuple):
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


def short_rows(job: Job) -> Iterator[ShortRows]:
    """The best first. Rows outside the subset serve too, so that every subset takes the same."""
    lengths, own = job.lengths, job.rows.positions()

    def is_readable(position: int) -> bool:
        try:
            job.rows.read(np.array([position]))
        except ValueError:  # If the row is in use, it is reported then.
            return False
        return True

    for size, exact in lengths.unpadded():
        exact = exact[np.argsort(~np.isin(exact, own), kind="stable")]  # Those in use first.
        unpadded = list(filter(is_readable, exact[:_UNPADDED_ROWS]))
        # These show a fault that spares some lengths, as a stride's may.
        shorter = own[lengths.fit_in(size, own) & lengths.own[own].all(axis=1)]
        shorter = shorter[~np.isin(shorter, exact)][: SAMPLE_ROWS - _UNPADDED_ROWS]
        if unpadded:
            positions = np.array([*unpadded, *filter(is_readable, shorter)])
            yield ShortRows(size, positions, len(unpadded))


def enough_short_rows(job: Job) -> Iterator[ShortRows]:
    """Until each axis has been padded in one of them. As a rule the first does that."""
    is_left = job.lengths.is_ragged.copy()
    for sample in short_rows(job):
        is_padded = np.not_equal(sample.size, job.lengths.longest)
        if (is_left & is_padded).any():
            yield sample
        is_left &= ~is_padded
        if not is_left.any():
            return


def measure_of(run: Pass) -> Measure:
    """Its results for each row, or else its sum."""

    def measure(rows: Rows, leaves: Leaves) -> PyTree:
        own = copy.copy(run)
        if (weights := run.job.weights) is not None:  # Those of the sample may all be 0.
            ones = Table(weights.table.name, np.ones(len(rows)))
            own.job = dataclasses.replace(run.job, weights=weights._replace(table=ones))
        with np.errstate(invalid="ignore"):
            return own.fold(rows, leaves) if run.row is None else own.collect(rows, leaves)

    return measure


def at_one_length(
    job: Job, make: Callable[[Job], Measure], *, what: str = "the results", cure: str | None = None
) -> Job:
    """`job` for plain rows of the longest size. Raises if padding changes what `make` measures."""
    if job.prepare_size is None:
        return job
    longest = dataclasses.replace(job, prepare_size=None)
    for sample in enough_short_rows(job):
        if found := _difference(sample, at_size(job, sample.size, sample.positions), longest, make):
            raise ValueError(
                f"Padding changes {what}: on row {sample.positions[0]} and its like, {found}. "
                f"{cure or _cure(job)} {PAD_YOURSELF}"
            )
    return longest


def has_positions(job: Job) -> bool:
    """Whether its rows are padded, and their outputs or targets grow with that."""
    if job.prepare_size is None:
        return False
    shorter = (at_size(job, each.size, each.positions) for each in enough_short_rows(job))
    forms = job.output, job.rows.y_field
    return any((each.output, each.rows.y_field) != forms for each in shorter)


def require_no_positions(job: Job) -> None:
    """For a score over all of a row's outputs. Without targets, nothing marks those of padding."""
    if job.rows.y_field is None and has_positions(job):
        raise ValueError(
            "Padding changes the results: the model has an output for each position, and those of "
            "the padding would count too. Pass the rows of each length as an array of their own, "
            f"or pool the outputs in the model. {PAD_YOURSELF}"
        )


def _difference(
    sample: ShortRows, short: Job, long: Job, make: Callable[[Job], Measure]
) -> str | None:
    """Names one between the sample's numbers in the two jobs that is not rounding."""
    # Read once, since a Dataset may give other values each time.
    values = [table.take(sample.positions) for table, _ in long.rows.tables]

    def numbers(measure: Measure, job: Job, leaves: Leaves) -> list[np.ndarray]:
        tables = [
            TypedTable(Table(table.name, _cropped(array, table.values.shape[1:])), field)
            for array, (table, field) in zip(values, job.rows.tables, strict=True)
        ]
        results = measure(job.rows.at(sample.positions).with_tables(tables), leaves)
        # A product widens any dtype to 64 bits, and leaves a complex one complex.
        return [np.atleast_1d(each) * np.float64(1) for each in jax.tree.leaves(results)]

    unpadded = make(short)
    expected = numbers(unpadded, short, short.leaves)
    actual = numbers(make(long), long, long.leaves)
    nudged = functools.cache(lambda: numbers(unpadded, short, _nudged(short)))
    dtypes = [each.dtype for each in (*short.leaves, short.output) if _is_real(each)]
    tolerance = float(max(jnp.finfo(each).eps for each in (np.float32, *dtypes))) ** 0.5
    # A gradient that is 0 in theory, as that of attention's key bias, is nothing but rounding.
    floor = 0.01 * max(map(_largest, expected), default=0)
    for number, (ours, theirs) in enumerate(zip(expected, actual, strict=True)):
        if ours.shape != theirs.shape:  # By position, and past a row's end anything may stand.
            ours = ours[: sample.unpadded]
            theirs = _cropped(theirs[: sample.unpadded], ours.shape[1:])
        with np.errstate(invalid="ignore"):
            # What is not finite without padding is reported later, as the row's own fault.
            gap = np.where(np.isfinite(ours), np.nan_to_num(abs(theirs - ours), nan=np.inf), 0)
            excess = gap.max(initial=0) - tolerance * max(_largest(ours), floor)
            # The errors of a close fit are small differences, which magnify rounding.
            if excess > 0 and excess > 4 * _largest(nudged()[number] - expected[number]):
                return f"{ours.flat[gap.argmax()]:.6g} becomes {theirs.flat[gap.argmax()]:.6g}"
    return None


def _cure(job: Job) -> str:
    """Targets that are padded come first, since their fill is the likeliest cause."""
    lengths = job.lengths
    is_ragged = lengths.shapes(tuple(lengths.is_ragged))
    targets = [
        path
        for path in is_ragged
        if any(is_ragged[path])
        and (path[0] == 1 or entry_name(path) in ("labels", "label", "target"))
    ]
    if not targets or (job.rows.y_field is None and targets[0][0] == 1):
        return _IN_THE_MODEL
    name, fill = entry_name(targets[0]), lengths.items.entries[targets[0]].fill
    if fill.dtype.kind == "f":
        cure = f"The loss must leave out the positions where {name!r} is its fill, {fill}."
    elif fill != -100:
        cure = f"For the loss to ignore padded labels, pass Padded(..., fill={{{name!r}: -100}})."
    else:
        cure = "The loss must leave out the labels that are -100, in its sum and in its count."
    return f"{cure} {_IN_THE_MODEL}"


def _nudged(job: Job) -> Leaves:
    """Its weights, each off by a few roundings."""
    generator = np.random.default_rng(0)

    def nudge(leaf: Array) -> Array:
        step = min(16 * float(jnp.finfo(leaf.dtype).eps), 0.01)
        factors = generator.uniform(1 - step, 1 + step, leaf.shape)
        return (np.asarray(leaf) * factors).astype(leaf.dtype)

    return job.placement.replicate([nudge(a) if _is_real(a) else a for a in job.network.leaves])


def _is_real(values: Array | Field) -> bool:
    return jnp.issubdtype(values.dtype, jnp.floating)


def _largest(values: np.ndarray) -> float:
    return float(np.abs(values).max(where=np.isfinite(values), initial=0))


def _cropped(rows: np.ndarray, shape: Shape) -> np.ndarray:
    return rows[:, *map(slice, shape)]
