"""Makes the job of an `Objective`, in either library. This imports without torch."""

import dataclasses

import jax
import numpy as np
from flax import nnx
from jax.extend import core

from jaxgrad._base import checks, waiting
from jaxgrad._base.interpreter import callee, jaxpr_of
from jaxgrad._base.types import Model, ModelInput, PyTree
from jaxgrad._data.roles import find_roles
from jaxgrad._data.rows import Rows
from jaxgrad._engine.forms import TRIAL_ROWS, Forms, find_forms
from jaxgrad._engine.jaxprs import inputs_used, shape_of
from jaxgrad._engine.job import Job
from jaxgrad._engine.keys import of_trace
from jaxgrad._engine.losses import ExampleLoss, arrays_in, model_loss
from jaxgrad._engine.network import Network
from jaxgrad._engine.objective import BoundObjective, in_flax
from jaxgrad._engine.packing import Packing
from jaxgrad._engine.placement import Placement
from jaxgrad._engine.probe import rows_meet
from jaxgrad._engine.watch import reach_of
from jaxgrad._losses.objective import Objective
from jaxgrad._losses.targets import require_targets
from jaxgrad._models.direct_call import call
from jaxgrad._models.grid import UnitBox, takes_unit_box
from jaxgrad._models.structure import is_torch_module
from jaxgrad._models.traits import traits_of
from jaxgrad._torch.adoption import adopted, parameters_of, unread
from jaxgrad._torch.errors import require_graphs
from jaxgrad._torch.needs import EVERYTHING, Needs
from jaxgrad._torch.signatures import signature_of

_FIRST_ROWS = 1024


def bind(
    objective: Objective, model: Model, rows: Rows, batch_size: int | None, *, predicts: bool
) -> tuple[nnx.Module, BoundObjective]:
    """The Flax model that holds the weights, and the objective as a function of it.

    `batch_size` is that of a run that trains. With `predicts`, that model can be called too.
    """
    needs = Needs(EVERYTHING, (), rows, batch_size is not None, is_whole=True, is_sampled=False)
    with waiting.deferring():  # The check of a conversion runs beside the work's own compiling.
        if not is_torch_module(module := unread(model)):
            model = adopted(model, rows.example, training=needs.training, choose=needs.choice)
            return model, in_flax(objective, rows)
        require_graphs()
        from jaxgrad._torch.objective_graph import TorchObjective  # It imports torch.

        read = TorchObjective(objective, module, rows, batch_size)
        if model is module or needs.training:  # Otherwise it is a run's, which validation shares.
            model = read.stand_in(needs.choice if predicts else None)
        return model, read.bound()


def objective_job(
    objective: Objective, model: nnx.Module, network: Network, rows: Rows, placement: Placement
) -> Job:
    """`network` calls the objective. The job still has to go through `with_mixing_known`."""
    assert network.objective is not None
    forms, target = _forms(model, network, rows), network.objective.target
    _warn_of_slips(objective, model, network, forms)
    _warn_if_outside_a_grid(model, rows)
    rows = rows.typed(forms.x, target.with_nan() if target and rows.has_unknown_targets else target)
    packing = Packing(forms.returned.outputs)
    packed = network.packed({False: packing, True: packing})
    job = Job(
        model, packed, rows, packing.field, packing, forms.returned, placement, forms.trace_key
    )
    return dataclasses.replace(job, known_loss=objective, loss=_loss(job, is_of_batch=False))


def with_mixing_known(job: Job, *, may_mix: bool) -> Job:
    """A run takes a loss that depends on the rest of its batch on exact batches. Scores cannot."""
    found = rows_meet(job)
    if found.rows_mix and not may_mix:
        raise ValueError(
            "The Objective's loss for a row depends on other rows of the batch, so a row has no "
            "score of its own. Look for a mean, softmax or product over axis 0. Such an Objective "
            "can only be the loss of fit."
        )
    if may_mix and (found.rows_mix or found.place_matters):
        return dataclasses.replace(job, loss=_loss(job, is_of_batch=True))
    return job


def of_metric(metric: Objective, job: Job) -> Job:
    """The validation job `job`, with the metric as its objective."""
    _, bound = bind(metric, job.model, job.rows, None, predicts=False)
    own = objective_job(metric, job.model, Network(job.model, bound), job.rows, job.placement)
    # Its program reads the rows as the run's loss takes them.
    return with_mixing_known(dataclasses.replace(own, rows=job.rows), may_mix=False)


