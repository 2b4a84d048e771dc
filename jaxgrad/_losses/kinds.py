"""The built-in losses: their formulas, and one table, `KINDS`, of all that is known about each.

A new loss is a formula and a row of that table. Other code takes a regression loss to grow as the
square of the error unless it `is_linear`, and a classifier's outputs to be logits. The exceptions
are named in `_training/plan.py`, `_training/validation.py` and `_gradients/labels.py`.

A loss is passed by its name, or as PyTorch's own module or function, which `_torch/losses.py` reads
into a `Criterion`. Any other loss in torch needs no row here: it is read as a graph.
"""

import dataclasses
import itertools
from collections.abc import Callable, Iterable
from typing import Literal, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp

from jaxgrad._aten.ops.reductions import binary_losses
from jaxgrad._base import checks
from jaxgrad._base.types import Array, External
from jaxgrad._data.fields import Field
from jaxgrad._losses.objective import Objective
from jaxgrad._models.layers import widened

_PADDING = -100
"""The label that counts for nothing, unless one of PyTorch's losses names another."""


class LossWeights(NamedTuple):
    """Programs take these as arguments, so that new class weights compile nothing."""

    weight: Array | float = 1.0
    pos_weight: Array | float = 1.0


class Sum(NamedTuple):
    """A row's part in a batch's loss, which is the sum of totals over the sum of counts."""

    total: jax.Array
    counted: jax.Array

    @property
    def mean(self) -> jax.Array:
        """0 where every target is ignored. PyTorch gives NaN there, and no gradient."""
        return self.total / jnp.where(self.counted == 0, 1, self.counted)


# A checkpoint knows its run's loss by the repr of its rule. Renaming this class, or adding to its
# fields, would make every such checkpoint another run's.
@dataclasses.dataclass(frozen=True)
class Rule:
    """What a criterion computes, apart from its weights."""

    kind: str
    """A key of `KINDS`."""
    reduction: str = "mean"
    delta: float = 1.0
    """Where Huber's loss, or the smooth L1 loss, turns from a square into a line."""
    label_smoothing: float = 0.0
    ignore_index: int = _PADDING

    def __call__(
        self,
        weights: LossWeights,
        output: jax.Array,
        target: jax.Array,
        is_known: jax.Array | None = None,
    ) -> Sum:
        losses, counts = KINDS[self.kind].formula(self, weights, widened(output), target)
        if self.reduction == "none":  # Averaged as `.mean()` would, so ignored targets count too.
            counts = 1
        if is_known is not None:
            losses, counts = jnp.where(is_known, losses, 0), counts * is_known
        if self.reduction == "sum":
            return Sum(jnp.sum(losses), jnp.ones((), losses.dtype))
        return Sum(jnp.sum(losses), jnp.broadcast_to(counts, losses.shape).sum(dtype=losses.dtype))


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Criterion:
    """One of PyTorch's losses, as data."""

    name: str
    """What PyTorch calls it, for errors."""
    rule: Rule
    weight: Array | None = None
    pos_weight: Array | None = None

    def __repr__(self) -> str:
        return self.name


@dataclasses.dataclass(frozen=True, init=False)
class Quantiles:
    """The pinball loss, to pass as `loss=`. The output has a last axis with one entry per level.

    For a level q and an error e = target - prediction, it is `max(q * e, (q - 1) * e)`, averaged
    over the levels and the targets. Each level is fitted by itself, so predictions may cross.

    Examples:
        >>> bands = jg.MLP(2, 3, rngs=nnx.Rngs(0))
        >>> history = jg.fit(bands, x, y, loss=jg.Quantiles([0.1, 0.5, 0.9]), epochs=2)
        >>> low, median, high = jg.predict(bands, x).T
    """

    levels: tuple[float, ...]
    """Rising numbers between 0 and 1."""

    def __init__(self, levels: Iterable[float]) -> None:
        if not isinstance(levels, Iterable):
            raise TypeError(f"levels must be a list, such as [0.1, 0.5, 0.9], but got {levels!r}.")
        values = tuple(checks.number("A quantile's level", level, below=1) for level in levels)
        if not values or any(a >= b for a, b in itertools.pairwise((0, *values))):
            raise ValueError(f"levels must rise, from above 0 to below 1, but got {list(values)}.")
        object.__setattr__(self, "levels", values)

    def __call__(self, prediction: jax.Array, target: jax.Array) -> jax.Array:
        error = jnp.expand_dims(target, -1) - prediction.reshape(*target.shape, len(self.levels))
        slopes = jnp.asarray(self.levels, error.dtype) - (error < 0)
        # At an exact hit the slope is 0, as that of "mae" is.
        return jnp.mean(jnp.where(error == 0, 0, slopes) * error)


