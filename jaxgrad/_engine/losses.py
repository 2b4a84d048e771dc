"""A loss as programs take it: a key for the compile cache, and the arrays that it closes over."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jaxgrad._base import checks
from jaxgrad._base.machine import require_room
from jaxgrad._base.settings import full_precision, settings, signature
from jaxgrad._base.types import Array, PyTree
from jaxgrad._data.fields import Field
from jaxgrad._data.rows import Rows
from jaxgrad._engine import keys
from jaxgrad._engine.jaxprs import may_overflow
from jaxgrad._engine.programs import FACTS, PROGRAMS, compile_now
from jaxgrad._losses.kinds import (
    KINDS,
    MULTICLASS,
    NAMED,
    Criterion,
    KnownLoss,
    LossFunction,
    LossWeights,
    Sum,
    class_count,
)

MIXES_ROWS = (
    "its operations show no mean or sum of separate rows, so a row has no part in it that could be "
    "weighted. Put the weights into the targets, and apply them in the function itself."
)


@dataclasses.dataclass(frozen=True)
class ExampleLoss:
    key: Hashable
    consts: Sequence[Array]
    """Programs take these as arguments, so that new values compile nothing."""
    bind: Callable[[Sequence[Array]], LossFunction]
    """From `consts` to a scalar function of one prediction and one target."""
    trace: core.ClosedJaxpr | None = None
    """Of a function of the user's."""
    bind_sum: Callable[[Sequence[Array]], Callable[[jax.Array, jax.Array], Sum]] | None = None
    """For losses in whose mean over a batch the rows need not count alike."""
    is_summed: bool = False
    """Whether a training step descends the sum over its rows, and not their mean."""
    of_batch: Callable[[Sequence[Array], PyTree, PyTree], jax.Array] | None = None
    """From `consts`, predictions and targets to the loss of a batch, if rows have no part each."""
    target: Field | None = None
    """For a loss in torch, the form in which it takes a target, which is the user's own."""
    parameters: tuple[str, ...] = ()
    """Those of a loss module that require a gradient. Programs take them as constants."""

    @property
    def full_key(self) -> Hashable:
        """`key`, with the values of the arrays too."""
        return self.key, keys.digest(*self.consts)

    @property
    def mixes_rows(self) -> bool:
        """Whether a batch must hold exactly its own rows, since none can be given a weight of 0."""
        return self.of_batch is not None

    def sums(self, consts: Sequence[Array], predictions: jax.Array, targets: jax.Array) -> Sum:
        """Each row's part in the loss of a batch."""
        if self.bind_sum is not None:
            return jax.vmap(self.bind_sum(consts))(predictions, targets)
        each = jax.vmap(self.bind(consts))(predictions, targets)
        return Sum(each, jnp.ones_like(each))

    def weighted(
        self, consts: Sequence[Array], predictions: jax.Array, targets: jax.Array, weights: Array
    ) -> jax.Array:
        """The loss of a batch, times the sum of its rows' `weights`."""
        if self.of_batch is not None:
            return self.of_batch(consts, predictions, targets) * jnp.sum(weights)
        parts = self.sums(consts, predictions, targets)
        total = jnp.sum(weights * parts.total)
        if self.bind_sum is None:  # Every row counts for 1, so the division would cancel.
            return total
        whole = parts._replace(total=total, counted=jnp.sum(weights * parts.counted))
        return whole.mean * jnp.sum(weights)

    def on_all(self, predictions: np.ndarray, targets: np.ndarray) -> float:
        """For a metric that mixes rows, its value with all of them as one batch."""
        assert self.of_batch is not None
        args = list(self.consts), predictions, targets
        build = functools.partial(compile_now, self.of_batch, *args)
        program = PROGRAMS.get(("all rows", self.key, signature(args), settings()), build)
        what = f"The values of a metric on {len(targets):,} rows at once"
        require_room(program.working_bytes(), what, "Validate on fewer rows.")
        return float(program(*args))


def named_loss(name: str) -> ExampleLoss:
    sums = KINDS[name].sum_by_name
    bind_sum = None if sums is None else lambda _: sums
    return ExampleLoss(name, [], lambda _: NAMED[name], bind_sum=bind_sum)


