"""Runs the speed comparisons, and writes docs/benchmarks.md. Name suites to run only those."""

import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor

from benchmarks import report
from benchmarks.harness import run_suite
from benchmarks.pages import machine, publish

PAGE = "benchmarks.md"
WITH_PEERS = ("norms", "training", "real_models", "private_steps", "selection")
SUITES = (
    "scripts",
    *WITH_PEERS,
    "sines",
    "coordinates",
    "sums",
    "own_losses",
    "objectives",
    "recursion",
    "loaders",
    "limits",
    "sharing",
    "residence",
)


def main(suites: list[str]) -> None:
    if unknown := set(suites) - set(SUITES):
        raise SystemExit(f"There is no suite {unknown.pop()!r}. Choose from {', '.join(SUITES)}.")
    with_peers = []
    for suite in suites or SUITES:
        # A new process for each, so that none inherits another's threads and memory.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            results = process.submit(run_suite, suite).result()
        texts = [each if isinstance(each, str) else report.section(each) for each in results]
        publish(PAGE, suite, "\n\n".join(texts))
        if suite in WITH_PEERS:
            with_peers += [each for each in results if any(map(report.is_pytorch, each.others))]
    if set(WITH_PEERS) <= set(suites or SUITES):
        publish(PAGE, "machine", machine("torch"))
        publish(PAGE, "headline", report.headline(with_peers))
        report.plot(with_peers)


if __name__ == "__main__":
    main(sys.argv[1:])
