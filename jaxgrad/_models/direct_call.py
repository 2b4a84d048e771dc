"""The input of a model that is called directly, and not through one of jaxgrad's functions."""

from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxgrad._base.threads import require_own_jax
from jaxgrad._base.types import ArrayData, ModelInput
from jaxgrad._data.fields import Field
from jaxgrad._data.rows import joined_columns
from jaxgrad._data.tables import TypedTable, as_table
from jaxgrad._models.layers import default_float
from jaxgrad._models.seen_columns import SeenColumns, warn_if_reordered
from jaxgrad._models.traits import traits_of


def call(model: Callable[..., jax.Array], x: ModelInput) -> jax.Array:
    return model(**x) if isinstance(x, dict) else model(x)


def by_name(x: ArrayData | None, keywords: dict[str, ArrayData]) -> dict[str, ArrayData]:
    """The inputs of a call of `model(x=None, **keywords)`, which may also be given as one dict."""
    if isinstance(x, Mapping):
        return {**x, **keywords}
    return keywords if x is None else {"x": x, **keywords}


def as_batch(model: nnx.Module, x: ArrayData, name: str | None = None) -> jax.Array:
    """An input of a direct call, checked as far as that costs a traced call nothing."""
    require_own_jax()
    if isinstance(x, jax.Array) or np.isscalar(x) or getattr(x, "ndim", None) == 0:
        return jnp.asarray(x)
    if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(x)):  # A list of tracers, say.
        return jnp.asarray(x)
    table = as_table(name or "x", x)
    if name is not None:
        warn_if_reordered(model, SeenColumns(x=joined_columns({name: table.columns})))
    elif table.columns is not None:
        traits_of(model).check_columns(table.columns)
        warn_if_reordered(model, SeenColumns(x=table.columns))
    if not table.is_integer:
        return jnp.asarray(table.values)
    # JAX would wrap large integers around, where the model wants them as floats anyway.
    field = Field(table.values.shape[1:], default_float())
    return jnp.asarray(TypedTable(table, field).read(slice(0, len(table))))