def predicting(job: Job) -> Job:
    """The validation job of an objective, with the model's own outputs for a plain metric."""
    rows, roles = job.rows, None
    require_targets(rows)
    if isinstance(example := rows.example(1), dict):  # The objective gets more than the model.
        roles = find_roles("x", [example], None, signature_of(job.model))

    def predictions(model: nnx.Module, x: ModelInput, y: PyTree, key: PyTree) -> jax.Array:
        return call(model, roles.split(x)[0] if roles else x)

    network = Network(job.model, BoundObjective(predictions, rows.y_field, rows.x_field))
    forms = _forms(job.model, network, rows)
    return dataclasses.replace(
        job, network=network, returned=forms.returned, trace_key=forms.trace_key
    )


def _forms(model: nnx.Module, network: Network, rows: Rows) -> Forms:
    try:
        return find_forms(model, network, rows)
    except ValueError as error:
        if str(error).startswith("The model cannot take") and (cause := error.__cause__):
            raise cause from cause.__cause__  # It is about the objective, and says so.
        raise


def _loss(job: Job, *, is_of_batch: bool) -> ExampleLoss:
    loss = model_loss(is_of_batch=is_of_batch)
    return dataclasses.replace(loss, key=(loss.key, job.trace_key))


def _warn_of_slips(objective: Objective, model: nnx.Module, network: Network, forms: Forms) -> None:
    trace, _ = network.trace_forward(forms.x, TRIAL_ROWS)
    # No two traces with a callback, such as `jax.debug.callback`, are equal.
    if not trace.effects and of_trace(trace) != forms.trace_key:
        checks.warn(
            "The Objective computes something else each time it is called, as by drawing from "
            "NumPy, but a program keeps one call for all its steps. Put random points into x, or "
            "draw them from an nnx.Rngs that the model holds."
        )
    constants, own = set(map(id, arrays_in(trace))), set(map(id, parameters_of(model)))
    reached = [each for each in reach_of(objective).holders if isinstance(each, nnx.Param)]
    if any(id(each) in own and id(each.get_raw_value()) in constants for each in reached):
        checks.warn(
            "The Objective reads the model's weights, but not through its first argument. So they "
            "are constants there, and get no gradient."
        )
    if _crosses_rows(trace.jaxpr, weights=set(range(len(network.leaves)))):
        checks.warn(
            "The Objective broadcasts an array of shape (n, 1) against one of shape (n,), and so "
            "sets each row against all rows. Give both one shape, as by [:, 0]. y comes in the "
            "shape that you gave it."
        )


def _crosses_rows(jaxpr: core.Jaxpr, weights: set[int]) -> bool:
    """As `model(x) - y` or `u * slope` do, for a column and a vector. `weights` are input places.

    A loss over pairs of rows is meant: it sets an array against itself or another input's output,
    or multiplies it by data.
    """
    own = [jaxpr.invars[i] for i in weights]
    for eqn in jaxpr.eqns:
        if (inner := callee(eqn)) is not None:  # As a graph is, in later releases of JAX.
            passed = {i for i, var in enumerate(eqn.invars) if any(var is each for each in own)}
            if _crosses_rows(jaxpr_of(inner), passed):
                return True
        shapes = map(shape_of, eqn.invars) if eqn.primitive.name in ("add", "sub", "mul") else []
        if sorted(shapes) == [(1, TRIAL_ROWS), (TRIAL_ROWS, 1)]:
            a, b = inputs_used(jaxpr.replace(outvars=eqn.invars))
            is_residual = eqn.primitive.name != "mul" and bool(a & weights) != bool(b & weights)
            is_of_one_input = a & weights and b & weights and a != b and a ^ b <= weights
            if is_residual or is_of_one_input:
                return True
    return False


def _warn_if_outside_a_grid(model: nnx.Module, rows: Rows) -> None:
    """They cannot be refused, since the objective may map them before it calls the model."""
    if not takes_unit_box(traits_of(model).inputs):
        return
    x = rows.example(_FIRST_ROWS)
    if isinstance(x, np.ndarray) and UnitBox().violations(x).any():
        checks.warn(
            "x has values outside [0, 1]. Unless the Objective maps them, the grid gives its value "
            f"at the edge. {UnitBox.message}"
        )
