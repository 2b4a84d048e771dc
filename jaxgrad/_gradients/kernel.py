"""The inner products of rows' gradients.

An `Embedding` gives each row's factors, block by block, on the devices. Every product is between
such a block and a group: a few rows that every device holds. Influence and selection do the same.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgrad._base import checks
from jaxgrad._base.machine import nbytes, require_room
from jaxgrad._base.progress import Bar
from jaxgrad._base.threads import ordered_map
from jaxgrad._base.types import Model, PyTree, Subset, Wrt
from jaxgrad._base.waiting import entry_point
from jaxgrad._data.indices import spans
from jaxgrad._data.lengths import at_same_lengths
from jaxgrad._data.rows import Rows, require_same_order
from jaxgrad._door import prepare
from jaxgrad._engine.inputs import Inputs, as_rows
from jaxgrad._engine.job import Job
from jaxgrad._engine.passes import activation_bytes, require_finite, rows_of
from jaxgrad._engine.programs import call_compiled
from jaxgrad._gradients.derivatives import Example, Gradient, example_pass
from jaxgrad._gradients.one_length import with_same_gradients
from jaxgrad._gradients.terms import Factors
from jaxgrad._torch.signatures import signature_of

GROUP_ROWS = 256
"""The rows of a group, where that many are known and fit."""

_FEWEST_ROWS = 64
_GROUP_BYTES = 2**26
_PRODUCT_BYTES = 2**28
"""Of a block with a group, on each device. XLA may hold those of all the layers at once."""
_MOST_EXPANDED_BYTES = 2**32


@entry_point
def grad_kernel(
    model: Model,
    x1: Inputs,
    x2: Inputs | None = None,
    *,
    wrt: Wrt = None,
    subset: Subset | None = None,
    chunk_size: int | None = None,
    progress: bool | None = None,
) -> np.ndarray:
    """The gradient (neural tangent) kernel, with shape (n1, n2).

    `K(a, b)` is the sum over outputs o of `<grad f_o(a), grad f_o(b)>`. The other options are
    those of `grad_norms`.

    Args:
        x1: The rows of the result. Their factors are kept in memory.
        x2: Its columns. By default, the same as its rows.
        subset: The rows of `x1` to take.

    Examples:
        >>> jg.grad_kernel(model, x[:5], x[:3]).shape
        (5, 3)
    """
    signature = signature_of(model)
    first = as_rows(x1, None, subset, name="x1", signature=signature)
    second = None if x2 is None else as_rows(x2, name="x2", signature=signature)
    job = prepare(model, at_same_lengths(first, second), wrt=wrt)
    other = job if second is None else prepare(model, at_same_lengths(second, first))
    require_alike("x1", job.rows, "x2", other.rows)
    rows = Embedding(job, Example.jacobian, wrt, chunk_size, is_pool=True)
    columns = rows if x2 is None else Embedding(other, Example.jacobian, wrt, chunk_size)
    shape, dtype = (len(job.rows), len(other.rows)), rows.dtype
    way_out = "Take fewer rows with subset=, or pass x2 in parts."
    require_room(shape[0] * shape[1] * dtype.itemsize, f"A kernel of shape {shape}", way_out)

    kernel = np.empty(shape, dtype)
    with job.bar(progress, "grad_kernel", sum(shape)) as bar:
        pool = Pool(rows, job.rows, bar)
        for span, group in columns.groups(other.rows, columns.group_size(GROUP_ROWS)):
            # A short group was filled up with repeats, whose columns are dropped.
            count = span.stop - span.start
            for part, products in pool.map(Embedded.inner, group):
                kernel[part, span] = products[:, :count]
            bar.advance(count)
    rows.warn_if_vanished("The kernel's entries are")
    return kernel


def require_alike(name: str, rows: Rows, other_name: str, other: Rows) -> None:
    """For the two sides of a product of gradients."""
    if rows.x_field.shape != other.x_field.shape and len(rows) and len(other):
        raise ValueError(
            f"The rows of {name} have shape {rows.x_given.shape}, but those of {other_name} "
            f"{other.x_given.shape}. If they differ in length, pass both as Padded."
        )
    require_same_order(name, rows.columns, other_name, other.columns)


class Embedded(NamedTuple):
    """Some rows' gradients. Leading axes count the rows."""

    factors: Factors
    squared_norms: jax.Array

    def inner(self, group: "Embedded") -> jax.Array:
        """With each row of `group`, on a last axis."""
        return self.factors.inner(group.factors)

    def squared_distances(self, group: "Embedded") -> jax.Array:
        """To each row of `group`, on a last axis: |a|^2 + |b|^2 - 2 <a, b>."""
        norms = self.squared_norms[..., None] + group.squared_norms
        return jnp.maximum(norms - 2 * self.inner(group), 0)  # Rounding can go below 0.

    def take(self, numbers: jax.Array) -> "Embedded":
        """The rows with these numbers, from arrays of shape (chunks, rows of a chunk, ...)."""
        return jax.tree.map(lambda array: take_rows(array, numbers), self)

    def group(self, numbers: jax.Array) -> "Embedded":
        """`take`, for rows that many others will be measured against."""
        factors, squared_norms = self.take(numbers)
        return Embedded(factors.expanded(), squared_norms)


