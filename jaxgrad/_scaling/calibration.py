"""A wrapper that moves a model's quantiles to where held-out rows put them."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxgrad._base import checks
from jaxgrad._base.types import ArrayData, External
from jaxgrad._models import origins
from jaxgrad._models.direct_call import call, one_or_named
from jaxgrad._models.layers import Constant
from jaxgrad._models.traits import Traits, label, traits_of
from jaxgrad._scaling.model import output_units


class Calibrated(origins.MayStandIn):
    """`sort(maximum(model(x) + shifts * unit, minimum))`, along the levels.

    The unit is the window's deviation if the model is scaled per window, and otherwise 1. `minimum`
    has a target's shape, and `shifts` one more axis, for the levels.
    """

    def __init__(self, model: External, shifts: jax.Array, minimum: jax.Array) -> None:
        self.model = model
        self.shifts, self.minimum = Constant(shifts), Constant(minimum)

    def __call__(self, /, x: ArrayData | None = None, **inputs: ArrayData) -> jax.Array:
        given = one_or_named(x, inputs)
        y, shifts = call(self.model, given), self.shifts[...]
        if checks.squeezed(y.shape[1:]) != checks.squeezed(shifts.shape):
            raise ValueError(
                f"The model was calibrated on outputs of shape {shifts.shape}, but each has shape "
                f"{y.shape[1:]}."
            )
        by_level = (len(y), *shifts.shape)
        moved = y.reshape(by_level) + shifts * output_units(self.model, given, y).reshape(by_level)
        return _in_order(jnp.maximum(moved, self.minimum[...][..., None])).reshape(y.shape)

    @property
    def columns(self) -> tuple[str, ...] | None:
        return traits_of(self.model).columns

    def _traits(self) -> Traits:
        inner = traits_of(self.model)
        path = ("model", *inner.wrapper_path)
        return dataclasses.replace(inner, wrapper_path=path, last_op=None, sparse=None)

    def _wrapped(self) -> dict[str, nnx.Module]:
        return {"": self.model}

    def _summary(self) -> str:
        least = np.min(self.minimum[...])
        return label(self.model) + (f", at least {least:g}" if np.isfinite(least) else "")


def _in_order(values: jax.Array) -> jax.Array:
    """A sort moves NaN to the end, which would pass other levels off as the lowest."""
    return jnp.where(jnp.isnan(values).any(axis=-1, keepdims=True), jnp.nan, jnp.sort(values))
