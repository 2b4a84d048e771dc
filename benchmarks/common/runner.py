"""Runs a suite in fresh processes, and publishes what they found."""

import multiprocessing
import os
import pkgutil
from concurrent.futures import ProcessPoolExecutor

from benchmarks.common import pages, report
from benchmarks.common.results import Comparison, Result, Table, merged
from benchmarks.suites import Suite

_KEEP_HEAP = f"glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold={2**40}"


def measure(suite: Suite, data: str, earlier: list[Result]) -> tuple[list[Result], str]:
    """The results, and the machine in words. `earlier` is the first process's, if there was one."""
    from benchmarks.common import harness  # It imports JAX, which the parent does without.

    for each in earlier:
        if isinstance(each, Comparison):
            harness.TUNED[each.title] = [each.ours, *each.others]
    function = pkgutil.resolve_name(f"benchmarks.{suite.function}")
    results = function(data) if suite.reads_data else function()
    return results if isinstance(results, list) else [results], pages.machine()


def run(suite: Suite, data: str) -> None:
    # Page faults slow a warm call by a random amount. A single run is timed as users would meet it.
    os.environ["GLIBC_TUNABLES"] = _KEEP_HEAP if suite.processes > 1 else ""
    runs: list[list[Result]] = []
    for _ in range(suite.processes):
        earlier = runs[0] if runs else []
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            results, machine = process.submit(measure, suite, data, earlier).result()
        runs.append(results)
    results = merged(runs)
    pages.publish(suite.name, "\n\n".join([*map(report.markdown, results), machine]))
    for each in results:
        if isinstance(each, Table) and each.plot:
            each.plot(each)
        if isinstance(each, Comparison) and (line := report.summary_line(each)):
            pages.publish_summary(line)
