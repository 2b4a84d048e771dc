"""Which rows to label next."""

import dataclasses
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxgrad._base import checks
from jaxgrad._base.progress import Bar
from jaxgrad._base.types import Array, Model, Subset, Wrt
from jaxgrad._base.waiting import entry_point
from jaxgrad._data.rows import Rows, as_positions
from jaxgrad._door import prepare
from jaxgrad._engine.inputs import Inputs, as_rows
from jaxgrad._engine.jaxprs import last_used
from jaxgrad._engine.job import Job
from jaxgrad._engine.keys import digest
from jaxgrad._engine.network import ParamSet
from jaxgrad._engine.placement import place
from jaxgrad._engine.programs import FACTS
from jaxgrad._gradients.derivatives import Example, example_pass
from jaxgrad._gradients.factors import Factors
from jaxgrad._gradients.kernel import Embedding
from jaxgrad._gradients.labels import LabelSpace, PredictedClassGradient, top_two, with_labels
from jaxgrad._gradients.norms import expected_norms
from jaxgrad._gradients.sketch import Gradient, ProbedJacobian, sketches
from jaxgrad._losses.kinds import CLASSIFICATION, REGRESSION, Loss, kind_of, require_kind
from jaxgrad._losses.targets import check_logits
from jaxgrad._models.ensemble import members_of
from jaxgrad._selection.bait import DEFAULT_SKETCH, BaitLoop, require_room_for_posterior
from jaxgrad._selection.loops import DeviceLoop, HostLoop
from jaxgrad._selection.rules import RULES, GreedyLoop, largest
from jaxgrad._torch.losses import known_loss

# The parameters that BADGE takes by default.


def last_layer(job: Job) -> list[str]:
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
        members.setdefault(tuple(re.findall(r"\bmembers\.\d+", path)), []).append(index)
    return [job.network.param_set(indices) for indices in members.values()]


def _last_among(job: Job, params: ParamSet) -> list[str]:
    network, field = job.network, job.rows.x_field
    matrices = network.param_set([i for i in params.indices if network.leaves[i].ndim > 1])
    if not matrices.paths:
        matrices = params

    def forward(weights: list[Array]) -> jax.Array:
        leaves = matrices.set(network.leaves, dict(zip(matrices.paths, weights, strict=True)))
        return network.apply(leaves, jax.tree.map(jax.numpy.zeros_like, field.batch(1)))

    last = last_used(forward, [network.leaves[i] for i in matrices.indices])
    weight = matrices.paths[-1 if last is None else last]
    layer = weight.rpartition(".")[0]
    others = [path for path in params.paths if path not in matrices.paths]
    return [weight, *(path for path in others if path.rpartition(".")[0] == layer)]


# The baselines that read only the model's probabilities. The larger a score, the less sure.
#
# Probabilities and scores are all logarithms, since float32 holds no probability under 1e-38.

_LOG_OF_ZERO = -1e30
_LOG_OF_NEGLIGIBLE = -40.0


def _margin(logs: jax.Array) -> jax.Array:
    """Of 1 - (p1 - p2) for the least sure label. As a sum, it still orders rows with p1 near 1."""
    is_first, is_second = top_two(logs)
    return jnp.max(jax.nn.logsumexp(logs + is_second * math.log(2), axis=1, where=~is_first))


def _entropy(logs: jax.Array) -> jax.Array:
    """Of the entropy of all the labels together, which is the sum of their own."""
    is_first, _ = top_two(logs)
    # log p1 rounds to 0, so -log p1 is found as log(1 + the odds against that class).
    odds = jax.nn.logsumexp(logs, axis=1, where=~is_first) - logs.max(axis=1)
    of_first = jnp.where(odds < _LOG_OF_NEGLIGIBLE, odds, jnp.log(jax.nn.softplus(odds)))
    return jax.nn.logsumexp(logs + jnp.where(is_first, of_first[:, None], jnp.log(-logs)))


UNCERTAINTIES = {"margin": _margin, "entropy": _entropy}


def uncertainties(
    job: Job,
    method: str,
    labels: LabelSpace,
    wrt: Wrt,
    chunk_size: int | None,
    progress: bool | None,
) -> np.ndarray:
    def score(example: Example) -> jax.Array:
        output = example.forward(example.params).ravel()
        output = output.astype(jnp.promote_types(output.dtype, jnp.float32))
        return UNCERTAINTIES[method](jnp.maximum(labels.log_probabilities(output), _LOG_OF_ZERO))

    scores = example_pass(job, (method, labels), score, wrt, chunk_size)
    return scores.run("select", progress, finite=f"The {method}")