LossFunction: TypeAlias = Callable[[jax.Array, jax.Array], jax.Array]

Loss: TypeAlias = str | LossFunction | Objective | External
"""What users pass as `loss`: a name, a JAX function of one example, or a torch one of a batch."""


@dataclasses.dataclass(frozen=True)
class Masked:
    """A loss that passes over the targets that are NaN, as the metrics of its run then do.

    In a batch every known target counts alike, as in `loss(output[known], y[known])`. A row's own
    loss is the mean over its known targets, and 0 if it has none. Windows with `on_nan="mask"` need
    no wrapper.

    Args:
        loss: A name, `Quantiles`, one of PyTorch's, or a function of your own that is a sum or a
            mean of a term for each target. It never sees a NaN. A sum within a row is scaled up to
            all of the row's targets, unless the loss is a sum over the batch too.

    Examples:
        >>> holes = np.where(np.arange(512) % 3, y.ravel(), np.nan)
        >>> float(jg.losses(model, x, holes, loss=jg.Masked("mse"))[0])
        0.0
    """

    loss: Loss

    def __post_init__(self) -> None:
        if isinstance(self.loss, str) and self.loss == "model":
            raise ValueError('Masked cannot reach into loss="model". Mask the targets in forward.')
        if isinstance(self.loss, Objective):
            raise ValueError("Masked cannot reach into an Objective. Pass a mask in x, and use it.")


KnownLoss: TypeAlias = str | LossFunction | Criterion | Objective
"""A `Loss` that has been checked and, if it is one of PyTorch's with a formula here, read."""


# The formulas take one row. Classes are on its first axis, as they are in PyTorch.

_Elements: TypeAlias = tuple[Array, jax.Array | int]
"""The loss of each element of a row, and what each counts for in a mean."""
_Formula: TypeAlias = Callable[[Rule, LossWeights, jax.Array, jax.Array], _Elements]


def _squared(rule: Rule, weights: LossWeights, output: jax.Array, target: jax.Array) -> _Elements:
    return jnp.square(output - target), 1


def _absolute(rule: Rule, weights: LossWeights, output: jax.Array, target: jax.Array) -> _Elements:
    error = output - target
    return error * jnp.sign(error), 1  # Unlike `abs`, it has PyTorch's slope of 0 at 0.


def _huber(rule: Rule, weights: LossWeights, output: jax.Array, target: jax.Array) -> _Elements:
    size, delta = jnp.abs(output - target), rule.delta
    small = jnp.where(size < delta, size, 0)  # The slope of a huge one's square would give NaN.
    return jnp.where(size < delta, 0.5 * jnp.square(small), delta * (size - 0.5 * delta)), 1


def _smooth_l1(rule: Rule, weights: LossWeights, output: jax.Array, target: jax.Array) -> _Elements:
    if rule.delta == 0:  # PyTorch allows it, and takes the limit.
        return _absolute(rule, weights, output, target)
    return _huber(rule, weights, output, target)[0] / rule.delta, 1


def _poisson(rule: Rule, weights: LossWeights, logs: jax.Array, counts: jax.Array) -> _Elements:
    return jnp.exp(logs) - counts * logs, 1  # Without log(counts!), as in PyTorch.


