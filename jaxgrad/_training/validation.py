"""The rows that a run is judged on after each epoch, and their mean loss and metrics.

`Validator.sums` says what each row adds, and `Validator.scores` makes means of the totals. Between
the two, one network adds its rows up in a `Tally`, and a stack in a program of its own.
"""

import dataclasses
import functools
import itertools
import numbers
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxgrad._base.settings import signature
from jaxgrad._base.types import ArrayData, External, Leaves, ModelInput, Subset
from jaxgrad._data.datasets import Dataset, is_dataset
from jaxgrad._data.fields import row_count
from jaxgrad._data.named_columns import is_frame
from jaxgrad._data.roles import Signature
from jaxgrad._data.rows import Payload, Rows, as_positions
from jaxgrad._data.sampling import reachable
from jaxgrad._data.torch_data import Loader, is_loader
from jaxgrad._engine.forward import loss_pass, predictions_of, total_loss
from jaxgrad._engine.inputs import Inputs, Targets, as_rows
from jaxgrad._engine.job import Job, Operands
from jaxgrad._engine.losses import ExampleLoss
from jaxgrad._engine.packing import Packing
from jaxgrad._engine.passes import Chunk, Pass, Results
from jaxgrad._engine.programs import PROGRAMS, Program, compile_now
from jaxgrad._losses.kinds import Sum
from jaxgrad._training.batches import read_weights
from jaxgrad._training.failure import blaming
from jaxgrad._training.metrics import Metric, WholeMetric
from jaxgrad._training.step import StateLike
from jaxgrad._windows.windows import Windows

Validation: TypeAlias = Windows | Dataset | Loader | Sequence[Inputs] | Subset
"""What users pass: a `Windows`, a `Dataset`, (x, y), (x, y, weights), or some rows of `x`."""


class ValidationData(NamedTuple):
    """Validation data, as yet unread."""

    x: Inputs | Rows
    y: Targets = None
    weights: ArrayData | None = None
    weights_name: str = "validation weights"
    batch_size: int | None = None
    """That of a DataLoader."""


class ValidationScores(NamedTuple):
    loss: float
    metrics: dict[str, float]


Pair: TypeAlias = tuple[np.ndarray, np.ndarray]
"""The outputs and the targets of some rows."""


class Tally(NamedTuple):
    """What some rows add to the scores."""

    sums: np.ndarray
    """The totals, and then the counts, each with the columns of `Validator.sums`."""
    pairs: dict[str, Pair]
    """What each metric of the whole set takes."""


Scorer: TypeAlias = Callable[[Leaves, Mapping[int, StateLike]], dict[int, ValidationScores]]
"""From a program's leaves, and the networks that are due, to the scores of those that validate."""


def own_data(validation: External) -> ValidationData | None:
    """The data that `validation` holds, or None if it names rows of `x`."""
    if is_loader(validation):
        return ValidationData(validation, batch_size=validation.batch_size)
    if isinstance(validation, Windows | Mapping) or is_frame(validation):
        return ValidationData(validation)
    # A short list is (x, y) or (x, y, weights), unless its entries are plainly items.
    is_short = isinstance(validation, list) and len(validation) <= 3
    if is_dataset(validation, of_parts=not is_short):
        return ValidationData(validation)
    if isinstance(validation, tuple | list):
        if all(map(_is_scalar, validation)):  # [3, 7] is two indices, and not (x, y).
            return None
        if len(validation) in (2, 3):
            return ValidationData(*validation)
    elif isinstance(validation, slice | range | set | frozenset) or np.ndim(validation) == 1:
        return None
    raise TypeError(
        "validation must be (x, y), (x, y, weights), a Windows, a Dataset, a DataLoader, or some "
        f"rows of x as indices or a mask, but got a {type(validation).__name__}."
    )


def _is_scalar(item: object) -> bool:
    return isinstance(item, numbers.Number) or getattr(item, "shape", None) == ()


def hold_out(
    rows: Rows, held: External, sample_weight: ArrayData | None
) -> tuple[Rows, ValidationData]:
    """The rows that are left to train on, in their order, and those of `held`."""
    positions, own = as_positions("validation", held, rows.total), rows.positions()
    left = rows.at(own[~np.isin(own, positions)])
    return left, ValidationData(rows.at(positions), None, sample_weight, "sample_weight")


def validation_rows(given: ValidationData, training: Rows, takes: Signature) -> Rows:
    """What `y` names in the training data, it names here too."""
    name = training.target_name
    if name is not None:
        takes = dataclasses.replace(
            takes,
            target=None if isinstance(name, list) else name,
            columns=training.columns,
            target_columns=training.target_columns,
        )
    y = name if given.y is None and not isinstance(given.x, Windows) else given.y
    subset = reachable(given.x, draw=True) if is_loader(given.x) else None
    try:
        return as_rows(given.x, y, subset, name="validation x", signature=takes)
    except ValueError as error:
        if y is not given.y:
            error.add_note("If its target has another name, pass validation=(data, name).")
        raise


