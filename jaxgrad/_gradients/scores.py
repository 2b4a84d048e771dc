"""Norms for every row, right over the whole range of their dtype."""

import functools
from collections.abc import Hashable
from typing import NamedTuple, Protocol

import jax
import numpy as np

from jaxgrad._base.progress import Bar
from jaxgrad._data.rows import Rows
from jaxgrad._engine.job import Job
from jaxgrad._gradients.derivatives import Example, example_pass
from jaxgrad._types import PyTree, Wrt


class NormScores(NamedTuple):
    norm: PyTree
    others: PyTree = None


class ScoreFunction(Protocol):
    """One row's scores. `careful` is passed on to `Factors.norms`."""

    def __call__(self, example: Example, careful: bool) -> NormScores: ...


def score_rows(
    job: Job, name: Hashable, score: ScoreFunction, wrt: Wrt, chunk_size: int | None, bar: Bar
) -> NormScores:
    """The quick way sums squares. The rare rows whose squares leave the range are done again."""

    def scores_of(rows: Rows, careful: bool, bar: Bar | None) -> NormScores:
        function = functools.partial(score, careful=careful)
        return example_pass(job, (name, careful), function, wrt, chunk_size).collect(rows, bar=bar)

    scores = scores_of(job.rows, False, bar)
    norms = scores.norm
    smallest = 1e4 * np.sqrt(np.finfo(norms.dtype).tiny)  # What is lost below it would not show.
    if smallest <= norms.min(initial=np.inf) and np.isfinite(norms.max(initial=0)):
        return scores
    again = np.flatnonzero(~(norms >= smallest) | np.isinf(norms))
    better = scores_of(job.rows.at(job.rows.positions(again)), True, None)
    for whole, part in zip(jax.tree.leaves(scores), jax.tree.leaves(better), strict=True):
        whole[again] = part
    return scores
