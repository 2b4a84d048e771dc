"""A model, its rows and its loss, checked against each other before any work starts."""

import dataclasses
import functools
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import jax
from flax import nnx
from jax.sharding import Mesh, Sharding

from jaxgrad._data.fields import Field
from jaxgrad._data.indices import spread_over
from jaxgrad._data.inputs import Inputs, as_rows
from jaxgrad._data.rows import Payload, Rows, Source
from jaxgrad._engine.example_loss import ExampleLoss, example_loss, named_loss
from jaxgrad._engine.fingerprint import digest
from jaxgrad._engine.forms import Forms, find_forms
from jaxgrad._engine.network import Network
from jaxgrad._engine.placement import Placement, place
from jaxgrad._engine.programs import signature
from jaxgrad._engine.progress import Bar
from jaxgrad._engine.settings import settings
from jaxgrad._engine.targets import fit_targets, warn_if_loss_overflows, warn_if_loss_underflows
from jaxgrad._losses import Loss
from jaxgrad._models.seen_columns import columns_of, warn_if_reordered
from jaxgrad._types import Array, ArrayData, Leaves, ModelInput, PyTree, Subset


class Operands(NamedTuple):
    """What a program takes besides the model and a block."""

    loss: Sequence[Array]
    """The arrays that the loss closes over."""
    source: Source


@dataclasses.dataclass(frozen=True)
class Job:
    network: Network
    rows: Rows
    output: Field
    loss: ExampleLoss
    placement: Placement
    trace_key: Hashable
    """See `Forms`."""

    @functools.cached_property
    def leaves(self) -> Leaves:
        return self.placement.replicate(self.network.leaves)

    @functools.cached_property
    def operands(self) -> Operands:
        return self.placement.replicate(Operands(self.loss.consts, self.rows.source))

    @functools.cached_property
    def key(self) -> Hashable:
        """What every program over this job depends on. The number of rows is not part of it.

        For a model that is not stock, each program adds the trace that it uses: see `Network`.
        """
        rows = self.rows
        data = rows.x_field, rows.y_field, self.output, signature(self.operands)
        devices = self.placement, self.placement.limits
        return self.network.architecture, data, self.loss.key, devices, settings()

    def forward(self, leaves: Leaves, row: ModelInput) -> jax.Array:
        """The prediction for one row. The model may squeeze away its batch axis of one."""
        return self.network.apply(leaves, jax.tree.map(lambda a: a[None], row)).reshape(
            self.output.shape
        )

    def payload_shapes(self, lead: tuple[int, ...], sharding: Sharding | None = None) -> PyTree:
        """A payload with these leading axes, as shapes and dtypes."""
        return tuple(
            jax.ShapeDtypeStruct((*lead, *field.shape), field.dtype, sharding=sharding)
            for _, field in self.rows.tables
        )

    def gather(self, source: Source, payload: Payload) -> tuple[ModelInput, jax.Array | None]:
        """Inside a program, the batch that a payload stands for."""
        x, y = source.gather(*self.placement.split_batch(payload))
        if y is None or self.rows.y_field is None:
            return self.rows.x_field.conform(x), None
        return self.rows.x_field.conform(x), self.rows.y_field.conform(y)

    def warn_if_loss_underflows(self, loss: Loss) -> None:
        """For a function whose results are in raw units."""
        warn_if_loss_underflows(loss, self.network.traits, self.output, self.rows)

    def bar(self, progress: bool | None, name: str, total: int, unit: str = "rows") -> Bar:
        return Bar(self.placement.processes.is_leader and progress, name, total, unit)


def prepare(
    model: nnx.Module,
    x: Inputs | Rows,
    *,
    subset: Subset | None = None,
    mesh: Mesh | None = None,
    name: str = "x",
) -> Job:
    """A job that reads no targets. `name` is what errors call `x`."""
    placement = place(mesh)
    with placement.processes.agreement() as agreement:
        network, rows = Network(model), as_rows(x, None, subset, name=name)
        x_field, output, trace_key = _fit_inputs(model, network, rows)
        job = Job(network, rows.typed(x_field), output, named_loss("mse"), placement, trace_key)
        agreement.view = _describe(job)
    return job


def prepare_with_loss(
    model: nnx.Module,
    x: Inputs | Rows,
    y: ArrayData | None,
    loss: Loss,
    *,
    subset: Subset | None = None,
    mesh: Mesh | None = None,
    name: str = "x",
    gradient: bool = True,
) -> Job:
    """A job with targets. `gradient` says if the loss will be differentiated."""
    placement = place(mesh)
    with placement.processes.agreement() as agreement:
        network, rows = Network(model), as_rows(x, y, subset, name=name)
        x_field, output, trace_key = _fit_inputs(model, network, rows)
        y_field = fit_targets(network.traits, loss, output, rows)
        traced = example_loss(loss, output, y_field, gradient=gradient)
        warn_if_loss_overflows(traced, rows)
        job = Job(network, rows.typed(x_field, y_field), output, traced, placement, trace_key)
        agreement.view = _describe(job)
    return job


def _fit_inputs(model: nnx.Module, network: Network, rows: Rows) -> Forms:
    network.warn_if_narrowed()
    network.traits.check_columns(rows.columns)
    warn_if_reordered(model, columns_of(rows))
    return find_forms(model, network, rows)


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
