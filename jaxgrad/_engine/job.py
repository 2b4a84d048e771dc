"""A model, its rows and its loss, checked against each other before any work starts."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Sharding

from jaxgrad._base.progress import Bar
from jaxgrad._base.settings import settings, signature
from jaxgrad._base.types import Array, Leaves, ModelInput, PyTree
from jaxgrad._data.fields import Field, row_count
from jaxgrad._data.lengths import Lengths, Size
from jaxgrad._data.questions import Question
from jaxgrad._data.rows import Payload, Rows, Source
from jaxgrad._data.tables import TypedTable
from jaxgrad._engine.losses import ExampleLoss, named_loss
from jaxgrad._engine.network import Network
from jaxgrad._engine.packing import Packing
from jaxgrad._engine.placement import Placement
from jaxgrad._losses.kinds import KnownLoss, Quantiles, kind_of
from jaxgrad._losses.targets import warn_if_loss_underflows
from jaxgrad._models.outputs import Returned
from jaxgrad._models.traits import LOG_MEANS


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
    packing: Packing
    """The model's outputs that `output` is made of."""
    returned: Returned
    """All that it returns in evaluation mode."""
    placement: Placement
    trace_key: Hashable
    """See `Forms`."""
    known_loss: KnownLoss = "mse"
    """The loss that the user asked for. A job without targets never reads it, or `loss`."""
    loss: ExampleLoss = named_loss("mse")  # noqa: RUF009 (It is frozen.)
    argument: PyTree = None
    """Arrays for the function of a pass, such as a seed. New values compile nothing."""
    weights: TypedTable | None = None
    """A number for each row of the whole of the data, which a pass reads after the payload."""
    prepare_size: Callable[[Size, np.ndarray], "Job"] | None = None
    """For padded rows: the job at a smaller size, given the positions of some rows that fit it.

    No `Pass` takes a job that has this, since its padding has not been shown to be harmless.
    """

    @property
    def lengths(self) -> Lengths:
        assert self.rows.lengths is not None
        return self.rows.lengths

    @property
    def question(self) -> Question:
        loss = self.known_loss
        levels = loss.levels if isinstance(loss, Quantiles) else None
        gives_logs = kind_of(loss) == "poisson" or self.network.traits.last_op == LOG_MEANS
        return dataclasses.replace(self.rows.question, levels=levels, gives_logs=gives_logs)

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
        rows, network = self.rows, self.network
        data = rows.x_field, rows.y_field, self.output, signature(self.operands)
        devices = self.placement, self.placement.limits
        return network.architecture, network.held, data, self.loss.key, devices, settings()

    def forward(self, leaves: Leaves, row: ModelInput) -> jax.Array:
        """The prediction for one row, as the loss sees it."""
        x = jax.tree.map(lambda array: array[None], row)
        return self.for_loss(leaves, x, self.network.apply(leaves, x)).reshape(self.output.shape)

    def for_loss(self, leaves: Leaves, x: ModelInput, outputs: jax.Array) -> jax.Array:
        """A batch of outputs in the loss's units. A model may squeeze away a batch axis of one."""
        outputs = outputs.reshape(row_count(x), *self.output.shape)
        return self.network.in_loss_units(leaves, x, outputs)

    def payload_shapes(self, lead: tuple[int, ...], sharding: Sharding | None = None) -> PyTree:
        """A payload with these leading axes, as shapes and dtypes."""
        return tuple(
            jax.ShapeDtypeStruct((*lead, *field.shape), field.dtype, sharding=sharding)
            for _, field in self.with_weights(self.rows).tables
        )

    def with_weights(self, rows: Rows) -> Rows:
        """Some of the job's rows, as a pass reads them."""
        if self.weights is None:
            return rows
        return rows.with_tables([*rows.tables, self.weights], keep_positions=True)

    def gather(
        self, leaves: Leaves, source: Source, payload: Payload
    ) -> tuple[ModelInput, jax.Array | None]:
        """Inside a program, the batch that a payload stands for, with `y` in the loss's units."""
        return self.conformed(leaves, *source.gather(*self.placement.split_batch(payload)))

    def conformed(
        self, leaves: Leaves, x: ModelInput, y: jax.Array | None
    ) -> tuple[ModelInput, jax.Array | None]:
        """A batch as the network and the loss take it."""
        network, x = self.network, self.rows.x_field.conform(x)
        if y is not None and self.rows.y_field is not None:
            y = network.in_loss_units(leaves, x, self.rows.y_field.conform(y))
            return network.input_of(x, y), y
        # An objective needs no targets, but whatever calls a loss hands it some.
        return network.input_of(x, None), jnp.zeros(row_count(x)) if network.objective else None

    def batch(self, rows: int) -> PyTree:
        """The network's input as shapes, to trace with."""
        return self.network.batch(self.rows.x_field, rows)

    def warn_if_loss_underflows(self) -> None:
        """For a function whose results are in raw units."""
        warn_if_loss_underflows(self.known_loss, self.network.traits, self.output, self.rows)

    def bar(self, progress: bool | None, name: str, total: int, unit: str = "rows") -> Bar:
        return Bar(self.placement.processes.is_leader and progress, name, total, unit)
