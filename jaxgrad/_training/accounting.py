"""What DP-SGD's steps cost in privacy, by `dp-accounting`'s distributions of the privacy loss."""

import dataclasses
import functools
import importlib
import math
from types import ModuleType

import numpy as np

_LEAST_NOISE, _MOST_NOISE = 0.05, 1e6
"""Below the first, one step's epsilon is in the hundreds, and the accountant's sums overflow."""
_DIGITS = 4
"""Of a noise that is found for an epsilon. Another machine or release then finds the same one."""


@dataclasses.dataclass(frozen=True, repr=False)
class Guarantee:
    """`history.privacy`. The steps taken so far are (`epsilon`, `delta`)-differentially private."""

    clip: float
    noise: float
    """The noise's standard deviation, over `clip`."""
    delta: float
    rate: float
    """The chance of each row to be in each batch."""
    steps: int

    @property
    def epsilon(self) -> float:
        """An upper bound, for adding or removing one row. It is worked out when it is read."""
        return _epsilon(self.noise, self.rate, self.steps, self.delta)

    def __repr__(self) -> str:
        shown = ", ".join(f"{name}={value:g}" for name, value in vars(self).items())
        return f"Guarantee(epsilon={self.epsilon:.4g}, {shown})"


def accounting() -> ModuleType:
    try:
        return importlib.import_module("dp_accounting")
    except ImportError as error:  # By its own name, pip would take a release that breaks torch.
        raise ImportError(
            'privacy= needs dp-accounting. Install it with `pip install "dp-accounting<0.7"`, or '
            "as jaxgrad's extra `privacy`."
        ) from error


@functools.lru_cache(1024)
def _epsilon(noise: float, rate: float, steps: int, delta: float) -> float:
    if steps == 0:
        return 0.0
    if noise < _LEAST_NOISE:
        return math.inf
    # Any grid gives an upper bound, and its size decides the time. One that is a tenth of a
    # step's deviation adds about 0.1% to epsilon.
    deviation = rate * math.sqrt(math.expm1(noise**-2))
    largest = math.log1p(rate * math.expm1(10 / noise + 0.5 / noise**2))
    grid = np.clip(deviation / 10, largest / 50_000, largest / 500)
    dp = accounting()
    accountant = dp.pld.PLDAccountant(value_discretization_interval=float(grid))
    accountant.compose(dp.PoissonSampledDpEvent(rate, dp.GaussianDpEvent(noise)), steps)
    return float(accountant.get_epsilon(delta))


def noise_for(epsilon: float, delta: float, rate: float, steps: int) -> float:
    """About the least noise with which `steps` cost no more than `epsilon`."""
    from scipy.optimize import brentq

    def excess(log_noise: float) -> float:
        """In logarithms it is nearly a line, whose root takes few trials."""
        spent = _epsilon(math.exp(log_noise), rate, steps, delta)
        return math.log(np.clip(spent / epsilon, 1e-9, 1e9))

    # The first guess takes the steps together for one Gaussian mechanism.
    distance = epsilon / math.sqrt(2 * math.log(1 / delta) + epsilon)
    guess = math.log1p(distance**2 / (rate**2 * steps)) ** -0.5
    low = high = math.log(np.clip(guess, _LEAST_NOISE, _MOST_NOISE))
    while excess(high) > 0:
        if high > math.log(_MOST_NOISE):
            raise ValueError(
                f"No noise can be shown to give epsilon={epsilon:g} at delta={delta:g} over "
                f"{steps:,} steps. Allow a larger epsilon or delta."
            )
        low, high = high, high + 0.4
    while excess(low) <= 0:
        low, high = low - 0.4, low
    root = math.exp(brentq(excess, low, high, xtol=1e-4))

    places = _DIGITS - 1 - math.floor(math.log10(root))
    count = math.ceil(root * 10**places)
    while _epsilon(count / 10**places, rate, steps, delta) > epsilon:
        count += 1
    return count / 10**places
