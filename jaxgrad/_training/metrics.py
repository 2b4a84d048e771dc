"""What `fit` reports on the validation rows besides the loss."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp

from jaxgrad._base import checks
from jaxgrad._data.fields import Field
from jaxgrad._engine.example_loss import ExampleLoss, example_loss
from jaxgrad._engine.job import Job
from jaxgrad._engine.targets import fit_targets, warn_if_loss_overflows
from jaxgrad._losses.criteria import Criterion, Rule, Sum
from jaxgrad._losses.kinds import BINARY, MULTICLASS, KnownLoss, Loss, class_axis, kind_of
from jaxgrad._losses.named import NAMED
from jaxgrad._torch.losses import known_loss

Metrics: TypeAlias = Mapping[str, Loss] | Sequence[str]
"""What users pass as `metrics`. In a list, each is reported under its own name."""

_NAMES = ("accuracy", *NAMED)


class Metric(NamedTuple):
    score: ExampleLoss
    target: Field
    """The form in which it takes a target, which need not be the loss's."""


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


def prepare_metric(name: str, metric: KnownLoss, loss: KnownLoss, job: Job) -> Metric:
    """`metric`, checked against the outputs and targets of a job whose loss is `loss`."""
    try:
        if metric == "accuracy":
            return _accuracy(loss, job)
        metric = _in_the_terms_of(loss, metric)
        target = fit_targets(job.network.traits, metric, job.output, job.rows)
        score = example_loss(metric, job.output, target, gradient=False)
    except ValueError as error:
        raise ValueError(f"metrics[{name!r}] cannot be computed. {error}") from error
    warn_if_loss_overflows(score, job.rows)
    if kind_of(metric):
        job.warn_if_loss_underflows(metric)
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
        ignored = loss.rule.ignore_index if isinstance(loss, Criterion) else None
        rule = _LargestIsRight(class_axis(loss), ignored)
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
    ignored: int | None

    def __call__(self, output: jax.Array, target: jax.Array) -> Sum:
        labels = target.argmax(self.axis) if target.shape == output.shape else target
        is_kept = jnp.full(labels.shape, True) if self.ignored is None else labels != self.ignored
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