def model_loss(*, is_of_batch: bool) -> ExampleLoss:
    """For a prediction that is the loss itself: each row's own, or the batch's in every row."""
    of_batch = (lambda _, losses, y: jnp.mean(losses)) if is_of_batch else None
    bind = lambda _: lambda loss, y: jnp.mean(loss)
    return ExampleLoss(("model", is_of_batch), [], bind, of_batch=of_batch)


def example_loss(loss: KnownLoss, output: Field, target: Field, *, gradient: bool) -> ExampleLoss:
    """Traces a function on every call, since only that shows what it computes now."""
    if isinstance(loss, str):
        return named_loss(loss)
    if isinstance(loss, Criterion):
        return criterion_loss(loss, output)

    assert callable(loss)  # An `Objective` is the network's to call.
    failures: list[Exception] = []

    def mean(prediction: jax.Array, y: jax.Array) -> jax.Array:
        try:
            value = loss(prediction, y)
        except Exception as error:  # JAX takes long over a traceback, and torch's losses all fail.
            failures.append(error)
            value = jnp.zeros(())
        return jnp.mean(jnp.asarray(value, jnp.promote_types(output.dtype, jnp.float32)))

    shapes = [jax.ShapeDtypeStruct(field.shape, field.dtype) for field in (output, target)]
    try:
        with full_precision():
            closed = jax.make_jaxpr(jax.value_and_grad(mean) if gradient else mean)(*shapes)
        if failures:
            raise failures.pop()
    except (TypeError, ValueError, IndexError, AssertionError, AttributeError) as error:
        raise ValueError(
            f"loss(prediction, target) failed on one example, with a prediction of shape "
            f"{output.shape} and a target of shape {target.shape}, in {target.dtype}: {error}. It "
            "must be written in JAX, or wholly in torch."
        ) from error

    def bind(consts: Sequence[Array]) -> LossFunction:
        def run(prediction: jax.Array, y: jax.Array) -> list[jax.Array]:
            return jax.core.eval_jaxpr(closed.jaxpr, consts, prediction.astype(output.dtype), y)

        return _with_traced_gradient(run)

    return ExampleLoss(keys.of_jaxpr(closed), list(closed.consts), bind, closed)


def arrays_in(trace: core.ClosedJaxpr | core.Jaxpr) -> Iterator[object]:
    """The arrays that a traced function has read, also inside the functions that it calls."""
    yield from getattr(trace, "consts", ())
    for eqn in trace.eqns:
        yield from (each.val for each in eqn.invars if isinstance(each, core.Literal))
        for inner in jax.tree.leaves(list(eqn.params.values())):
            if isinstance(inner, core.ClosedJaxpr | core.Jaxpr):
                yield from arrays_in(inner)


def criterion_loss(criterion: Criterion, output: Field) -> ExampleLoss:
    rule, real = criterion.rule, jnp.promote_types(output.dtype, jnp.float32)
    shape = (class_count(criterion, output),) if rule.kind in MULTICLASS else output.shape

    def filled(name: str, weights: Array | None) -> np.ndarray:
        if weights is None:  # Ones, so that a loss has one program with weights and without.
            return np.ones(shape, real)
        if rule.kind in MULTICLASS and weights.shape != shape:
            raise ValueError(
                f"{criterion!r} has a weight of shape {weights.shape}, but there are {shape[0]} "
                "classes."
            )
        try:  # PyTorch broadcasts weights against a batch, so they may have its axis too.
            return np.broadcast_to(weights, (1, *shape))[0].astype(real)
        except ValueError:
            raise ValueError(
                f"{criterion!r} has a {name} of shape {weights.shape}, which does not broadcast to "
                f"one prediction, of shape {shape}. To weigh rows, give fit a sample_weight."
            ) from None

    def bind_sum(consts: Sequence[Array]) -> Callable[[jax.Array, jax.Array], Sum]:
        return functools.partial(rule, LossWeights(*consts))

    def bind(consts: Sequence[Array]) -> LossFunction:
        return lambda prediction, y: bind_sum(consts)(prediction, y).mean

    consts = filled("weight", criterion.weight), filled("pos_weight", criterion.pos_weight)
    return ExampleLoss(rule, consts, bind, bind_sum=bind_sum, is_summed=rule.reduction == "sum")