def take_rows(array: jax.Array, numbers: jax.Array) -> jax.Array:
    """The rows with these numbers, from an array of shape (chunks, rows of a chunk, ...)."""
    # XLA makes a slice of a lone row, for which a mesh would send the whole array to every device.
    chunk, row = jnp.divmod(jnp.resize(numbers, (max(len(numbers), 2),)), array.shape[1])
    return array[chunk, row][: len(numbers)]


class Embedding:
    """A gradient of each row, as factors."""

    way_out = "Take fewer parameters with wrt=, such as the last layer, or fewer rows with subset=."
    """What to tell a user whose pool does not fit."""

    def __init__(
        self,
        job: Job,
        gradient: Gradient,
        wrt: Wrt,
        chunk_size: int | None,
        *,
        is_pool: bool = False,
    ) -> None:
        """`is_pool` says that the job's rows will be kept, and passed over many times."""
        job = with_same_gradients(job, wrt)
        is_expanded = is_pool and _has_room_to_expand(job, wrt)

        def embed(example: Example) -> Embedded:
            factors = gradient(example)
            factors = (factors.expanded() if is_expanded else factors).compact()
            return Embedded(factors, factors.squared_norm())

        self.placement = job.placement
        self._pass = example_pass(job, (gradient, is_expanded), embed, wrt, chunk_size)
        self.row_bytes = nbytes(self._pass.row)
        rows = self._pass.block_rows
        # Large gradients come a few rows at a time, and a product of so few is bound by memory.
        wanted = min(_FEWEST_ROWS, _GROUP_BYTES // self.row_bytes)
        is_one_chunk = rows == self._pass.chunk_size and self.placement.size == 1
        self._joined = max(wanted // rows, 1) if is_one_chunk else 1
        self.block_rows = self._joined * rows
        self.group_row_bytes = nbytes(jax.eval_shape(Factors.expanded, self._pass.row.factors))
        self.dtype = self._pass.row.squared_norms.dtype
        self._largest: float | None = None
        """Of the squared norms that `blocks` has given."""

    def group_size(self, most: int) -> int:
        """The rows to put in a group: fewer than `most` where they or their products are large."""
        # Two rows have a product for each of their vectors, however short those are.
        vectors = sum(math.prod(each.shape[:-1]) for each in self._pass.row.factors.arrays)
        products = self.block_rows // self.placement.size * vectors * self.dtype.itemsize
        fitting = min(_GROUP_BYTES // self.group_row_bytes, _PRODUCT_BYTES // max(products, 1))
        return max(1, min(most, self.block_rows, fitting))

    def warn_if_vanished(self, what: str) -> None:
        """Warns if the squares of all the gradients so far were too small for their dtype."""
        if self._largest is not None and has_vanished(self._largest, self.dtype):
            checks.warn(
                f"{what} not reliable: every row's gradient is 0, or so small that its square is "
                f"at the end of {self.dtype}'s range. If wrt reaches parameters that the outputs "
                "depend on, rescale the outputs, or enable float64 in JAX."
            )

    def require_room(self, count: int, room: int) -> None:
        """Refuses `count` rows if `room` of them, with their padding, cannot be kept."""
        require_room(
            room * self.row_bytes,
            f"The gradient factors of {count:,} rows",
            self.way_out,
            free=self.placement.free_bytes(),
        )

    def blocks(self, rows: Rows) -> Iterator[tuple[slice, Embedded, np.ndarray]]:
        """Yields a slice of `rows`, its block on the devices, and its squared norms in NumPy."""
        blocks = self._pass.device_blocks(rows)
        while some := list(itertools.islice(blocks, self._joined)):
            part, block = slice(some[0][0].start, some[-1][0].stop), some[0][1]
            if self._joined > 1:
                # A short last block is filled up with copies, so that one program serves.
                filled = [each for _, each in some] + [block] * (self._joined - len(some))
                block = call_compiled(_side_by_side, filled)
            squared_norms = rows_of(self.placement.fetch(block.squared_norms), part)
            # Any NaN or infinity in a factor shows in the norm, so only that is fetched.
            require_finite("The gradient", squared_norms, rows, part)
            self._largest = max(self._largest or 0.0, float(squared_norms.max()))
            yield part, block, squared_norms

    def groups(
        self, rows: Rows, width: int, take: Callable[..., Embedded] = Embedded.group
    ) -> Iterator[tuple[slice, Embedded]]:
        """Yields a slice of `rows` and its group: `width` rows that every device holds.

        A short group is filled up by repeating it.
        """
        for part, block, _ in self.blocks(rows):
            for span in spans(part.stop - part.start, width):
                numbers = np.resize(np.arange(span.start, span.stop, dtype=np.int32), width)
                group = call_compiled(take, block, numbers, out=self.placement.whole)
                yield slice(part.start + span.start, part.start + span.stop), group


def has_vanished(square: float, dtype: np.dtype) -> bool:
    """Whether it is so near the end of the range that its smaller parts were lost."""
    return square < 1e6 * np.finfo(dtype).tiny


def _side_by_side(blocks: list[Embedded]) -> Embedded:
    return jax.tree.map(lambda *arrays: jnp.concatenate(arrays, axis=1), *blocks)


def _has_room_to_expand(job: Job, wrt: Wrt) -> bool:
    """Whether even the rows' whole Jacobians would be small, for a model with sums over steps."""
    if activation_bytes(job) == 0:  # There is nothing to expand, so one program serves any pool.
        return False
    params = job.network.parameters(wrt).get(job.network.leaves)
    whole = len(job.rows) * math.prod(job.output.shape) * nbytes(params)
    return whole <= min(_MOST_EXPANDED_BYTES, job.placement.free_bytes() / 2)


class Pool:
    """The embedding of many rows, in blocks of one shape. Each device holds its share."""

    def __init__(self, embedding: Embedding, rows: Rows, bar: Bar) -> None:
        embedding.require_room(len(rows), len(rows))
        self._placement = embedding.placement
        self.blocks: list[tuple[slice, Embedded]] = []
        self.squared_norms = np.empty(len(rows), embedding.dtype)
        for part, block, squared_norms in embedding.blocks(rows):
            self.squared_norms[part] = squared_norms
            self.blocks.append((part, block))
            bar.advance(part.stop - part.start)

    def map(
        self, function: Callable[[Embedded, Embedded], PyTree], group: Embedded
    ) -> Iterator[tuple[slice, PyTree]]:
        """Yields each block's slice of the pool, and `function(block, group)` for its rows."""
        placement = self._placement

        def run(item: tuple[slice, Embedded]) -> tuple[slice, PyTree]:
            part, block = item
            results = call_compiled(function, block, group, out=placement.by_rows)
            return part, rows_of(placement.fetch(results), part)

        return ordered_map(run, self.blocks, placement.workers)
