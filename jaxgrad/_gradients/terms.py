"""The forms in which a gradient is held: `Factors`, with a `Term` for each leaf.

Leading axes count rows. A term's entries may be in another order than the leaf's, but it is the
same order for every row. Norms, kernels and selection read nothing else of a gradient.
"""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Protocol, Self

import jax
import jax.numpy as jnp

_SLAB = 2**18
"""The most entries of one row's product that are formed at a time."""
_HASHING_COST = 32
"""Of one entry, in multiplications."""
_WORTH_ORTHOGONALIZING = 16
"""From this saving on, a QR decomposition is quicker than forming a sum of outer products."""
_MOST_SIGNS = 2**22
"""Where a matrix of signs would be larger, the vector is hashed first."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Factors:
    """A term for each leaf of a gradient. Leading axes count rows.

    An array that serves several leaves, as a layer's errors serve its kernel and its bias, is held
    once, and is the same object in each of their terms.
    """

    arrays: tuple[jax.Array, ...]
    places: tuple[int, ...] = dataclasses.field(metadata={"static": True})
    """Where each array of the terms is in `arrays`."""
    structure: jax.tree_util.PyTreeDef = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, terms: Sequence["Term"]) -> "Factors":
        arrays, structure = jax.tree.flatten(list(terms))
        # By identity, since these are tracers and have no values to compare.
        distinct = {id(array): array for array in arrays}
        place = {key: i for i, key in enumerate(distinct)}
        return cls(tuple(distinct.values()), tuple(place[id(each)] for each in arrays), structure)

    @property
    def terms(self) -> list["Term"]:
        return jax.tree.unflatten(self.structure, [self.arrays[i] for i in self.places])

    def squared_norm(self) -> jax.Array:
        return _sum(term.squared_norm() for term in self.terms)

    def norms(self, *, careful: bool) -> tuple[list[jax.Array], jax.Array]:
        """Of each leaf, and of them all. `careful` is slower, but squares nothing out of range.

        Unlike `squared_norm`, this is not meant to be differentiated.
        """
        if careful:
            each = [term.careful_norm() for term in self.terms]
            return each, _scaled_norm(jnp.stack(jnp.broadcast_arrays(*each), axis=-1))
        squares = [_quickest(term).squared_norm() for term in self.terms]
        return [jnp.sqrt(each) for each in squares], jnp.sqrt(_sum(squares))

    def inner(self, other: "Factors") -> jax.Array:
        """Between these rows and the other's, on a last axis. For many, `compact` both first."""
        return _sum(a.inner(b) for a, b in zip(self.terms, other.terms, strict=True))

    def sketch(self, key: jax.Array, d: int) -> jax.Array:
        """`d` numbers per row, whose inner products estimate the gradients' without bias.

        The error falls as 1 / sqrt(d). Each leaf has signs of its own, which depend on `key` and
        on the form of its term, so a sketch before `compact` does not go with one after it.
        """
        keys = jax.random.split(key, len(self.terms))
        return _sum(term.sketch(each, d) for term, each in zip(self.terms, keys, strict=True))

    def compact(self) -> "Factors":
        """The same gradients, with each term in the form that is best to keep."""
        return Factors.of([term.compact() for term in self.terms])

    def expanded(self) -> "Factors":
        """With the sums formed that are quicker so in `inner`, at a cost in memory."""
        sums = OuterSum, OrthogonalSum
        terms = [t.dense() if isinstance(t, sums) and t.has_many_steps else t for t in self.terms]
        return Factors.of(terms)


