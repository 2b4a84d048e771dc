"""The rows that a module is read on. This imports without torch."""

from collections.abc import Mapping
from typing import TypeAlias

import numpy as np

from jaxgrad._base import checks
from jaxgrad._base.types import External
from jaxgrad._data.tables import as_table

ExampleInput: TypeAlias = np.ndarray | dict[str, np.ndarray]
"""A dict has the keywords of `forward`."""

EXAMPLE_ROWS = 8


def first_rows(example: External) -> ExampleInput:
    """Of what a user passes to `from_torch`."""
    if not isinstance(example, Mapping):
        return np.asarray(as_table("example", example).values[:EXAMPLE_ROWS])
    checks.input_names("example", example)
    tables = {name: as_table(f"example[{name!r}]", rows) for name, rows in example.items()}
    return {name: np.asarray(table.values[:EXAMPLE_ROWS]) for name, table in tables.items()}
