"""PyTorch's operations in JAX, with PyTorch's own gradients at kinks and ties.

Importing a module here adds its operations to the table.
"""

from jaxgrad._models.operations import (  # noqa: F401
    activations,
    creation,
    indexing,
    linalg,
    norms,
    ordering,
    padding,
    pointwise,
    pooling,
    products,
    randomness,
    recurrent,
    reductions,
    resampling,
    sizes,
    spectra,
    views,
)
from jaxgrad._models.operations.table import OPERATIONS, check_node

__all__ = ["OPERATIONS", "check_node"]
