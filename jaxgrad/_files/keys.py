"""The generators of random keys. A file holds a key as its bits, which do not name one."""

import jax
import numpy as np

from jaxgrad._models.structure import KeyKind, Parts

_BY_LENGTH = {2: "threefry2x32", 4: "rbg"}


def generators(parts: Parts) -> dict[str, str]:
    """The header's `keys`: the generator of each random key, by its tensor's name."""
    pairs = zip(parts.names, parts.key_kinds, strict=True)
    return {name: str(kind) for name, kind in pairs if kind}


def generator_of(bits: np.ndarray, recorded: str | None, expected: KeyKind) -> KeyKind:
    """The generator that made these bits, or None if there can be none.

    `expected` is that of `like`, or JAX's default. Where the file records none, it decides between
    generators whose keys have one length.
    """
    if bits.dtype != np.uint32 or bits.ndim == 0:
        return None
    if recorded is None:
        candidates = [expected, _BY_LENGTH.get(bits.shape[-1])]
    else:  # A generator of the user's own cannot be found by its name.
        candidates = [expected if recorded == str(expected) else recorded]
    return next((kind for kind in candidates if kind and _fits(bits, kind)), None)


def _fits(bits: np.ndarray, kind: KeyKind) -> bool:
    try:
        jax.random.wrap_key_data(jax.device_put(bits), impl=kind)
    except (TypeError, ValueError):
        return False
    return True
