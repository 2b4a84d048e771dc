import ast
import dataclasses
import inspect
import re
import subprocess
import sys
import tomllib

import matplotlib.pyplot as plt
import numpy as np
import pytest
from packaging.requirements import Requirement
from packaging.version import Version

import jaxgrad as jg
from tests.helpers import ROOT, mlp, table

# A part imports only from itself and from the floors below it. A file may stand above its folder.
FLOORS = [
    "_base",
    "_data",
    "_models",
    "_windows",
    "_aten _scaling",
    "_losses",
    "_engine",
    "_files _torch",
    "_scaling.in_torch",
    "_door _torch.convert",
    "_gradients _scaling.standardize _scaling.calibrate",
    "_training _selection",
    "_tree",
    "_predict",
    "_windows.backtests",
    "__init__",
]
FLOOR_OF = {part: height for height, floor in enumerate(FLOORS) for part in floor.split()}

# Users read these and never make them, so their constructors are not public.
RESULTS = (jg.Backtest, jg.Epoch, jg.GradMoments, jg.GradNorms, jg.History, jg.ResidualTree)


def part_of(name):
    """The longest name in `FLOORS` that a dotted name begins with."""
    return max((part for part in FLOOR_OF if f"{name}.".startswith(f"{part}.")), key=len)


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), path
            yield from (f"{getattr(node, 'module', '')}.{a.name}".strip(".") for a in node.names)


def test_a_part_imports_only_from_the_floors_below_it():
    upwards = []
    for path in (ROOT / "jaxgrad").rglob("*.py"):
        part = part_of(".".join(path.relative_to(ROOT / "jaxgrad").with_suffix("").parts))
        for name in imports_of(path):
            assert not name.startswith("jax._src"), path
            if name.startswith("jaxgrad"):
                other = part_of(name.removeprefix("jaxgrad."))
                if other != part and FLOOR_OF[other] >= FLOOR_OF[part]:
                    upwards.append((path.name, name))
    assert not upwards


def test_nothing_is_exported_by_accident():
    """Whatever is released must be kept, so a new name or option has to be written down."""
    lines = (ROOT / "tests" / "public_api.txt").read_text().splitlines()
    assert {line.partition("(")[0].partition(".")[0] for line in lines} == set(jg.__all__)
    assert {name for name in vars(jg) if not name.startswith("_")} == set(jg.__all__)
    assert sorted(lines) == sorted(public_api())


@pytest.mark.parametrize("release", ["format1", "format2"])
def test_every_call_that_a_release_took_is_still_taken(release):
    """The fixtures' lists are the releases' own, and are never edited."""
    today = dict(parse(line) for line in public_api())
    lines = (ROOT / "tests" / "fixtures" / release / "public_api.txt").read_text().splitlines()
    for name, released in map(parse, lines):
        assert name in today
        assert takes_every_call_of(released, today[name]), name


@pytest.mark.parametrize(
    ("today", "kept"),
    [
        ("f(a, b=1, d=4, *, e=5, c=3, **rest)", True),
        ("f(a=0, b=1, *, c=3, **rest)", True),
        ("f(b=1, a=0, *, c=3, **rest)", False),
        ("f(a, *, b=1, c=3, **rest)", False),
        ("f(a, b=2, *, c=3, **rest)", False),
        ("f(a, b=1, *, c, **rest)", False),
        ("f(a, b=1, *, c=3, e, **rest)", False),
        ("f(a, b=1, *, c=3)", False),
        ("f", False),
    ],
)
def test_a_change_that_breaks_a_call_is_noticed(today, kept):
    released = parse("f(a, b=1, *, c=3, **rest)")[1]
    assert takes_every_call_of(released, parse(today)[1]) is kept


def parse(line):
    """A line's name, and its parameters by name, or None for an attribute."""
    name, is_call, rest = line.partition("(")
    if not is_call:
        return name, None
    return name, inspect.signature(eval(f"lambda {rest[:-1]}: None")).parameters


def takes_every_call_of(released, today):
    if released is None or today is None:
        return released is today
    for position, (name, old) in enumerate(released.items()):
        new = today.get(name)
        if new is None or new.kind != old.kind or old.default not in (old.empty, new.default):
            return False
        if old.kind == old.POSITIONAL_OR_KEYWORD and list(today).index(name) != position:
            return False
    added = [new for name, new in today.items() if name not in released]
    return all(new.default is not new.empty for new in added)


def public_api():
    for name in jg.__all__:
        item = getattr(jg, name)
        if dataclasses.is_dataclass(item):
            fields = [field.name for field in dataclasses.fields(item)]
            yield from (f"{name}.{field}" for field in fields if not field.startswith("_"))
        if item not in RESULTS:
            yield signature(name, item.__init__ if inspect.isclass(item) else item)
        for member in vars(item) if inspect.isclass(item) else ():
            if member.startswith(("_", "tree_")):
                continue
            value = getattr(item, member)
            if isinstance(value, property):
                yield f"{name}.{member}"
            elif inspect.isroutine(value):
                yield signature(f"{name}.{member}", value)


def signature(name, function):
    parameters = inspect.signature(function).parameters.values()
    bare = [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
    return name + str(inspect.Signature(bare))


def pins_in(file):
    text = (ROOT / "requirements" / file).read_text()
    return dict(re.findall(r"^(\w+)==(.+)$", text, re.M))


def test_ci_pins_the_ends_of_the_declared_ranges():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    for each in map(Requirement, [*project["dependencies"], *extras["plot"], *extras["torch"]]):
        file = "oldest-torch.txt" if each.marker or each.name == "torch" else "oldest.txt"
        (floor,) = (bound.version for bound in each.specifier if bound.operator == ">=")
        assert Version(pins_in(file)[each.name]) == Version(floor), each
    allowed, newest = (
        Requirement(*extras["torch"]).specifier,
        Version(pins_in("newest.txt")["torch"]),
    )
    assert newest in allowed and f"{newest.major}.{newest.minor + 1}" not in allowed


@pytest.mark.slow
def test_importing_loads_no_extra_and_changes_no_setting():
    code = """
import sys, jax, flax.nnx, optax
before = dict(jax.config.values)
import jaxgrad
assert before == dict(jax.config.values)
assert not {"torch", "pandas", "polars", "pyarrow", "matplotlib"} & set(sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=False).returncode == 0


def test_a_missing_extra_says_what_to_install(monkeypatch):
    history = jg.fit(mlp(), *table(), epochs=1)
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", None)
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(ImportError, match="pip install matplotlib"):
        history.plot()
    with pytest.raises(ImportError, match="pip install torch"):
        jg.from_torch(None)


def test_reprs_are_one_line_and_plots_draw_the_data():
    (x, y), model = table(600), mlp()
    history = jg.fit(model, x, y, epochs=3, validation=(x, y))
    tree = jg.fit_tree(lambda rngs: mlp(), x, y, max_depth=1, steps=50, min_points=9)
    for item, fact in (
        (model, "2 x 8"),
        (jg.standardized(model, x), "inputs"),
        (history, "3 epochs"),
        (tree, "depth 1"),
        (jg.grad_norms(model, x, y), "600 rows"),
        (jg.Windows(x, length=5, horizon=2), "594 of (5, 3) -> (2, 3)"),
    ):
        assert fact in repr(item) and len(repr(item)) < 120 and str(item) == repr(item)
    np.testing.assert_array_equal(history.plot().lines[1].get_ydata(), history.val_loss)
    assert len(tree.plot().collections[0].get_paths()) == len(tree.nodes)
    plt.close("all")
