"""The rows that a module is read on. This imports without torch."""

from collections.abc import Mapping
from typing import TypeAlias

import numpy as np

from jaxgrad._base.types import External
from jaxgrad._data.datasets import is_dataset
from jaxgrad._data.roles import Signature, find_roles, has_parts, holds_arrays
from jaxgrad._data.tables import as_table
from jaxgrad._engine.inputs import as_rows

ExampleInput: TypeAlias = np.ndarray | dict[str, np.ndarray]
"""A dict has the keywords of `forward`."""

EXAMPLE_ROWS = 8


def first_rows(example: External, signature: Signature) -> ExampleInput:
    """Of what a user passes to `from_torch`: any data, or a batch as a loader hands it out."""
    is_batch = (
        isinstance(example, tuple | list) and holds_arrays(example) and not is_dataset(example)
    )
    if isinstance(example, Mapping) or (is_batch and (has_parts(example) or signature.least > 1)):
        example, _ = find_roles("example", [example], None, signature).split(example)
        if isinstance(example, Mapping):  # In its own order, which is that of the graph's inputs.
            tables = {key: as_table(f"example[{key!r}]", rows) for key, rows in example.items()}
            return {key: np.asarray(table.values[:EXAMPLE_ROWS]) for key, table in tables.items()}
    return as_rows(example, name="example", signature=signature).example(EXAMPLE_ROWS)
