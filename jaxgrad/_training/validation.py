"""The rows that a run is judged on after each epoch, and their mean loss and metrics.

`Validator.sums` says what each row adds, and `Validator.scores` makes means of the totals. Between
the two, one network adds its rows up in a pass, and a stack in a program of its own.
"""

import copy
import dataclasses
import itertools
import numbers
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxgrad._base import checks
from jaxgrad._base.settings import signature
from jaxgrad._base.types import ArrayData, External, Leaves, ModelInput, Subset, Wrt
from jaxgrad._data.datasets import Dataset, is_dataset
from jaxgrad._data.fields import Field, row_count
from jaxgrad._data.frames import require_no_loader
from jaxgrad._data.rows import Rows, as_positions
from jaxgrad._door import traced_loss
from jaxgrad._engine.inputs import Inputs, as_rows
from jaxgrad._engine.job import Job
from jaxgrad._engine.losses import ExampleLoss, warn_if_loss_overflows
from jaxgrad._engine.passes import Chunk, Pass, Results, loss_pass, mean_loss
from jaxgrad._losses.kinds import (
    BINARY,
    MULTICLASS,
    NAMED,
    Criterion,
    KnownLoss,
    Loss,
    Rule,
    Sum,
    class_axis,
    ignored_label,
    kind_of,
)
from jaxgrad._losses.targets import fit_targets, warn_if_loss_underflows
from jaxgrad._torch.losses import known_loss
from jaxgrad._training.batches import read_weights
from jaxgrad._training.failure import blaming
from jaxgrad._training.step import StateLike
from jaxgrad._windows.windows import Windows

Validation: TypeAlias = Windows | Dataset | Sequence[Inputs] | Subset
"""What users pass: a `Windows`, a `Dataset`, (x, y), (x, y, weights), or some rows of `x`."""
Metrics: TypeAlias = Mapping[str, Loss] | Sequence[str]
"""What users pass as `metrics`. In a list, each is reported under its own name."""

_NAMES = ("accuracy", *NAMED)


class Metric(NamedTuple):
    score: ExampleLoss
    target: Field
    """The form in which it takes a target, which need not be the loss's."""


class ValidationData(NamedTuple):
    """Validation data, as yet unread."""

    x: Inputs | Rows
    y: ArrayData | None = None
    weights: ArrayData | None = None
    weights_name: str = "validation weights"


class ValidationScores(NamedTuple):
    loss: float
    metrics: dict[str, float]


Scorer: TypeAlias = Callable[[Leaves, Mapping[int, StateLike]], dict[int, ValidationScores]]
"""From a program's leaves, and the networks that are due, to the scores of those that validate."""


def own_data(validation: External) -> ValidationData | None:
    """The data that `validation` holds, or None if it names rows of `x`."""
    if isinstance(validation, Windows) or is_dataset(validation):
        return ValidationData(validation)
    if isinstance(validation, tuple | list):
        if all(map(_is_scalar, validation)):  # [3, 7] is two indices, and not (x, y).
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
        rest = iter(consts)  # The loss's arrays, and then each metric's in turn.
        columns = [
            score.sums(list(itertools.islice(rest, len(score.consts))), predictions, targets)
            for score, predictions, targets in cases
        ]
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
        weights = self.weights()
        if weights is None and not self.metrics:  # Then the device can add up the rows itself.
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
                # Selected first, since a row of weight 0 may have an infinite loss.
                added += (np.where(weight > 0, np.stack(block), 0) * weight).sum(axis=1)
            return self.scores(*added)

        return score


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


# What `fit` reports on the validation rows besides the loss.


def known_metrics(given: Metrics | None) -> dict[str, KnownLoss]:
    if given is None:
        return {}
    is_list = isinstance(given, list | tuple)
    if not (is_list or isinstance(given, Mapping)) or not all(isinstance(n, str) for n in given):
        raise TypeError(
            'metrics must be a dict by name, such as {"mae": "mae", "mine": f}, or a list of '
            f"names, but got {given!r}."
        )
    by_name = given if isinstance(given, Mapping) else {name: name for name in given}
    return {name: _known(name, metric) for name, metric in by_name.items()}


def _known(name: str, metric: Loss) -> KnownLoss:
    if isinstance(metric, str):
        return checks.choice(f"metrics[{name!r}]", metric, _NAMES)
    if not (callable(metric) or isinstance(metric, Criterion)):
        raise TypeError(
            f"metrics[{name!r}] must be one of {checks.listing(_NAMES)}, one of PyTorch's losses, "
            f"or a JAX function f(prediction, target) of one example, but got {metric!r}."
        )
    return known_loss(metric)


