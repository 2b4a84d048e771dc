"""Which parameters a step's gradient arrives at. PyTorch leaves the others' `grad` None.

Those are the ones that only evaluation mode uses, or only an output that the loss ignores or
detaches. JAX makes up zeros for them. A true gradient is told by its depending on the rows'
weights, which the whole loss is multiplied by.
"""

import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jaxgrad._base.interpreter import callee, interpret
from jaxgrad._base.seeds import fixed_key
from jaxgrad._base.types import Array, PyTree
from jaxgrad._engine.jaxprs import shape_of
from jaxgrad._engine.job import Job
from jaxgrad._engine.network import ParamSet
from jaxgrad._engine.programs import FACTS
from jaxgrad._training.step import StepBatch, loss_gradient

_Varies = np.ndarray | np.bool_
"""Whether an array depends on those weights. It may be told for each place along the last axis."""


def paths_with_gradient(job: Job, wrt: ParamSet, size: int) -> tuple[str, ...]:
    if (objective := job.network.objective) and objective.reached is not None:
        # Behind a ReLU's slope, PyTorch's gradient is true zeros, which look like those made up.
        return tuple(path for path in wrt.paths if path in objective.reached)
    rows, compute = job.rows, loss_gradient(job, wrt).compute

    def gradients(weights: jax.Array, others: PyTree) -> list[Array]:
        leaves, x, y, consts = others
        count, key = jnp.int32(size), fixed_key()
        batch = StepBatch(x, y, weights, count, key, consts, count, None)
        found = compute(wrt.get(leaves), leaves, batch).gradients
        return [found[path] for path in wrt.paths]

    def find() -> tuple[str, ...]:
        target = rows.y_field or job.output  # An objective may have none, and its loss reads none.
        x, y = job.batch(size), target.batch(size)
        others = job.network.leaves, x, y, job.loss.consts
        trace = jax.make_jaxpr(gradients)(np.ones(size, np.float32), others)
        varies: list[_Varies] = [np.bool_(i == 0) for i in range(len(trace.in_avals))]
        found = interpret(trace, varies, _varying, lambda _: np.False_)
        return tuple(itertools.compress(wrt.paths, map(np.any, found)))

    model_key = job.network.training_key(rows.x_field, size, wrt)
    return FACTS.get(("with gradient", job.key, model_key, wrt, size), find)


def _varying(eqn: core.JaxprEqn, operands: list[_Varies]) -> Sequence[_Varies]:
    """A model's outputs are joined along the last axis, so their gradients are followed apart."""
    if (inner := callee(eqn)) is not None:
        return interpret(inner, operands, _varying, lambda _: np.False_)
    before = shape_of(eqn.invars[0]) if eqn.invars else ()
    match eqn.primitive.name, eqn.params:
        case "pad", {"padding_config": (*_, (low, high, 0))} if min(low, high) >= 0:
            if not operands[1]:
                return [np.pad(np.broadcast_to(operands[0], before[-1:]), (low, high))]
        case "split", {"axis": axis, "sizes": sizes} if axis == len(before) - 1:
            return np.split(np.broadcast_to(operands[0], before[-1:]), np.cumsum(sizes)[:-1])
        case "add_any", _:
            return [operands[0] | operands[1]]
        case "reduce_sum", {"axes": axes} if len(before) - 1 not in axes:
            return operands[:1]
        case "reshape" | "convert_element_type", options if not options.get("dimensions"):
            if shape_of(eqn.outvars[0])[-1:] == before[-1:]:
                return operands[:1]
    return [np.bool_(any(map(np.any, operands)))] * len(eqn.outvars)
