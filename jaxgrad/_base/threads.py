"""Work that runs side by side or ahead of its turn. XLA and NumPy release the interpreter lock."""

import collections
import contextlib
import contextvars
import os
import threading
from collections.abc import Callable, Generator, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Generic, TypeVar

from jax.extend.backend import get_backend

from jaxgrad._base.settings import with_settings

T = TypeVar("T")
R = TypeVar("R")
K = TypeVar("K", bound=Hashable)

_CLOSINGS: contextvars.ContextVar[tuple[threading.Event, ...]] = contextvars.ContextVar(
    "jaxgrad's pools", default=()
)
"""The `closing` of the pool that this thread works for, and of those that wait for that pool."""


class ThreadPool(Generic[T, R]):
    """Threads that call one function, with the JAX settings of the thread that made the pool."""

    def __init__(self, function: Callable[[T], R], workers: int) -> None:
        self.closing = closing = threading.Event()

        def call(item: T) -> R:  # It must not hold `self`, or a cycle would keep results alive.
            _CLOSINGS.set((*_CLOSINGS.get(), closing))
            return function(item)

        self._call = with_settings(call)
        self._threads = ThreadPoolExecutor(workers, thread_name_prefix="jaxgrad")

    def submit(self, item: T) -> Future[R]:
        return self._threads.submit(self._call, item)

    def close(self) -> None:
        """Waits only until each running call has ended or reached `stop_if_abandoned`."""
        self.closing.set()
        self._threads.shutdown(cancel_futures=True)


def stop_if_abandoned() -> None:
    """For long work that may be on a thread. Ctrl-C itself reaches only the main one."""
    if any(closing.is_set() for closing in _CLOSINGS.get()):
        raise KeyboardInterrupt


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
    with contextlib.closing(ThreadPool(function, workers)) as pool:
        for future in run_ahead(map(pool.submit, items), workers):
            yield future.result()


class Prefetcher(Generic[K, R]):
    """A function whose next calls are made on threads, before they are needed.

    A wrong guess costs only its work. No thread starts until the first guess.
    """

    def __init__(self, function: Callable[[K], R], workers: int = 1) -> None:
        self._function, self._pool = function, ThreadPool(function, workers)
        self._guesses: dict[K, Future[R]] = {}

    def get(self, key: K, upcoming: Sequence[K] = ()) -> R:
        """`function(key)`. Starts on the `upcoming` keys, and drops every other guess."""
        if guess := self._guesses.get(key):
            self._guess(upcoming)
            return guess.result()
        result = self._function(key)  # Before the guesses, so that a Dataset is read in order.
        self._guess(upcoming)
        return result

    def close(self) -> None:
        self._pool.close()
        self._guesses = {}

    def _guess(self, keys: Sequence[K]) -> None:
        self._guesses = {key: self._guesses.get(key) or self._pool.submit(key) for key in keys}


# A forked process has none of its parent's threads, and JAX would wait for them for ever.

_jax_process: int | None = None
"""The process that started JAX. It is known only once that one has forked."""


def require_own_jax() -> None:
    if _jax_process not in (None, os.getpid()):
        raise RuntimeError(
            "This process was forked from one that had used JAX, so jaxgrad would hang here. Start "
            'workers with multiprocessing.get_context("spawn"), or give a DataLoader '
            'multiprocessing_context="spawn". To train networks side by side, use fit_many.'
        )


def _note_jax_process() -> None:
    global _jax_process
    # Asking for the backend would start it. Its cache shows whether anybody has.
    if _jax_process is None and get_backend.cache_info().misses:
        _jax_process = os.getpid()


if hasattr(os, "register_at_fork"):  # Windows has no fork.
    os.register_at_fork(before=_note_jax_process)