def prepare_metric(name: str, metric: KnownLoss, loss: KnownLoss, job: Job, wrt: Wrt) -> Metric:
    """`metric`, checked against the outputs and targets of a job whose loss is `loss`."""
    try:
        if metric == "accuracy":
            return _accuracy(loss, job)
        metric = _in_the_terms_of(loss, metric)
        target = fit_targets(job.network.traits, metric, job.output, job.rows)
        score, read = traced_loss(metric, job, target, wrt, gradient=False)
    except ValueError as error:
        raise ValueError(f"metrics[{name!r}] cannot be computed. {error}") from error
    if read:
        checks.warn(
            f"metrics[{name!r}] reads the model's own {checks.listing(read, 3)}, and will see "
            "their starting values in every epoch. Compute it in on_epoch, from epoch.model."
        )
    warn_if_loss_overflows(score, job.rows)
    if kind_of(metric):
        warn_if_loss_underflows(metric, job.network.traits, job.output, job.rows)
    return Metric(score, target)


def _in_the_terms_of(loss: KnownLoss, metric: KnownLoss) -> KnownLoss:
    """PyTorch's losses say where the classes are, what is ignored, and what the outputs mean."""
    if not isinstance(loss, Criterion):
        return metric
    if metric == "cross_entropy" and loss.rule.kind in MULTICLASS:
        return Criterion(metric, Rule(metric, ignore_index=loss.rule.ignore_index))
    if metric == "binary_cross_entropy" and loss.rule.kind in BINARY:
        return Criterion(metric, Rule(loss.rule.kind))
    return metric


def _accuracy(loss: KnownLoss, job: Job) -> Metric:
    traits, kind = job.network.traits, kind_of(loss)
    target = job.rows.y_field
    assert target is not None
    if kind is None:  # A function does not say what it is for, so the shapes must.
        outputs, targets = (checks.squeezed(field.shape) for field in (job.output, target))
        if outputs == targets == ():
            kind = "binary_probabilities" if traits.last_op == "sigmoid" else "binary_cross_entropy"
        elif outputs[:-1] == targets:
            kind = "cross_entropy"
        if kind is not None:  # Any rising function of the logits has the same largest entry.
            as_loss = "cross_entropy" if kind in MULTICLASS else "binary_cross_entropy"
            plain = dataclasses.replace(traits, last_op=None)
            target = fit_targets(plain, as_loss, job.output, job.rows)

    rule: _LargestIsRight | _SideIsRight
    if kind in MULTICLASS:
        rule = _LargestIsRight(class_axis(loss), ignored_label(loss))
    elif kind in BINARY:
        rule = _SideIsRight(0.5 if kind == "binary_probabilities" else 0.0)
    else:
        raise ValueError(
            f"Accuracy needs to know the classes, and loss={loss!r} does not show them for a "
            f"prediction of shape {job.output.shape} and a target of shape {target.shape}. Use a "
            "classification loss, or pass a function f(prediction, target) as the metric."
        )
    score = ExampleLoss(rule, [], lambda _: lambda p, y: rule(p, y).mean, bind_sum=lambda _: rule)
    return Metric(score, target)


@dataclasses.dataclass(frozen=True)
class _LargestIsRight:
    """Counts the labels that the largest output names. A tie goes to the first class."""

    axis: int
    ignored: int

    def __call__(self, output: jax.Array, target: jax.Array) -> Sum:
        labels = target.argmax(self.axis) if target.shape == output.shape else target
        is_kept = labels != self.ignored
        return _counted(is_kept & (output.argmax(self.axis) == labels), is_kept)


@dataclasses.dataclass(frozen=True)
class _SideIsRight:
    """A vector of labels is right only if all are, as in scikit-learn. Pixels count one by one."""

    threshold: float

    def __call__(self, output: jax.Array, target: jax.Array) -> Sum:
        is_right = (output > self.threshold) == (target > 0.5)
        if len(checks.squeezed(output.shape)) <= 1:
            is_right = is_right.all()
        return _counted(is_right, jnp.ones_like(is_right))


def _counted(is_right: jax.Array, is_kept: jax.Array) -> Sum:
    return Sum(is_right.sum(dtype=jnp.float32), is_kept.sum(dtype=jnp.float32))
