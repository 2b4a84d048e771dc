"""Which rows to label next."""

import dataclasses
import math
from collections.abc import Callable

import jax
import numpy as np
from jax.sharding import Mesh

from jaxgrad._data import checks
from jaxgrad._data.indices import as_positions
from jaxgrad._data.inputs import Inputs
from jaxgrad._engine.dataflow import last_used
from jaxgrad._engine.fingerprint import digest
from jaxgrad._engine.job import Job, prepare
from jaxgrad._engine.programs import FACTS
from jaxgrad._engine.targets import check_logits
from jaxgrad._gradients.derivatives import Example
from jaxgrad._gradients.expected import expected_norms
from jaxgrad._gradients.factors import Factors
from jaxgrad._gradients.labels import PredictedClassGradient, with_labels
from jaxgrad._gradients.stored import Embedding
from jaxgrad._losses.kinds import CLASSIFICATION, REGRESSION, Loss, require_kind
from jaxgrad._selection.on_device import DeviceLoop
from jaxgrad._selection.on_host import HostLoop
from jaxgrad._selection.rules import RULES, GreedyLoop, largest
from jaxgrad._surroundings import entry_point
from jaxgrad._torch.losses import known_loss
from jaxgrad._types import Array, Model, Subset, Wrt


@entry_point
def select(
    model: Model,
    x: Inputs,
    k: int,
    *,
    labeled: Subset | None = None,
    method: str = "lcmd",
    loss: Loss | None = None,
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
            are the first centres, in `subset` or not. With none, the largest `K(a, a)` is.
        method: "lcmd" picks, in the cluster with the largest sum of d, the row farthest from its
            centre (Holzmüller et al., JMLR 2023). "coreset" picks the row farthest from every
            centre. "badge" is k-means++ on the last layer's loss gradient at the predicted
            class, largest norm first (Ash et al., ICLR 2020). "egl" takes the largest
            `expected_grad_norms`. "random" is uniform.
        loss: The training loss, by name or as PyTorch's. "egl" needs it, and "badge" a
            classification loss.
        wrt: By default all parameters, and for "badge" the last layer's, its bias included.
        seed: For "badge" and "random".
        subset: The rows to pick from.

    Example:
        >>> picks = jg.select(model, x, 8, labeled=np.arange(100))
        >>> len(set(picks)), bool(picks.min() >= 100)
        (8, True)
    """
    k = checks.integer("k", k, minimum=0)
    rng = np.random.default_rng(checks.integer("seed", seed, minimum=0))
    checks.choice("method", method, [*RULES, "egl", "random"])
    loss = None if loss is None else known_loss(loss)
    if method in ("badge", "egl"):
        kinds = CLASSIFICATION if method == "badge" else (*REGRESSION, *CLASSIFICATION)
        require_kind(f"With method={method!r}, loss", loss, kinds)

    job = prepare(model, x, subset=subset, mesh=mesh)
    if loss is not None:
        check_logits(job.network.traits, loss)
    with job.placement.processes.agreement() as agreement:
        labeled = [] if labeled is None else labeled
        known = np.unique(as_positions("labeled", labeled, job.rows.total))
        agreement.view = f"{method}, k={k}, seed={seed}, {digest(known)[:8]}"
    pool = _candidates(job, known, k)
    job = dataclasses.replace(job, rows=job.rows.at(pool))
    if k == 0:
        return pool[:0]
    if method == "random":
        return rng.choice(pool, k, replace=False)
    if method == "egl":
        return pool[largest(expected_norms(job, loss or "", wrt, chunk_size, progress), k)]

    gradient: Callable[[Example], Factors] = _scaled_jacobian(job)
    if method == "badge":
        job, labels = with_labels(job, loss or "")
        gradient = PredictedClassGradient(labels)
        wrt, known = _last_layer(job) if wrt is None else wrt, known[:0]
    embedding = Embedding(job, gradient, wrt, chunk_size)
    with job.bar(progress, "gradients", len(pool)) as bar:
        kind = HostLoop if job.placement.on_host else DeviceLoop
        loop: GreedyLoop = kind(embedding, job.rows, RULES[method], bar)
    embedding.warn_if_vanished("The picks are")
    draws = np.append(1.0, 1 - rng.random(k - 1))  # The first pick is never random.
    with job.bar(progress, "select", k, "picks") as bar:
        return pool[loop.pick(job.rows.at(known), draws, bar)]


@dataclasses.dataclass(frozen=True)
class _Jacobian:
    gain: float

    def __call__(self, example: Example) -> Factors:
        return example.jacobian(self.gain)


def _scaled_jacobian(job: Job) -> _Jacobian:
    """Picks do not depend on the outputs' unit, but its square can leave the range of float32.

    The gain is a power of two, so that it rounds nothing, and is 1 for all but extreme units.
    """
    scale = job.network.traits.target_scale or 1.0
    return _Jacobian(2.0 ** (-40 * round(math.log2(scale) / 40)))


def _candidates(job: Job, labeled: np.ndarray, k: int) -> np.ndarray:
    is_candidate = np.zeros(job.rows.total, bool)
    is_candidate[job.rows.positions()] = True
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
    """The parameters of the layer whose weight matrix the model uses last."""
    network, field = job.network, job.rows.x_field
    every = network.parameters(None)
    matrices = network.param_set([i for i in every.indices if network.leaves[i].ndim > 1])
    if not matrices.paths:
        matrices = every

    def forward(weights: list[Array]) -> jax.Array:
        leaves = matrices.set(network.leaves, dict(zip(matrices.paths, weights, strict=True)))
        return network.apply(leaves, jax.tree.map(jax.numpy.zeros_like, field.batch(1)))

    def find() -> list[str]:
        last = last_used(forward, [network.leaves[i] for i in matrices.indices])
        weight = matrices.paths[-1 if last is None else last]
        layer = weight.rpartition(".")[0]
        others = [path for path in every.paths if path not in matrices.paths]
        return [weight, *(path for path in others if path.rpartition(".")[0] == layer)]

    key = "last layer", network.architecture, field, network.forward_key(field, 1)
    return FACTS.get(key, find)
