"""The labels that a row might get, for scores that are taken before it has one.

A row has one label or several, as a multi-label output or a tagged sequence does. The model takes
them to be independent. A binary label has two classes and one output.
"""

import dataclasses
import math

import jax
import jax.numpy as jnp
from jax.extend import core

from jaxgrad._aten.ops.reductions import LEAST_VARIANCE
from jaxgrad._base import checks
from jaxgrad._base.interpreter import AnyJaxpr, callee, interpret
from jaxgrad._base.types import Shape
from jaxgrad._data.fields import Field, fields_of
from jaxgrad._engine.forms import TRIAL_ROWS
from jaxgrad._engine.jaxprs import shape_of
from jaxgrad._engine.job import Job
from jaxgrad._engine.losses import criterion_loss
from jaxgrad._engine.programs import FACTS
from jaxgrad._gradients.derivatives import Example, example_pass
from jaxgrad._gradients.own_losses import reading_of
from jaxgrad._gradients.terms import Factors
from jaxgrad._losses.kinds import (
    MULTICLASS,
    Criterion,
    KnownLoss,
    Rule,
    class_axis,
    class_count,
    kind_of,
)

_CLASS_PROBABILITIES = "class_probabilities"
"""A kind of output that only a loss of the user's takes."""


def with_labels(
    job: Job,
    loss: KnownLoss,
    chunk_size: int | None,
    *,
    is_classifier: bool = False,
    needs_slope: bool = True,
) -> tuple[Job, "LabelSpace"]:
    """For a loss that is not one of regression. The job gains it, if `LabelSpace` will ask for it.

    The options are for a loss of the user's. `is_classifier` says that the caller knows the model
    to be one, and `needs_slope` that it will ask for the loss's gradient.
    """
    if kind_of(loss) is None:
        return _with_own_loss(job, loss, chunk_size, is_classifier, needs_slope)
    if kind_of(loss) == "poisson":
        raise ValueError(
            f"Without targets, loss={loss!r} is not supported, since a count has no fixed set of "
            'classes. Pass the targets, or loss="mse" for the gradients of the outputs themselves.'
        )
    kind, axis, as_taken = str(kind_of(loss)), None, job.output
    if kind in MULTICLASS:
        axis = _axis_of_classes(job, loss)
        if axis != class_axis(loss):  # It is read only for its classes, at either end.
            as_taken = Field(job.output.shape[::-1], job.output.dtype)
        class_count(loss, as_taken)  # It refuses an output that has no classes.
    if kind == "binary_probabilities" and job.network.traits.last_op != "sigmoid":
        _require_probabilities(job, loss, chunk_size)
    if not isinstance(loss, Criterion) or _is_plain(loss):
        return job, LabelSpace(kind, job.output.shape, axis, is_plain=True)
    job = dataclasses.replace(job, loss=criterion_loss(loss, as_taken))
    return job, LabelSpace(kind, job.output.shape, axis, is_plain=False)


def _with_own_loss(
    job: Job, loss: KnownLoss, chunk_size: int | None, is_classifier: bool, needs_slope: bool
) -> tuple[Job, "LabelSpace"]:
    axis, takes_probabilities, traced, is_guess = reading_of(loss, job)
    cure = 'Pass the nearest of "mse", "cross_entropy" and "binary_cross_entropy".'
    if not is_classifier and (axis is None or is_guess):
        why = "cannot be run on the prediction alone, so it " if is_guess else ""
        raise ValueError(
            f"Without labels, loss={loss!r} {why}does not show whether the model's outputs are "
            f"values or the logits of labels. {cure}"
        )
    if needs_slope and traced is None:
        raise ValueError(
            f"The gradient at a guessed label is needed, but {loss!r} cannot be run on a "
            f"prediction of shape {job.output.shape} and such a label. {cure}"
        )
    if is_guess and axis is not None:
        checks.warn(
            f"{loss!r} cannot be run on the prediction alone, so its last axis is taken to hold "
            f"rival classes, and not a label each. {cure}"
        )
    if takes_probabilities and job.network.traits.last_op not in ("softmax", "sigmoid"):
        _require_probabilities(job, loss, chunk_size)
    if axis is None:
        kind = "binary_probabilities" if takes_probabilities else "binary_cross_entropy"
    else:
        kind = _CLASS_PROBABILITIES if takes_probabilities else "cross_entropy"
    if not needs_slope or traced is None:
        return job, LabelSpace(kind, job.output.shape, axis, is_plain=True)
    job = dataclasses.replace(job, loss=traced)
    return job, LabelSpace(kind, job.output.shape, axis, is_plain=False, is_own=True)


