"""Which rows to label next. For a new method, add a line to `_METHODS` at the end of this file."""

import dataclasses
import functools
import math
import re
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxgrad._base import checks
from jaxgrad._base.progress import Bar
from jaxgrad._base.types import Array, Model, Subset, Wrt
from jaxgrad._base.waiting import entry_point
from jaxgrad._data.rows import Rows, as_positions
from jaxgrad._door import Purpose, prepare
from jaxgrad._engine.inputs import Inputs, as_rows
from jaxgrad._engine.jaxprs import last_used
from jaxgrad._engine.job import Job
from jaxgrad._engine.keys import digest
from jaxgrad._engine.network import ParamSet
from jaxgrad._engine.placement import place
from jaxgrad._engine.programs import FACTS
from jaxgrad._engine.samples import member_pass, sample_pass
from jaxgrad._gradients.derivatives import Example, Gradient, example_pass
from jaxgrad._gradients.kernel import Embedding
from jaxgrad._gradients.labels import LabelSpace, PredictedClassGradient, with_labels
from jaxgrad._gradients.norms import expected_norms
from jaxgrad._gradients.sketch import ProbedJacobian, sketches
from jaxgrad._gradients.terms import Factors
from jaxgrad._losses.kinds import CLASSIFICATION, REGRESSION, KnownLoss, Loss, kind_of, require_kind
from jaxgrad._losses.objective import refuse_objective
from jaxgrad._losses.targets import check_logits
from jaxgrad._models.ensemble import members_of
from jaxgrad._models.layers import widened
from jaxgrad._selection import rules
from jaxgrad._selection.bait import BaitLoop, sketch_size
from jaxgrad._selection.loops import GreedyLoop, greedy_loop
from jaxgrad._torch.losses import known_loss
from jaxgrad._torch.signatures import signature_of

_BALD_SAMPLES = 20
_LOG_OF_ZERO = -1e30
"""Finite, since a class of probability 0 would otherwise give NaN in the entropy."""


