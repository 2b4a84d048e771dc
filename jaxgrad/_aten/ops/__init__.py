"""PyTorch's operations in JAX, with PyTorch's own gradients at kinks and ties.

Importing a module here adds its operations to the table.
"""

from jaxgrad._aten.ops import (  # noqa: F401
    activations,
    creation,
    images,
    indexing,
    linalg,
    norms,
    pointwise,
    products,
    reductions,
    views,
)
from jaxgrad._aten.ops.table import OPERATIONS, check_node

__all__ = ["OPERATIONS", "check_node"]