def _cross_entropy(
    rule: Rule, weights: LossWeights, logits: jax.Array, target: jax.Array
) -> _Elements:
    return _nll(rule, weights, jax.nn.log_softmax(logits, axis=0), target)


def _nll(rule: Rule, weights: LossWeights, logs: jax.Array, target: jax.Array) -> _Elements:
    classes, smoothing = len(logs), rule.label_smoothing
    by_class = jnp.reshape(weights.weight, (-1,) + (1,) * (logs.ndim - 1))
    is_kept: jax.Array | int = 1
    counts: jax.Array | int = 1
    if target.shape != logs.shape:  # Labels, and not a probability for each class.
        is_kept = target != rule.ignore_index
        target = jax.nn.one_hot(target, classes, dtype=logs.dtype, axis=0) * is_kept
        counts = jnp.sum(by_class * target, axis=0)  # PyTorch divides by the labels' weights.
    shares = by_class * is_kept * ((1 - smoothing) * target + smoothing / classes)
    return -jnp.sum(shares * jnp.where(shares != 0, logs, 0), axis=0), counts  # A log may be -inf.


def _of_logits(rule: Rule, weights: LossWeights, logits: jax.Array, target: jax.Array) -> _Elements:
    # softplus(-z) is -log(sigmoid(z)), and does not overflow.
    positive = weights.pos_weight * target * jax.nn.softplus(-logits)
    return weights.weight * (positive + (1 - target) * jax.nn.softplus(logits)), 1


def _of_probabilities(
    rule: Rule, weights: LossWeights, p: jax.Array, target: jax.Array
) -> _Elements:
    return weights.weight * binary_losses(p, target), 1


def _cross_entropy_on_last_axis(logits: jax.Array, target: jax.Array) -> Sum:
    """By its name, the loss keeps Flax's convention for the classes' axis."""
    is_kept: jax.Array | bool = True
    if target.shape != logits.shape:
        is_kept = target != _PADDING
        target = jax.nn.one_hot(target, logits.shape[-1], dtype=logits.dtype)
    terms = jnp.where(target > 0, target * jax.nn.log_softmax(logits), 0)  # Logits may be -inf.
    # A sum in half precision would lose its small terms.
    losses = -jnp.sum(terms, axis=-1, dtype=jnp.promote_types(terms.dtype, jnp.float32))
    return Sum(jnp.sum(losses), jnp.broadcast_to(is_kept, losses.shape).sum(dtype=losses.dtype))


def _mean_of(formula: _Formula) -> LossFunction:
    """The formula with default options and no weights, averaged over a row."""

    def loss(prediction: jax.Array, target: jax.Array) -> jax.Array:
        losses, _ = formula(Rule(""), LossWeights(), prediction, target)
        return jnp.mean(losses)

    return loss


class LossKind(NamedTuple):
    task: Literal["regression", "counts", "multiclass", "binary"]
    """It decides which targets the loss takes, and which scores and selections take the loss."""
    formula: _Formula
    in_torch: tuple[str, str]
    """Its class in `torch.nn`, and its function in `torch.nn.functional`."""
    by_name: LossFunction | None = None
    """What `loss=` computes when given the kind's name. With None, the name is not offered."""
    sum_by_name: Callable[[jax.Array, jax.Array], Sum] | None = None
    """The same as a row's part in a batch, if the rows need not count alike."""
    is_linear: bool = False
    """Whether it is in proportion to the error, and not to its square, however small that is."""
    takes: str = ""
    """What the outputs must be, if not in the targets' units. It is for errors."""
    wrong_endings: tuple[str, ...] = ()
    """The last operations of a model that show that its outputs are something else."""