def warn_if_loss_overflows(loss: ExampleLoss, rows: Rows) -> None:
    """A loss function gets integer targets as int32, since they may be labels."""
    # The bound for any int32 comes first, since it spares most losses a pass over the targets.
    if loss.trace is None or not rows.y_is_integer or not may_overflow(loss.trace, [None, 2**31]):
        return
    slabs = rows.channels(targets=True)
    largest = max((np.abs(slab.astype(np.float64)).max() for slab in slabs), default=0)
    if may_overflow(loss.trace, [None, largest]):
        checks.warn(
            f"The loss multiplies or sums integer targets of up to {largest:,.0f}, which "
            "overflows their int32. Pass the targets as floats."
        )


def warn_if_meant_for_raw_units(loss: ExampleLoss, output: Field, target: Field) -> None:
    """For a loss of the user's that will get both its arguments in their windows' units."""
    key = "in a window's units", loss.full_key, output, target
    if sign := FACTS.get(key, lambda: _sign_of_raw_units(loss, output, target)):
        checks.warn(
            "With per_window=True, the loss gets predictions and targets as deviations from their "
            f"window's mean, which may be 0 or negative. But this loss {sign}, so it seems meant "
            'for raw values. For a loss of log means, such as of counts, pass outputs="log" to '
            "standardized, and for any other outputs=False."
        )


def _sign_of_raw_units(loss: ExampleLoss, output: Field, target: Field) -> str:
    """Tries it on targets above 0, below 0 and at 0. The text is empty if nothing is amiss."""
    rng, rows = np.random.default_rng(0), 4
    high = rng.integers(3, 6, (rows, *target.shape)).astype(float)
    some_zero = high * (np.arange(high.size).reshape(high.shape) % 4 == 3)
    cases = [(high, 0), (high, 0.01), (some_zero, 0), (some_zero, 0.01)]
    cases += [(-high, error) for error in (0, -1, 1)]
    # An output with more numbers than its target may hold a variance, which must be positive.
    is_alike = checks.squeezed(output.shape) == checks.squeezed(target.shape)
    noise = rng.uniform(1, 2, (rows, *output.shape))
    outputs = [y.reshape(noise.shape) + error * noise if is_alike else noise for y, error in cases]

    of_batch = lambda outputs, y: loss.weighted(loss.consts, outputs, y, np.full(rows, 1 / rows))
    targets = np.array([y for y, _ in cases], target.dtype)
    values = np.asarray(jax.vmap(of_batch)(np.array(outputs, output.dtype), targets), float)
    if not np.isfinite(values[:2]).all():  # Then made-up values tell nothing about it.
        return ""
    if not np.isfinite(values).all():
        return "is not finite there"
    if not is_alike:
        return ""
    rises = values[5:] - values[4]
    if rises.min() < 0 or rises.max() == 0:
        return "is not least where the prediction equals a negative target"
    if values[3] - values[2] > 30 * max(values[1] - values[0], 1e-4):
        return "divides by the size of the target"
    return ""


def _with_traced_gradient(run: Callable[[jax.Array, jax.Array], list[jax.Array]]) -> LossFunction:
    """Differentiates by the traced gradient, so that the key covers custom rules too."""

    def loss(prediction: jax.Array, y: jax.Array) -> jax.Array:
        value, *gradient = run(jax.lax.stop_gradient(prediction), y)
        return _carry(value, gradient[0], prediction) if gradient else value

    return loss


@jax.custom_jvp
def _carry(value: jax.Array, gradient: jax.Array, prediction: jax.Array) -> jax.Array:
    """`value`, whose derivative by `prediction` is `gradient`."""
    return value


@_carry.defjvp
def _carry_jvp(
    primals: tuple[jax.Array, ...], tangents: tuple[jax.Array, ...]
) -> tuple[jax.Array, jax.Array]:
    value, gradient, _ = primals
    return value, jnp.sum(gradient * tangents[2]).astype(value.dtype)
