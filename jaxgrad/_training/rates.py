"""Each step's learning rate. They are data, so a new rate or schedule compiles nothing."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.extend import core

from jaxgrad._engine.jaxprs import fresh_trace, may_overflow

_BLOCK = 512
"""A schedule is evaluated in fixed blocks of steps, so that a rate depends on its step alone."""


class Rates:
    """The rates of a run of `total` steps, each beside the `weight_decay` if there is one."""

    def __init__(
        self,
        rate: float | optax.Schedule,
        decay: str | None,
        total: int,
        first: int = 0,
        weight_decay: float | None = None,
    ) -> None:
        self.shape: tuple[int, ...] = () if weight_decay is None else (2,)
        """Of one step's."""
        self._weight_decay = weight_decay
        self._schedule = _Schedule(rate, total) if callable(rate) else None
        self._rate, self._decay, self.total = rate, decay, total
        self.take(first, 1)  # A bad schedule fails before any work.

    def take(self, first: int, count: int) -> np.ndarray:
        if self._schedule is None:
            rates = np.full(count, self._rate)
        else:
            blocks = range(first // _BLOCK, (first + count - 1) // _BLOCK + 1)
            rates = np.concatenate([self._schedule.block(each) for each in blocks])
            rates = rates[first % _BLOCK :][:count]
        if self._decay == "cosine":
            steps = np.arange(first, first + count)
            rates = rates * 0.5 * (1 + np.cos(np.pi * steps / self.total))
        if self._weight_decay is None:
            return rates
        return np.stack([rates, np.full(count, self._weight_decay)], axis=1)

    def are_outdated(self) -> bool:
        """Whether the schedule would now give other rates than it last did."""
        if self._schedule is None:
            return False
        number, rates = self._schedule.latest
        return not np.array_equal(
            _Schedule(self._schedule.function, self.total).block(number), rates
        )


class _Schedule:
    """A function of the step, with the values that it has in exact arithmetic.

    Calling it for each step can take longer than the step. So it is mapped over a block as an
    int32 array, and a few calls with Python ints then show whether that has overflowed or lost
    precision. A schedule may be written for only one of the two kinds of step.
    """

    def __init__(self, function: optax.Schedule, total: int) -> None:
        self.function, self._total = function, total
        self.latest: tuple[int, np.ndarray] = -1, np.empty(0)
        self._trace: core.ClosedJaxpr | None
        try:
            self._trace, _ = fresh_trace(function, np.int32(0))
        except (TypeError, IndexError, OverflowError):  # It is plain Python, with an `if`, say.
            self._trace = None

    def block(self, number: int) -> np.ndarray:
        latest, rates = self.latest
        if latest == number:
            return rates
        steps = np.arange(number * _BLOCK, min((number + 1) * _BLOCK, self._total))
        if self._trace is None:
            rates = np.array([self.function(int(step)) for step in steps], np.float64)
        else:
            rates = self._mapped(self._trace, steps)
        if rates.shape != steps.shape or not _is_valid(rates).all():
            raise ValueError(
                "The learning_rate schedule must give one finite number, not negative, for each "
                f"step, but from step {steps[0]} it gives {rates}."
            )
        self.latest = number, rates
        return rates

    def _mapped(self, trace: core.ClosedJaxpr, steps: np.ndarray) -> np.ndarray:
        # A short last block is padded, so that it compiles nothing new.
        padded = jnp.asarray(np.resize(steps, _BLOCK).astype(np.int32))
        rates = np.asarray(jax.vmap(self.function)(padded), np.float64)[: len(steps)]
        if rates.shape != steps.shape:
            return rates  # For `block` to refuse.
        if may_overflow(trace, [steps[-1]]):
            with jax.enable_x64(True):  # For a schedule that passes the step on to `jnp`.
                exact = self._in_python(steps)
        elif _is_valid(rates).all() and self._agrees(rates, steps):
            return rates
        else:
            exact = self._in_python(steps)
        return np.where(np.isnan(exact), rates, exact)

    def _agrees(self, rates: np.ndarray, steps: np.ndarray) -> bool:
        sample = [0, len(steps) // 3, len(steps) - 1]
        exact = self._in_python(steps[sample])
        # Where a schedule cancels to near zero, float32 is only as good as that of its peak.
        return not np.any(np.abs(rates[sample] - exact) > 1e-5 * exact + 1e-6 * self._peak)

    @functools.cached_property
    def _peak(self) -> float:
        return np.fmax.reduce(self._in_python(np.linspace(0, self._total - 1, 5)), initial=0)

    def _in_python(self, steps: np.ndarray) -> np.ndarray:
        """NaN where the schedule needs an array, or divides by step 0 on a path not taken."""
        rates = np.full(len(steps), np.nan)
        for i, step in enumerate(steps):
            with contextlib.suppress(ArithmeticError, AttributeError, TypeError, ValueError):
                rates[i] = self.function(int(step))
        return np.where(_is_valid(rates), rates, np.nan)


def _is_valid(rates: np.ndarray) -> np.ndarray:
    return np.isfinite(rates) & (rates >= 0)
