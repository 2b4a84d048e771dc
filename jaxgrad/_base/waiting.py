"""A call of a public function: its slow stages run side by side, and a notice says which is on.

Checking a conversion and probing a model each compile a program of their own. Within `deferring`
they are put off until the work itself is compiled, so that XLA takes all three at once, and so that
a mistake which is found on the way costs none of them.
"""

import contextlib
import contextvars
import dataclasses
import functools
import time
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, ParamSpec, TypeVar

from jaxgrad._base import checks
from jaxgrad._base.progress import Notice
from jaxgrad._base.settings import plain_surroundings, with_settings
from jaxgrad._base.threads import require_own_jax

P = ParamSpec("P")
T = TypeVar("T")

_QUIET_SECONDS = 1.0


class Verdict(NamedTuple):
    """The rest of a check, after what it must do in the caller's own thread."""

    compute: Callable[[], Any]
    """It compiles and runs a program, on any thread."""
    judge: Callable[[Any], object]
    """Takes the result, in the caller's thread, and raises if the model fails."""


Check = Callable[[], Verdict]


@dataclasses.dataclass
class _PublicCall:
    """One call of a public function."""

    progress: bool | None
    started_at: float = dataclasses.field(default_factory=time.monotonic)
    checks: dict[Hashable, Check] = dataclasses.field(default_factory=dict)
    is_deferring: bool = False
    has_failed: bool = False
    has_notice: bool = False


_CALL: contextvars.ContextVar[_PublicCall | None] = contextvars.ContextVar(
    "jaxgrad's call", default=None
)


def entry_point(function: Callable[P, T]) -> Callable[P, T]:
    """Checks the options that many functions share, and runs one in `plain_surroundings`."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        require_own_jax()
        for name in ("wrt", "frozen_stats"):  # `layer.parameters()` can be read only once.
            if isinstance(value := kwargs.get(name), Iterator):
                kwargs[name] = list(value)
        if kwargs.get("chunk_size") is not None:
            checks.integer("chunk_size", kwargs["chunk_size"])
        progress: Any = kwargs.get("progress")
        if progress not in (None, True, False):
            raise TypeError(f"progress must be True, False or None, but got {progress!r}.")
        with plain_surroundings(), _public_call(progress):
            return function(*args, **kwargs)

    return call


@contextlib.contextmanager
def _public_call(progress: bool | None) -> Iterator[None]:
    """No result leaves this block before every check has passed."""
    token = _CALL.set(_PublicCall(progress))
    try:
        yield
        settle()
    finally:
        _CALL.reset(token)


@contextlib.contextmanager
def deferring() -> Iterator[None]:
    """Puts off the checks that are required in this block. Outside a public call it does not."""
    call = _CALL.get() or _PublicCall(progress=False)
    before, call.is_deferring = call.is_deferring, True
    try:
        yield
    finally:
        call.is_deferring = before


def require(check: Check, key: Hashable = None) -> None:
    """Makes the check now, or within `deferring` puts it off. Those of one `key` are made once."""
    call = _CALL.get()
    if call is not None and call.is_deferring:
        call.checks.setdefault(key or check, check)
        return
    with stage("checking the model"):
        compute, judge = check()
        judge(compute())


def alongside(build: Callable[[], T]) -> T:
    """`build()`, while the deferred checks compile and run on threads. Raises if one fails."""
    call = _CALL.get()
    if call is None or not call.checks:
        return build()
    checks, call.checks = call.checks, {}
    call.has_failed = True  # Until they have all passed.
    pool = ThreadPoolExecutor(thread_name_prefix="jaxgrad")
    try:
        with stage("checking the model"):
            # No thread has started yet, since on busy cores torch's own wait long for each other.
            verdicts = [check() for check in checks.values()]
        with stage("compiling"):
            on_thread: Callable[[Verdict], Any] = with_settings(lambda each: each.compute())
            futures = [pool.submit(on_thread, each) for each in verdicts]
            built = build()
        with stage("checking the model"):
            for each, future in zip(verdicts, futures, strict=True):
                each.judge(future.result())
    finally:
        # After an error or Ctrl-C, the user need not wait for a compile that cannot be stopped.
        pool.shutdown(wait=False, cancel_futures=True)
    call.has_failed = False
    return built


def settle() -> None:
    """Makes the deferred checks."""
    alongside(lambda: None)


def has_failed() -> bool:
    """Whether this call is ending before its model has passed its checks."""
    call = _CALL.get()
    return call is not None and (call.has_failed or bool(call.checks))


@contextlib.contextmanager
def stage(doing: str) -> Iterator[None]:
    """Once a call has lasted a second, a terminal or notebook shows what it is `doing`."""
    call = _CALL.get()
    if call is None or call.has_notice:  # Stages nest, and the outermost one names the wait.
        yield
        return
    call.has_notice = True
    delay = call.started_at + _QUIET_SECONDS - time.monotonic()
    try:
        with contextlib.closing(Notice(call.progress, f"jaxgrad is {doing}", delay)):
            yield
    finally:
        call.has_notice = False
