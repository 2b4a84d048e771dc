"""Runs the speed comparisons, and writes docs/benchmarks.md. Name suites to run only those."""

import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor

from benchmarks import report
from benchmarks.harness import run_suite

SUITES = ("norms", "training", "real_models", "selection", "recursion", "limits", "residence")


def main(suites: list[str]) -> None:
    if unknown := set(suites) - set(SUITES):
        raise SystemExit(f"There is no suite {unknown.pop()!r}. Choose from {', '.join(SUITES)}.")
    results = {}
    for suite in suites or SUITES:
        # A new process for each, so that no first call finds a warm cache.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            results[suite] = process.submit(run_suite, suite).result()
        report.write(suite, results[suite])
    if not suites:
        report.write_summary(
            [each for suite in SUITES if suite != "residence" for each in results[suite]]
        )


if __name__ == "__main__":
    main(sys.argv[1:])
