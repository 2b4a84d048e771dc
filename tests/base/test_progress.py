import collections
import sys
import threading

import pytest

import jaxgrad as jg
from jaxgrad._base import progress, waiting
from jaxgrad._engine import programs
from tests.helpers import mlp, table


@pytest.mark.parametrize(
    ("option", "is_terminal", "is_long", "shown"),
    [
        (None, False, True, False),
        (None, True, False, False),
        (None, True, True, True),
        (True, False, False, True),
        (False, True, True, False),
    ],
)
def test_bars_show_for_long_work_in_a_terminal(
    option, is_terminal, is_long, shown, capsys, monkeypatch
):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0 if is_long else 1e6)
    jg.fit(mlp(), *table(), epochs=3, progress=option)
    jg.grad_norms(mlp(), *table(), progress=option)
    output = capsys.readouterr()
    assert output.out == ""
    assert ("3/3" in output.err and "64/64" in output.err) if shown else output.err == ""


@pytest.mark.parametrize(
    ("option", "is_terminal", "shown"),
    [(None, True, True), (False, True, False), (None, False, False)],
)
def test_a_long_first_call_says_what_it_is_doing(option, is_terminal, shown, capsys, monkeypatch):
    def compiled_slowly(*args):
        for thread in threading.enumerate():
            if isinstance(thread, threading.Timer):
                thread.join()
        return compiled(*args)

    compiled = programs.compiled
    monkeypatch.setattr(programs, "compiled", compiled_slowly)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    monkeypatch.setattr(waiting, "_QUIET_SECONDS", 0)
    monkeypatch.setattr(programs.PROGRAMS, "_slots", collections.OrderedDict())
    monkeypatch.setenv("JAXGRAD_CACHE_DIR", "")
    jg.predict(mlp(depth=0), table()[0], progress=option)
    assert ("jaxgrad is compiling" in capsys.readouterr().err) == shown
    jg.predict(mlp(depth=0), table()[0], progress=option)
    assert "jaxgrad is" not in capsys.readouterr().err
