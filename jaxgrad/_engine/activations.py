"""How much a model computes for each row, judged from its trace before anything is compiled."""

import math

from jax.extend import core

from jaxgrad._engine.dataflow import dtype_of, shape_of
from jaxgrad._engine.forms import TRIAL_ROWS
from jaxgrad._engine.job import Job
from jaxgrad._engine.programs import FACTS


def activation_bytes(job: Job) -> int:
    """The size, per row, of the outputs of the layers that run along a sequence or over an image.

    These make a row large though the weights are small. A dense network has none.
    """

    def measure() -> int:
        trace, _ = job.network.trace_forward(job.rows.x_field, TRIAL_ROWS)
        return _layer_bytes(trace.jaxpr, steps=1) // TRIAL_ROWS

    key = "activations", job.network.architecture, job.rows.x_field, job.trace_key
    return FACTS.get(key, measure)


def _layer_bytes(jaxpr: core.Jaxpr, steps: int) -> int:
    total = 0
    for eqn in jaxpr.eqns:
        if eqn.primitive.name in ("dot_general", "conv_general_dilated"):
            shape, dtype = shape_of(eqn.outvars[0]), dtype_of(eqn.outvars[0])
            if steps > 1 or len(shape) > 2:
                total += steps * math.prod(shape) * dtype.itemsize
        turns = eqn.params["length"] if eqn.primitive.name == "scan" else 1
        total += sum(_layer_bytes(f, steps * turns) for f in core.jaxprs_in_params(eqn.params))
    return total
