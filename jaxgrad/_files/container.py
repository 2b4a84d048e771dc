"""The file on disk: safetensors, with a versioned header, written atomically."""

import contextlib
import dataclasses
import hashlib
import json
import os
import re
import secrets
from pathlib import Path
from typing import TypeAlias

import jax.numpy as jnp
import numpy as np
import safetensors
import safetensors.numpy

from jaxgrad._files import limits
from jaxgrad._files.versions import FORMAT_VERSION, version_for
from jaxgrad._types import FilePath, Json

_SAFETENSORS_DTYPES = frozenset(
    ["bool", "float16", "float32", "float64"]
    + [f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)]
)
_NUMERIC_DTYPE = re.compile(r"(u?int|b?float|complex)\d\w*")
_MALFORMED = ValueError, TypeError, LookupError, ArithmeticError, AttributeError, RecursionError
"""What Python raises on JSON of another form than the code expects."""

NamedArrays: TypeAlias = dict[str, np.ndarray]


@dataclasses.dataclass(frozen=True)
class Contents:
    header: dict[str, Json]
    tensors: NamedArrays
    has_checked_dtypes: bool = True
    """False for a file with no `layout`, whose checksum covers neither dtypes nor shapes."""


def write(path: FilePath, contents: Contents) -> None:
    """Afterwards `path` is the old file or the new one, whatever happens in between."""
    target = Path(os.path.realpath(path))
    try:
        data = _serialize(contents, path)
    except limits.LimitError as error:
        raise unwritable(path, str(error)) from None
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
    try:
        return _parse(data, path)
    except limits.LimitError as error:
        raise unreadable(path, str(error)) from None


def unreadable(path: FilePath, cause: str) -> ValueError:
    return ValueError(f"Cannot load {os.fspath(path)!r}: {cause}")


def unwritable(path: FilePath, cause: str) -> ValueError:
    return ValueError(f"Cannot save {os.fspath(path)!r}: {cause}")


def _parse(data: bytes, path: FilePath) -> Contents:
    entries = _read_entries(data, path)
    try:
        tensors = safetensors.numpy.load(data)
    except (safetensors.SafetensorError, *_MALFORMED) as error:
        raise unreadable(path, f"it is cut short or damaged ({error}).") from error
    text = entries.get("jaxgrad.header", "")
    if entries.get("jaxgrad.sha256") != _checksum(text, tensors):
        raise unreadable(path, "it is damaged: its contents do not match its checksum.")

    try:
        header = json.loads(text)
        dtypes, layout = header.pop("dtypes"), header.pop("layout", None)
        is_altered = layout is not None and layout != _layout(tensors)
        for name, dtype in dtypes.items():
            tensors[name] = tensors[name].view(_numeric_dtype(dtype)).squeeze(-1)
    except _MALFORMED as error:
        raise unreadable(path, f"its header is damaged ({error!r}).") from error
    if is_altered:
        raise unreadable(path, "it is damaged: its dtypes or shapes do not match its checksum.")
    limits.check_nesting(header)
    if not isinstance(header.get("metadata", {}), dict):
        raise unreadable(path, "its header is damaged (the metadata is not a dict).")
    return Contents(header, tensors, has_checked_dtypes=layout is not None)


def _read_entries(data: bytes, path: FilePath) -> dict[str, str]:
    """The safetensors metadata of a file that this release can read."""
    if data[8:9] != b"{" and len(data) > 8:
        hint = " It may be PyTorch's: see from_torch." if data.startswith((b"PK", b"\x80")) else ""
        raise unreadable(path, f"it is not a jaxgrad file, nor safetensors.{hint}")
    size = _header_size(data)
    if len(data) < 8 + max(size, 1):
        raise unreadable(path, f"it is cut short, at {len(data):,} bytes, inside its header.")
    limits.HEADER_BYTES.check(size)
    try:
        index = json.loads(data[8 : 8 + size])
        entries = index.pop("__metadata__", None) or {}
        version = int(entries.get("jaxgrad.format", 0))
    except _MALFORMED as error:
        raise unreadable(path, f"its header is damaged ({error}).") from error
    if version < 1:
        raise unreadable(path, "it is a safetensors file that jaxgrad did not write.")
    if version > FORMAT_VERSION:
        raise unreadable(
            path,
            f"it has format version {version}, and this release reads up to {FORMAT_VERSION}. "
            "Upgrade jaxgrad.",
        )
    limits.TENSORS.check(len(index))
    return entries


def _serialize(contents: Contents, path: FilePath) -> bytes:
    limits.TENSORS.check(len(contents.tensors))
    limits.check_nesting(contents.header)
    tensors, dtypes = {}, {}
    for name, values in contents.tensors.items():
        array = _storable(name, values, path)
        if array.dtype.name not in _SAFETENSORS_DTYPES:
            dtypes[name], array = array.dtype.name, array[..., None].view(np.uint8)
        tensors[name] = array
    # The checksum skips the index of safetensors, so the header repeats what the index says.
    header = contents.header | {"dtypes": dtypes, "layout": _layout(tensors)}
    text = json.dumps(header, default=_plain_scalar)
    limits.HEADER_BYTES.check(len(text))
    entries = {
        "jaxgrad.format": str(version_for(contents.header.get("model"))),
        "jaxgrad.header": text,
        "jaxgrad.sha256": _checksum(text, tensors),
    }
    try:
        data = safetensors.numpy.save(tensors, entries)
    except safetensors.SafetensorError as error:  # Escaping can take a header past the limit.
        raise unwritable(path, f"{error}. {limits.HEADER_BYTES.cure}") from error
    limits.HEADER_BYTES.check(_header_size(data))
    return data


def _storable(name: str, values: np.ndarray, path: FilePath) -> np.ndarray:
    if name == "__metadata__":
        raise unwritable(path, f"safetensors reserves the name {name!r}. Rename that variable.")
    array = np.asarray(values)
    if array.dtype != bool and not _NUMERIC_DTYPE.fullmatch(array.dtype.name):
        raise unwritable(
            path,
            f"{name!r} holds {array.dtype.name}, and a file holds only booleans and numbers of a "
            "fixed width. Keep it in a plain attribute, or in the metadata.",
        )
    # safetensors would swap other bytes itself, after they had gone into the checksum.
    native = array.dtype if array.dtype.isnative else array.dtype.newbyteorder()
    return np.asarray(array, native, order="C")


def _plain_scalar(value: object) -> Json:
    """A PyTorch layer keeps its options as they were given, which may be as NumPy's scalars."""
    if isinstance(value, np.generic):
        return value.item()
    raise TypeError(f"A file's header cannot hold a {type(value).__name__}.")


def _header_size(data: bytes) -> int:
    return int.from_bytes(data[:8], "little")


def _layout(tensors: NamedArrays) -> dict[str, Json]:
    return {name: [array.dtype.name, list(array.shape)] for name, array in tensors.items()}


def _checksum(text: str, tensors: NamedArrays) -> str:
    hasher = hashlib.sha256(text.encode())
    for name in sorted(tensors):
        hasher.update(name.encode() + tensors[name].tobytes())
    return hasher.hexdigest()


def _numeric_dtype(name: str) -> np.dtype:
    if not _NUMERIC_DTYPE.fullmatch(name):
        raise ValueError(f"{name} is not a type of number")
    return jnp.dtype(name)