# Which rows to label next.

_LOSSES = {
    **dict.fromkeys(("bait", "egl"), (*REGRESSION, *CLASSIFICATION)),
    **dict.fromkeys(("badge", *UNCERTAINTIES), CLASSIFICATION),
}
"""The kinds of loss that each method takes, if it needs one."""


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
            the two likeliest classes, and "entropy" the largest entropy. "random" is uniform.
        loss: The training loss, by name or as PyTorch's. "bait" and "egl" need it, and "badge",
            "margin" and "entropy" need a classification loss.
        sketch: Keep this many numbers per row, whose inner products estimate the kernel, in place
            of its gradient. "bait" always does, by default 512. "lcmd", "coreset" and "badge" are
            exact without it. The other methods keep no gradient, and do not use it.
        wrt: By default all parameters, and for "badge" the last layer's, its bias included.
        seed: For the sketch, "badge" and "random".
        subset: The rows to pick from.

    Example:
        >>> picks = jg.select(model, x, 8, labeled=np.arange(100))
        >>> len(set(picks)), bool(picks.min() >= 100)
        (8, True)
    """
    k = checks.integer("k", k, minimum=0)
    seed = checks.integer("seed", seed, minimum=0)
    rng = np.random.default_rng(seed)
    checks.choice("method", method, [*RULES, "bait", "egl", *UNCERTAINTIES, "random"])
    loss = None if loss is None else known_loss(loss)
    if method in _LOSSES:
        require_kind(f"With method={method!r}, loss", loss, _LOSSES[method])
    sketch = None if sketch is None else checks.integer("sketch", sketch)
    if method == "bait":
        sketch = sketch or DEFAULT_SKETCH
        require_room_for_posterior(sketch)

    with place(mesh).processes.agreement() as agreement:
        rows = as_rows(x, None, subset)
        labeled = [] if labeled is None else labeled
        known = np.unique(as_positions("labeled", labeled, rows.total))
        agreement.view = f"{method}, k={k}, seed={seed}, sketch={sketch}, {digest(known)[:8]}"
    pool = _candidates(rows, known, k)
    job = prepare(model, rows, mesh=mesh, wrt=wrt)
    if loss is not None:
        check_logits(job.network.traits, loss)
    job = dataclasses.replace(job, rows=job.rows.at(pool))
    if k == 0:
        return pool[:0]
    if method == "random":
        return rng.choice(pool, k, replace=False)
    if method == "egl":
        return pool[largest(expected_norms(job, loss or "", wrt, chunk_size, progress), k)]

    labels = None
    if method in _LOSSES and kind_of(loss or "") in CLASSIFICATION:
        job, labels = with_labels(job, loss or "", chunk_size)
    if labels and method in UNCERTAINTIES:
        return pool[largest(uncertainties(job, method, labels, wrt, chunk_size, progress), k)]

    gradient: Gradient
    if labels and method == "badge":
        gradient = PredictedClassGradient(labels)
        wrt, known = last_layer(job) if wrt is None else wrt, known[:0]
    else:
        gradient = ProbedJacobian(sketch, _gain(job), labels) if sketch else _Jacobian(_gain(job))
    if sketch:
        embedding = sketches(job, gradient, sketch, seed, wrt, chunk_size)
    else:
        embedding = Embedding(job, gradient, wrt, chunk_size, is_pool=True)
        embedding.way_out = f"Pass sketch=512 to keep 512 numbers per row. {embedding.way_out}"
        _warn_if_slow(embedding, len(pool), len(known), k)
    with job.bar(progress, "gradients", len(pool)) as bar:
        loop = _loop(method, embedding, job.rows, bar)
    embedding.warn_if_vanished("The picks are")
    draws = np.append(1.0, 1 - rng.random(k - 1))  # The first pick is never random.
    with job.bar(progress, "select", k, "picks") as bar:
        return pool[loop.pick(job.rows.at(known), draws, bar)]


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


def _loop(method: str, embedding: Embedding, rows: Rows, bar: Bar) -> GreedyLoop:
    if method == "bait":
        return BaitLoop(embedding, rows, bar)
    kind = DeviceLoop if embedding.placement.limits.picks_per_call else HostLoop
    return kind(embedding, rows, RULES[method], bar)


@dataclasses.dataclass(frozen=True)
class _Jacobian:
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
