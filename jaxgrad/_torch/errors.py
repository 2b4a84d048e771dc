"""The error for a module that cannot be converted."""

_ONLY_CHAINS = (
    "A chain holds only Linear, BatchNorm1d, LayerNorm, Dropout, Flatten and common activations."
)


class Refusal(ValueError):
    """Tells jaxgrad's own verdict from an error in the user's forward."""


def refusal(what: str, cure: str = _ONLY_CHAINS) -> Refusal:
    return Refusal(f"Cannot convert {what}. {cure}")


def state_refusal(what: str) -> Refusal:
    return refusal(
        what,
        "A graph keeps no state between calls, other than buffers that change in training mode. "
        "Start it anew in each forward, or pass it as an input.",
    )