def _axis_of_classes(job: Job, loss: KnownLoss) -> int:
    """Within a row, 0 or -1. Each loss has its own, but logits may be transposed on the way to it.

    No target shows whether they are, so the model must.
    """
    shape, form, network = job.output.shape, job.rows.x_field, job.network
    usual = class_axis(loss)
    other = -1 - usual
    if len(shape) < 2 or shape[other] < 2:
        return usual

    def has_units_on_other() -> bool:
        trace, _ = network.trace_forward(form, TRIAL_ROWS)
        (units,) = _axes_of_units(trace, [None] * len(trace.in_avals))
        return units == other % len(shape) - len(shape)

    key = "units", other, network.architecture, form, job.trace_key
    if not FACTS.get(key, has_units_on_other):
        return usual
    places = [field.shape[usual] for field in fields_of(form) if field.shape]
    if shape[usual] in (1, *places):  # There is a label for each token or pixel of the input.
        return other
    cure = '"cross_entropy"' if other == -1 else "nn.CrossEntropyLoss()"
    checks.warn(
        f"loss={loss!r} takes a prediction of shape {shape} as {shape[usual]} classes, but the "
        f"model's last layer has {shape[other]} units. If those are the classes, pass loss={cure}."
    )
    return usual


def _axes_of_units(function: AnyJaxpr, arguments: list[int | None]) -> list[int | None]:
    """For each result, the axis that has the units of the latest layer, counted from the end."""

    def follow(eqn: core.JaxprEqn, axes: list[int | None]) -> list[int | None]:
        if (inner := callee(eqn)) is not None:
            return _axes_of_units(inner, axes)
        return [_axis_after(eqn, axes, shape_of(result)) for result in eqn.outvars]

    return interpret(function, arguments, follow, lambda constant: None)


def _axis_after(eqn: core.JaxprEqn, axes: list[int | None], shape: Shape) -> int | None:
    name, rank = eqn.primitive.name, len(shape)
    if name == "dot_general":  # A layer has a matrix of weights, and attention a batch of them.
        return -1 if len(shape_of(eqn.invars[1])) == 2 else None
    if name == "conv_general_dilated":
        return eqn.params["dimension_numbers"].out_spec[1] - rank
    if name == "transpose" and axes[0] is not None:
        return eqn.params["permutation"].index(axes[0] + rank) - rank
    operands = zip(axes, map(shape_of, eqn.invars), strict=True)
    return next((axis for axis, old in operands if axis and old[axis:] == shape[axis:]), None)


