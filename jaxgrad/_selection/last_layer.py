"""The parameters that BADGE takes by default."""

import re

import jax

from jaxgrad._engine.dataflow import last_used
from jaxgrad._engine.job import Job
from jaxgrad._engine.network import ParamSet
from jaxgrad._engine.programs import FACTS
from jaxgrad._models.ensemble import members_of
from jaxgrad._types import Array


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
