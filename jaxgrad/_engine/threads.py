"""Runs programs side by side. XLA releases the interpreter lock while one runs."""

import collections
import os
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from jaxgrad._engine.settings import with_settings

T = TypeVar("T")
R = TypeVar("R")


def cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def ordered_map(
    function: Callable[[T], R], items: Sequence[T], workers: int
) -> Generator[R, None, None]:
    """`map`, with up to `workers` calls running, and few results waiting for the consumer."""
    if workers == 1 or len(items) <= 1:
        yield from map(function, items)
        return
    function = with_settings(function)
    pool = ThreadPoolExecutor(workers, thread_name_prefix="jaxgrad")
    pending: collections.deque[Future[R]] = collections.deque()
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
