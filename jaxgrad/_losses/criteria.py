"""PyTorch's losses, as data and as JAX functions of one row. Classes are on a row's first axis."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxgrad._base.types import Array

LEAST_VARIANCE = 1e-12
"""PyTorch's bound on p (1 - p), in the slope of its loss of probabilities."""


class LossWeights(NamedTuple):
    """Programs take these as arguments, so that new class weights compile nothing."""

    weight: Array
    pos_weight: Array


class Sum(NamedTuple):
    """A row's part in a batch's loss, which is the sum of totals over the sum of counts."""

    total: jax.Array
    counted: jax.Array

    @property
    def mean(self) -> jax.Array:
        """0 where every target is ignored. PyTorch gives NaN there, and no gradient."""
        return self.total / jnp.where(self.counted == 0, 1, self.counted)


@dataclasses.dataclass(frozen=True)
class Rule:
    """What a criterion computes, apart from its weights."""

    kind: str
    """A key of `_ELEMENTS`."""
    reduction: str = "mean"
    delta: float = 1.0
    """Where Huber's loss, or the smooth L1 loss, turns from a square into a line."""
    label_smoothing: float = 0.0
    ignore_index: int = -100

    def __call__(self, weights: LossWeights, output: jax.Array, target: jax.Array) -> Sum:
        output = output.astype(jnp.promote_types(output.dtype, jnp.float32))
        losses, counts = _ELEMENTS[self.kind](self, weights, output, target)
        if self.reduction == "sum":
            return Sum(jnp.sum(losses), jnp.ones((), losses.dtype))
        # Unreduced losses are averaged as `.mean()` would, in which ignored targets count too.
        counts = 1 if self.reduction == "none" else counts
        return Sum(jnp.sum(losses), jnp.broadcast_to(counts, losses.shape).sum(dtype=losses.dtype))


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Criterion:
    name: str
    """What PyTorch calls it, for errors."""
    rule: Rule
    weight: Array | None = None
    pos_weight: Array | None = None

    def __repr__(self) -> str:
        return self.name


_Elements = tuple[Array, jax.Array | int]
"""The loss of each element of a row, and what each counts for in a mean."""


def _squared(rule: Rule, weights: LossWeights, output: jax.Array, target: jax.Array) -> _Elements:
    return jnp.square(output - target), 1


def _absolute(rule: Rule, weights: LossWeights, output: jax.Array, target: jax.Array) -> _Elements:
    return (output - target) * jnp.sign(output - target), 1  # The slope at 0 is 0.


def _huber(rule: Rule, weights: LossWeights, output: jax.Array, target: jax.Array) -> _Elements:
    size, delta = jnp.abs(output - target), rule.delta
    return jnp.where(size < delta, 0.5 * jnp.square(size), delta * (size - 0.5 * delta)), 1


def _smooth_l1(rule: Rule, weights: LossWeights, output: jax.Array, target: jax.Array) -> _Elements:
    if rule.delta == 0:
        return _absolute(rule, weights, output, target)
    return _huber(rule, weights, output, target)[0] / rule.delta, 1


def _cross_entropy(
    rule: Rule, weights: LossWeights, logits: jax.Array, target: jax.Array
) -> _Elements:
    return _nll(rule, weights, jax.nn.log_softmax(logits, axis=0), target)


def _nll(rule: Rule, weights: LossWeights, logs: jax.Array, target: jax.Array) -> _Elements:
    classes, smoothing = len(logs), rule.label_smoothing
    by_class = jnp.reshape(weights.weight, (-1,) + (1,) * (logs.ndim - 1))
    is_kept: jax.Array | int = 1
    counts: jax.Array | int = 1
    if target.shape != logs.shape:
        is_kept = target != rule.ignore_index
        target = jax.nn.one_hot(target, classes, dtype=logs.dtype, axis=0) * is_kept
        counts = jnp.sum(by_class * target, axis=0)
    shares = by_class * is_kept * ((1 - smoothing) * target + smoothing / classes)
    return -jnp.sum(shares * jnp.where(shares != 0, logs, 0), axis=0), counts  # A log may be -inf.


def _of_logits(rule: Rule, weights: LossWeights, logits: jax.Array, target: jax.Array) -> _Elements:
    positive = weights.pos_weight * target * jax.nn.softplus(-logits)
    return weights.weight * (positive + (1 - target) * jax.nn.softplus(logits)), 1


def _of_probabilities(
    rule: Rule, weights: LossWeights, p: jax.Array, target: jax.Array
) -> _Elements:
    return weights.weight * _clamped_binary(p, target), 1


@jax.custom_jvp
def _clamped_binary(p: jax.Array, target: jax.Array) -> jax.Array:
    """PyTorch keeps the loss and its slope finite at 0 and 1, each by a bound of its own."""
    logs = jnp.maximum(jnp.log(p), -100), jnp.maximum(jnp.log1p(-p), -100)
    return -target * logs[0] - (1 - target) * logs[1]


@_clamped_binary.defjvp
def _clamped_binary_jvp(
    primals: tuple[jax.Array, jax.Array], tangents: tuple[jax.Array, jax.Array]
) -> tuple[jax.Array, jax.Array]:
    p, target = primals
    slope = (p - target) / jnp.maximum(p * (1 - p), LEAST_VARIANCE)
    return _clamped_binary(p, target), tangents[0] * slope


_ELEMENTS: dict[str, Callable[[Rule, LossWeights, jax.Array, jax.Array], _Elements]] = {
    "mse": _squared,
    "mae": _absolute,
    "huber": _huber,
    "smooth_l1": _smooth_l1,
    "cross_entropy": _cross_entropy,
    "nll": _nll,
    "binary_cross_entropy": _of_logits,
    "binary_probabilities": _of_probabilities,
}