class Validator:
    """`job` has the loss that training computes, and `to_raw` takes it to the reported units.

    `own_leaves` makes its leaves of the run's, which are others if the model was read again.
    """

    def __init__(
        self,
        job: Job,
        given: ValidationData,
        metrics: Mapping[str, Metric | WholeMetric],
        to_raw: float,
        batch_size: int,
        own_leaves: Callable[[Leaves], Leaves],
    ) -> None:
        self._plain, self._given, self._to_raw = job, given, to_raw
        self._batch_size, self._own_leaves = batch_size, own_leaves
        self.rows = job.rows
        self.metrics = {name: m for name, m in metrics.items() if isinstance(m, Metric)}
        self.whole_metrics = {name: m for name, m in metrics.items() if isinstance(m, WholeMetric)}
        self.job = _for_scores(job, list(self.metrics.values()))
        """Its targets stay in raw units, and its loss has the arrays of the metrics too."""
        self._batch_programs: dict[int, Program] = {}

    @property
    def is_a_sum(self) -> bool:
        """Whether `sums` gives all the scores."""
        return not (self.whole_metrics or self._takes_batches)

    @property
    def _takes_batches(self) -> bool:
        return self._plain.loss.mixes_rows or self._plain.packing.lacks_rows

    @property
    def functions(self) -> dict[str, ExampleLoss]:
        """What each metric computes, where a program computes it."""
        metrics = self.metrics | self.whole_metrics
        return {name: each.score for name, each in metrics.items() if each.score is not None}

    def weights(self) -> np.ndarray | None:
        return read_weights(self._given.weights, self.rows, self._given.weights_name)

    def key(self, rows: int) -> Hashable:
        """What `sums` and the metrics of the whole set compute on this many rows."""
        metrics = self.metrics | self.whole_metrics
        jobs = [self.job, *(each.job for each in metrics.values())]
        reads = [
            job and (job.packing, job.network.forward_key(job.rows.x_field, rows)) for job in jobs
        ]
        return "scores", self.job.key, *reads

    def sums(self, leaves: Leaves, consts: Leaves, x: ModelInput, y: jax.Array) -> Sum:
        """Inside a program, each row's part in the loss and in each metric, as columns."""
        job, outputs = self._plain, _outputs(self._plain, leaves, x, y)
        scaled = job.network.in_loss_units(leaves, x, y)
        cases = [(job.loss, job.for_loss(leaves, x, outputs), scaled)]
        for each in self.metrics.values():  # XLA sees that the model has run on these rows already.
            own = outputs if each.job is None else _outputs(each.job, leaves, x, y)
            cases.append((each.score, own, each.target.conform(y)))
        rest = iter(consts)  # The loss's arrays, and then each metric's in turn.
        columns = [
            score.sums(list(itertools.islice(rest, len(score.consts))), predictions, targets)
            for score, predictions, targets in cases
        ]
        if job.loss.mixes_rows:  # A row has no part in it, and by itself may have no value.
            columns[0] = jax.tree.map(jnp.zeros_like, columns[0])
        # Sums in 16 bits would lose most of the rows.
        wide = jnp.promote_types(job.output.dtype, jnp.float32)
        return Sum(*(jnp.stack(parts, axis=1, dtype=wide) for parts in zip(*columns, strict=True)))

    def scores(self, totals: np.ndarray, counts: np.ndarray) -> ValidationScores:
        """From the weighted sums of the columns of `sums`."""
        loss = float(totals[0]) / (float(counts[0]) or 1.0)  # It may ignore every label.
        # A metric of nothing but ignored labels has no value.
        means = (totals / np.where(counts == 0, np.nan, counts))[1:].tolist()
        return ValidationScores(loss * self._to_raw, dict(zip(self.metrics, means, strict=True)))

    def scorer(self, rows: Rows) -> Callable[[Leaves], ValidationScores]:
        """`rows` are its own, wherever they now are."""
        _ = self._pass  # It compiles now, and not after an epoch.
        return lambda leaves: self._scores_of(list(self._tallies(rows, leaves)))

    def tally(self, rows: Rows, sizes: Sequence[int], leaves: Leaves) -> Tally:
        """`sizes` are those of the rows' batches, for a loss that is taken on batches."""
        leaves, weights = self._own_leaves(leaves), self.weights()
        sums, blocks = np.zeros((2, 1 + len(self.metrics))), []
        if self._pass and self._needs_each_row:
            for part, (own, block) in self._pass.blocks(rows, leaves):
                weight = np.ones((1, 1)) if weights is None else weights[part, None]
                # Selected first, since a row of weight 0 may have an infinite loss.
                sums += (np.where(weight > 0, np.stack(own), 0) * weight).sum(axis=1)
                blocks.append(block)
        elif self._pass:
            sums[:, 0] = total_loss(self._pass, rows, leaves)
        if self._takes_batches:
            sums[:, 0] = np.dot(self._losses_of_batches(rows, sizes, leaves), sizes), len(rows)
        pairs = {}
        for name, metric in self.whole_metrics.items():
            place = list(self._readers).index((metric.job or self.job).packing)
            # Joined anew for each, since a function may write to its arguments.
            outputs = np.concatenate([own[place] for own, _ in blocks])
            targets = np.concatenate([y for _, y in blocks])
            pairs[name] = outputs, np.asarray(metric.target.conform(targets))
        return Tally(sums, pairs)

    def _tallies(self, rows: Rows, leaves: Leaves) -> Iterable[Tally]:
        count, size = len(rows), self._given.batch_size
        if size:  # A loader's are as in PyTorch, with a short last one.
            sizes = [min(size, count - start) for start in range(0, count, size)]
        else:
            parts = -(-count // self._batch_size)
            sizes = [count // parts + (i < count % parts) for i in range(parts)]
        return [self.tally(rows, sizes, leaves)]

    def _scores_of(self, tallies: list[Tally]) -> ValidationScores:
        scores = self.scores(*np.sum([each.sums for each in tallies], axis=0))
        if not np.isfinite(scores.loss):  # The run says so, better than a user's metric would.
            return scores
        for name, metric in self.whole_metrics.items():
            outputs, y = self._joined(name, [each.pairs[name] for each in tallies])
            scores.metrics[name] = metric.compute(outputs, y, self.weights())
        return scores

    def _joined(self, name: str, pairs: list[Pair]) -> Pair:
        (pair,) = pairs
        return pair

    @property
    def _needs_each_row(self) -> bool:
        return bool(self.metrics or self.whole_metrics) or self._given.weights is not None

    @property
    def _readers(self) -> dict[Packing, Job]:
        """A job for each set of outputs that a metric of the whole set reads."""
        jobs = (each.job or self.job for each in self.whole_metrics.values())
        return {job.packing: job for job in jobs}

    @functools.cached_property
    def _pass(self) -> Pass | None:
        if not self._needs_each_row:  # A device adds the losses up.
            return None if self._takes_batches else loss_pass(self._plain)

        def of_chunk(chunk: Chunk) -> Results:
            y = jnp.asarray(chunk.y)
            outputs = [predictions_of(job, chunk) for job in self._readers.values()]
            sums = self.sums(chunk.leaves, chunk.loss_consts, chunk.x, y)
            return Results((sums, (outputs, y) if outputs else None))

        placement = self.job.placement
        key = self.key(placement.limits.chunk_rows * placement.size), bool(self.whole_metrics)
        return Pass(self.job, key, of_chunk)

    def _losses_of_batches(self, rows: Rows, sizes: Sequence[int], leaves: Leaves) -> np.ndarray:
        """As they are trained, so that the two losses compare."""
        job, network = self._plain, self._plain.network.on_whole_batches()

        def of_batch(leaves: Leaves, operands: Operands, payload: Payload) -> jax.Array:
            x, y = job.gather(leaves, operands.source, payload)
            outputs = job.for_loss(leaves, x, network.apply(leaves, x))
            each = jnp.full(len(outputs), 1 / len(outputs))
            return job.loss.weighted(operands.loss, outputs, jnp.asarray(y), each)

        programs, values = self._batch_programs, []
        for positions in np.split(rows.positions(), np.cumsum(sizes)[:-1]):
            size = len(positions)
            args = leaves, job.operands, job.placement.replicate(rows.read(positions))
            if size not in programs:
                key = "loss of a batch", job.key, size, network.forward_key(rows.x_field, size)
                build = functools.partial(compile_now, of_batch, *args, out=job.placement.whole)
                programs[size] = PROGRAMS.get(key, build)
            values.append(programs[size](*args))
        return np.array(job.placement.fetch(values), np.float64)


def _outputs(job: Job, leaves: Leaves, x: ModelInput, y: jax.Array) -> jax.Array:
    outputs = job.network.apply(leaves, job.network.input_of(x, y))
    return outputs.reshape(row_count(x), *job.output.shape)


def separate_scorer(validators: Mapping[int, Validator], rows: Mapping[int, Rows]) -> Scorer:
    """Scores one network at a time. `rows` are each validator's own, wherever they now are."""
    scorers = {slot: each.scorer(rows[slot]) for slot, each in validators.items()}

    def score(_: Leaves, due: Mapping[int, StateLike]) -> dict[int, ValidationScores]:
        scores = {}
        for slot in filter(scorers.__contains__, due):
            with blaming(slot):
                scores[slot] = scorers[slot](due[slot].leaves)
        return scores

    return score


def _for_scores(job: Job, metrics: list[Metric]) -> Job:
    """The job that `Validator.sums` runs in. Its key covers the metrics."""
    network, own = job.network.in_raw_units(), job.loss
    loss = dataclasses.replace(
        own,
        key=(own.key, *((m.score.key, signature(m.score.consts), m.target) for m in metrics)),
        consts=[*own.consts, *(array for each in metrics for array in each.score.consts)],
        bind=lambda consts: own.bind(consts[: len(own.consts)]),
    )
    return dataclasses.replace(job, network=network, loss=loss)
