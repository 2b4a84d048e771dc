"""The file on disk: safetensors, with a versioned header, written atomically."""

import contextlib
import dataclasses
import hashlib
import json
import os
import secrets
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import safetensors
import safetensors.numpy

from jaxgrad._types import FilePath, Json

FORMAT_VERSION = 1

_SAFETENSORS_DTYPES = frozenset(
    ["bool", "float16", "float32", "float64"]
    + [f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)]
)


@dataclasses.dataclass(frozen=True)
class Contents:
    header: dict[str, Json]
    tensors: dict[str, np.ndarray]


def write(path: FilePath, contents: Contents) -> None:
    """Afterwards `path` is the old file or the new one, whatever happens in between."""
    target = Path(os.path.realpath(path))
    data = _serialize(contents)
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{target.name[:100]}.{secrets.token_hex(4)}.tmp")
    try:
        with draft.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        with contextlib.suppress(FileNotFoundError):
            draft.chmod(target.stat().st_mode & 0o777)
        os.replace(draft, target)
    finally:
        draft.unlink(missing_ok=True)


def read(path: FilePath) -> Contents:
    return parse(Path(path).read_bytes(), path)


def parse(data: bytes, path: FilePath) -> Contents:
    """The contents of a file's bytes. `path` is for errors."""
    if data[8:9] != b"{" and len(data) > 8:
        hint = " It may be PyTorch's: see from_torch." if data.startswith((b"PK", b"\x80")) else ""
        raise unreadable(path, f"it is not a jaxgrad file, nor safetensors.{hint}")
    end = 8 + int.from_bytes(data[:8], "little")
    if len(data) < max(end, 9):
        raise unreadable(path, f"it is cut short, at {len(data):,} bytes, inside its header.")
    try:
        metadata = json.loads(data[8:end]).get("__metadata__") or {}
        version = int(metadata.get("jaxgrad.format", 0))
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise unreadable(path, f"its header is damaged ({error}).") from error
    if version < 1:
        raise unreadable(path, "it is a safetensors file that jaxgrad did not write.")
    if version > FORMAT_VERSION:
        raise unreadable(
            path,
            f"it has format version {version}, and this release reads up to {FORMAT_VERSION}. "
            "Upgrade jaxgrad.",
        )

    try:
        tensors = safetensors.numpy.load(data)
    except (safetensors.SafetensorError, KeyError, ValueError) as error:
        raise unreadable(path, f"it is cut short or damaged ({error}).") from error
    text = metadata.get("jaxgrad.header", "")
    if metadata.get("jaxgrad.sha256") != _checksum(text, tensors):
        raise unreadable(path, "it is damaged: its contents do not match its checksum.")
    try:
        header = json.loads(text)
        for name, dtype in header.pop("dtypes").items():
            tensors[name] = tensors[name].view(_numeric_dtype(dtype))[..., 0]
    except (ValueError, TypeError, KeyError, AttributeError, IndexError, RecursionError) as error:
        raise unreadable(path, f"its header is damaged ({error!r}).") from error
    return Contents(header, tensors)


def unreadable(path: FilePath, cause: str) -> ValueError:
    return ValueError(f"Cannot load {os.fspath(path)!r}: {cause}")


def _serialize(contents: Contents) -> bytes:
    tensors, dtypes = {}, {}
    for name, values in contents.tensors.items():
        array = np.asarray(values, order="C")
        if array.dtype.name not in _SAFETENSORS_DTYPES:
            dtypes[name], array = array.dtype.name, array[..., None].view(np.uint8)
        tensors[name] = array
    text = json.dumps(contents.header | {"dtypes": dtypes})
    metadata = {
        "jaxgrad.format": str(FORMAT_VERSION),
        "jaxgrad.header": text,
        "jaxgrad.sha256": _checksum(text, tensors),
    }
    return safetensors.numpy.save(tensors, metadata)


def _checksum(text: str, tensors: dict[str, np.ndarray]) -> str:
    hasher = hashlib.sha256(text.encode())
    for name in sorted(tensors):
        hasher.update(name.encode() + tensors[name].tobytes())
    return hasher.hexdigest()


def _numeric_dtype(name: str) -> np.dtype:
    dtype = jnp.dtype(str(name))
    if not jnp.issubdtype(dtype, jnp.number):
        raise ValueError(f"{name} is not a type of number")
    return dtype
