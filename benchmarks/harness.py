"""Times contenders side by side, once they agree."""

import ctypes
import dataclasses
import gc
import importlib
import os
import re
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jaxgrad as jg

Call = Callable[[], Any]

os.environ["JAXGRAD_CACHE_DIR"] = ""  # A first call here compiles. `scripts.py` measures the cache.


@dataclasses.dataclass(frozen=True)
class Contender:
    name: str
    settings: dict[str, Call]
    """Ways to run it, such as chunk sizes and thread counts. The fastest one is timed."""
    units: int
    """The rows or steps in one call. A slow contender takes only the first ones."""
    check: Call | None = None
    """Gives the numbers to compare, where the timed call's own cannot be."""


@dataclasses.dataclass(frozen=True)
class Timing:
    """A contender at its best setting."""

    name: str
    setting: str
    units: int
    first: float
    """The seconds of its first call."""
    memory: int | None
    seconds: list[float]
    """Those of each warm round."""

    @property
    def warm(self) -> float:
        return statistics.median(self.seconds)

    @property
    def per_unit(self) -> float:
        return self.warm / self.units


@dataclasses.dataclass(frozen=True)
class Comparison:
    title: str
    unit: str
    ours: Timing
    others: list[Timing]
    """The fastest comes first."""

    def ratios(self, other: Timing) -> list[float]:
        """How many times as long as ours the other took per unit, in each round."""
        pairs = zip(other.seconds, self.ours.seconds, strict=True)
        return [theirs / other.units * self.ours.units / ours for theirs, ours in pairs]

    def ratio(self, other: Timing) -> float:
        return statistics.median(self.ratios(other))

    def break_even(self, other: Timing) -> float | None:
        """The units after which our first call has paid for itself. The other's counts as free."""
        saved = self.ours.per_unit * (self.ratio(other) - 1)
        return max(self.ours.first - self.ours.warm, 0) / saved if saved > 0 else None


def run_suite(name: str) -> list[Comparison | str]:
    """A string is a table or a paragraph that is ready to publish."""
    return importlib.import_module(f"benchmarks.{name}").run()


def compare(
    title: str,
    unit: str,
    contenders: list[Contender],
    *,
    rounds: int = 5,
    agree: Callable[[Any, Any], bool] | None = None,
) -> Comparison:
    """The first contender is the reference. Rounds alternate, so that noise hits all alike."""
    print(title, file=sys.stderr, flush=True)
    forget_programs()
    timings, calls, reference = [], [], None
    for each in contenders:
        first, fastest = {}, {}
        for setting, call in each.settings.items():
            first[setting], result = timed(call)
            fastest[setting] = _best_time(call) if len(each.settings) > 1 else 0
        best = min(fastest, key=fastest.__getitem__)
        numbers = each.check() if each.check else result
        reference = numbers if reference is None else reference
        if not (agree or close)(numbers, reference):
            raise AssertionError(f"{each.name} disagrees with {contenders[0].name} on {title}.")
        calls.append(each.settings[best])
        memory = peak_memory(calls[-1])[0]
        timings.append(Timing(each.name, best, each.units, first[best], memory, []))
    for _ in range(rounds):
        for timing, call in zip(timings, calls, strict=True):
            timing.seconds.append(timed(call)[0])

    ours, *others = timings
    comparison = Comparison(title, unit, ours, others)
    others.sort(key=comparison.ratio)
    for each in (ours, *others):
        figures = f"{1e6 * each.per_unit:10.2f} us per {unit} {comparison.ratio(each):8.2f}x"
        print(f"  {each.name:42}{figures}  {each.setting}", file=sys.stderr, flush=True)
    return comparison


def alternating(*calls: Call, rounds: int = 7) -> list[float]:
    """Median seconds of each, after a first round that is dropped."""
    times = [[timed(call)[0] for call in calls] for _ in range(rounds + 1)][1:]
    return [statistics.median(each) for each in zip(*times, strict=True)]


def forget_programs() -> None:
    """So that the next call compiles, even if an earlier comparison used the same program."""
    jg.clear_cache()
    jax.clear_caches()


def _best_time(call: Call) -> float:
    """A short call is tried several times, or noise would choose the peer's setting."""
    seconds = [timed(call)[0]]
    while len(seconds) < 9 and sum(seconds) < 0.3:
        seconds.append(timed(call)[0])
    return min(seconds)


def close(numbers: Any, reference: Any) -> bool:
    """A small residual is a difference of large numbers, so it is judged beside a typical one.

    A row on the kink of a ReLU may round to either side, so one in a thousand may differ.
    """
    count = min(len(numbers), len(reference))
    tolerances = {"rtol": 1e-4, "atol": 1e-4 * np.median(reference)}
    return np.isclose(numbers[:count], reference[:count], **tolerances).mean() >= 0.999


def timed(call: Call) -> tuple[float, Any]:
    time.sleep(0.02)  # Lets the last contender's threads stop spinning.
    started = time.perf_counter()
    result = call()
    return time.perf_counter() - started, result


def peak_memory(call: Call) -> tuple[int | None, Any]:
    """The bytes by which `call` raises resident host memory at its peak. Linux only."""
    try:
        gc.collect()
        ctypes.CDLL("libc.so.6").malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
    except OSError:
        return None, call()
    before = _status("VmRSS")
    result = call()
    return max(_status("VmHWM") - before, 0), result


def _status(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0])
