"""Times contenders side by side, once they agree."""

import ctypes
import dataclasses
import gc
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
from benchmarks.common.results import Comparison, Timing

Call = Callable[[], Any]

os.environ["JAXGRAD_CACHE_DIR"] = ""  # A first call here compiles. Whole scripts use the cache.

TUNED: dict[str, list[Timing]] = {}
"""By title, what a suite's first process found. The later ones keep its settings."""


@dataclasses.dataclass(frozen=True)
class Contender:
    name: str
    settings: dict[str, Call]
    """Ways to run it, such as chunk sizes and thread counts. The fastest one is timed."""
    units: int
    """The rows or steps in one call. A slow contender takes only the first ones."""
    check: Call | None = None
    """Gives the numbers to compare, where the timed call's own cannot be."""


def compare(
    title: str,
    unit: str,
    contenders: list[Contender],
    *,
    rounds: int = 3,
    agree: Callable[[Any, Any], bool] | None = None,
) -> Comparison:
    """The first contender is the reference. Rounds alternate, so that noise hits all alike."""
    print(title, file=sys.stderr, flush=True)
    forget_programs()
    if title in TUNED:
        pairs = zip(contenders, TUNED[title], strict=True)
        timings = [
            dataclasses.replace(tuned, first=timed(each.settings[tuned.setting])[0], seconds=[])
            for each, tuned in pairs
        ]
    else:
        timings = _checked_and_tuned(contenders, agree or close)
    for _ in range(rounds):
        for each, timing in zip(contenders, timings, strict=True):
            timing.seconds.append(timed(each.settings[timing.setting])[0])

    comparison = Comparison(title, unit, timings[0], timings[1:])
    for each in timings:
        figures = f"{1e6 * each.per_unit:10.2f} us per {unit} {comparison.ratio(each):8.2f}x"
        print(f"  {each.name:48}{figures}  {each.setting}", file=sys.stderr, flush=True)
    return comparison


def _checked_and_tuned(
    contenders: list[Contender], agree: Callable[[Any, Any], bool]
) -> list[Timing]:
    timings, reference = [], None
    for each in contenders:
        first = {}
        for setting, call in each.settings.items():
            first[setting], result = timed(call)
        best = _fastest(each.settings)
        numbers = each.check() if each.check else result
        reference = numbers if reference is None else reference
        if not agree(numbers, reference):
            raise AssertionError(f"{each.name} disagrees with {contenders[0].name}.")
        memory = peak_memory(each.settings[best])[0]
        timings.append(Timing(each.name, best, each.units, first[best], memory, []))
    return timings


def alternating(*calls: Call, rounds: int = 5) -> list[float]:
    """Median seconds of each, after a first round that is dropped."""
    times = [[timed(call)[0] for call in calls] for _ in range(rounds + 1)][1:]
    return [statistics.median(each) for each in zip(*times, strict=True)]


def forget_programs() -> None:
    """So that the next call compiles, even if an earlier comparison used the same program."""
    jg.clear_cache()
    jax.clear_caches()


def _fastest(settings: dict[str, Call]) -> str:
    """The settings take turns, or a noisy second would choose the peer's setting."""
    if len(settings) == 1:
        return next(iter(settings))
    seconds: dict[str, list[float]] = {name: [] for name in settings}
    for _ in range(9):
        for name, call in settings.items():
            seconds[name].append(timed(call)[0])
        if sum(map(sum, seconds.values())) > 1.5 * len(settings):
            break
    return min(settings, key=lambda name: min(seconds[name]))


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
