"""Windows of a memmap, beside the same in memory.

It needs Linux, 4 GiB of disk and 9 GiB of memory.
"""

import _thread
import contextlib
import multiprocessing
import re
import resource
import signal
import tempfile
import threading
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from flax import nnx

import jaxgrad as jg
from benchmarks.common.harness import alternating, timed
from benchmarks.common.report import table

CAP = 1.5 * 2**30
STEPS = 1024
SECONDS = 4


def write(path: Path, size: float, columns: int) -> None:
    """The same million rows again and again, since drawing them takes longer than the rest."""
    block = np.random.default_rng(0).standard_normal((2**20, columns), np.float32)
    with path.open("wb") as file:
        for _ in range(-(-int(size) // block.nbytes)):
            block.tofile(file)


def watch_memory(readings: list[int], done: threading.Event) -> None:
    """The process's own, in bytes. Pages of the file are the system's, which can drop them."""
    while not done.wait(0.02):
        status = Path("/proc/self/status").read_text()
        readings.append(1024 * int(re.findall(r"RssAnon:\s+(\d+)", status)[0]))


def measure(path: Path, columns: int) -> list[str]:
    def train_part(series: np.ndarray, stride: int = 1) -> jg.Windows:
        return jg.Windows(series, 0, length=64, horizon=8, stride=stride).split(0.8)[0]

    def fit(train: jg.Windows) -> np.ndarray:
        return jg.fit(nnx.clone(model), train, epochs=1, progress=False).train_loss

    readings: list[int] = []
    done, usual = threading.Event(), resource.getrlimit(resource.RLIMIT_DATA)
    threading.Thread(target=watch_memory, args=(readings, done), daemon=True).start()
    resource.setrlimit(resource.RLIMIT_DATA, (int(CAP), usual[1]))
    series = np.memmap(path, np.float32, "r").reshape(-1, columns)
    making, mapped = timed(lambda: train_part(series))
    network = jg.MLP(mapped.input_shape, mapped.target_shape, rngs=nnx.Rngs(0))
    scaling, model = timed(lambda: jg.standardized(network, mapped))
    fit(train_part(series[:9999]))  # Compiles.
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores Ctrl-C.
    (timer := threading.Timer(SECONDS, _thread.interrupt_main)).start()
    with contextlib.suppress(KeyboardInterrupt):  # An epoch of a billion windows takes an hour.
        fit(mapped)
        timer.cancel()
    done.set()

    resource.setrlimit(resource.RLIMIT_DATA, usual)
    stride = max(len(mapped) // (256 * STEPS), 1)  # A short epoch, from all over the file.
    hidden = np.asarray(series.data)  # Through a memoryview it is no memmap, and is copied once.
    mapped, held = train_part(series, stride), train_part(hidden, stride)
    assert mapped._source.is_streamed and not held._source.is_streamed
    np.testing.assert_allclose(fit(held), fit(mapped), rtol=1e-3)
    steps = -(-len(mapped) // 256)
    ours, theirs = alternating(lambda: fit(mapped), lambda: fit(held), rounds=3)
    return [
        f"{series.nbytes / 2**30:.1f} GiB, {len(series) / 1e6:,.0f} million x {columns}",
        *(f"{each:.1f} s" for each in (making, scaling)),
        f"{max(readings) / 2**20:,.0f} MiB",
        *(f"{1e6 * each / steps:.0f} us" for each in (ours, theirs)),
        f"{theirs / ours:.2f}x",
    ]


def case(size: float, columns: int) -> list[str]:
    with tempfile.TemporaryDirectory() as folder:
        write(path := Path(folder) / "series", size, columns)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            return process.submit(measure, path, columns).result()


def run() -> str:
    size = 4 * 2**30
    rows = [case(each, columns) for columns in (5, 1) for each in (size / 10, size)]
    header = ["memmap", "`Windows` and `split`", "`standardized`", "own memory at the peak"]
    header += ["a step", "in memory", "speed"]
    return table(header, rows)
