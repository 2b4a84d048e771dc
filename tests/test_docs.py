"""The README and the manual: their examples run and give what they say, and their links lead on."""

import ast
import re

import matplotlib.pyplot as plt
import numpy as np
import pytest

import jaxgrad as jg
from tests.helpers import ROOT

FILES = sorted([*ROOT.glob("*.md"), *(ROOT / "docs").rglob("*.md")])
PAGES = {file.relative_to(ROOT).as_posix(): file.read_text() for file in FILES}
CODE = {page: re.findall(r"```python\n(.*?)```", text, re.S) for page, text in PAGES.items()}
MANUAL = [name for name in CODE if CODE[name] and name != "README.md"]
STATED_SHAPE = re.compile(r"# Shape (\([\d, ]+\))")


def run(blocks):
    """Runs the blocks in turn, checks each shape that a comment states, and gives their names."""
    if any("import torch" in block for block in blocks):
        pytest.importorskip("torch")
    names = {"__name__": "example"}
    for block in blocks:
        lines = block.splitlines()
        for statement in ast.parse(block).body:
            exec(compile(ast.Module([statement], []), "example", "exec"), names)
            if stated := STATED_SHAPE.search(lines[statement.end_lineno - 1]):
                is_assignment = isinstance(statement, ast.Assign)
                result = statement.targets[0] if is_assignment else statement.value
                assert eval(ast.unparse(result), names).shape == ast.literal_eval(stated[1])
    plt.close("all")
    return names


def test_a_wrong_shape_in_a_comment_is_noticed():
    run(["import numpy as np\nx = np.ones(3)  # Shape (3,)."])
    with pytest.raises(AssertionError):
        run(["import numpy as np\nnp.ones(3)  # Shape (3, 1)."])


def test_the_readme_replaces_its_loops():
    scoring, training, _ = CODE["README.md"]
    names = run([scoring, training])
    np.testing.assert_allclose(names["scores"].norm, names["norms"], rtol=1e-5)
    trained = names["criterion"](names["net"](names["x"]), names["y"])
    assert trained.item() < names["scores"].loss.mean()


@pytest.mark.slow
@pytest.mark.usefixtures("optimized")  # It runs for longer than it compiles.
def test_the_readme_trains_networks_that_fit():
    names = run(CODE["README.md"][2:])
    x, y, (left, right) = names["x"], names["y"], names["models"]
    on_left = x[:, 0] < 0.5
    for model, rows in ((names["model"], slice(None)), (left, on_left), (right, ~on_left)):
        error = jg.predict(model, x[rows])[:, 0] - y[rows]
        assert np.mean(error**2) < 0.1 * y[rows].var()


@pytest.mark.slow
@pytest.mark.parametrize("page", MANUAL)
def test_examples_in_the_manual_run(page, tmp_path, monkeypatch, request):
    if page == "docs/many-networks.md":  # It runs for longer than it compiles.
        request.getfixturevalue("optimized")
    monkeypatch.chdir(tmp_path)
    run(CODE[page])


def test_the_reference_has_each_public_name_once():
    entries = re.findall(r"^::: jaxgrad\.(.+)$", "\n".join(PAGES.values()), re.M)
    listed = re.findall(r"`(\w+)`(?=,| \|)", PAGES["docs/reference/index.md"])
    assert sorted(entries) == sorted(listed) == sorted(jg.__all__)


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    """`make docs` checks the anchors too."""
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", PAGES[page])
    assert [target for target in targets if not ((ROOT / page).parent / target).exists()] == []


def test_the_files_that_the_architecture_page_names_exist():
    paths = re.findall(r"`(_\w+(?:/[\w/]*)?(?:\.py|/))`", PAGES["docs/architecture.md"])
    assert paths
    assert [path for path in paths if not (ROOT / "jaxgrad" / path).exists()] == []
