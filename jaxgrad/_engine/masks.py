"""A loss over the known targets alone, where NaN stands for an unknown one.

Each row gives a `Sum`, so in a batch every known target counts alike, and a row's own loss is the
mean over its known ones. A loss with a formula leaves the others' terms out. Any other is a closed
box: it gets one constant for each unknown target and its prediction, and what those add is taken
off again. That is right if the loss is a sum of a term for each target, which a trial must show.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable

import jax
import jax.numpy as jnp
import numpy as np

from jaxgrad._base.types import Leaves
from jaxgrad._data.fields import Field
from jaxgrad._engine.losses import ExampleLoss
from jaxgrad._engine.programs import call_compiled
from jaxgrad._losses.kinds import (
    MULTICLASS,
    Criterion,
    KnownLoss,
    LossWeights,
    Quantiles,
    Rule,
    Sum,
    class_axis,
)

_STAND_IN = 0.5
"""It serves as a value, a logit, a probability and a variance, and is cast to the label 0."""
_NO_PARTS = (
    "Some targets may be unknown, and {loss!r} cannot leave them out, since it is no sum or mean "
    "of a term for each target. Use one that is, such as the mean square in place of its root, or "
    "an Objective that passes over NaN itself. A metric can be a WholeSet."
)


def masked_loss(loss: ExampleLoss, known: KnownLoss, output: Field, target: Field) -> ExampleLoss:
    """`loss` is what `known` computes on whole targets, which it takes in the form of `target`."""
    if isinstance(known, str | Criterion):
        rule, axis = Rule(known) if isinstance(known, str) else known.rule, class_axis(known)
        return with_parts(
            loss, axis, lambda consts, p, y: sum_of_known(rule, LossWeights(*consts), p, y, axis)
        )
    count = math.prod(target.shape)
    if not loss.mixes_rows and math.prod(output.shape) % count == 0:
        # A target's several outputs may lie together, as quantiles do, or in one block each.
        for grid in ((count, -1), (-1, count)):
            masked = with_parts(loss, grid, functools.partial(_less_unknown, loss, target, grid))
            if count == 1 or isinstance(known, Quantiles) or _adds_up(masked, output, target, grid):
                return masked
    raise ValueError(_NO_PARTS.format(loss=known))


def sum_of_known(
    rule: Rule, weights: LossWeights, output: jax.Array, target: jax.Array, axis: int = 0
) -> Sum:
    """`axis` is that of a classifier's classes."""
    is_known = ~jnp.isnan(target)
    target = jnp.where(is_known, target, 0)
    if rule.kind not in MULTICLASS:
        return rule(weights, jnp.where(is_known, output, 0), target, is_known)
    if target.shape == output.shape:  # A probability for each class.
        target, is_known = jnp.moveaxis(target, axis, 0), is_known.all(axis)
    else:
        target = target.astype(int)
    return rule(weights, jnp.moveaxis(output, axis, 0), target, is_known)


def with_parts(loss: ExampleLoss, key: Hashable, part: Callable[..., Sum]) -> ExampleLoss:
    """`part` takes the loss's `consts`, an output and a target."""
    return dataclasses.replace(
        loss,
        key=("masked", key, loss.key),
        bind=lambda consts: lambda output, y: part(consts, output, y).mean,
        bind_sum=lambda consts: functools.partial(part, consts),
    )


def _less_unknown(
    loss: ExampleLoss,
    target: Field,
    grid: tuple[int, int],
    consts: Leaves,
    output: jax.Array,
    y: jax.Array,
) -> Sum:
    """In the shape `grid`, an output has a place for each target along one axis."""

    def with_only(is_kept: jax.Array) -> Sum:
        kept = jnp.where(is_kept.reshape(grid), output.reshape(grid), _STAND_IN)
        targets = jnp.where(is_kept, y, _STAND_IN).astype(target.dtype)
        return loss.sums(consts, kept.reshape(1, *output.shape), targets[None])

    def of_known(whole: jax.Array, blank: jax.Array) -> jax.Array:
        rest = whole[0] - blank[0] + is_known.mean(dtype=whole.dtype) * blank[0]
        return jnp.where(is_known.all(), whole[0], jnp.where(is_known.any(), rest, 0))

    is_known = ~jnp.isnan(y)
    part = jax.tree.map(of_known, with_only(is_known), with_only(jnp.zeros_like(is_known)))
    return part._replace(counted=jnp.ones_like(part.total)) if loss.is_summed else part


def _adds_up(masked: ExampleLoss, output: Field, target: Field, grid: tuple[int, int]) -> bool:
    """Whether on made-up rows, the parts of some targets and of the rest make that of them all."""
    rng, count = np.random.default_rng(0), math.prod(target.shape)
    # Errors of each sign, and large ones, since a loss may have a kink.
    sizes = np.array([[1, 1], [1, 0.3], [0.3, 1], [100, 100]]).T[..., None]
    outputs = sizes[0] * rng.uniform(0.05, 0.95, (4, math.prod(output.shape)))
    y = sizes[1] * rng.uniform(0.05, 0.95, (4, count))
    by_target, axis = outputs.reshape(4, *grid), 1 + grid.index(count)
    cases = [
        (outputs, y),
        (np.roll(by_target, 1, axis).reshape(outputs.shape), np.roll(y, 1, axis=1)),
        (np.full_like(outputs, _STAND_IN), np.full_like(y, _STAND_IN)),
    ]
    for some in (np.arange(count) % 2 == 0, np.arange(count) < count // 2):
        cases += [(outputs, np.where(half, y, np.nan)) for half in (some, ~some)]
    arguments = (
        list(masked.consts),
        np.reshape([each for each, _ in cases], (-1, *output.shape)).astype(output.dtype),
        np.reshape([each for _, each in cases], (-1, *target.shape)).astype(np.float32),
    )
    sums = call_compiled(masked.sums, *arguments, key=("parts on made-up rows", masked.key))

    def holds(values: np.ndarray) -> bool:
        whole, rolled, blank, *halves = values.reshape(len(cases), -1)
        atol = 1e-4 * (np.abs(blank) + np.abs(np.nan_to_num(whole)))
        is_whole = lambda other: np.isclose(other, whole, 0, atol, equal_nan=True).all()
        # Each stand-in is taken to add the same, which a weight for each place would undo.
        is_even = not blank.any() or is_whole(rolled)
        is_finite = np.isfinite([whole[0], blank[0]]).all()
        return all([is_finite, is_even, is_whole(sum(halves[:2])), is_whole(sum(halves[2:]))])

    total, counted = jax.device_get(sums)
    with np.errstate(all="ignore"):
        return holds(total) and (masked.is_summed or holds(counted))
