"""What `fit` reports on the validation rows besides the loss, and which value it follows."""

import dataclasses
import functools
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxgrad._base import checks
from jaxgrad._base.machine import nbytes, require_room
from jaxgrad._base.types import Batch, Wrt
from jaxgrad._data.fields import Field
from jaxgrad._engine.job import Job
from jaxgrad._engine.losses import MIXES_ROWS, ExampleLoss, warn_if_loss_overflows
from jaxgrad._losses.kinds import (
    BINARY,
    MULTICLASS,
    NAMED,
    POINT_REGRESSION,
    Criterion,
    KnownLoss,
    Loss,
    Rule,
    Sum,
    class_axis,
    ignored_label,
    kind_of,
)
from jaxgrad._losses.objective import Objective
from jaxgrad._losses.targets import ClassRange, fit_targets, warn_if_loss_underflows
from jaxgrad._models.traits import Traits
from jaxgrad._torch.loss_job import fitted_loss
from jaxgrad._torch.losses import known_loss, warn_if_meant_for_a_batch
from jaxgrad._torch.needs import packing_for
from jaxgrad._torch.objective import of_metric, predicting
from jaxgrad._training import whole_set
from jaxgrad._training.history import History, Monitor
from jaxgrad._training.whole_set import WholeSet

Metrics: TypeAlias = Mapping[str, Loss | WholeSet] | Sequence[str]
"""What users pass as `metrics`. In a list, each is reported under its own name."""
KnownMetric: TypeAlias = KnownLoss | WholeSet

_OF_CLASSES = ("accuracy", "auc", "f1")
_NAMES = (*_OF_CLASSES, *NAMED)
_NO_MEAN = re.compile(
    r"(?<![a-z])(f1|fbeta|(ro|pr)?auc|auroc|precision|recall|mcc|kappa|r2|rmse|corr)(?![a-z])",
    re.IGNORECASE,
)
"""Names of metrics that no mean over single rows can give."""


class Metric(NamedTuple):
    """A mean over the rows, which a device adds up."""

    score: ExampleLoss
    target: Field
    """The form in which it takes a target, which need not be the loss's."""
    job: Job | None = None
    """One that gives the outputs that it reads, if the loss reads others."""


class WholeMetric(NamedTuple):
    """A metric for which all the rows' predictions come to the host."""

    compute: Callable[[np.ndarray, np.ndarray, np.ndarray | None], float]
    """It takes the predictions, the targets and any weights."""
    target: Field
    score: ExampleLoss | None = None
    """What it computes, if it is written in torch."""
    job: Job | None = None


def known_metrics(given: Metrics | None, monitor: str | None = None) -> dict[str, KnownMetric]:
    """A metric that has a name of its own need not be listed to be monitored."""
    given = {} if given is None else given
    is_list = isinstance(given, list | tuple)
    if not (is_list or isinstance(given, Mapping)) or not all(isinstance(n, str) for n in given):
        raise TypeError(
            'metrics must be a dict by name, such as {"mae": "mae", "mine": f}, or a list of '
            f"names, but got {given!r}."
        )
    by_name = dict(given) if isinstance(given, Mapping) else {name: name for name in given}
    if monitor is not None:
        checks.choice("monitor", monitor, list(dict.fromkeys(["val_loss", *by_name, *_NAMES])))
        if monitor != "val_loss":
            by_name.setdefault(monitor, monitor)
    return {name: _known(name, metric) for name, metric in by_name.items()}


def _known(name: str, metric: Loss | WholeSet) -> KnownMetric:
    if isinstance(metric, str):
        return checks.choice(f"metrics[{name!r}]", metric, _NAMES)
    if isinstance(metric, WholeSet):
        return metric
    if str(getattr(metric, "__module__", "")).startswith("sklearn."):
        raise TypeError(
            f"metrics[{name!r}] is scikit-learn's, and needs all the rows at once. Pass it as "
            "WholeSet(f)."
        )
    if not (callable(metric) or isinstance(metric, Criterion | Objective)):
        raise TypeError(
            f"metrics[{name!r}] must be one of {checks.listing(_NAMES)}, a WholeSet, or anything "
            f"that loss takes, but got {metric!r}."
        )
    return known_loss(metric)


