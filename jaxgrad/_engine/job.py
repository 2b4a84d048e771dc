"""A model, its rows and its loss, checked against each other before any work starts."""

import dataclasses
import functools
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import jax
from flax import nnx
from jax.sharding import Mesh, Sharding

from jaxgrad._base import waiting
from jaxgrad._base.progress import Bar
from jaxgrad._base.settings import settings, signature
from jaxgrad._base.types import Array, ArrayData, Leaves, Model, ModelInput, PyTree, Subset, Wrt
from jaxgrad._data.fields import Field, Fields, row_count
from jaxgrad._data.indices import spread_over
from jaxgrad._data.rows import Payload, Rows, Source
from jaxgrad._engine.forms import find_forms
from jaxgrad._engine.inputs import Inputs, as_rows
from jaxgrad._engine.keys import digest
from jaxgrad._engine.losses import (
    ExampleLoss,
    example_loss,
    fit_targets,
    named_loss,
    require_targets,
    warn_if_loss_overflows,
    warn_if_loss_underflows,
)
from jaxgrad._engine.network import Network
from jaxgrad._engine.placement import Placement, place
from jaxgrad._losses.kinds import Loss
from jaxgrad._models.seen_columns import columns_of, warn_if_reordered
from jaxgrad._torch.adoption import adopted, require_model, require_parts
from jaxgrad._torch.losses import known_loss


class Operands(NamedTuple):
    """What a program takes besides the model and a block."""

    loss: Sequence[Array]
    """The arrays that the loss closes over."""
    source: Source
    argument: PyTree = None


@dataclasses.dataclass(frozen=True)
class Job:
    model: nnx.Module
    """The user's own, or the stand-in for a PyTorch module."""
    network: Network
    rows: Rows
    output: Field
    loss: ExampleLoss
    placement: Placement
    trace_key: Hashable
    """See `Forms`."""
    argument: PyTree = None
    """Arrays for the function of a pass, such as a seed. New values compile nothing."""

    @functools.cached_property
    def leaves(self) -> Leaves:
        return self.placement.replicate(self.network.leaves)

    @functools.cached_property
    def operands(self) -> Operands:
        operands = Operands(self.loss.consts, self.rows.source, self.argument)
        return self.placement.replicate(operands)

    @functools.cached_property
    def key(self) -> Hashable:
        """What every program over this job depends on. The number of rows is not part of it.

        For a model that is not stock, each program adds the trace that it uses: see `Network`.
        """
        rows = self.rows
        data = rows.x_field, rows.y_field, self.output, signature(self.operands)
        devices = self.placement, self.placement.limits
        return (
            self.network.architecture,
            self.network.held,
            data,
            self.loss.key,
            devices,
            settings(),
        )

    def forward(self, leaves: Leaves, row: ModelInput) -> jax.Array:
        """The prediction for one row, as the loss sees it."""
        x = jax.tree.map(lambda array: array[None], row)
        return self.for_loss(x, self.network.apply(leaves, x)).reshape(self.output.shape)

    def for_loss(self, x: ModelInput, outputs: jax.Array) -> jax.Array:
        """A batch of outputs in the loss's units. A model may squeeze away a batch axis of one."""
        outputs = outputs.reshape(row_count(x), *self.output.shape)
        units = self.network.traits.loss_units
        return outputs if units is None else units(x, outputs)

    def payload_shapes(self, lead: tuple[int, ...], sharding: Sharding | None = None) -> PyTree:
        """A payload with these leading axes, as shapes and dtypes."""
        return tuple(
            jax.ShapeDtypeStruct((*lead, *field.shape), field.dtype, sharding=sharding)
            for _, field in self.rows.tables
        )

    def gather(self, source: Source, payload: Payload) -> tuple[ModelInput, jax.Array | None]:
        """Inside a program, the batch that a payload stands for, with `y` in the loss's units."""
        x, y = source.gather(*self.placement.split_batch(payload))
        x, units = self.rows.x_field.conform(x), self.network.traits.loss_units
        if y is None or self.rows.y_field is None:
            return x, None
        y = self.rows.y_field.conform(y)
        return x, y if units is None else units(x, y)

    def warn_if_loss_underflows(self, loss: Loss) -> None:
        """For a function whose results are in raw units."""
        warn_if_loss_underflows(known_loss(loss), self.network.traits, self.output, self.rows)

    def bar(self, progress: bool | None, name: str, total: int, unit: str = "rows") -> Bar:
        return Bar(self.placement.processes.is_leader and progress, name, total, unit)


def prepare(
    model: Model,
    x: Inputs | Rows,
    *,
    subset: Subset | None = None,
    mesh: Mesh | None = None,
    name: str = "x",
    wrt: Wrt = None,
) -> Job:
    """A job that reads no targets. `name` is what errors call `x`. `wrt` is only checked."""
    placement = place(mesh)
    with placement.processes.agreement() as agreement:
        require_model(model)
        require_parts(model, "wrt", wrt)
        job = _untyped(model, as_rows(x, None, subset, name=name), placement)
        job = dataclasses.replace(job, rows=job.rows.typed(job.rows.x_field))
        agreement.view = _describe(job)
    return job


def prepare_with_loss(
    model: Model,
    x: Inputs | Rows,
    y: ArrayData | None,
    loss: Loss,
    *,
    subset: Subset | None = None,
    mesh: Mesh | None = None,
    name: str = "x",
    wrt: Wrt = None,
    gradient: bool = True,
    batch_size: int | None = None,
) -> Job:
    """A job with targets. `gradient` says if the loss will be differentiated.

    A job that will train is given its `batch_size`.
    """
    placement = place(mesh)
    with placement.processes.agreement() as agreement:
        require_model(model)
        require_parts(model, "wrt", wrt)
        known = known_loss(loss)
        rows = as_rows(x, y, subset, name=name)
        require_targets(rows)
        job = _untyped(model, rows, placement, batch_size)
        y_field = fit_targets(job.network.traits, known, job.output, job.rows)
        traced = example_loss(known, job.output, y_field, gradient=gradient)
        warn_if_loss_overflows(traced, job.rows)
        job = dataclasses.replace(job, rows=job.rows.typed(job.rows.x_field, y_field), loss=traced)
        agreement.view = _describe(job)
    return job


def _untyped(given: Model, rows: Rows, placement: Placement, batch_size: int | None = None) -> Job:
    """The model fitted to its inputs. The rows have an `x_field`, but cannot be read yet."""
    with waiting.deferring():
        model = adopted(given, rows.example, training=bool(batch_size), batch_size=batch_size)
    network = Network(model)
    network.warn_if_narrowed()
    network.traits.check_columns(rows.columns, of_several=isinstance(rows.x_given, Fields))
    warn_if_reordered(given, columns_of(rows))
    rows = rows.at(rows.subset)
    rows.x_field, output, trace_key = find_forms(model, network, rows)
    return Job(model, network, rows, output, named_loss("mse"), placement, trace_key)


def _describe(job: Job) -> str:
    """What processes compare. It samples the data, because a pool may be too large to hash."""
    if not job.placement.processes.are_several:
        return ""
    rows = job.rows
    sample = rows.read(rows.positions(spread_over(len(rows), 16)))
    data = digest(*jax.tree.leaves((sample, rows.subset)))
    resident = [leaf.shape for leaf in jax.tree.leaves(rows.source)]
    return (
        f"{len(rows)} of {rows.total} rows, x {rows.x_given.shape}, y {rows.y_shape}, "
        f"data {data[:8]}{resident or ''}, weights {digest(*job.network.leaves)[:8]}"
    )
