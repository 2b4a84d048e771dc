import contextlib
import threading

import pytest

from jaxgrad._base.threads import ThreadPool, ordered_map, stop_if_abandoned
from tests.helpers import finish, start


def test_closing_a_pool_stops_the_threads_of_its_threads():
    has_started = threading.Event()

    def work(item):
        has_started.set()
        for _ in range(6000):
            stop_if_abandoned()
            threading.Event().wait(0.01)

    with contextlib.closing(ThreadPool(lambda items: list(ordered_map(work, items, 2)), 1)) as pool:
        future = pool.submit([0, 1])
        has_started.wait()
    assert isinstance(future.exception(), KeyboardInterrupt)
    assert list(ordered_map(lambda item: stop_if_abandoned() or item, [0, 1], 2)) == [0, 1]


@pytest.mark.slow
def test_a_forked_process_runs_or_is_refused_and_never_hangs():
    lines = finish(start("forked"))[0].splitlines()
    assert lines == ["ran", *["refused"] * 4, "ran", "(64, 1)"]
