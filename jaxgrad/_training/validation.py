"""The rows that a run is judged on after each epoch, and their mean loss and metrics."""

import copy
import dataclasses
import itertools
import numbers
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxgrad._base.settings import signature
from jaxgrad._data.datasets import Dataset, is_dataset
from jaxgrad._data.fields import row_count
from jaxgrad._data.indices import as_positions
from jaxgrad._data.inputs import Inputs, as_rows
from jaxgrad._data.rows import Rows
from jaxgrad._data.tables import require_no_loader
from jaxgrad._data.windows import Windows
from jaxgrad._engine.block_program import Chunk, Results
from jaxgrad._engine.forward import loss_pass, mean_loss
from jaxgrad._engine.job import Job
from jaxgrad._engine.passes import Pass
from jaxgrad._losses.criteria import Sum
from jaxgrad._training.batches import read_weights
from jaxgrad._training.metrics import Metric
from jaxgrad._types import ArrayData, External, Leaves, ModelInput, Subset

Validation: TypeAlias = Windows | Dataset | Sequence[Inputs] | Subset
"""What users pass: a `Windows`, a `Dataset`, (x, y), (x, y, weights), or some rows of `x`."""


class ValidationData(NamedTuple):
    """Validation data, as yet unread."""

    x: Inputs | Rows
    y: ArrayData | None = None
    weights: ArrayData | None = None
    weights_name: str = "validation weights"


class ValidationScores(NamedTuple):
    loss: float
    metrics: dict[str, float]


def own_data(validation: External) -> ValidationData | None:
    """The data that `validation` holds, or None if it names rows of `x`."""
    if isinstance(validation, Windows) or is_dataset(validation):
        return ValidationData(validation)
    if isinstance(validation, tuple | list):
        if all(map(_is_scalar, validation)):
            return None
        if len(validation) in (2, 3):
            return ValidationData(*validation)
    elif isinstance(validation, slice | range | set | frozenset) or np.ndim(validation) == 1:
        return None
    require_no_loader("validation", validation)
    raise TypeError(
        "validation must be (x, y), (x, y, weights), a Windows, a Dataset, or some rows of x as "
        f"indices or a mask, but got a {type(validation).__name__}."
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


def rows_of(given: ValidationData) -> Rows:
    return as_rows(given.x, given.y, name="validation x")


class Validator:
    """`job` has the loss that training computes, and `to_raw` takes it to the reported units."""

    def __init__(
        self, job: Job, given: ValidationData, metrics: dict[str, Metric], to_raw: float
    ) -> None:
        self._plain, self._given, self._to_raw = job, given, to_raw
        self.rows, self.metrics = job.rows, metrics
        self.job = _for_scores(job, list(metrics.values()))
        """Its targets stay in raw units, and its loss has the arrays of the metrics too."""

    def weights(self) -> np.ndarray | None:
        return read_weights(self._given.weights, self.rows, self._given.weights_name)

    def key(self, rows: int) -> Hashable:
        """What `sums` computes on this many rows."""
        job = self.job
        return "scores", job.key, job.network.forward_key(job.rows.x_field, rows)

    def sums(self, leaves: Leaves, consts: Leaves, x: ModelInput, y: jax.Array) -> Sum:
        """Inside a program, each row's part in the loss and in each metric, as columns."""
        job = self._plain
        outputs = job.network.apply(leaves, x).reshape(row_count(x), *job.output.shape)
        units = job.network.traits.loss_units
        cases = [(job.loss, job.for_loss(x, outputs), y if units is None else units(x, y))]
        cases += [(each.score, outputs, each.target.conform(y)) for each in self.metrics.values()]
        rest = iter(consts)
        columns = [
            score.sums(list(itertools.islice(rest, len(score.consts))), predictions, targets)
            for score, predictions, targets in cases
        ]
        wide = jnp.promote_types(job.output.dtype, jnp.float32)
        return Sum(*(jnp.stack(parts, axis=1, dtype=wide) for parts in zip(*columns, strict=True)))

    def scores(self, totals: np.ndarray, counts: np.ndarray) -> ValidationScores:
        """From the weighted sums of the columns of `sums`."""
        loss = float(totals[0]) / (float(counts[0]) or 1.0)
        # A metric of nothing but ignored labels has no value.
        means = (totals / np.where(counts == 0, np.nan, counts))[1:].tolist()
        return ValidationScores(loss * self._to_raw, dict(zip(self.metrics, means, strict=True)))

    def scorer(self, rows: Rows) -> Callable[[Leaves], ValidationScores]:
        """Scores one network at a time. `rows` are the validator's own, wherever they now are."""
        weights = self.weights()
        if weights is None and not self.metrics:
            losses = loss_pass(self._plain)
            return lambda leaves: ValidationScores(
                mean_loss(losses, rows, leaves) * self._to_raw, {}
            )

        def of_chunk(chunk: Chunk) -> Results:
            return Results(
                self.sums(chunk.leaves, chunk.loss_consts, chunk.x, jnp.asarray(chunk.y))
            )

        placement = self.job.placement
        sums = Pass(self.job, self.key(placement.limits.chunk_rows * placement.size), of_chunk)

        def score(leaves: Leaves) -> ValidationScores:
            added = np.zeros((2, 1 + len(self.metrics)))
            for part, block in sums.blocks(rows, leaves):
                weight = np.ones((1, 1)) if weights is None else weights[part, None]
                added += (np.where(weight > 0, np.stack(block), 0) * weight).sum(axis=1)
            return self.scores(*added)

        return score


def _for_scores(job: Job, metrics: list[Metric]) -> Job:
    network, own = copy.copy(job.network), job.loss
    network.traits = dataclasses.replace(network.traits, loss_units=None)
    loss = dataclasses.replace(
        own,
        key=(own.key, *((m.score.key, signature(m.score.consts), m.target) for m in metrics)),
        consts=[*own.consts, *(array for each in metrics for array in each.score.consts)],
        bind=lambda consts: own.bind(consts[: len(own.consts)]),
    )
    return dataclasses.replace(job, network=network, loss=loss)
