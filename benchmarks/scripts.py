"""Whole scripts from the start of Python: a first run, a later run, and PyTorch's own loop."""

import compileall
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.pages import table
from benchmarks.report import duration, ratio

ROOT = Path(__file__).parents[1]
ROUNDS = 5
TITLES = {
    "mlp": "norms of a 5 x 64 module, 10,000 rows",
    "epoch": "one epoch of it, 262,144 rows",
    "recursion": "seven of it on shrinking regions, with one-cycle schedules",
    "cnn": "norms of the MNIST CNN, 2,000 rows",
    "resnet18": "norms of resnet18 on 32 x 32, 300 rows",
}


def timed(*command: object, cache: str = "") -> tuple[float, np.ndarray]:
    """The seconds from the start of Python to its end, and the numbers that it prints."""
    started = time.perf_counter()
    done = subprocess.run(
        [sys.executable, *map(str, command)],
        cwd=ROOT,
        env=os.environ | {"JAXGRAD_CACHE_DIR": cache},
        capture_output=True,
        text=True,
        check=True,
    )
    return time.perf_counter() - started, np.array(done.stdout.split(), float)


def row(case: str) -> list[str]:
    script, cores = ("-m", "benchmarks.script", case), os.cpu_count() or 1
    threads = min({1, cores}, key=lambda count: timed(*script, "pytorch", count)[0])
    rounds = []
    for _ in range(ROUNDS):  # They alternate, so that noise hits all alike.
        with tempfile.TemporaryDirectory() as cache:
            theirs, expected = timed(*script, "pytorch", threads)
            first, found = timed(*script, "jaxgrad", cores, cache=cache)
            later, again = timed(*script, "jaxgrad", cores, cache=cache)
        # The two libraries shuffle differently, so an epoch's losses are only alike.
        np.testing.assert_allclose(found, expected, rtol=0.25 if case == "epoch" else 1e-3)
        np.testing.assert_array_equal(again, found)
        rounds.append((theirs, first, later))
    theirs, *ours = np.array(rounds).T
    cells = [TITLES[case], duration(statistics.median(theirs))]
    for seconds in ours:
        ratios = theirs / seconds
        spread = f"({ratio(ratios.min()).removesuffix('x')} to {ratio(ratios.max())[:-1]})"
        cells += [duration(np.median(seconds)), f"**{ratio(np.median(ratios))}** {spread}"]
    print(*cells, file=sys.stderr, flush=True)
    return cells


def run() -> list[str]:
    compileall.compile_dir(ROOT / "jaxgrad", quiet=1)  # As pip does when it installs a package.
    header = ["a whole script", "PyTorch's loop", "first run", "ratio", "later runs", "ratio"]
    rows = [row(case) for case in TITLES]
    alone, both = (
        duration(statistics.median(timed("-c", f"import {names}")[0] for _ in range(ROUNDS)))
        for names in ("torch", "torch, jaxgrad")
    )
    imports = f"A script that only imports torch takes {alone}, and with jaxgrad too {both}."
    return [table(header, rows), imports]
