"""Names for the kinds of value that pass between the parts of the library."""

import os
from collections.abc import Sequence, Set
from typing import Any, Protocol, TypeAlias, TypeVar

import jax
import numpy as np
from flax import nnx

PyTree: TypeAlias = Any
"""Arrays nested in tuples, lists, dicts and registered records."""

External: TypeAlias = Any
"""An object of a library that jaxgrad does not import, such as pandas, pyarrow or PyTorch."""

Json: TypeAlias = Any
"""What `json.loads` can return."""


class SupportsArray(Protocol):
    """A NumPy or JAX array, a torch tensor, or a DataFrame or Series."""

    def __array__(self) -> np.ndarray: ...


ArrayData: TypeAlias = SupportsArray | Sequence[object]
"""Numbers as users hold them, with a row for each example."""

ModelInput: TypeAlias = jax.Array | dict[str, jax.Array]
"""A batch inside a program. Several inputs are a dict, and reach the model by keyword."""

Shape: TypeAlias = tuple[int, ...]

Model: TypeAlias = nnx.Module | External
"""A Flax module, or a `torch.nn.Module`."""

Subset: TypeAlias = ArrayData | slice | Set[int]
"""Some of the rows, as positions or as a boolean mask."""

Wrt: TypeAlias = nnx.filterlib.Filter | External
"""Some parameters: a dotted path, an NNX filter, a torch layer or tensor, or a list of those."""

FilePath: TypeAlias = str | os.PathLike[str]

Array: TypeAlias = jax.Array | np.ndarray

Batch = TypeVar("Batch", np.ndarray, jax.Array)
"""An array on the host or inside a program, for code that must do the same in both."""

Leaves: TypeAlias = Sequence[Array]
"""All the arrays of a model, parameters and other state alike, in a fixed order."""

Params: TypeAlias = dict[str, Array]
"""Parameters, or their gradients, by dotted path."""
