"""BAIT: each pick most lowers the pool's mean posterior variance under the linearised model.

Let f be a row's sketch, S the posterior covariance of the weights, and M the sum of f f^T over
the pool. A label for the row lowers the sum of the pool's variances by

    f^T S M S f / (f^T S f + noise),

and takes u u^T from S, where u = S f / sqrt(f^T S f + noise). So a pick needs only the products
of every sketch with u and with S M u. The devices hold the sketches and two numbers per row, and
the host holds S and M in float64.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgrad._base import checks
from jaxgrad._base.machine import require_room
from jaxgrad._base.progress import Bar
from jaxgrad._base.types import Array
from jaxgrad._data.rows import Rows
from jaxgrad._engine.feed import joined
from jaxgrad._engine.programs import call_compiled
from jaxgrad._gradients.kernel import Embedding, take_rows
from jaxgrad._selection.loops import room_for

_DEFAULT_SKETCH = 512
_NOISE = 0.1
"""The variance of a label, where the pool's mean prior variance is 1."""
_MOST_SHRINKAGE = 1000
"""Updates subtract, and so keep the rounding error of the value that they began with. Once the
best score is this many times smaller than such a value, all the scores are computed anew."""
_MOST_EVIDENCE = 1e10
"""An eigenvalue of the labelled rows' moment, past which rounding outweighs what is left of S."""
_HOST_MATRICES = 8
"""Of d x d, at a time: S, M and the work space of their decompositions."""


class _Gains(NamedTuple):
    """The arrays have the shape of the pool: (chunks, rows of a chunk)."""

    variance: jax.Array
    """f^T S f"""
    reach: jax.Array
    """f^T S M S f, the sum of the row's squared covariances with the pool."""
    first_reach: jax.Array
    """What `reach` was when it was last computed anew."""
    is_free: jax.Array


class _Best(NamedTuple):
    """The free row with the largest gain."""

    slot: jax.Array
    """Its place in the flattened pool."""
    sketch: jax.Array
    is_stale: jax.Array
    """Whether rounding may have chosen it. See `_MOST_SHRINKAGE`."""


def sketch_size(given: int | None) -> int:
    """BAIT always sketches, since its posterior is a square matrix of that size."""
    d = given or _DEFAULT_SKETCH
    needed = _HOST_MATRICES * d * d * np.dtype(np.float64).itemsize
    require_room(needed, f"The posterior for sketch={d:,}", "Take a smaller sketch.")
    return d


