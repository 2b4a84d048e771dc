import sys

import pytest

import jaxgrad as jg
from jaxgrad._engine import progress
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
