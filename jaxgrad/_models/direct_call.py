"""The input of a model that is called directly, and not through one of jaxgrad's functions."""

import inspect
import itertools
from collections.abc import Callable, Mapping
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxgrad._base.threads import require_own_jax
from jaxgrad._base.types import ArrayData, External, ModelInput
from jaxgrad._data.fields import Constraint, Field
from jaxgrad._data.roles import Signature
from jaxgrad._data.rows import joined_columns
from jaxgrad._data.tables import Table, TypedTable, as_table
from jaxgrad._models.layers import default_float
from jaxgrad._models.seen_columns import SeenColumns, warn_if_reordered
from jaxgrad._models.traits import traits_of

T = TypeVar("T")

_OPTIONS = ("rngs", "deterministic", "use_running_average", "training", "train", "out_sharding")
"""Arguments that take no rows, though their default may be None."""


def call(model: Callable[..., jax.Array], x: ModelInput) -> jax.Array:
    return model(**with_nones(model, x)) if isinstance(x, dict) else model(x)


def with_nones(function: Callable[..., object], inputs: Mapping[str, T]) -> dict[str, T | None]:
    """Rows hold no input that is None. They lack no other, since `find_roles` has checked that."""
    return {**dict.fromkeys(signature_of_function(function).required), **inputs}


def signature_of_function(function: Callable[..., object]) -> Signature:
    try:
        every = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):  # It is not written in Python.
        return Signature()
    kinds = {each.kind for each in every}
    named = [each for each in every if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    required = [each.name for each in named if each.default is each.empty]

    def takes_rows(each: inspect.Parameter) -> bool:
        is_option = isinstance(each.default, bool | str) or each.name in _OPTIONS
        return each.kind is not each.KEYWORD_ONLY and not is_option

    places = [each.name for each in itertools.takewhile(takes_rows, named)]
    return Signature(
        names=tuple(each.name for each in named),
        required=tuple(required),
        nullable=tuple(each.name for each in named if each.default is None),
        places=tuple(dict.fromkeys([*places, *required])),
        has_args=inspect.Parameter.VAR_POSITIONAL in kinds,
        has_kwargs=inspect.Parameter.VAR_KEYWORD in kinds,
    )


def by_name(x: ArrayData | None, keywords: dict[str, ArrayData]) -> dict[str, ArrayData]:
    """The inputs of a call of `model(x=None, **keywords)`, which may also be given as one dict."""
    given = {**x, **keywords} if isinstance(x, Mapping) else {"x": x, **keywords}
    return {name: each for name, each in given.items() if each is not None}


def one_or_named(x: External, keywords: dict[str, External]) -> External:
    """The same for a wrapper, which passes a sole array on without a name."""
    return by_name(x, keywords) if keywords or isinstance(x, Mapping) else x


def pass_on(model: Callable[..., T], x: External) -> T:
    """Unlike `call`, it reads no signature, and fills in no input that is None."""
    return model(**x) if isinstance(x, dict) else model(x)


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
    return read_whole(table, default_float())


def read_whole(table: Table, dtype: np.dtype, constraint: Constraint | None = None) -> jax.Array:
    field = Field(table.values.shape[1:], dtype, constraint)
    return jnp.asarray(TypedTable(table, field).read(slice(0, len(table))))
