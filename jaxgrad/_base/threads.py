"""Work that runs side by side or ahead of its turn. XLA and NumPy release the interpreter lock."""

import collections
from collections.abc import Callable, Generator, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Generic, TypeVar

from jaxgrad._base.settings import with_settings

T = TypeVar("T")
R = TypeVar("R")
K = TypeVar("K", bound=Hashable)


def run_ahead(items: Iterable[T], depth: int) -> Iterator[T]:
    """The same items, each drawn from `items` up to `depth` turns before it is yielded."""
    pending: collections.deque[T] = collections.deque()
    for item in items:
        pending.append(item)
        if len(pending) > depth:
            yield pending.popleft()
    while pending:
        yield pending.popleft()


def ordered_map(
    function: Callable[[T], R], items: Sequence[T], workers: int
) -> Generator[R, None, None]:
    """`map`, with up to `workers` calls running, and few results waiting for the consumer."""
    if workers == 1 or len(items) <= 1:
        yield from map(function, items)
        return
    function = with_settings(function)
    pool = ThreadPoolExecutor(workers, thread_name_prefix="jaxgrad")
    try:
        for future in run_ahead((pool.submit(function, item) for item in items), workers):
            yield future.result()
    finally:
        pool.shutdown(cancel_futures=True)


class Prefetcher(Generic[K, R]):
    """A function whose next calls are made on threads, before they are needed.

    A wrong guess costs only its work. No thread starts until the first guess.
    """

    def __init__(self, function: Callable[[K], R], workers: int = 1) -> None:
        self._function, self._on_thread = function, with_settings(function)
        self._pool = ThreadPoolExecutor(workers, thread_name_prefix="jaxgrad")
        self._guesses: dict[K, Future[R]] = {}

    def get(self, key: K, upcoming: Sequence[K] = ()) -> R:
        """`function(key)`. Starts on the `upcoming` keys, and drops every other guess."""
        guesses = self._guesses
        self._guesses = {
            each: guesses.get(each) or self._pool.submit(self._on_thread, each) for each in upcoming
        }
        return guesses[key].result() if key in guesses else self._function(key)

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)
        self._guesses = {}
