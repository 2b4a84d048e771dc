"""Each step's learning rate. They are data, so a new rate or schedule compiles nothing."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax

_BLOCK = 512
"""A schedule is evaluated in fixed blocks of steps, so that a rate depends on its step alone."""


class Rates:
    def __init__(self, rate: float | optax.Schedule, decay: str | None, total: int) -> None:
        self._schedule = _Schedule(rate, total) if callable(rate) else None
        self._rate, self._decay, self.total = rate, decay, total
        self.take(0, 1)  # A bad schedule fails before any work.

    def take(self, first: int, count: int) -> np.ndarray:
        if self._schedule is None:
            rates = np.full(count, self._rate)
        else:
            blocks = range(first // _BLOCK, (first + count - 1) // _BLOCK + 1)
            rates = np.concatenate([self._schedule.block(each) for each in blocks])
            rates = rates[first % _BLOCK :][:count]
        if self._decay == "cosine":
            steps = np.arange(first, first + count)
            return rates * 0.5 * (1 + np.cos(np.pi * steps / self.total))
        return rates


class _Schedule:
    """A function of the step, with the values that it gives for a Python int.

    Calling it for each step can take longer than the step. So it is mapped over a block as an
    int32 array, and a few calls then show whether that has overflowed or lost precision.
    """

    def __init__(self, function: optax.Schedule, total: int) -> None:
        self._function, self._total = function, total
        self._latest: tuple[int, np.ndarray] = -1, np.empty(0)

    def block(self, number: int) -> np.ndarray:
        latest, rates = self._latest
        if latest == number:
            return rates
        steps = np.arange(number * _BLOCK, min((number + 1) * _BLOCK, self._total))
        mapped = self._mapped(steps)
        rates = mapped if mapped is not None and self._agrees(mapped, steps) else self._exact(steps)
        if rates.shape != steps.shape or not np.all(np.isfinite(rates) & (rates >= 0)):
            raise ValueError(
                "The learning_rate schedule must give one finite number, not negative, for each "
                f"step, but from step {steps[0]} it gives {rates}."
            )
        self._latest = number, rates
        return rates

    def _mapped(self, steps: np.ndarray) -> np.ndarray | None:
        try:
            padded = jnp.asarray(np.resize(steps, _BLOCK).astype(np.int32))
            return np.asarray(jax.vmap(self._function)(padded), np.float64)[: len(steps)]
        except (TypeError, IndexError, OverflowError):  # It is plain Python, with an `if`, say.
            return None

    def _agrees(self, mapped: np.ndarray, steps: np.ndarray) -> bool:
        sample = [0, len(steps) // 3, len(steps) - 1]
        exact = self._exact(steps[sample])
        if mapped.shape != steps.shape or not np.all(np.isfinite(mapped) & (mapped >= 0)):
            return False
        # Where a schedule cancels to near zero, float32 is only as good as that of its peak.
        return np.allclose(mapped[sample], exact, rtol=1e-5, atol=1e-6 * self._peak)

    @functools.cached_property
    def _peak(self) -> float:
        return float(self._exact(np.linspace(0, self._total - 1, 5).astype(int)).max())

    def _exact(self, steps: np.ndarray) -> np.ndarray:
        with jax.enable_x64(True):  # For a schedule that passes the step on to `jnp`.
            return np.array([self._function(int(step)) for step in steps], np.float64)