def monitor_of(name: str | None, metrics: Mapping[str, KnownMetric]) -> Monitor | None:
    """None stands for the validation loss."""
    if name is None or name not in metrics:
        return None
    metric = metrics[name]
    if isinstance(metric, WholeSet):
        return Monitor(name, metric.best)
    return Monitor(name, "max" if metric in _OF_CLASSES else "min")


def warn_if_upside_down(
    history: History, monitor: Monitor | None, metrics: Mapping[str, KnownMetric]
) -> None:
    """A function of the user's is taken for a loss, though it may be a score such as accuracy."""
    if monitor is None or history.val_loss is None or not callable(metrics[monitor.name]):
        return
    values = history.metrics[monitor.name]
    if history.best_epoch == 0 and values[history.val_loss.argmin()] > values[0]:
        checks.warn(
            f"monitor={monitor.name!r} rose as the validation loss fell, and since less is taken "
            "as better, the first epoch is the best. If more is better, pass a WholeSet."
        )


def prepare_metric(
    name: str, metric: KnownMetric, job: Job, wrt: Wrt, *, is_weighted: bool
) -> Metric | WholeMetric:
    """`metric`, checked against the outputs and targets of a validation job."""
    try:
        own = _job_for(job, metric)
        prepared = _prepared(name, metric, own, wrt, is_weighted=is_weighted)
    except ValueError as error:
        raise ValueError(f"metrics[{name!r}] cannot be computed. {error}") from error
    is_alike = own.packing == job.packing and own.network.objective is job.network.objective
    return prepared if is_alike else prepared._replace(job=own)


def _job_for(job: Job, metric: object) -> Job:
    """A validation job whose `output` is what `metric` reads, which its loss may not."""
    if isinstance(metric, Objective):
        return of_metric(metric, job)
    job = predicting(job) if job.network.objective else job
    packing = packing_for(metric, job.returned, job.rows, job.packing.outputs)
    network = job.network.packed({False: packing})
    return dataclasses.replace(job, network=network, output=packing.field, packing=packing)


def _prepared(
    name: str, metric: KnownMetric, job: Job, wrt: Wrt, *, is_weighted: bool
) -> Metric | WholeMetric:
    if isinstance(metric, Objective):
        return Metric(job.loss, job.rows.y_field or job.output)
    if isinstance(metric, WholeSet):
        return _of_the_user(metric, job, is_weighted=is_weighted)
    is_named = metric in _OF_CLASSES or kind_of(metric) in MULTICLASS
    if job.known_loss == "model" and is_named and len(checks.squeezed(job.output.shape)) > 1:
        raise ValueError(
            'With loss="model", only the model knows which label belongs to which place, and a '
            "language model shifts them. Pass a function of the output and the labels."
        )
    if metric in _OF_CLASSES:
        return _of_classes(str(metric), job)
    metric = _in_the_terms_of(job.known_loss, metric)
    if metric in POINT_REGRESSION and job.question.gives_logs:
        fit_targets(Traits(), metric, job.output, job.rows)  # A function would take any shape.
        of_means = NAMED[str(metric)]
        metric = lambda logs, counts: of_means(jnp.exp(logs), counts)
    score, target, read = fitted_loss(metric, job, wrt, gradient=False)
    if score.mixes_rows and is_weighted:
        raise ValueError(f"The validation rows have weights, but {MIXES_ROWS}")
    if read:
        checks.warn(
            f"metrics[{name!r}] reads the model's own {checks.listing(read, 3)}, and will see "
            "their starting values in every epoch. Make it an Objective."
        )
    if score.mixes_rows:  # Such as an F1 or a correlation, which is about the whole set.
        compute = lambda outputs, targets, _: score.on_all(outputs, targets)
        return _whole(compute, target, job)._replace(score=score)
    warn_if_loss_overflows(score, job.rows)
    if kind_of(metric):
        warn_if_loss_underflows(metric, job.network.traits, job.output, job.rows)
    elif score.trace and math.prod(target.shape) == 1 and _NO_MEAN.search(name):
        checks.warn(
            f"metrics[{name!r}] is given one row at a time, and the results are averaged. That is "
            'not the value on all the rows. For that, pass "f1", "auc" or WholeSet(f).'
        )
    else:
        what = f"metrics[{name!r}]"
        warn_if_meant_for_a_batch(what, metric, score, target, job, like=["mean", "sum"])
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


