"""The loss that makes a model predict quantiles."""

import dataclasses
import itertools
from collections.abc import Iterable

import jax
import jax.numpy as jnp

from jaxgrad._base import checks


@dataclasses.dataclass(frozen=True, init=False)
class Quantiles:
    """The pinball loss, to pass as `loss=`. The output has a last axis with one entry per level.

    For a level q and an error e = target - prediction, it is `max(q * e, (q - 1) * e)`, averaged
    over the levels and the targets. Each level is fitted by itself, so predictions may cross.

    Example:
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
        return jnp.mean(jnp.where(error == 0, 0, slopes) * error)