class Term(Protocol):
    """One leaf's gradient."""

    def squared_norm(self) -> jax.Array: ...

    def careful_norm(self) -> jax.Array:
        """The norm, with nothing squared out of range."""

    def inner(self, other: Self) -> jax.Array:
        """With each of the other's rows, which have one axis, on a last axis."""

    def sketch(self, key: jax.Array, d: int) -> jax.Array:
        """`d` numbers, whose inner products are on average those of the gradients."""

    def compact(self) -> "Term":
        """The same gradient, in the form that is best kept for many inner products."""

    # The rest serves `RowGradients`. There is one axis of rows, a product's narrower factor is its
    # first, and the entries of a sum are one vector, in the order that a `Layout` starts from.

    def measurable(self) -> "Term":
        """The same gradient, in the form that its norm is taken from."""

    def largest_square(self) -> jax.Array:
        """The largest sum of squares that `squared_norm` takes on its way."""

    def weighted_sum(self, weights: jax.Array) -> jax.Array: ...

    def moments(self, weights: jax.Array) -> tuple[jax.Array, jax.Array]:
        """`weighted_sum`, and that of the entries' squares."""

    def dot(self, vector: jax.Array) -> jax.Array:
        """Of one row, which has no axis of rows, with entries in that order."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Dense:
    """The leaf's entries themselves, which is right for any leaf."""

    vector: jax.Array

    def squared_norm(self) -> jax.Array:
        return _sum_of_squares(self.vector)

    def careful_norm(self) -> jax.Array:
        return _scaled_norm(self.vector)

    def inner(self, other: Self) -> jax.Array:
        return jnp.inner(self.vector, other.vector)

    def sketch(self, key: jax.Array, d: int) -> jax.Array:
        return _hashed(key, self.vector, d)

    def compact(self) -> Term:
        return self

    def measurable(self) -> Term:
        return self

    def largest_square(self) -> jax.Array:
        return self.squared_norm()

    def weighted_sum(self, weights: jax.Array) -> jax.Array:
        return weights.astype(self.vector.dtype) @ self.vector

    def moments(self, weights: jax.Array) -> tuple[jax.Array, jax.Array]:
        return self.weighted_sum(weights), _added(_square(self.vector), weights)

    def dot(self, vector: jax.Array) -> jax.Array:
        return self.vector @ vector


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Outer:
    """a e^T, for a dense layer that is used once: <a e^T, b f^T> = <a, b> <e, f>."""

    inputs: jax.Array
    errors: jax.Array

    def squared_norm(self) -> jax.Array:
        return _sum_of_squares(self.errors) * _sum_of_squares(self.inputs)

    def careful_norm(self) -> jax.Array:
        return _scaled_norm(self.errors) * _scaled_norm(self.inputs)

    def inner(self, other: Self) -> jax.Array:
        return jnp.inner(self.errors, other.errors) * jnp.inner(self.inputs, other.inputs)

    def sketch(self, key: jax.Array, d: int) -> jax.Array:
        """(a R) * (e S) / sqrt(d), for independent matrices of signs."""
        first, second = jax.random.split(key)
        inputs = _projected(first, self.inputs, d)
        return inputs * _projected(second, self.errors, d) / math.sqrt(d)

    def compact(self) -> Term:
        return self

    def measurable(self) -> Term:
        return self

    def largest_square(self) -> jax.Array:
        return jnp.maximum(_sum_of_squares(self.inputs), _sum_of_squares(self.errors))

    def weighted_sum(self, weights: jax.Array) -> jax.Array:
        inputs = _weighted(self.inputs, weights)
        if inputs.shape[-1] >= 8:
            return jnp.tensordot(inputs, self.errors, (0, 0)).ravel()
        # XLA would fold a later transposition in, and a CPU is slow at a result with few columns.
        as_it_is = jax.lax.optimization_barrier
        return as_it_is(as_it_is(inputs.T) @ self.errors).ravel()

    def balanced(self) -> "Outer":
        """With inputs of norm 1, since tiny ones would vanish under a small weight."""
        size = _scaled_norm(self.inputs)[..., None]
        return Outer(_divided(self.inputs, size), self.errors * size)

    def moments(self, weights: jax.Array) -> tuple[jax.Array, jax.Array]:
        squares = Outer(_square(self.inputs), _square(self.errors))
        return self.weighted_sum(weights), squares.weighted_sum(weights)

    def dot(self, vector: jax.Array) -> jax.Array:
        return self.inputs @ (vector.reshape(len(self.inputs), -1) @ self.errors)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class OuterSum:
    """The sum of a_t e_t^T over the steps of a sequence, the places of an image or a weight's uses.

    Both arrays have shape (groups, steps, features), and each group is a matrix of its own.

    The sum of <a_t, a_s> <e_t, e_s> would give the squared norm without the product. But steps
    often nearly cancel, and that sum then loses twice the digits that the product does.
    """

    inputs: jax.Array
    errors: jax.Array

    def squared_norm(self) -> jax.Array:
        return self._by_slab(_sum_of_squares).sum(axis=-1)

    def careful_norm(self) -> jax.Array:
        return _scaled_norm(self._by_slab(_scaled_norm))

    def inner(self, other: Self) -> jax.Array:
        return self.dense().inner(other.dense())

    def sketch(self, key: jax.Array, d: int) -> jax.Array:
        groups, steps, m, n = self.sizes
        # Forming and hashing the product, against projecting each step's two factors.
        if groups > 1 or (steps + _HASHING_COST) * m * n <= steps * (m + n) * d:
            return self.dense().sketch(key, d)
        return Outer(self.inputs, self.errors).sketch(key, d).sum(axis=(-3, -2))

    def compact(self) -> Term:
        # An inner product of two sums takes every pair of steps, so a small saving does not pay.
        return self.orthogonal() if self.saving >= 2 else self.dense()

    def measurable(self) -> Term:
        if self.saving >= _WORTH_ORTHOGONALIZING:
            return self.orthogonal()
        return self.dense() if self._slabs == 1 else self

    def largest_square(self) -> jax.Array:
        return self.bound() ** 2

    def weighted_sum(self, weights: jax.Array) -> jax.Array:
        return jnp.einsum("rgtm,rgtn->gmn", _weighted(self.inputs, weights), self.errors).ravel()

    def moments(self, weights: jax.Array) -> tuple[jax.Array, jax.Array]:
        def both(slab: jax.Array) -> jax.Array:
            return jnp.stack([_added(slab, weights), _added(_square(slab), weights)])

        sums, squares = self._by_slab(both)
        return self._joined(sums), self._joined(squares).real

    def dot(self, vector: jax.Array) -> jax.Array:
        groups, _, m, n = self.sizes
        return jnp.sum(self.inputs * (self.errors @ vector.reshape(groups, m, n).mT))

    def careful_sum(self, weights: jax.Array) -> jax.Array:
        """A row's steps are added up first, so those that cancel leave other rows their digits."""
        return self._joined(self._by_slab(lambda slab: _added(slab, weights)))

    def bound(self) -> jax.Array:
        """On the norm, however the steps cancel."""
        inputs, errors = (_sum_of_squares(_flat(each, 3)) for each in (self.inputs, self.errors))
        return jnp.sqrt(inputs * errors)

    @property
    def sizes(self) -> tuple[int, int, int, int]:
        """The groups, the steps, and the features of the inputs and of the errors."""
        groups, steps, m = self.inputs.shape[-3:]
        return groups, steps, m, self.errors.shape[-1]

    @property
    def saving(self) -> float:
        """How many times as large as its factors the product is."""
        _, steps, m, n = self.sizes
        return m * n / (steps * (m + n))

    @property
    def has_many_steps(self) -> bool:
        """Whether forming a row's product is less work than pairing its steps with another's."""
        return self.saving < self.sizes[1]

    def dense(self) -> Dense:
        return Dense(_product(self.inputs, self.errors))

    def orthogonal(self) -> "OrthogonalSum":
        """With A^T = Q R, the product A^T E is Q (R E). It needs fewer steps than features."""
        narrow, wide = _by_width(self.inputs, self.errors)
        basis, r = _orthonormalized(narrow)
        return OrthogonalSum(basis, r @ wide)

    @property
    def _slabs(self) -> int:
        groups, _, m, n = self.sizes
        return min(-(-groups * m * n // _SLAB), max(m, n))

    def _by_slab(self, measure: Callable[[jax.Array], jax.Array]) -> jax.Array:
        """`measure` of each part of the product, on a last axis."""
        count = self._slabs
        if count == 1:
            return measure(self.dense().vector)[..., None]
        narrow, wide = _by_width(self.inputs, self.errors)
        # Zeros make the slabs equal in size, and add nothing to a norm.
        wide = jnp.pad(wide, [(0, 0)] * (wide.ndim - 1) + [(0, -wide.shape[-1] % count)])
        slabs = jnp.moveaxis(wide.reshape(*wide.shape[:-1], count, -1), -2, 0)
        return jnp.moveaxis(jax.lax.map(lambda slab: measure(_product(narrow, slab)), slabs), 0, -1)

    def _joined(self, slabs: jax.Array) -> jax.Array:
        """The product's entries, from those of each slab on a last axis."""
        groups, _, m, n = self.sizes
        width = -(-n // self._slabs)
        if width < m:  # `_product` has put the slab's side first.
            slabs = slabs.reshape(groups, width, m, -1).swapaxes(1, 2)
        return _flat(slabs.reshape(groups * m, width, -1).mT, 2)[:, :n].ravel()


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class OrthogonalSum:
    """An `OuterSum` in which one factor's steps are orthonormal, so that none can cancel."""

    basis: jax.Array
    weights: jax.Array

    def squared_norm(self) -> jax.Array:
        return _sum_of_squares(_flat(self.weights, 3))

    def careful_norm(self) -> jax.Array:
        return _scaled_norm(_flat(self.weights, 3))

    def inner(self, other: "OrthogonalSum | Dense") -> jax.Array:
        # A pool keeps this form, while the group that it meets may have been expanded.
        if isinstance(other, Dense):
            return self.dense().inner(other)

        def with_step(basis: jax.Array, weights: jax.Array) -> jax.Array:
            pairs = [(self.basis, basis), (self.weights, weights)]
            first, second = (jnp.einsum("...gtf,ngf->...gtn", *pair) for pair in pairs)
            return jnp.sum(first * second, axis=(-3, -2))

        return _sum_over(with_step, *(jnp.moveaxis(a, 2, 0) for a in (other.basis, other.weights)))

    def sketch(self, key: jax.Array, d: int) -> jax.Array:
        return OuterSum(self.basis, self.weights).sketch(key, d)

    def dense(self) -> Dense:
        return Dense(_product(self.basis, self.weights))

    @property
    def has_many_steps(self) -> bool:
        return OuterSum(self.basis, self.weights).has_many_steps

    def compact(self) -> Term:
        return self

    def measurable(self) -> Term:
        return self

    def largest_square(self) -> jax.Array:
        return self.squared_norm()

    def weighted_sum(self, weights: jax.Array) -> jax.Array:
        return OuterSum(self.basis, self.weights).weighted_sum(weights)

    def moments(self, weights: jax.Array) -> tuple[jax.Array, jax.Array]:
        return OuterSum(self.basis, self.weights).moments(weights)

    def dot(self, vector: jax.Array) -> jax.Array:
        return OuterSum(self.basis, self.weights).dot(vector)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ScatteredRows:
    """A table of `count` rows that is zero but for `values` at `ids`, as an embedding's is.

    Where an id is repeated, one of its steps holds the sum and the others are zero.
    """

    ids: jax.Array
    values: jax.Array
    count: int = dataclasses.field(metadata={"static": True})

    @classmethod
    def summing(cls, ids: jax.Array, values: jax.Array, count: int) -> "ScatteredRows":
        """One row's term, from ids that may repeat."""
        if len(ids) <= 64:  # Comparing all pairs is then quicker than a sort.
            slots = jnp.argmax(ids[:, None] == ids[None], axis=1)
        else:  # Equal ids all find the same place in the sorted ones.
            order = jnp.argsort(ids)
            slots = order[jnp.searchsorted(ids[order], ids)]
        return cls(ids, jnp.zeros_like(values).at[slots].add(values), count)

    def squared_norm(self) -> jax.Array:
        return _sum_of_squares(_flat(self.values, 2))

    def careful_norm(self) -> jax.Array:
        return _scaled_norm(_flat(self.values, 2))

    def inner(self, other: Self) -> jax.Array:
        def with_step(ids: jax.Array, values: jax.Array) -> jax.Array:
            # Rows of the table with different ids are orthogonal.
            is_same = self.ids[..., None] == jnp.expand_dims(ids, range(self.ids.ndim))
            return jnp.sum(jnp.inner(self.values, values), axis=-2, where=is_same)

        return _sum_over(with_step, other.ids.T, jnp.moveaxis(other.values, 1, 0))

    def sketch(self, key: jax.Array, d: int) -> jax.Array:
        """That of an outer product with one-hot inputs. Signs are drawn only for the ids in use."""
        first, second = jax.random.split(key)

        def signs_of(word: jax.Array) -> jax.Array:
            return _signs(jax.random.fold_in(first, word), 1, d, self.values.dtype)

        # An id's signs depend on it alone, so rows that share the id share them.
        by_row = jax.vmap(signs_of)(self.ids.ravel()).reshape(*self.ids.shape, d)
        return jnp.sum(by_row * _projected(second, self.values, d), axis=-2) / math.sqrt(d)

    def compact(self) -> Term:
        steps = self.ids.shape[-1]
        if self.count > 2 * steps:
            return self
        # A table this small is hardly larger, and its inner products pair no steps.
        one_hot = jax.nn.one_hot(self.ids, self.count, dtype=self.values.dtype)
        return Dense(_flat(one_hot.mT @ self.values, 2))

    def measurable(self) -> Term:
        return self

    def largest_square(self) -> jax.Array:
        return self.squared_norm()

    def weighted_sum(self, weights: jax.Array) -> jax.Array:
        table = jnp.zeros((self.count, self.values.shape[-1]), self.values.dtype)
        values = _weighted(self.values, weights)
        return table.at[self.ids].add(values, mode="promise_in_bounds").ravel()

    def moments(self, weights: jax.Array) -> tuple[jax.Array, jax.Array]:
        squares = dataclasses.replace(self, values=_square(self.values))
        return self.weighted_sum(weights), squares.weighted_sum(weights)

    def dot(self, vector: jax.Array) -> jax.Array:
        return jnp.sum(vector.reshape(self.count, -1)[self.ids] * self.values)


def _quickest(term: Term) -> Term:
    is_thin = isinstance(term, OuterSum) and term.saving >= _WORTH_ORTHOGONALIZING
    return term.compact() if is_thin else term


def _sum(arrays: Iterable[jax.Array]) -> jax.Array:
    return functools.reduce(operator.add, arrays)


def _product(inputs: jax.Array, errors: jax.Array) -> jax.Array:
    narrow, wide = _by_width(inputs, errors)  # The quicker order on a CPU.
    return _flat(jnp.einsum("...tm,...tn->...mn", narrow, wide), 3)


def _weighted(array: jax.Array, weights: jax.Array) -> jax.Array:
    return array * by_row(weights, array).astype(array.dtype)


def _added(array: jax.Array, weights: jax.Array) -> jax.Array:
    """`weights @ array`. That is several times as slow on a CPU, if XLA fuses anything into it."""
    return _weighted(array, weights).sum(axis=0)


def by_row(values: jax.Array, array: jax.Array) -> jax.Array:
    """A value for each row, shaped to broadcast against `array`."""
    return values.reshape(-1, *[1] * (array.ndim - 1))


def _by_width(*factors: jax.Array) -> list[jax.Array]:
    return sorted(factors, key=lambda array: array.shape[-1])


def _flat(array: jax.Array, axes: int) -> jax.Array:
    """With its last `axes` axes as one."""
    return array.reshape(*array.shape[:-axes], -1)


def _sum_over(function: Callable[..., jax.Array], *arrays: jax.Array) -> jax.Array:
    """The sum over the arrays' first axis, in a loop: all pairs of steps at once are too many."""

    def add(total: jax.Array, step: list[jax.Array]) -> tuple[jax.Array, None]:
        return total + function(*step), None

    first = function(*(array[0] for array in arrays))
    return jax.lax.scan(add, first, [array[1:] for array in arrays])[0]


# Norms of the vectors along an array's last axis, and a basis for them.


def _sum_of_squares(vector: jax.Array) -> jax.Array:
    return _total(_square(vector))


def _square(array: jax.Array) -> jax.Array:
    # With the conjugate, so that a complex parameter has a real norm too.
    return (array * array.conj()).real


def _scaled_norm(vector: jax.Array) -> jax.Array:
    """The norm as the largest entry times the norm of what is left, which stays in range."""
    sizes = jnp.abs(vector)
    largest = sizes.max(axis=-1, initial=0, keepdims=True)
    return largest[..., 0] * jnp.sqrt(_sum_of_squares(_divided(sizes, largest)))


def _divided(vector: jax.Array, size: jax.Array) -> jax.Array:
    """`vector / size`, where a size of 0 counts as 1.

    XLA multiplies by the reciprocal, which a CPU flushes to 0 for the largest sizes. So both are
    first quartered, which rounds nothing.
    """
    quarter = jnp.where(size > 1, 0.25, 1).astype(size.dtype)
    return vector * quarter / jnp.where(size > 0, size * quarter, 1)


def _orthonormalized(vectors: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Q and R such that `vectors` is R^T Q, by modified Gram-Schmidt.

    Its R is as exact as that of any QR decomposition, even for vectors that are nearly parallel.
    `jnp.linalg.qr` will not do: on a CPU, batches of it that run side by side can deadlock.
    """

    def take_out(rest: jax.Array, step: jax.Array) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
        vector = jax.lax.dynamic_index_in_dim(rest, step, rest.ndim - 2)
        # A step that depends on the earlier ones may leave exactly 0, and then adds nothing.
        unit = _divided(vector, _scaled_norm(vector)[..., None])
        shares = jnp.sum(rest * unit.conj(), axis=-1, keepdims=True)
        return rest - shares * unit, (unit[..., 0, :], shares[..., 0])

    steps = jnp.arange(vectors.shape[-2])
    units, shares = jax.lax.scan(take_out, vectors, steps)[1]
    return jnp.moveaxis(units, 0, -2), jnp.moveaxis(shares, 0, -2)


def _total(values: jax.Array) -> jax.Array:
    """The sum over the last axis. As a product it is quicker, but a long one would round more."""
    if values.shape[-1] > 1024:
        return values.sum(axis=-1)
    return jnp.dot(values, jnp.ones(values.shape[-1], values.dtype), precision="highest")


# Random linear maps that keep inner products on average. Each acts on the last axis.


def _signs(key: jax.Array, rows: int, d: int, dtype: jnp.dtype) -> jax.Array:
    """A matrix of independent signs. One random word gives 32 of them."""
    words = jax.random.bits(key, (rows, -(-d // 32), 1), jnp.uint32)
    bits = (words >> jnp.arange(32, dtype=jnp.uint32).reshape(1, 1, 32)) & 1
    return 1 - 2 * bits.reshape(rows, -1)[:, :d].astype(dtype)


def _hashed(key: jax.Array, values: jax.Array, d: int) -> jax.Array:
    """A count sketch: each entry is added to one of `d` sums, with a random sign."""
    words = jax.random.bits(key, values.shape[-1:], jnp.uint32)
    # The lowest bit of an entry's word is its sign, and the others choose its sum.
    buckets = ((words >> 1) % d).astype(jnp.int32)
    flips = jnp.broadcast_to((words & 1) == 1, values.shape)
    sums = jnp.zeros((*values.shape[:-1], d), values.dtype)
    return sums.at[..., buckets].add(jnp.where(flips, -values, values))


def _projected(key: jax.Array, values: jax.Array, d: int) -> jax.Array:
    """`d` signed sums of all the entries. The product of two rows' sums estimates theirs."""
    width = values.shape[-1]
    if width > d and width * d > _MOST_SIGNS:
        key, other = jax.random.split(key)
        values, width = _hashed(other, values, d), d
    return values @ _signs(key, width, d, values.dtype)