@entry_point
def select(
    model: Model,
    x: Inputs,
    k: int,
    *,
    labeled: Subset | None = None,
    method: str = "lcmd",
    loss: Loss | None = None,
    sketch: int | None = None,
    wrt: Wrt = None,
    seed: int = 0,
    subset: Subset | None = None,
    chunk_size: int | None = None,
    mesh: Mesh | None = None,
    progress: bool | None = None,
) -> np.ndarray:
    """Picks `k` distinct unlabelled rows, and returns their positions in the order picked.

    Distances are those of `grad_kernel`: `d(a, b) = K(a, a) + K(b, b) - 2 K(a, b)`. The other
    options are those of `grad_norms`.

    Args:
        labeled: The rows that have labels, as indices or a mask. For "lcmd" and "coreset" they
            are the first centres, in `subset` or not. With none, the largest `K(a, a)` is. For
            "bait" they give the posterior.
        method: "lcmd" picks, in the cluster with the largest sum of d, the row farthest from its
            centre (Holzmüller et al., JMLR 2023). "coreset" picks the row farthest from every
            centre. "bait" picks the row that most lowers the pool's mean posterior variance under
            the linearised model (after Ash et al., NeurIPS 2021). "badge" is k-means++ on the last
            layer's loss gradient at the predicted labels, largest norm first (Ash et al., ICLR
            2020). "egl" takes the largest `expected_grad_norms`, "margin" the smallest gap between
            the two likeliest classes, and "entropy" the largest entropy. "bald" takes the rows on
            which an `Ensemble`'s members, or else 20 samples with dropout on, disagree most: by
            mutual information, or for regression by variance (Gal et al., ICML 2017). "random" is
            uniform.
        loss: The training loss. "bait", "bald" and "egl" need it, and "badge", "margin" and
            "entropy" need a classification loss. One of your own is tried out on made-up outputs,
            to see whether it takes them for classes. The first three take it only if it does.
        sketch: Keep this many numbers per row, whose inner products estimate the kernel, in place
            of its gradient. "bait" always does, by default 512. "lcmd", "coreset" and "badge" are
            exact without it. The other methods keep no gradient, and do not use it.
        wrt: By default all parameters, and for "badge" the last layer's, its bias included.
        seed: For the sketch, "badge", "bald" and "random".
        subset: The rows to pick from.

    Examples:
        >>> picks = jg.select(model, x, 8, labeled=np.arange(100))
        >>> len(set(picks)), bool(picks.min() >= 100)
        (8, True)
    """
    k = checks.integer("k", k, minimum=0)
    seed = checks.integer("seed", seed, minimum=0)
    chosen = _METHODS[checks.choice("method", method, list(_METHODS))]
    loss = None if loss is None else known_loss(loss)
    if chosen.losses:
        refuse_objective(f"method={method!r}", loss, "To pick by one, sort its grad_norms.")
    if chosen.losses and (loss is None or kind_of(loss)):  # One of the user's is tried out later.
        require_kind(f"With method={method!r}, loss", loss, chosen.losses)
    sketch = chosen.settle_sketch(None if sketch is None else checks.integer("sketch", sketch))

    # Processes that differ in any of these would start different collectives, or pick other rows.
    with place(mesh).processes.agreement() as agreement:
        rows = as_rows(x, None, subset, signature=signature_of(model))
        labeled = [] if labeled is None else labeled
        known = np.unique(as_positions("labeled", labeled, rows.total))
        agreement.view = f"{method}, k={k}, seed={seed}, sketch={sketch}, {digest(known)[:8]}"
    pool = _candidates(rows, known, k)
    is_sampled = method == "bald" and members_of(model) is None
    purpose = Purpose("sample" if is_sampled else "differentiate")
    job = prepare(model, rows, mesh=mesh, wrt=wrt, purpose=purpose)
    if loss is not None:
        check_logits(job.network.traits, loss)
    job = dataclasses.replace(job, rows=job.rows.at(pool))
    # Only now, so that a call for no picks still has its arguments checked.
    if k == 0:
        return pool[:0]
    centres = job.rows.at(known)
    query = _Query(job, k, centres, method, loss or "", sketch, wrt, seed, chunk_size, progress)
    return pool[chosen.pick(query)]


@dataclasses.dataclass(frozen=True)
class _Query:
    """The checked arguments of `select`. The job's rows are the pool."""

    job: Job
    k: int
    labeled: Rows
    method: str
    loss: KnownLoss
    """Only a method that names its `losses` may read it."""
    sketch: int | None
    wrt: Wrt
    seed: int
    chunk_size: int | None
    progress: bool | None

    def with_labels(self, *, needs_slope: bool = False) -> tuple["_Query", LabelSpace]:
        is_classifier = _METHODS[self.method].losses == CLASSIFICATION
        job, labels = with_labels(
            self.job,
            self.loss,
            self.chunk_size,
            is_classifier=is_classifier,
            needs_slope=needs_slope,
        )
        return dataclasses.replace(self, job=job), labels


class _Method(NamedTuple):
    pick: Callable[[_Query], np.ndarray]
    """The picks, as numbers in the pool."""
    losses: tuple[str, ...] = ()
    """The kinds of loss that it takes, if it needs one."""
    settle_sketch: Callable[[int | None], int | None] = lambda given: given
    """It runs before any work, and so may refuse a size."""


def _random(query: _Query) -> np.ndarray:
    return np.random.default_rng(query.seed).choice(len(query.job.rows), query.k, replace=False)


def _egl(query: _Query) -> np.ndarray:
    norms = expected_norms(query.job, query.loss, query.wrt, query.chunk_size, query.progress)
    return rules.largest(norms, query.k)


def _least_sure(uncertainty: Callable[[jax.Array], jax.Array], query: _Query) -> np.ndarray:
    query, labels = query.with_labels()

    def score(example: Example) -> jax.Array:
        return uncertainty(_log_probabilities(labels, example.forward(example.params)))

    scoring = example_pass(query.job, (query.method, labels), score, query.wrt, query.chunk_size)
    scores = scoring.run("select", query.progress, finite=f"The {query.method}")
    return rules.largest(scores, query.k)