def _of_the_user(metric: WholeSet, job: Job, *, is_weighted: bool) -> WholeMetric:
    if is_weighted and not whole_set.takes_weights(metric):
        raise ValueError(
            "The validation rows have weights, so its function needs an argument sample_weight."
        )
    target = job.rows.y_field
    assert target is not None
    dtype = jax.dtypes.canonicalize_dtype(int) if job.rows.y_is_integer else target.dtype
    as_given = Field(job.rows.y_shape or (), dtype)
    compute = functools.partial(whole_set.value_of, metric)
    if not job.rows.has_unknown_targets:
        return _whole(compute, as_given, job)
    outputs, targets = (checks.squeezed(field.shape) for field in (job.output, as_given))
    is_last = outputs[: len(targets)] == targets
    is_first = outputs[1:] == targets != () and (class_axis(job.known_loss) == 0 or not is_last)
    if not (is_last or is_first):
        raise ValueError(
            f"Unknown targets are left out with their predictions, but a target of shape "
            f"{as_given.shape} does not show which those are in a prediction of {job.output.shape}."
        )
    return _whole(lambda p, y, w: compute(*whole_set.known(p, y, w, is_first)), as_given, job)


def _whole(compute: Callable[..., float], target: Field, job: Job) -> WholeMetric:
    rows = len(job.rows)
    require_room(
        nbytes((job.output.batch(rows), target.batch(rows))),
        f"The predictions for {rows:,} validation rows",
        "Validate on fewer rows, or take only metrics that are means over rows.",
    )
    return WholeMetric(compute, target)


# The metrics of a classifier.


def _of_classes(name: str, job: Job) -> Metric | WholeMetric:
    rule, target = _reading(name, job)
    if name == "accuracy":
        mean = lambda _: lambda output, target: rule(output, target).mean
        return Metric(ExampleLoss(rule, [], mean, bind_sum=lambda _: rule), target)

    def compute(outputs: np.ndarray, targets: np.ndarray, weights: np.ndarray | None) -> float:
        weights = np.ones(len(outputs)) if weights is None else weights
        table = rule.table(outputs.astype(np.float64), targets, weights)
        if name == "f1":
            return whole_set.f1(table.is_predicted, table.is_true, table.weights)
        return whole_set.auc(table.scores, table.is_true, table.weights)

    return _whole(compute, target, job)


def _reading(name: str, job: Job) -> "tuple[_LargestIsRight | _SideIsRight, Field]":
    """How outputs name classes, and the form of a target."""
    traits, loss, kind = job.network.traits, job.known_loss, kind_of(job.known_loss)
    target = job.rows.y_field
    assert target is not None
    # A loss in torch shows which label it skips, if it hands them to one of torch's own.
    own = target.constraint
    ignored = own.ignored if isinstance(own, ClassRange) else ignored_label(loss)
    if kind is None:  # A function does not say what it is for, so the shapes must.
        outputs, targets = (checks.squeezed(field.shape) for field in (job.output, target))
        is_mask = len(outputs) > 1 and job.output.shape[0] == 1
        if outputs == targets and (is_mask or not outputs):
            kind = "binary_probabilities" if traits.last_op == "sigmoid" else "binary_cross_entropy"
            loss = "binary_cross_entropy"
        elif job.loss.target and targets and outputs[:-1] == outputs[1:] == targets:
            pass  # A loss in torch may have the classes on either axis.
        elif outputs[:-1] == targets:
            kind = loss = "cross_entropy"
        elif outputs[1:] == targets:  # The classes come first, as PyTorch has them.
            kind, loss = "cross_entropy", Criterion("cross_entropy", Rule("cross_entropy"))
        if kind is not None:  # Any rising function of the logits has the same largest entry.
            plain = dataclasses.replace(traits, last_op=None)
            target = fit_targets(plain, loss, job.output, job.rows)
            target = target.with_nan() if job.rows.has_unknown_targets else target

    if kind in MULTICLASS:
        if isinstance(target.constraint, ClassRange):
            labels = ClassRange(target.constraint.classes, ignored)
            target = dataclasses.replace(target, constraint=labels)
        return _LargestIsRight(class_axis(loss), ignored), target
    if kind in BINARY:
        return _SideIsRight(0.5 if kind == "binary_probabilities" else 0.0), target
    raise ValueError(
        f"{name!r} needs to know the classes, and loss={loss!r} does not show them for a "
        f"prediction of shape {job.output.shape} and a target of shape {target.shape}. Use a "
        "classification loss, or pass a function of your own as the metric."
    )


