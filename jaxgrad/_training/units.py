"""The units of the loss that a run descends, where the model's outputs are in raw ones.

Adam is blind to scale, except that its epsilon would swamp tiny gradients and the squares of huge
ones would overflow. So for a standardized model the default Adam sees standard units.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgrad._base import checks
from jaxgrad._base.types import Leaves
from jaxgrad._engine.job import Job
from jaxgrad._engine.losses import ExampleLoss
from jaxgrad._engine.masks import sum_of_known, with_parts
from jaxgrad._losses.kinds import LINEAR, NAMED, LossFunction, LossWeights, Rule, Sum, kind_of
from jaxgrad._training.options import Options

_EXTREME_SCALE = 1e15
"""Beyond this, either way, the square of an error is near the end of float32's range."""
_SAFE_GRADIENTS = 1e-5, 1e15
"""Between these sizes, neither Adam's epsilon nor overflow matters."""


class Units(NamedTuple):
    loss: ExampleLoss
    """The loss that programs compute."""
    weight: float = 1.0
    """What it is multiplied by before its gradient is taken."""
    to_raw: float = 1.0
    """What takes it, without the weight, to the units that are reported."""

    @property
    def function_weight(self) -> float:
        """The weight of a loss function of the user's. The first release gave it none."""
        return 1.0 if self.loss.trace is None else self.weight

    def reported(self, losses: np.ndarray) -> np.ndarray:
        """The losses of some steps, in the units of the history."""
        return losses.astype(np.float64) / self.weight * self.to_raw

    def applied_to(self, job: Job) -> Job:
        return job if self.to_raw == 1 else dataclasses.replace(job, loss=self.loss)


def choose_units(job: Job, options: Options) -> Units:
    scale, loss = job.network.traits.target_scale, options.loss
    if scale is None or job.network.traits.loss_units is not None:
        return Units(job.loss)
    if options.privacy:  # The clip is in raw units, and bounds a gradient whatever the scale.
        return Units(job.loss)
    kind = kind_of(loss)
    is_linear = kind in LINEAR or (kind in ("huber", "smooth_l1") and scale >= 1)
    power = 1 if is_linear else 2  # The loss grows as this power of the targets' scale.
    is_guess = job.network.objective is not None  # It is taken for a square, and never rescaled.
    size = scale**power if kind or is_guess else _gradient_size(job, scale)
    is_safe = _SAFE_GRADIENTS[0] < size < _SAFE_GRADIENTS[1]

    # An optimizer of the user's has a rate that was chosen for raw units, so it is only warned of.
    if options.optimizer is None and isinstance(loss, str):
        if 1 / _EXTREME_SCALE < scale < _EXTREME_SCALE or job.output.dtype == np.float64:
            return Units(job.loss, weight=scale**-power)
        return _in_standard_units(loss, scale, power, job.rows.has_unknown_targets)
    if options.optimizer is None and not (is_safe or is_guess) and 1e-30 < size < 1e30:
        return Units(job.loss, weight=1 / size)
    if not is_safe:
        checks.warn(
            f"At the targets' scale of {scale:.3g}, gradients are about {size:.3g} times their "
            "usual size, which an optimizer's epsilon or float32's range will spoil. Rescale the "
            "targets, or use a named loss and the default Adam, which correct for it."
        )
    return Units(job.loss)


def _in_standard_units(name: str, scale: float, power: int, is_masked: bool) -> Units:
    """Scales the errors before they are squared. Huber's kink at 1 is then far to one side."""
    kind = "mse" if power == 2 else "mae"
    function = NAMED[kind]

    def bind(consts: Leaves) -> LossFunction:
        gain = jnp.asarray(consts[0])
        return lambda prediction, target: function(gain * prediction, gain * target)

    def of_known(consts: Leaves, prediction: jax.Array, target: jax.Array) -> Sum:
        gain = jnp.asarray(consts[0])
        return sum_of_known(Rule(kind), LossWeights(), gain * prediction, gain * target)

    loss = ExampleLoss(("in standard units", power), [np.array(1 / scale, np.float32)], bind)
    if is_masked:
        loss = with_parts(loss, None, of_known)
    factor = 0.5 if name == "huber" and power == 2 else 1.0  # Below its kink it is half a square.
    return Units(loss, to_raw=factor * scale**power)


def _gradient_size(job: Job, scale: float) -> float:
    """How fast a loss function changes with a standardized output that is one deviation off."""
    target = job.rows.y_field
    is_ordinary = 1e-2 < scale < 1e7  # Then so is the gradient of any likely loss.
    if is_ordinary or target is None or target.shape != job.output.shape:
        return 1.0
    prediction = jnp.full(job.output.shape, 4 * scale, job.output.dtype)  # Positive, for a log.
    gradient = jax.grad(job.loss.bind(job.loss.consts))(
        prediction, jnp.full(target.shape, 3 * scale).astype(target.dtype)
    )
    size = scale * float(np.abs(np.asarray(gradient, np.float64)).sum())
    return size if np.isfinite(size) and size > 0 else 1.0
