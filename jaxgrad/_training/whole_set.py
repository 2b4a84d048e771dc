"""Metrics that are no mean over rows, and so are computed from all predictions, in NumPy."""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Literal

import numpy as np

from jaxgrad._base import checks
from jaxgrad._base.types import External


@dataclasses.dataclass(frozen=True)
class WholeSet:
    """A metric of the whole validation set, such as a correlation, for `fit`'s `metrics`.

    Args:
        f: `f(predictions, targets)` gives a number. Both are NumPy arrays of all the rows, the
            first as `predict` returns it. If its first argument is called `y_true`, as in
            scikit-learn, it gets the targets first. Weighted rows need it to take `sample_weight`.
            Where targets may be unknown, it gets the known ones, flat, with their predictions.
        best: Whether "max" or "min" is its best value, for `monitor`.

    Examples:
        >>> worst = jg.WholeSet(lambda p, y: np.abs(p.ravel() - y.ravel()).max(), best="min")
        >>> history = jg.fit(model, x, y, epochs=2, validation=range(64), metrics={"worst": worst})
        >>> history.metrics["worst"].shape
        (2,)
    """

    f: Callable[..., float]
    _: dataclasses.KW_ONLY
    best: Literal["max", "min"] = "max"

    def __post_init__(self) -> None:
        if not callable(self.f):
            raise TypeError(f"WholeSet takes a function f(predictions, targets), not {self.f!r}.")
        checks.choice("best", self.best, ["max", "min"])


def value_of(
    metric: WholeSet, predictions: External, targets: np.ndarray, weights: np.ndarray | None
) -> float:
    # In the wrong order, an R2 or a precision would be another number, with no error.
    is_reversed = _arguments(metric)[:1] == ["y_true"]
    pair = (targets, predictions) if is_reversed else (predictions, targets)
    try:
        value = metric.f(*pair) if weights is None else metric.f(*pair, sample_weight=weights)
    except ValueError as error:
        error.add_note(
            "A WholeSet is given the model's raw outputs. If its function needs labels or "
            "probabilities, make them first, as in lambda p, y: f1_score(y, p.argmax(1))."
        )
        raise
    if np.size(value) != 1 or np.asarray(value).dtype.kind not in "biuf":
        raise TypeError(f"The function of a WholeSet must give one number, but gave {value!r}.")
    return float(np.asarray(value).item())


def known(
    predictions: np.ndarray, targets: np.ndarray, weights: np.ndarray | None, is_first: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    """A row for each known target. `is_first` says that its several predictions are on axis 1."""
    is_known = ~np.isnan(targets).ravel()
    if (count := targets.size // len(targets)) > 1:
        predictions = np.moveaxis(predictions, 1, -1) if is_first else predictions
        several = () if predictions.size == targets.size else (-1,)
        predictions, targets = predictions.reshape(targets.size, *several), targets.ravel()
    weights = None if weights is None else np.repeat(weights, count)[is_known]
    return predictions[is_known], targets[is_known], weights


def takes_weights(metric: WholeSet) -> bool:
    return "sample_weight" in _arguments(metric)


def _arguments(metric: WholeSet) -> list[str]:
    try:
        return list(inspect.signature(metric.f).parameters)
    except ValueError:  # A function in C may not say.
        return []


# Both take a column for each class, and average over the classes as scikit-learn's "macro" does.
# `weights` may have those columns too. A class with no weight at all is left out.


def f1(is_predicted: np.ndarray, is_true: np.ndarray, weights: np.ndarray) -> float:
    """2 TP / (2 TP + FP + FN). It is 0 for a class that is neither predicted nor true."""
    weights = np.broadcast_to(weights.T, is_true.T.shape).T
    hits, predicted, true = (
        weights.sum(axis=0, where=each) for each in (is_predicted & is_true, is_predicted, is_true)
    )
    scores = (2 * hits / np.where(predicted + true > 0, predicted + true, 1))[weights.any(axis=0)]
    return float(np.mean(scores)) if len(scores) else np.nan


def auc(scores: np.ndarray, is_true: np.ndarray, weights: np.ndarray) -> float:
    """The chance that a row of the class scores above a row of another. A tie counts half."""
    areas, weights = [], np.broadcast_to(weights.T, is_true.T.shape)
    for score, is_member, own in zip(scores.T, is_true.T, weights, strict=True):
        ranks = np.unique(score, return_inverse=True)[1]
        members, others = (np.bincount(ranks, own * side) for side in (is_member, ~is_member))
        if members.any() and others.any():  # Otherwise there is no pair to compare.
            below = np.cumsum(others) - others / 2
            areas.append(members @ below / (members.sum() * others.sum()))
    if not areas:
        checks.warn('"auc" is NaN, since all the validation rows have the same label.')
    return float(np.mean(areas)) if areas else np.nan