KINDS = {
    "mse": LossKind("regression", _squared, ("MSELoss", "mse_loss"), by_name=_mean_of(_squared)),
    "mae": LossKind(
        "regression", _absolute, ("L1Loss", "l1_loss"), by_name=_mean_of(_absolute), is_linear=True
    ),
    "smooth_l1": LossKind("regression", _smooth_l1, ("SmoothL1Loss", "smooth_l1_loss")),
    "huber": LossKind("regression", _huber, ("HuberLoss", "huber_loss"), by_name=_mean_of(_huber)),
    "poisson": LossKind(
        "counts",
        _poisson,
        ("PoissonNLLLoss", "poisson_nll_loss"),
        by_name=_mean_of(_poisson),
        takes="the logs of the counts' means",
        wrong_endings=("softplus", "exp", "relu"),
    ),
    "cross_entropy": LossKind(
        "multiclass",
        _cross_entropy,
        ("CrossEntropyLoss", "cross_entropy"),
        by_name=lambda logits, target: _cross_entropy_on_last_axis(logits, target).mean,
        sum_by_name=_cross_entropy_on_last_axis,
        takes="logits",
        wrong_endings=("softmax", "sigmoid"),  # A log_softmax is harmless: twice is as once.
    ),
    "nll": LossKind(
        "multiclass",
        _nll,
        ("NLLLoss", "nll_loss"),
        takes="log-probabilities",
        wrong_endings=("softmax", "sigmoid"),
    ),
    "binary_probabilities": LossKind(
        "binary",
        _of_probabilities,
        ("BCELoss", "binary_cross_entropy"),
        takes="probabilities",
        wrong_endings=("log_softmax",),
    ),
    "binary_cross_entropy": LossKind(
        "binary",
        _of_logits,
        ("BCEWithLogitsLoss", "binary_cross_entropy_with_logits"),
        by_name=_mean_of(_of_logits),
        takes="logits",
        wrong_endings=("softmax", "sigmoid", "log_softmax"),
    ),
}

NAMED = {name: kind.by_name for name, kind in KINDS.items() if kind.by_name}
POINT_REGRESSION = tuple(name for name, kind in KINDS.items() if kind.task == "regression")
MULTICLASS = tuple(name for name, kind in KINDS.items() if kind.task == "multiclass")
BINARY = tuple(name for name, kind in KINDS.items() if kind.task == "binary")
CLASSIFICATION = (*MULTICLASS, *BINARY)
# `Quantiles` has no row: it carries its own levels and formula, and PyTorch has no such loss.
REGRESSION = (*POINT_REGRESSION, "quantiles")
LINEAR = (*(name for name, kind in KINDS.items() if kind.is_linear), "quantiles")


def kind_of(loss: KnownLoss) -> str | None:
    """A key of `KINDS`, "quantiles", or None for a function of the user's or the model's own."""
    if isinstance(loss, Criterion):
        return loss.rule.kind
    if isinstance(loss, Quantiles):
        return "quantiles"
    return loss if isinstance(loss, str) and loss != "model" else None


def needs_targets(loss: KnownLoss) -> bool:
    return loss != "model" and not isinstance(loss, Objective)


def class_axis(loss: KnownLoss) -> int:
    """Within a row. PyTorch's losses keep PyTorch's convention."""
    return 0 if isinstance(loss, Criterion) else -1


def ignored_label(loss: KnownLoss) -> int:
    return loss.rule.ignore_index if isinstance(loss, Criterion) else _PADDING


def class_count(loss: KnownLoss, output: Field) -> int:
    axis = class_axis(loss)
    if not output.shape or output.shape[axis] < 2:
        where = "axis 1" if axis == 0 else "the last axis"
        raise ValueError(
            f"loss={loss!r} needs a logit for each class on {where}, but a prediction has shape "
            f'{output.shape}. For one logit, use "binary_cross_entropy".'
        )
    return output.shape[axis]


def require_kind(name: str, loss: KnownLoss | None, kinds: tuple[str, ...]) -> None:
    """For functions that need to know what a loss is for. `name` opens the error."""
    if loss is None or kind_of(loss) not in kinds:
        names = [kind for kind in kinds if kind in NAMED]
        raise ValueError(
            f"{name} must be one of {checks.listing(names)}, or such a loss of PyTorch's, but got "
            f"{loss!r}."
        )
