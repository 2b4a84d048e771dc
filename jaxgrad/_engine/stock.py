"""A quick reading of models that are made only of the parts that jaxgrad builds with.

What such a model computes follows from its classes and their plain attributes, and reading those
takes a fraction of the time of `nnx.split`. Anything else in a model, such as a function or a class
of the user's, could depend on more than can be seen here.
"""

import functools
from collections.abc import Hashable
from typing import NamedTuple

import jax
import numpy as np
from flax import nnx
from flax.nnx.nn import dtypes

from jaxgrad._aten.ir import Definition
from jaxgrad._aten.model import Graph
from jaxgrad._models import chain, ensemble, grid, layers, mlp, tree
from jaxgrad._models.structure import EVALUATION_FLAGS
from jaxgrad._scaling.calibration import Calibrated
from jaxgrad._scaling.model import Standardized

_WRAPPERS = Calibrated, Standardized, tree.ResidualTree, ensemble.Ensemble
_MODELS = mlp.MLP, grid.GridMLP, chain.Chain, Graph, *_WRAPPERS
_LAYERS = mlp.Block, chain.Group, layers.BatchNorm, layers.LayerNorm, nnx.Linear, nnx.Dropout
_CLASSES = frozenset([*_MODELS, *_LAYERS, nnx.RngStream, nnx.List, nnx.Dict, nnx.Sequential])
_FIXED = layers.Constant, layers.Setting
_VARIABLES = frozenset([nnx.Param, nnx.BatchStat, nnx.RngKey, nnx.RngCount, *_FIXED])
_FUNCTIONS = (jax.lax.dot_general, dtypes.promote_dtype, *layers.ACTIVATIONS.values())
"""What an `nnx.Linear` holds by default, and the named activations, such as `jnp.tanh`."""
_FUNCTION_IDS = frozenset(map(id, _FUNCTIONS))  # What a model holds need not be hashable.
_SCALARS = frozenset([type(None), bool, int, float, str])


class StockModel(NamedTuple):
    key: Hashable
    """Equal for two models only if they differ in no more than their arrays' values and mode."""
    variables: dict[str, nnx.Variable]
    """By dotted path."""
    modes: list[tuple[object, str]]
    """Each layer that has two modes, and its attribute that is true in evaluation mode."""


class _NotStockError(Exception):
    pass


def read_stock(model: nnx.Module) -> StockModel | None:
    """None if the model has any other part, or holds one part in two places."""
    if type(model) not in _CLASSES:
        return None
    reader = _StockReader()
    try:
        reader.read_node(model, "")
    except _NotStockError:
        return None
    return StockModel(tuple(reader.key), reader.variables, reader.modes)


class _StockReader:
    def __init__(self) -> None:
        self.key: list[object] = []
        self.variables: dict[str, nnx.Variable] = {}
        self.modes: list[tuple[object, str]] = []
        self._seen: set[int] = set()

    def read_node(self, node: object, prefix: str) -> None:
        """It runs on every call, and so compares exact types: Flax's `isinstance` is slow."""
        self._enter(node)
        self.key += prefix, type(node), type(node).__call__  # Someone may have patched the class.
        for name, value in vars(node).items():
            kind = type(value)
            if name in EVALUATION_FLAGS:
                self.modes.append((node, name))
            elif kind in _SCALARS:
                self.key += name, kind, value  # 1, 1.0 and True are equal.
            elif kind in _VARIABLES:
                self._read_variable(value, prefix + name)
            elif kind in _CLASSES:
                self.read_node(value, f"{prefix}{name}.")
            elif not name.startswith("_pytree__"):  # That is Flax's own bookkeeping.
                self.key += name, _constant(value)

    def _read_variable(self, variable: nnx.Variable, path: str) -> None:
        self._enter(variable)
        array, metadata = variable.get_raw_value(), variable.get_metadata()
        kind: type = type(array)
        has_hooks = not _SCALARS.issuperset(map(type, metadata.values()))
        if has_hooks or not _is_array_type(kind):  # A hook can change what a variable gives.
            raise _NotStockError
        self.key += path, type(variable), array.shape, array.dtype, *metadata.items()
        self.variables[path] = variable

    def _enter(self, part: object) -> None:
        if id(part) in self._seen:  # The key would not tell a shared layer from two equal ones.
            raise _NotStockError
        self._seen.add(id(part))


@functools.cache
def _is_array_type(kind: type) -> bool:
    """False for a tracer and for a `jax.Ref`, whose instances pass for arrays."""
    return issubclass(kind, jax.Array | np.ndarray) and not issubclass(kind, jax.core.Tracer)


def _constant(value: object) -> Hashable:
    if id(value) in _FUNCTION_IDS:
        return value
    if type(value) in _SCALARS or isinstance(value, np.dtype):
        return type(value), value
    if isinstance(value, Definition):
        return value.digest
    if isinstance(value, tuple):
        return tuple(map(_constant, value))
    if isinstance(value, mlp.Shapes):
        return tuple(value.items())
    raise _NotStockError
