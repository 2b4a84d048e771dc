"""The parameters that BADGE takes by default."""

import jax

from jaxgrad._engine.dataflow import last_used
from jaxgrad._engine.job import Job
from jaxgrad._engine.programs import FACTS
from jaxgrad._types import Array


def last_layer(job: Job) -> list[str]:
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
