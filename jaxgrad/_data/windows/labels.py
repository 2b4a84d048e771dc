"""What the caller calls the series, the rows and the targets."""

import dataclasses
import functools
import hashlib
import os
from collections.abc import Hashable

import numpy as np

from jaxgrad._base import checks
from jaxgrad._data.windows.frames import Column
from jaxgrad._data.windows.timeline import Timeline


@dataclasses.dataclass(frozen=True, eq=False)
class Labels:
    """These stay on the host, in the static part of the pytree.

    No program reads them, so all compare equal and none makes `jax.jit` compile again. A cached
    program may therefore return a `Windows` with another's labels. `token` also travels as a leaf,
    which shows when that has happened.
    """

    library: str | None
    ids: list[Column]
    """The group columns, with a row for each series."""
    target_names: tuple[str, ...]
    time_name: Hashable = "time"
    timeline: Timeline | None = None

    @functools.cached_property
    def token(self) -> np.ndarray:
        """Equal for two labels only if one can stand for the other."""
        if self.ids or self.timeline is not None:
            return np.frombuffer(os.urandom(8), np.uint32)
        names = repr((self.library, self.target_names)).encode()
        return np.frombuffer(hashlib.sha256(names).digest()[:8], np.uint32)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Labels)

    def __hash__(self) -> int:
        return 0

    def id_of(self, series: int) -> object:
        values = tuple(column.item(series) for column in self.ids)
        return values[0] if len(values) == 1 else values

    def listing(self, series: np.ndarray) -> str:
        """Some series for a message."""
        if not self.ids:
            return "the series"
        rest = f" and {len(series) - 10:,} more" if len(series) > 10 else ""
        return f"series {checks.listing(map(self.id_of, series[:10]))}{rest}"
