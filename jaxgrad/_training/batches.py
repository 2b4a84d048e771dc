"""Which rows each step sees, and what each one weighs."""

from typing import Any

import numpy as np

from jaxgrad._data.rows import Rows
from jaxgrad._data.tables import as_table


class Batches:
    """A function of the seed and the step alone, so a run can be cut anywhere and resumed.

    An epoch's steps differ by at most one row, because one short batch makes a noisy update.
    Each is topped up to `size` with the rows that follow it, at weight zero: shapes stay fixed,
    and BatchNorm sees only real rows.
    """

    def __init__(
        self, rows: Rows, size: int, shuffle: bool, seed: int, weights: np.ndarray | None
    ) -> None:
        self._rows, self._shuffle, self._seed, self.weights = rows, shuffle, seed, weights
        self.size, self.per_epoch = size, -(-len(rows) // size)
        self._bounds = np.arange(self.per_epoch + 1) * len(rows) // self.per_epoch
        self._group = min(max(2**15 // len(rows), 1), 512)  # Epochs shuffled at one go.
        self._orders: tuple[int, np.ndarray] | None = None

    def take(self, first: int, most: int) -> tuple[np.ndarray, np.ndarray]:
        """Positions and weights, (steps, size), for at least one and up to `most` steps."""
        total = len(self._rows)
        group, start = divmod(first, self._group * self.per_epoch)
        steps = np.arange(start, min(start + most, self._group * self.per_epoch))
        epoch, batch = np.divmod(steps[:, None], self.per_epoch)
        places = self._bounds[batch] + np.arange(self.size)
        weights = (places < self._bounds[batch + 1]) * (self.per_epoch / total)
        at = places % total
        if self._shuffle:
            at = self._shuffled(group).take(epoch * total + at)
        if self.weights is not None:
            weights *= self.weights[at]
        return self._rows.positions(at), weights

    def _shuffled(self, group: int) -> np.ndarray:
        # NumPy shuffles tens of times faster than `jax.random.permutation` on a CPU.
        if self._orders is None or self._orders[0] != group:
            total, self._orders = len(self._rows), None
            orders = np.arange(total, dtype=np.min_scalar_type(total))[None]
            orders = orders if self._group == 1 else orders.repeat(self._group, axis=0)
            np.random.default_rng([self._seed, group]).permuted(orders, axis=1, out=orders)
            self._orders = group, orders
        return self._orders[1]


def read_weights(sample_weight: Any, rows: Rows) -> np.ndarray | None:
    """A weight for each of `rows`, scaled to mean 1."""
    if sample_weight is None:
        return None
    table = as_table("sample_weight", sample_weight)
    if len(table) != rows.total or table.values.size != rows.total:
        raise ValueError(
            f"sample_weight must have one number for each of the {rows.total} rows, in subset or "
            f"not, but has shape {table.values.shape}."
        )
    positions = rows.positions()
    weights = table.take(positions).astype(np.float64)
    is_valid = np.isfinite(weights) & (weights >= 0)
    table.refuse(positions, ~is_valid, "Weights must be finite and not negative.")
    if not weights.any():
        raise ValueError("sample_weight is 0 for every row, so there is nothing to train on.")
    return weights.reshape(-1) / weights.mean()