class _Table(NamedTuple):
    """A row for each label of the validation set, and a column for each class that is averaged."""

    scores: np.ndarray
    is_predicted: np.ndarray
    is_true: np.ndarray
    weights: np.ndarray
    """One for each row, or for each row and class, with 0 where that label is unknown."""


@dataclasses.dataclass(frozen=True)
class _LargestIsRight:
    """Counts the labels that the largest output names. A tie goes to the first class."""

    axis: int
    ignored: int

    def __call__(self, output: jax.Array, target: jax.Array) -> Sum:
        labels, is_kept = self._labels(output, target, self.axis)
        return _counted(is_kept & (output.argmax(self.axis) == labels), is_kept)

    def table(self, outputs: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> _Table:
        axis = 1 if self.axis == 0 else -1  # The rows now come first.
        labels, is_kept = map(np.ravel, self._labels(outputs, targets, axis))
        weights = np.repeat(weights, len(labels) // len(weights))[is_kept]
        outputs = np.moveaxis(outputs, axis, -1).reshape(len(labels), -1)[is_kept]
        labels, guesses = labels[is_kept, None].astype(int), outputs.argmax(axis=1)[:, None]
        if outputs.shape[1] == 2:  # Class 1 is the positive one.
            return _Table(np.diff(outputs), guesses == 1, labels == 1, weights)
        classes = np.union1d(labels, guesses)
        is_softmax = (outputs >= 0).all() and np.allclose(outputs.sum(axis=1), 1, atol=1e-3)
        if not is_softmax:  # A logit says nothing until it is set against the row's others.
            outputs = outputs - np.logaddexp.reduce(outputs, axis=1, keepdims=True)
        return _Table(outputs[:, classes], guesses == classes, labels == classes, weights)

    def _labels(self, output: Batch, target: Batch, axis: int) -> tuple[Batch, Batch]:
        """With a mask of those that count."""
        is_known = ~target.__array_namespace__().isnan(target)
        if target.shape == output.shape:
            target, is_known = target.argmax(axis), is_known.all(axis)
        return target, is_known & (target != self.ignored)


@dataclasses.dataclass(frozen=True)
class _SideIsRight:
    """A vector of labels is right only if all are, as in scikit-learn. Pixels count one by one."""

    threshold: float

    def __call__(self, output: jax.Array, target: jax.Array) -> Sum:
        is_right, is_known = (output > self.threshold) == (target > 0.5), ~jnp.isnan(target)
        if len(checks.squeezed(output.shape)) <= 1:
            is_right, is_known = (is_right | ~is_known).all(), is_known.any()
        return _counted(is_right & is_known, is_known)

    def table(self, outputs: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> _Table:
        row = checks.squeezed(outputs.shape[1:])
        classes = row[0] if len(row) == 1 else 1
        outputs, targets = outputs.reshape(-1, classes), targets.reshape(-1, classes)
        weights = np.repeat(weights, len(outputs) // len(weights))[:, None] * ~np.isnan(targets)
        return _Table(outputs, outputs > self.threshold, targets > 0.5, weights)


def _counted(is_right: jax.Array, is_kept: jax.Array) -> Sum:
    return Sum(is_right.sum(dtype=jnp.float32), is_kept.sum(dtype=jnp.float32))
