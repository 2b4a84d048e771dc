"""How much a model computes for each row, judged from its trace before anything is compiled."""

import math

from jax.extend import core

from jaxgrad._engine.dataflow import dtype_of, shape_of
from jaxgrad._engine.forms import TRIAL_ROWS
from jaxgrad._engine.interpreter import AnyJaxpr, jaxpr_of
from jaxgrad._engine.job import Job
from jaxgrad._engine.programs import FACTS

_FUSED = ("broadcast_in_dim", "iota")
"""XLA makes the results of these only as they are used."""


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


def working_bytes(function: AnyJaxpr) -> int:
    """The most that a traced function holds at a time. XLA's own figure is mostly within 2x."""
    jaxpr = jaxpr_of(function)
    return _peak(jaxpr, [var for var in jaxpr.outvars if isinstance(var, core.Var)])


def _peak(jaxpr: core.Jaxpr, wanted: list[core.Var]) -> int:
    """It walks backwards, and so passes over what XLA will drop, such as the dense gradients."""
    live, peak = set(wanted), 0
    sizes = {v: _size(v) for e in jaxpr.eqns if e.primitive.name not in _FUSED for v in e.outvars}
    held = sum(sizes.get(var, 0) for var in live)
    for eqn in reversed(jaxpr.eqns):
        if live.isdisjoint(eqn.outvars):
            continue
        for var in {v for v in eqn.invars if isinstance(v, core.Var)} - live:
            live.add(var)
            held += sizes.get(var, 0)
        inner = 0
        for each in core.jaxprs_in_params(eqn.params):
            results = zip(eqn.outvars, each.outvars, strict=False)
            inner = max(
                inner, _peak(each, [v for o, v in results if o in live and isinstance(v, core.Var)])
            )
        made = sum(sizes.get(var, 0) for var in eqn.outvars if var in live)
        peak = max(peak, held, held - made + inner)
        held -= made
    return peak


def _size(var: core.Var) -> int:
    return math.prod(shape_of(var)) * dtype_of(var).itemsize if shape_of(var) else 0