class BaitLoop:
    """A `GreedyLoop` that keeps the pool's sketches in one array."""

    def __init__(self, embedding: Embedding, rows: Rows, bar: Bar) -> None:
        self._embedding, self._placement = embedding, embedding.placement
        # A CPU may share even a few rows among its workers, each of which then makes a block.
        room = max(room_for(embedding, len(rows)), self._placement.workers)
        embedding.require_room(len(rows), room * embedding.block_rows)
        self._is_real = np.zeros((room, embedding.block_rows), bool)
        self._mean_square = 0.0

        def blocks() -> Iterator[jax.Array]:
            for number, (part, block, squares) in enumerate(embedding.blocks(rows)):
                self._is_real[number, : part.stop - part.start] = True
                self._mean_square += squares.sum(dtype=np.float64) / len(rows)
                bar.advance(part.stop - part.start)
                yield block.factors.arrays[0]  # A sketch's one term.

        self._pool: jax.Array = joined(blocks(), room, self._placement.by_rows)
        self._scale = (self._mean_square or 1.0) ** -0.5
        """Takes the pool's mean prior variance to 1, which is the unit of `_NOISE`."""

    def pick(self, labeled: Rows, draws: np.ndarray, bar: Bar) -> np.ndarray:
        is_free = self._placement.scatter(self._is_real.reshape(self._pool.shape[:2]))
        moment = self._moment(self._pool, is_free, self._pool.dtype)
        covariance = self._posterior(labeled)
        scores, best = self._measure(covariance, moment, is_free)

        slots = [int(best.slot)]
        bar.advance(1)
        while len(slots) < len(draws):
            sketch = self._scale * np.asarray(best.sketch, np.float64)
            u = covariance @ sketch
            u /= np.sqrt(sketch @ u + _NOISE)
            pulled = moment @ u
            # The reach falls by 2 (f.u) (f.S M u) - (f.u)^2 u.M u, which is (f.u) (f.v).
            v = 2 * (covariance @ pulled) - (u @ pulled) * u
            covariance -= np.outer(u, u)
            scores, best = self._call(_updated, scores, self._scale * np.stack([u, v]), best.slot)
            if best.is_stale:
                scores, best = self._measure(covariance, moment, scores.is_free)
            slots.append(int(best.slot))
            bar.advance(1)
        # A slot counts the padding of the blocks before it, and a row's number does not.
        return np.searchsorted(np.flatnonzero(self._is_real), slots)

    def _posterior(self, labeled: Rows) -> np.ndarray:
        """S = (I + the labelled rows' sum of f f^T / noise)^-1."""
        moment = np.zeros(2 * self._pool.shape[-1:])
        for part, block, _ in self._embedding.blocks(labeled):
            is_real = np.arange(block.squared_norms.size) < part.stop - part.start
            mask = self._placement.scatter(is_real.reshape(block.squared_norms.shape))
            # These rows can dwarf a confident pool, and their rounding would pass for evidence.
            moment += self._moment(block.factors.arrays[0], mask, np.dtype(np.float64))
        values, vectors = np.linalg.eigh(moment)
        if values[-1] > _MOST_EVIDENCE:
            checks.warn(
                "The picks are not reliable: the labelled rows' gradients are "
                f"{values[-1] ** 0.5:.0e} times as large as the pool's, so the posterior is lost "
                "to rounding. Leave any outlier out of labeled. If the model is sure of the whole "
                'pool, use "margin".'
            )
        return (vectors / (1 + np.maximum(values, 0) / _NOISE)) @ vectors.T

    def _moment(self, sketches: jax.Array, is_real: jax.Array, dtype: np.dtype) -> np.ndarray:
        """Each chunk's products are taken in `dtype`, which the scale carries."""
        scale, whole = np.asarray(self._scale, dtype), self._placement.whole
        with jax.enable_x64(True):
            total = call_compiled(_second_moment, sketches, is_real, scale, out=whole)
        return self._placement.fetch(total)

    def _measure(
        self, covariance: np.ndarray, moment: np.ndarray, is_free: jax.Array
    ) -> tuple[_Gains, _Best]:
        """With S = W W^T and W^T M W diagonal, both of a row's numbers are sums of squares."""
        variances, axes = np.linalg.eigh(covariance)  # Rounding can leave some just below 0.
        root = axes * np.sqrt(np.maximum(variances, 0))
        weights, vectors = np.linalg.eigh(root.T @ moment @ root)
        basis = self._scale * root @ vectors
        weights = np.maximum(weights, 0).astype(self._pool.dtype)
        return self._call(_measured, is_free, basis, weights)

    def _call(
        self,
        function: Callable[..., tuple[_Gains, _Best]],
        by_rows: _Gains | jax.Array,
        matrix: np.ndarray,
        other: Array,
    ) -> tuple[_Gains, _Best]:
        placement = self._placement
        out = placement.by_rows, placement.whole
        arguments = self._pool, by_rows, matrix.astype(self._pool.dtype), other
        scores, best = call_compiled(function, *arguments, out=out)
        return scores, placement.fetch(best)


def _second_moment(sketches: jax.Array, is_real: jax.Array, scale: jax.Array) -> jax.Array:
    def add(total: jax.Array, chunk: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
        rows, is_real = chunk
        rows = jnp.where(is_real[:, None], scale * rows, 0)
        return total + rows.T @ rows, None

    return jax.lax.scan(add, jnp.zeros(2 * sketches.shape[-1:], float), (sketches, is_real))[0]


def _measured(
    pool: jax.Array, is_free: jax.Array, basis: jax.Array, weights: jax.Array
) -> tuple[_Gains, _Best]:
    def measure(chunk: jax.Array) -> tuple[jax.Array, jax.Array]:
        squares = jnp.square(chunk @ basis)
        return squares.sum(axis=1), squares @ weights

    variance, reach = jax.lax.map(measure, pool)  # All at once would be a second pool.
    return _with_best(pool, _Gains(variance, reach, reach, is_free))


def _updated(
    pool: jax.Array, scores: _Gains, vectors: jax.Array, picked: jax.Array
) -> tuple[_Gains, _Best]:
    with_u, with_v = jnp.unstack(jnp.inner(pool, vectors), axis=-1)
    scores = scores._replace(
        variance=jnp.maximum(scores.variance - with_u * with_u, 0),
        reach=scores.reach - with_u * with_v,
        is_free=scores.is_free & (jnp.arange(with_u.size).reshape(with_u.shape) != picked),
    )
    return _with_best(pool, scores)


def _with_best(pool: jax.Array, scores: _Gains) -> tuple[_Gains, _Best]:
    def per_variance(reach: jax.Array) -> jax.Array:
        return jnp.where(scores.is_free, reach / (scores.variance + _NOISE), -jnp.inf)

    gains = per_variance(scores.reach)
    slot = gains.argmax()
    is_stale = per_variance(scores.first_reach).max() > _MOST_SHRINKAGE * gains.max()
    return scores, _Best(slot, take_rows(pool, slot[None])[0], is_stale)
