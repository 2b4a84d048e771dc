"""The benchmarks' runner, and that their pages agree. Nothing is timed."""

import ast
import pickle
import re

import pytest

from benchmarks.__main__ import chosen
from benchmarks.common import pages, report
from benchmarks.common.results import Comparison, Measured, Table, Timing, merged
from benchmarks.suites import SUITES
from tests.helpers import ROOT


def blocks(page):
    return dict(re.findall(r"<!-- (\w+) -->\n(.*?)<!-- /\1 -->", page.read_text("utf-8"), re.S))


def comparison(ours, theirs, title="work"):
    peers = [Timing("plain JAX", "", 10, 1, None, ours), Timing("PyTorch", "", 5, 1, None, theirs)]
    return Comparison(title, "row", Timing("jaxgrad", "", 10, 12, None, ours), peers)


def test_each_suite_has_a_function_and_one_block():
    names = [name for page in pages.PAGES[1:] for name in blocks(page)]
    assert sorted(names) == sorted(["summary", "gpu", *(each.name for each in SUITES)])
    for suite in SUITES:
        module, name = suite.function.split(":")
        tree = ast.parse((ROOT / "benchmarks" / f"{module.replace('.', '/')}.py").read_bytes())
        (function,) = (each for each in tree.body if getattr(each, "name", "") == name)
        assert len(function.args.args) == suite.reads_data


def test_the_summaries_repeat_the_figures_of_the_full_tables():
    readme = blocks(pages.PAGES[0])
    every = {name: text for page in pages.PAGES[1:] for name, text in blocks(page).items()}
    assert readme["scripts"] == every["scripts"]
    assert set(readme["summary"].splitlines()) <= set(every["summary"].splitlines())
    text = "".join(every.values())
    for row in every["summary"].splitlines()[2:]:
        title, peer, figures = row.removeprefix("| ").split(" | ", 2)
        rows = text.split(f"**{title}**\n\n")[1].split("\n\n")[0].splitlines()
        assert any(each.startswith(f"| {peer} |") and figures in each for each in rows), title


def test_a_range_is_over_the_medians_of_processes():
    runs = [comparison([2, 2, 90], [3, 3, 3]), comparison([1], [4]), comparison([4], [4])]
    whole = merged(pickle.loads(pickle.dumps(runs)))
    assert report.summary_line(whole) == "| work | PyTorch | 3.0x (2.0 to 8.0) | 25 rows |"
    assert "| jaxgrad |  | 200 ms (100 to 400) |" in report.markdown(whole)


def test_only_measured_cells_may_differ_between_processes():
    def one(name, seconds):
        return [Table(["case", "time"], [[name, Measured([seconds], report.duration)]])]

    (table,) = merged([one("a", 0.9), one("a", 2), one("a", 1.5)])
    assert report.markdown(table).endswith("| a | 1.5 s (900 ms to 2 s) |")
    with pytest.raises(ValueError, match="processes differ"):
        merged([one("a", 1), one("b", 1)])


def test_publishing_changes_only_its_own_block_and_row(tmp_path, monkeypatch):
    text = "<!-- a -->\n{}\n<!-- /a -->\n| (w) | 0 |\n"
    text += "<!-- summary -->\n{}\n| (w) 2 | 0 |\n<!-- /summary -->"
    (page := tmp_path / "page.md").write_text(text.format("old", "| (w) | 0 |"))
    monkeypatch.setattr(pages, "PAGES", [page])
    pages.publish("a", r"new \1")
    pages.publish_summary("| (w) | 1 |")
    assert page.read_text() == text.format(r"new \1", "| (w) | 1 |")


def test_suites_are_chosen_by_name_folder_or_group():
    assert [each.name for each in chosen(["devices", "norms"])] == ["norms", "two_devices"]
    assert len(chosen(["speed"])) + len(chosen(["quality"])) == len(SUITES)
    with pytest.raises(SystemExit, match="no suite 'norm'"):
        chosen(["norm"])
