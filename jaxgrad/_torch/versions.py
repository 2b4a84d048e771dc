"""Which releases of torch can be read as graphs. This imports without torch."""

import re
import sys

from jaxgrad._torch.errors import refusal

_OLDEST = (2, 11)
"""Reading a graph uses parts of torch that are private, and that change between releases.
The tests run on 2.13. On any other, the check of each conversion still guards the numbers."""


def require_graphs() -> None:
    """Call it before `graphs` is imported, which may itself fail on an older torch."""
    version = str(sys.modules["torch"].__version__)
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < _OLDEST:
        oldest = ".".join(map(str, _OLDEST))
        raise refusal(
            f"a module to or from a graph with torch {version}, since that needs torch {oldest} "
            "or newer",
            "Upgrade torch. A plain chain of layers works with this one too: convert it with "
            "from_torch(module), and pass the result.",
        )
