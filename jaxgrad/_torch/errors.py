"""The error for a module that cannot be converted."""

_ONLY_CHAINS = (
    "from_torch takes a plain chain of Linear, BatchNorm1d, LayerNorm, Dropout, Flatten and common "
    "activations. Write any other model as an nnx.Module."
)


def refusal(what: str, cure: str = _ONLY_CHAINS) -> ValueError:
    return ValueError(f"Cannot convert {what}. {cure}")