@dataclasses.dataclass(frozen=True)
class LabelSpace:
    """How a model's flat output stands for labels. Equal ones share their programs."""

    kind: str
    output_shape: Shape
    class_axis: int | None
    """None for binary labels."""
    is_plain: bool
    """Whether the loss is cross entropy on logits and no more. If not, the job's loss is asked."""
    is_own: bool = False
    """Whether that is the user's own, which takes an output as the model gives it."""

    @property
    def count(self) -> int:
        return math.prod(self._label_shape)

    def by_label(self, flat: jax.Array) -> jax.Array:
        """An output or a cotangent, with shape (labels, outputs of a label)."""
        if self.class_axis is not None:
            flat = jnp.moveaxis(flat.reshape(self.output_shape), self.class_axis, -1)
        return flat.reshape(self.count, -1)

    def flat(self, by_label: jax.Array) -> jax.Array:
        """The inverse of `by_label`."""
        if self.class_axis is not None:
            by_label = jnp.moveaxis(by_label.reshape(*self._label_shape, -1), -1, self.class_axis)
        return by_label.ravel()

    def probabilities(self, output: jax.Array) -> jax.Array:
        """With shape (labels, classes)."""
        output = self.by_label(output)
        if self.kind in MULTICLASS:
            return jax.nn.softmax(output)
        if self.kind == _CLASS_PROBABILITIES:
            return output
        if self.kind == "binary_probabilities":
            return jnp.hstack([1 - output, output])
        # Both from the logit, since 1 - p would lose the digits of a small probability.
        return jax.nn.sigmoid(jnp.hstack([-output, output]))

    def log_probabilities(self, output: jax.Array) -> jax.Array:
        output = self.by_label(output)
        if self.kind in MULTICLASS:
            return jax.nn.log_softmax(output)
        if self.kind == _CLASS_PROBABILITIES:
            return jnp.log(output)
        if self.kind == "binary_probabilities":
            return jnp.hstack([jnp.log1p(-output), jnp.log(output)])
        return jax.nn.log_sigmoid(jnp.hstack([-output, output]))

    def slope(self, example: Example, output: jax.Array, classes: jax.Array) -> jax.Array:
        """The loss's gradient by the output, if the labels were `classes`."""
        if not self.is_plain:
            target = classes.reshape(self._label_shape)
            target = target.astype(output.dtype) if self.class_axis is None else target

            def loss(flat: jax.Array) -> jax.Array:
                shaped = flat.reshape(self.output_shape)
                if not self.is_own:  # PyTorch's own losses take the classes first.
                    shaped = jnp.moveaxis(shaped, self.class_axis or 0, 0)
                return example.loss(shaped, target)

            return jax.grad(loss)(output)
        probabilities = self.probabilities(output)
        is_label = jnp.arange(probabilities.shape[1]) == classes[:, None]
        others = jnp.where(is_label, 0, probabilities).sum(axis=1, keepdims=True)
        slopes = jnp.where(is_label, -others, probabilities)  # p - 1 would cancel.
        # A binary label's one output is the logit of class 1. The loss is the labels' mean.
        return self.flat(slopes[:, 1:] if self.class_axis is None else slopes) / self.count

    def slopes(self, example: Example, output: jax.Array) -> jax.Array:
        """For each class, the `slope` if every label were that class."""
        classes = jnp.arange(self.probabilities(output).shape[1])
        return jax.vmap(lambda c: self.slope(example, output, jnp.full(self.count, c)))(classes)

    def contrasts(self, output: jax.Array) -> jax.Array:
        """For each label, the cotangent of sqrt(p1 p2) times the gap between its top two logits."""
        probabilities = self.probabilities(output)
        if self.class_axis is None:
            variance = probabilities.prod(axis=1, keepdims=True)
            if self.kind == "binary_probabilities":  # A logit's slope is p's, over p (1 - p).
                return jax.lax.rsqrt(jnp.maximum(variance, LEAST_VARIANCE))
            return jnp.sqrt(variance)
        is_first, is_second = top_two(probabilities)
        weight = jnp.prod(jnp.sqrt(probabilities), 1, keepdims=True, where=is_first | is_second)
        # The lower class is the positive one, so that rows across a boundary are still alike.
        sign = jnp.sign(is_second.argmax(axis=1) - is_first.argmax(axis=1))[:, None]
        if self.kind == _CLASS_PROBABILITIES:  # The gap is between their logarithms.
            weight /= jnp.maximum(probabilities, LEAST_VARIANCE)
        return weight * jnp.where(is_first, sign, jnp.where(is_second, -sign, 0))

    @property
    def _label_shape(self) -> Shape:
        shape = list(self.output_shape)
        if self.class_axis is not None:
            del shape[self.class_axis]
        return tuple(shape)


def top_two(probabilities: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Masks of each label's likeliest class and of the next, found without sorting the classes."""
    classes = jnp.arange(probabilities.shape[1])
    is_first = classes == probabilities.argmax(axis=1, keepdims=True)
    others = jnp.where(is_first, -jnp.inf, probabilities)  # They may be logarithms.
    return is_first, classes == others.argmax(axis=1, keepdims=True)


@dataclasses.dataclass(frozen=True)
class PredictedClassGradient:
    """The gradient of the loss if the model's own best guesses were the labels."""

    labels: LabelSpace

    def __call__(self, example: Example) -> Factors:
        output, gradient = example.linearized()
        guesses = self.labels.probabilities(output).argmax(axis=1)
        return gradient(self.labels.slope(example, output, guesses))


def _require_probabilities(job: Job, loss: KnownLoss, chunk_size: int | None) -> None:
    """A score without labels never takes the loss's logarithms, so logits would pass unseen."""

    def extremes(example: Example) -> jax.Array:
        output = example.forward(example.params)
        return jnp.stack([output.min(), output.max()])

    if len(job.rows) == 0:
        return
    values = example_pass(job, "extremes", extremes, None, chunk_size).collect(job.rows)
    is_outside = (values < 0) | (values > 1)
    # If one process raised alone, the others would wait for it in their next collective.
    with job.placement.processes.agreement():
        if is_outside.any():
            row = job.rows.positions()[is_outside.any(axis=1).argmax()]
            value = float(values[is_outside][0])
            raise ValueError(
                f"{loss!r} takes probabilities, but the model gives {value:.3g} for row {row}. "
                "For logits, pass BCEWithLogitsLoss."
            )


def _is_plain(loss: Criterion) -> bool:
    has_weights = loss.weight is not None or loss.pos_weight is not None
    return not has_weights and loss.rule in (Rule("cross_entropy"), Rule("binary_cross_entropy"))
