"""The rows that a run is judged on after each epoch, and their mean loss and metrics.

`Validator.sums` says what each row adds, and `Validator.scores` makes means of the totals. Between
the two, one network adds its rows up in a pass, and a stack in a program of its own.
"""

import copy
import dataclasses
import functools
import itertools
import numbers
from collections.abc import Callable, Hashable, Mapping, Sequence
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
from jaxgrad._engine.forward import loss_pass, mean_loss, predictions_of
from jaxgrad._engine.inputs import Inputs, Targets, as_rows
from jaxgrad._engine.job import Job, Operands
from jaxgrad._engine.losses import ExampleLoss
from jaxgrad._engine.passes import Chunk, Pass, Results
from jaxgrad._engine.programs import PROGRAMS, compile_now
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
        f"rows of x as indices or a mask, but got a {type(validation).__name__}. "
        'For loss="model", inputs alone are (x, None).'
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


def rows_of(given: ValidationData, training: Rows, signature: Signature) -> Rows:
    """What `y` names in the training data, it names here too."""
    name = training.target_name
    if name is not None:
        signature = dataclasses.replace(
            signature,
            target=None if isinstance(name, list) else name,
            columns=training.columns,
            target_columns=training.target_columns,
        )
    y = name if given.y is None and not isinstance(given.x, Windows) else given.y
    subset = reachable(given.x, draw=True) if is_loader(given.x) else None
    try:
        return as_rows(given.x, y, subset, name="validation x", signature=signature)
    except ValueError as error:
        if y is not given.y:
            error.add_note("If its target has another name, pass validation=(data, name).")
        raise


