"""PyTorch's operations in JAX, with PyTorch's own gradients at kinks and ties.

To add one, write a function in the file of its family, under `@operation("its name in ATen")`:

    @operation("leaky_relu")
    def leaky_relu(input: jax.Array, negative_slope: float = 0.01) -> jax.Array: ...

- Its parameters have the names in ATen's schema, where `self` is called `input`.
- Its annotations say what it supports. For other arguments, as for an operation that is not here,
  the reader tries torch's own decomposition, and then refuses the module.
- It gets a random key by taking `rng`, or `dropout_rng` if it is a kind of dropout.

Then give it a case in tests/aten/operation_cases.py, which compares it with ATen. Nothing else has
to know of it, unless it can give a wrong integer (see `_fault_in` in run.py) or its result jumps
(see `_STEPS` in exact.py).

Saved models name these operations, so none may go or change its meaning.
"""

# Importing a family enters its operations in the table.
from jaxgrad._aten.ops import (  # noqa: F401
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