def _bald(query: _Query) -> np.ndarray:
    labels = None
    if kind_of(query.loss) not in REGRESSION:
        query, labels = query.with_labels()
    job, gain = query.job, _gain(query.job)

    def disagreement(outputs: jax.Array) -> jax.Array:
        if labels is None:  # Under Gaussian noise, the information rises with the variance.
            score = jnp.var(gain * widened(outputs), axis=0).sum()
        else:
            logs = jax.vmap(functools.partial(_log_probabilities, labels))(outputs)
            score = rules.mutual_information(logs)
        return jnp.where((outputs == outputs[0]).all(), 0, score)  # Not what rounding leaves.

    name = "bald", labels, gain
    if members_of(job.model) is None:
        scoring = sample_pass(job, _BALD_SAMPLES, query.seed, query.chunk_size, name, disagreement)
    else:
        scoring = member_pass(job, query.chunk_size, name, disagreement)
    scores = scoring.run("select", query.progress, finite="The disagreement")
    if not scores.any():
        checks.warn("The picks mean nothing: the model's samples, or members, agree on every row.")
    return rules.largest(scores, query.k)


def _log_probabilities(labels: LabelSpace, output: jax.Array) -> jax.Array:
    return jnp.maximum(labels.log_probabilities(widened(output.ravel())), _LOG_OF_ZERO)


def _by_distance(rule: rules.GreedyRule, query: _Query) -> np.ndarray:
    gain = _gain(query.job)
    gradient = ProbedJacobian(query.sketch, gain) if query.sketch else _Jacobian(gain)
    return _greedily(query, gradient, functools.partial(greedy_loop, rule))


def _badge(query: _Query) -> np.ndarray:
    query, labels = query.with_labels(needs_slope=True)
    if query.wrt is None:
        query = dataclasses.replace(query, wrt=_last_layer(query.job))
    # BADGE spreads its picks out among themselves, so the labelled rows are no centres.
    query = dataclasses.replace(query, labeled=query.labeled.at(np.arange(0)))
    loop = functools.partial(greedy_loop, rules.KMEANS_PP)
    return _greedily(query, PredictedClassGradient(labels), loop)


def _bait(query: _Query) -> np.ndarray:
    labels = None
    if kind_of(query.loss) not in REGRESSION:
        query, labels = query.with_labels()
    assert query.sketch is not None  # `sketch_size` has settled it.
    return _greedily(query, ProbedJacobian(query.sketch, _gain(query.job), labels), BaitLoop)


def _greedily(
    query: _Query, gradient: Gradient, make_loop: Callable[[Embedding, Rows, Bar], GreedyLoop]
) -> np.ndarray:
    """Keeps `gradient`, or its sketch, for each row of the pool, and then picks a row at a time."""
    job, k = query.job, query.k
    if query.sketch:
        embedding = sketches(job, gradient, query.sketch, query.seed, query.wrt, query.chunk_size)
    else:
        embedding = Embedding(job, gradient, query.wrt, query.chunk_size, is_pool=True)
        embedding.way_out = f"Pass sketch=512 to keep 512 numbers per row. {embedding.way_out}"
        _warn_if_slow(embedding, len(job.rows), len(query.labeled), k)
    with job.bar(query.progress, "gradients", len(job.rows)) as bar:
        loop = make_loop(embedding, job.rows, bar)
    embedding.warn_if_vanished("The picks are")
    # Drawn here, so that every loop gets the same numbers. The first pick is never random.
    draws = np.append(1.0, 1 - np.random.default_rng(query.seed).random(k - 1))
    with job.bar(query.progress, "select", k, "picks") as bar:
        return loop.pick(query.labeled, draws, bar)


def _warn_if_slow(embedding: Embedding, pool: int, labeled: int, k: int) -> None:
    """Exact picks measure the pool against each labelled row, and about four rows for each pick."""
    numbers = embedding.group_row_bytes // embedding.dtype.itemsize
    minutes = 2 * numbers * pool * (labeled + 4 * k) / embedding.placement.flops / 60
    if minutes >= 1.5:
        checks.warn(
            f"Exact selection will take about {minutes:,.0f} minutes: it compares "
            f"{pool:,} rows with {labeled + k:,} centres, by {numbers:,} numbers each. Pass "
            "sketch=512 to compare by 512 numbers, or take fewer parameters with wrt=."
        )


