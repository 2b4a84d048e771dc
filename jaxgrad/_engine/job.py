"""A model, its rows and its loss, checked against each other before any work starts."""

import dataclasses
import functools
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import jax
import numpy as np
from flax import nnx
from jax.sharding import Mesh, Sharding

from jaxgrad._data import checks
from jaxgrad._data.fields import Field
from jaxgrad._data.indices import spread_over
from jaxgrad._data.resident import ResidentTable
from jaxgrad._data.rows import Inputs, Payload, Rows, Source, as_rows
from jaxgrad._engine.dataflow import may_overflow
from jaxgrad._engine.example_loss import ExampleLoss, example_loss, named_loss
from jaxgrad._engine.fingerprint import digest
from jaxgrad._engine.forms import Forms, find_forms
from jaxgrad._engine.network import Network
from jaxgrad._engine.placement import Placement, place
from jaxgrad._engine.programs import signature
from jaxgrad._engine.progress import Bar
from jaxgrad._engine.settings import settings
from jaxgrad._losses import CLASSIFICATION, Loss, check_loss, target_field
from jaxgrad._models.seen_columns import warn_if_reordered
from jaxgrad._models.traits import Traits
from jaxgrad._types import Array, ArrayData, Leaves, PyTree, Subset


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

    def forward(self, leaves: Leaves, row: jax.Array) -> jax.Array:
        """The prediction for one row. The model may squeeze away its batch axis of one."""
        return self.network.apply(leaves, row[None]).reshape(self.output.shape)

    def payload_shapes(self, lead: tuple[int, ...], sharding: Sharding | None = None) -> PyTree:
        """A payload with these leading axes, as shapes and dtypes."""
        return tuple(
            jax.ShapeDtypeStruct((*lead, *field.shape), field.dtype, sharding=sharding)
            for _, field in self.rows.tables
        )

    def gather(self, source: Source, payload: Payload) -> tuple[jax.Array, jax.Array | None]:
        """Inside a program, the batch that a payload stands for."""
        x, y = source.gather(*self.placement.split_batch(payload))
        if y is None or self.rows.y_field is None:
            return self.rows.x_field.conform(x), None
        return self.rows.x_field.conform(x), self.rows.y_field.conform(y)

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
        y_field = _fit_targets(network.traits, loss, output, rows)
        traced = example_loss(loss, output, y_field, gradient=gradient)
        _warn_if_loss_overflows(traced, rows)
        job = Job(network, rows.typed(x_field, y_field), output, traced, placement, trace_key)
        agreement.view = _describe(job)
    return job


def check_logits(traits: Traits, loss: Loss) -> None:
    """Refuses a loss on logits for a model that is known not to give them."""
    if not isinstance(loss, str) or loss not in CLASSIFICATION:
        return
    if traits.target_scale is not None:
        raise ValueError(
            f"loss={loss!r} takes logits, but the model's outputs are scaled to its targets. "
            "Pass outputs=False to standardized."
        )
    last = traits.last_op
    if last in ("softmax", "sigmoid") or (last == "log_softmax" and loss != "cross_entropy"):
        raise ValueError(
            f"loss={loss!r} takes logits, but the model ends in a {last}. Convert it without "
            "that layer, or pass a loss function of probabilities."
        )


def warn_if_loss_underflows(job: Job, loss: Loss) -> None:
    """For results in raw units. The square of a number under 1e-19 is 0 in float32."""
    if loss == "mae" or job.output.dtype == np.float64 or len(job.rows) == 0:
        return
    scale = job.network.traits.target_scale
    table, field = job.rows.tables[-1]
    if scale is None and field.dtype.kind == "f" and not isinstance(table, ResidentTable):
        scale = np.abs(table.take(job.rows.positions(spread_over(len(job.rows), 16)))).max()
    if scale and float(scale) < 1e-17 and not (isinstance(loss, str) and loss in CLASSIFICATION):
        checks.warn(
            f"The targets are about {scale:.3g} in size, so squared errors and their gradients may "
            "fall below the range of float32 and count as 0. Rescale the targets, or enable "
            "float64 in JAX."
        )


def _fit_targets(traits: Traits, loss: Loss, output: Field, rows: Rows) -> Field:
    check_loss(loss)
    check_logits(traits, loss)
    if rows.y_shape is None:
        raise TypeError("A loss needs targets. Pass y, or a Windows as x.")
    shape = rows.y_shape
    if rows.total == 0 and not shape and isinstance(loss, str):  # `[]` has no shape to compare.
        shape = output.shape
    return target_field(loss, output, shape, rows.y_is_integer)


def _warn_if_loss_overflows(loss: ExampleLoss, rows: Rows) -> None:
    """A loss function gets integer targets as int32, since they may be labels."""
    if loss.trace is None or not rows.y_is_integer or not may_overflow(loss.trace, [None, 2**31]):
        return
    slabs = rows.channels(targets=True)
    largest = max((np.abs(slab.astype(np.float64)).max() for slab in slabs), default=0)
    if may_overflow(loss.trace, [None, largest]):
        checks.warn(
            f"The loss multiplies integer targets of up to {largest:,.0f}, which overflows their "
            "int32. Pass the targets as floats."
        )


def _fit_inputs(model: nnx.Module, network: Network, rows: Rows) -> Forms:
    network.warn_if_narrowed()
    network.traits.check_columns(rows.columns)
    warn_if_reordered(model, rows)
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
        f"{len(rows)} of {rows.total} rows, x {rows.x_shape}, y {rows.y_shape}, "
        f"data {data[:8]}{resident or ''}, weights {digest(*job.network.leaves)[:8]}"
    )
