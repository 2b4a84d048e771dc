import ast
import re

from tests.helpers import ROOT


def test_the_faq_quotes_messages_that_the_package_has():
    """A quoted line is checked in pieces, since `...` stands for what a message fills in."""
    strings = [
        node.value
        for path in (ROOT / "jaxgrad").rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
    ]
    blocks = re.findall(r"```text\n(.*?)```", (ROOT / "docs" / "faq.md").read_text(), re.S)
    pieces = [piece.strip() for block in blocks for piece in re.split(r"\.\.\.|\n", block)]
    assert pieces
    assert [piece for piece in pieces if not any(piece in each for each in strings)] == []