@dataclasses.dataclass(frozen=True)
class _Jacobian:
    """A class and not a closure, so that equal ones share their programs."""

    gain: float

    def __call__(self, example: Example) -> Factors:
        return example.jacobian(self.gain)


def _gain(job: Job) -> float:
    """Picks do not depend on the outputs' unit, but its square can leave the range of float32.

    The gain is a power of two, so that it rounds nothing, and is 1 for all but extreme units.
    """
    scale = job.network.traits.target_scale or 1.0
    return 2.0 ** (-40 * round(math.log2(scale) / 40))


def _candidates(rows: Rows, labeled: np.ndarray, k: int) -> np.ndarray:
    """The positions of the pool. They rise, so that the order of `subset` changes no pick."""
    is_candidate = np.zeros(rows.total, bool)
    is_candidate[rows.positions()] = True
    offered = np.count_nonzero(is_candidate)
    is_candidate[labeled] = False
    pool = np.flatnonzero(is_candidate)
    if k > len(pool):
        raise ValueError(
            f"k is {k}, but only {len(pool)} rows are left to pick: {offered - len(pool)} of the "
            f"{offered} on offer are labelled."
        )
    return pool


def _last_layer(job: Job) -> list[str]:
    """The parameters of the layer whose weight matrix is used last, in each member of a model."""
    network, field = job.network, job.rows.x_field

    def find() -> list[str]:
        return [path for member in _by_member(job) for path in _last_among(job, member)]

    key = "last layer", network.architecture, field, network.forward_key(field, 1)
    return FACTS.get(key, find)


def _by_member(job: Job) -> list[ParamSet]:
    every = job.network.parameters(None)
    if members_of(job.model) is None:
        return [every]
    members: dict[tuple[str, ...], list[int]] = {}
    for path, index in zip(every.paths, every.indices, strict=True):
        # Ensembles can nest, so a member is known by every "members.N" in its path.
        members.setdefault(tuple(re.findall(r"\bmembers\.\d+", path)), []).append(index)
    return [job.network.param_set(indices) for indices in members.values()]


def _last_among(job: Job, params: ParamSet) -> list[str]:
    network, field = job.network, job.rows.x_field
    matrices = network.param_set([i for i in params.indices if network.leaves[i].ndim > 1])
    if not matrices.paths:  # The model has only vectors.
        matrices = params

    def forward(weights: list[Array]) -> jax.Array:
        leaves = matrices.set(network.leaves, dict(zip(matrices.paths, weights, strict=True)))
        return network.apply(leaves, jax.tree.map(jnp.zeros_like, field.batch(1)))

    # By the trace, since neither the names nor the order of attributes say which layer is last.
    last = last_used(forward, [network.leaves[i] for i in matrices.indices])
    weight = matrices.paths[-1 if last is None else last]
    layer = weight.rpartition(".")[0]
    others = [path for path in params.paths if path not in matrices.paths]
    return [weight, *(path for path in others if path.rpartition(".")[0] == layer)]


_METHODS = {
    "lcmd": _Method(functools.partial(_by_distance, rules.LCMD)),
    "coreset": _Method(functools.partial(_by_distance, rules.CORESET)),
    "badge": _Method(_badge, CLASSIFICATION),
    "bait": _Method(_bait, (*REGRESSION, *CLASSIFICATION), sketch_size),
    "bald": _Method(_bald, (*REGRESSION, *CLASSIFICATION)),
    "egl": _Method(_egl, (*REGRESSION, *CLASSIFICATION)),
    "margin": _Method(functools.partial(_least_sure, rules.margin), CLASSIFICATION),
    "entropy": _Method(functools.partial(_least_sure, rules.entropy), CLASSIFICATION),
    "random": _Method(_random),
}