class Validator:
    """`job` has the loss that training computes, and `to_raw` takes it to the reported units."""

    def __init__(
        self,
        job: Job,
        given: ValidationData,
        metrics: Mapping[str, Metric | WholeMetric],
        to_raw: float,
        batch_size: int,
    ) -> None:
        self._batch_size = batch_size
        self._plain, self._given, self._to_raw = job, given, to_raw
        self.rows = job.rows
        self.own_leaves: Callable[[Leaves], Leaves] = lambda leaves: leaves
        """From the run's, which are others if the model was read again for these rows."""
        self.metrics = {name: m for name, m in metrics.items() if isinstance(m, Metric)}
        self.whole_metrics = {name: m for name, m in metrics.items() if isinstance(m, WholeMetric)}
        self.job = _for_scores(job, list(self.metrics.values()))
        """Its targets stay in raw units, and its loss has the arrays of the metrics too."""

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
        """What `sums` computes on this many rows."""
        metrics = self.metrics | self.whole_metrics
        jobs = [self.job, *(each.job for each in metrics.values())]
        reads = [
            job and (job.packing, job.network.forward_key(job.rows.x_field, rows)) for job in jobs
        ]
        return "scores", self.job.key, *reads

    def sums(self, leaves: Leaves, consts: Leaves, x: ModelInput, y: jax.Array) -> Sum:
        """Inside a program, each row's part in the loss and in each metric, as columns."""
        job, outputs = self._plain, _outputs(self._plain, leaves, x)
        scaled = job.network.in_loss_units(leaves, x, y)
        cases = [(job.loss, job.for_loss(leaves, x, outputs), scaled)]
        for each in self.metrics.values():  # XLA sees that the model has run on these rows already.
            own = outputs if each.job is None else _outputs(each.job, leaves, x)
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
        loss = float(totals[0]) / (float(counts[0]) or 1.0)
        # A metric of nothing but ignored labels has no value.
        means = (totals / np.where(counts == 0, np.nan, counts))[1:].tolist()
        return ValidationScores(loss * self._to_raw, dict(zip(self.metrics, means, strict=True)))

    def scorer(self, rows: Rows) -> Callable[[Leaves], ValidationScores]:
        score = self._scorer(rows)
        return lambda leaves: score(self.own_leaves(leaves))

    def _scorer(self, rows: Rows) -> Callable[[Leaves], ValidationScores]:
        weights = self.weights()
        if self._takes_batches and not (self.metrics or self.whole_metrics):
            return lambda leaves: ValidationScores(self._loss_in_batches(rows, leaves), {})
        if weights is None and self.is_a_sum and not self.metrics:  # A device adds them up.
            losses = loss_pass(self._plain)
            return lambda leaves: ValidationScores(
                mean_loss(losses, rows, leaves) * self._to_raw, {}
            )

        def of_chunk(chunk: Chunk) -> Results:
            sums = self.sums(chunk.leaves, chunk.loss_consts, chunk.x, jnp.asarray(chunk.y))
            if not self.whole_metrics:
                return Results((sums, None))
            outputs, y = predictions_of(self.job, chunk), jnp.asarray(chunk.y)
            others = {
                name: predictions_of(each.job, chunk)
                for name, each in self.whole_metrics.items()
                if each.job is not None
            }
            raw = outputs if len(others) < len(self.whole_metrics) else None, others, y
            return Results((sums, raw))

        placement = self.job.placement
        key = self.key(placement.limits.chunk_rows * placement.size), bool(self.whole_metrics)
        scoring = Pass(self.job, key, of_chunk)

        def score(leaves: Leaves) -> ValidationScores:
            added, pairs = np.zeros((2, 1 + len(self.metrics))), []
            for part, (sums, pair) in scoring.blocks(rows, leaves):
                weight = np.ones((1, 1)) if weights is None else weights[part, None]
                # Selected first, since a row of weight 0 may have an infinite loss.
                added += (np.where(weight > 0, np.stack(sums), 0) * weight).sum(axis=1)
                pairs.append(pair)
            scores = self.scores(*added)
            if self._takes_batches:
                scores = scores._replace(loss=self._loss_in_batches(rows, leaves))
            if not np.isfinite(scores.loss):  # The run says so, better than a user's metric would.
                return scores
            for name, metric in self.whole_metrics.items():
                # Joined anew for each, since a function may write to its arguments.
                outputs, others, y = jax.tree.map(lambda *parts: np.concatenate(parts), *pairs)
                predictions = others.get(name, outputs)
                scores.metrics[name] = metric.compute(
                    predictions, np.asarray(metric.target.conform(y)), weights
                )
            return scores

        return score

    def _loss_in_batches(self, rows: Rows, leaves: Leaves) -> float:
        """As it is trained, so that the two losses compare."""
        job, network = self._plain, self._plain.network.on_whole_batches()

        def of_batch(leaves: Leaves, operands: Operands, payload: Payload) -> jax.Array:
            x, y = job.gather(leaves, operands.source, payload)
            outputs = job.for_loss(leaves, x, network.apply(leaves, x))
            each = jnp.full(len(outputs), 1 / len(outputs))
            return job.loss.weighted(operands.loss, outputs, jnp.asarray(y), each)

        programs, values = {}, []
        if own := self._given.batch_size:  # A loader's are as in PyTorch, with a short last one.
            batches = np.split(rows.positions(), range(own, len(rows), own))
        else:
            batches = np.array_split(rows.positions(), -(-len(rows) // self._batch_size))
        for positions in batches:
            size = len(positions)
            args = leaves, job.operands, job.placement.replicate(rows.read(positions))
            if size not in programs:
                key = "loss of a batch", job.key, size, network.forward_key(rows.x_field, size)
                build = functools.partial(compile_now, of_batch, *args, out=job.placement.whole)
                programs[size] = PROGRAMS.get(key, build)
            values.append(programs[size](*args))
        return float(np.average(job.placement.fetch(values), weights=list(map(len, batches))))


def _outputs(job: Job, leaves: Leaves, x: ModelInput) -> jax.Array:
    return job.network.apply(leaves, x).reshape(row_count(x), *job.output.shape)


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
    network, own = copy.copy(job.network), job.loss
    network.traits = dataclasses.replace(network.traits, loss_units=None)
    loss = dataclasses.replace(
        own,
        key=(own.key, *((m.score.key, signature(m.score.consts), m.target) for m in metrics)),
        consts=[*own.consts, *(array for each in metrics for array in each.score.consts)],
        bind=lambda consts: own.bind(consts[: len(own.consts)]),
    )
    return dataclasses.replace(job, network=network, loss=loss)
