"""What the networks of one call have in common, so that it is worked out for the first alone."""

from collections.abc import Callable, Hashable
from typing import TypeVar, cast

import numpy as np

from jaxgrad._data.rows import Rows
from jaxgrad._engine.feed import check_every_row

T = TypeVar("T")


class Shared:
    """It serves the planning of one call, during which the user's objects cannot change.

    A plan that is made again takes only the checks of the data from it.
    """

    def __init__(self) -> None:
        self._known: dict[Hashable, tuple[object, object]] = {}

    def once(self, key: Hashable, make: Callable[[], T], *, about: object = None) -> T:
        """`make()`, or its result for an equal key. `about` keeps the ids in `key` from reuse."""
        if key not in self._known:
            self._known[key] = make(), about
        return cast(T, self._known[key][0])

    def check(self, rows: Rows) -> None:
        """Raises for the first bad row, among those that no other network has had checked."""
        key = data_key(rows)
        if ("whole", key) in self._known or all(table.is_checked for table, _ in rows.tables):
            return
        if rows.subset is None:
            self.once(("whole", key), lambda: check_every_row(rows), about=rows)
            return
        is_checked = self.once(("parts", key), lambda: np.zeros(rows.total, bool), about=rows)
        fresh = rows.subset[~is_checked[rows.subset]]
        if len(fresh):
            check_every_row(rows.at(fresh))
            is_checked[fresh] = True


def data_key(rows: Rows) -> Hashable:
    """Equal for live rows that read the same data in the same form, whatever their subsets."""
    tables = tuple((id(table.values), field) for table, field in rows.tables)
    return tables, id(rows.source), rows.x_field, rows.y_field
