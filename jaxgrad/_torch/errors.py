"""The error for a module that cannot be converted. This imports without torch."""

import re
import sys

_OLDEST = (2, 11)
"""Reading a graph uses parts of torch that are private, and that change between releases.
The tests run on those in `requirements/`. On any other, each graph's check guards the numbers."""
_ONLY_CHAINS = (
    "A chain holds only Linear, BatchNorm1d, LayerNorm, Dropout, Flatten and common activations."
)


class Refusal(ValueError):
    """Tells jaxgrad's own verdict from an error in the user's forward."""


class SeveralOutputs(Refusal):
    """A forward returns neither `logits` nor just one tensor, so a choice must be made."""


def refusal(what: str, cure: str = _ONLY_CHAINS) -> Refusal:
    return Refusal(f"Cannot convert {what}. {cure}")


def state_refusal(what: str) -> Refusal:
    return refusal(
        what,
        "A graph keeps no state between calls, other than buffers that change in training mode. "
        "Start it anew in each forward, or pass it as an input.",
    )


def torch_version() -> tuple[int, ...]:
    """Major and minor, so that a preview counts as its release."""
    return tuple(map(int, re.findall(r"\d+", sys.modules["torch"].__version__)[:2]))


def require_graphs() -> None:
    """Call it before `live` is imported, which may itself fail on an older torch."""
    if torch_version() < _OLDEST:
        version, oldest = sys.modules["torch"].__version__, ".".join(map(str, _OLDEST))
        raise refusal(
            f"a module to or from a graph with torch {version}, since that needs torch {oldest} "
            "or newer",
            "Upgrade torch. A plain chain of layers works with this one too: convert it with "
            "from_torch(module), and pass the result.",
        )
