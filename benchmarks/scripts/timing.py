"""Whole scripts from the start of Python: a first run, a later run, and PyTorch's own loop."""

import compileall
import os
import statistics
import subprocess
import sys
import tempfile
import time
from typing import Any

import numpy as np

from benchmarks.common.pages import ROOT
from benchmarks.common.report import duration, line, ratio
from benchmarks.common.results import Measured, Result, Table

ROUNDS = 5
TITLES = {
    "mlp": "gradient norms of a 5 x 64 MLP, 10,000 rows",
    "epoch": "one epoch of it, 262,144 rows",
    "recursion": "seven of them on shrinking regions, with one-cycle schedules",
    "cnn": "gradient norms of the MNIST CNN, 2,000 rows",
    "resnet18": "gradient norms of resnet18 on 32 x 32, 300 rows",
}


def timed(*command: object, cache: str = "") -> tuple[float, np.ndarray]:
    """The seconds from the start of Python to its end, and the numbers that it prints."""
    started = time.perf_counter()
    done = subprocess.run(
        [sys.executable, *map(str, command)],
        cwd=ROOT,
        env=os.environ | {"JAXGRAD_CACHE_DIR": cache, "PYTHONDONTWRITEBYTECODE": ""},
        capture_output=True,
        text=True,
        check=True,
    )
    return time.perf_counter() - started, np.array(done.stdout.split(), float)


def row(case: str) -> list[Any]:
    script, cores = ("-m", "benchmarks.scripts.script", case), os.cpu_count() or 1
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
    ratios = (Measured(list(theirs / seconds), ratio) for seconds in ours)
    cells = [TITLES[case], Measured(list(theirs), duration), *ratios]
    print(line(cells), file=sys.stderr, flush=True)
    return cells


def run() -> list[Result]:
    import torch  # noqa: F401  So that the line on the machine names it.

    # pip leaves bytecode, but a checkout has none, and imports without it take twice as long.
    compileall.compile_dir(ROOT / "jaxgrad", quiet=1)
    timed("-c", "import torch, jaxgrad")
    header = ["a whole script", "PyTorch's loop", "jaxgrad's first run", "its later runs"]
    rows = [row(case) for case in TITLES]
    alone, both = (
        duration(statistics.median(timed("-c", f"import {names}")[0] for _ in range(ROUNDS)))
        for names in ("torch", "torch, jaxgrad")
    )
    imports = f"A script that only imports torch takes {alone}, and with jaxgrad too {both}."
    return [Table(header, rows), imports]
