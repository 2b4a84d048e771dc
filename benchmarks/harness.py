"""Times contenders side by side, once they agree."""

import ctypes
import dataclasses
import gc
import importlib
import re
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

Call = Callable[[], Any]


@dataclasses.dataclass(frozen=True)
class Contender:
    name: str
    settings: dict[str, Call]
    """Ways to run it, such as chunk sizes and thread counts. The fastest one is timed."""
    units: int
    """The rows or steps in one call. A slow contender takes only the first ones."""
    target: float | None = None
    """How many times as fast as this one jaxgrad aims to be."""
    check: Call | None = None
    """Gives the numbers to compare, where the timed call's own cannot be."""


def run_suite(name: str) -> list[dict[str, Any]]:
    return importlib.import_module(f"benchmarks.{name}").run()


def compare(
    title: str,
    unit: str,
    contenders: list[Contender],
    *,
    rounds: int = 5,
    agree: Callable[[Any, Any], bool] | None = None,
) -> dict[str, Any]:
    """The first contender is the reference. Rounds alternate, so that noise hits all alike."""
    print(title, file=sys.stderr, flush=True)
    rows, calls, reference = [], [], None
    for each in contenders:
        first, fastest = {}, {}
        for setting, call in each.settings.items():
            first[setting], result = timed(call)
            fastest[setting] = timed(call)[0] if len(each.settings) > 1 else 0
        best = min(fastest, key=fastest.__getitem__)
        numbers = each.check() if each.check else result
        reference = numbers if reference is None else reference
        if not (agree or close)(numbers, reference):
            raise AssertionError(f"{each.name} disagrees with {contenders[0].name} on {title}.")
        calls.append(each.settings[best])
        rows.append(
            {"name": each.name, "setting": best, "units": each.units, "target": each.target}
            | {"first": first[best], "memory": peak_memory(calls[-1])[0], "seconds": []}
        )
    for _ in range(rounds):
        for row, call in zip(rows, calls, strict=True):
            row["seconds"].append(timed(call)[0])
    for row in rows:
        row["each"] = statistics.median(row["seconds"]) / row["units"]
        row["ratio"] = row["each"] / rows[0]["each"]
        figures = f"{1e6 * row['each']:10.2f} us a {unit} {row['ratio']:8.2f}x"
        print(f"  {row['name']:42}{figures}  {row['setting']}", file=sys.stderr, flush=True)
    return {"title": title, "unit": unit, "rows": rows}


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
