"""The file on disk: safetensors, with a versioned header, written atomically.

The metadata of safetensors holds three strings: the format's version, the header as JSON, and a
checksum of that header and the tensors. Models and checkpoints share this form.

A reader looks at each part only once the smaller parts before it have passed: the first bytes, the
index of safetensors, the tensors, the header. So a wrong file costs little, however large it is.
"""

import contextlib
import dataclasses
import hashlib
import io
import json
import os
import re
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple, TypeAlias

import jax.numpy as jnp
import msgspec
import numpy as np
import safetensors
import safetensors.numpy

from jaxgrad._aten.ops import OPERATIONS
from jaxgrad._base.types import FilePath, Json

FORMAT_VERSION = 3
"""The newest. Each version only adds to what a recipe can say, so no file needs a migration."""

_STEPS_OF_VERSION_2 = ("detach", "held_batch_norm")
_OPERATIONS_OF_VERSION_3 = frozenset(["binary_cross_entropy", "listed", "special_xlog1py"])

_SAFETENSORS_DTYPES = frozenset(
    ["bool", "float16", "float32", "float64"]
    + [f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)]
)
_NUMERIC_DTYPE = re.compile(r"(u?int|b?float|complex)\d\w*")
_MALFORMED = (
    *(ValueError, TypeError, LookupError, ArithmeticError, AttributeError, RecursionError),
    msgspec.DecodeError,
)
"""What is raised on JSON of another form than the code expects."""
_LONG_HEADER = 2**20
"""Whatever a shorter one holds, it is soon decoded."""
_NESTED = dict, list, tuple


# How much a file may ask of its reader. The writer keeps to the same limits.


class LimitError(ValueError):
    """Its message is a clause, to follow "Cannot save" or "Cannot load"."""


class Limit(NamedTuple):
    most: int
    unit: str
    cure: str

    def check(self, count: int) -> None:
        if count > self.most:
            raise LimitError(f"it has more than the {self.most:,} {self.unit} allowed. {self.cure}")


# This one is also the limit of safetensors itself.
HEADER_BYTES = Limit(100_000_000, "bytes of header", "Keep large metadata in a file of its own.")
NESTING = Limit(200, "levels of nesting", "Flatten the metadata.")
TENSORS = Limit(200_000, "arrays", "Stack small arrays into larger ones.")
WRAPPERS = Limit(16, "nested wrappers and trees", "Save the inner model.")
MEMBERS = Limit(10_000, "members of an ensemble", "Save them in several files.")
STEPS = Limit(10_000, "steps in a chain", "Save the model in parts.")
NODES = Limit(100_000, "operations in a graph", "Save the model in parts.")


NamedArrays: TypeAlias = dict[str, np.ndarray]


@dataclasses.dataclass(frozen=True)
class Contents:
    header: dict[str, Json]
    tensors: NamedArrays
    has_checked_dtypes: bool = True
    """False for a file with no `layout`, whose checksum covers neither dtypes nor shapes."""


def write(path: FilePath, contents: Contents) -> None:
    """Afterwards `path` is the old file or the new one, whatever happens in between."""
    target = Path(os.path.realpath(path))  # Or the rename would replace a link with a file.
    try:
        data = _serialize(contents, path)
    except LimitError as error:
        raise unwritable(path, str(error)) from None
    target.parent.mkdir(parents=True, exist_ok=True)
    # Beside the target, as a rename is atomic only within one file system. A long name is cut, to
    # leave room for the suffix.
    draft = target.with_name(f".{target.name[:100]}.{secrets.token_hex(4)}.tmp")
    try:
        with draft.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())  # Or a power cut could leave the new name on an empty file.
        with contextlib.suppress(FileNotFoundError):  # A file that was private stays so.
            draft.chmod(target.stat().st_mode & 0o777)
        os.replace(draft, target)
    finally:
        draft.unlink(missing_ok=True)


def read(path: FilePath, *, needs_metadata: bool = False) -> Contents:
    """Unless it is needed, large metadata is left out of the header."""
    with _opened(path) as file:
        return _parse(file, path, needs_metadata=needs_metadata)


def read_bytes(path: FilePath) -> bytes:
    """For `parse` in another process. A file that is not jaxgrad's is refused before it is read."""
    with _opened(path) as file:
        _read_entries(file, path)
        return file.read()


def parse(data: bytes, path: FilePath) -> Contents:
    """The contents of a file's bytes. `path` is for errors."""
    with _within_limits(path):
        return _parse(io.BytesIO(data), path, needs_metadata=False)


def unreadable(path: FilePath, cause: str) -> ValueError:
    return ValueError(f"Cannot load {os.fspath(path)!r}: {cause}")


def unwritable(path: FilePath, cause: str) -> ValueError:
    return ValueError(f"Cannot save {os.fspath(path)!r}: {cause}")


def check_nesting(value: Json) -> None:
    """Goes level by level, because recursion is what deep nesting breaks."""
    level, depth = [value], 0
    while level:
        depth += 1
        NESTING.check(depth)
        # By identity, so that a list that holds itself twice does not double each level.
        inner = {
            id(item): item
            for outer in level
            for item in (outer.values() if isinstance(outer, dict) else outer)
            if isinstance(item, _NESTED)
        }
        level = list(inner.values())


@contextlib.contextmanager
def _within_limits(path: FilePath) -> Iterator[None]:
    try:
        yield
    except LimitError as error:
        raise unreadable(path, str(error)) from None


@contextlib.contextmanager
def _opened(path: FilePath) -> Iterator[BinaryIO]:
    with Path(path).open("rb") as file, _within_limits(path):
        yield file if file.seekable() else io.BytesIO(file.read())  # A pipe tells no length.


class _Entries(msgspec.Struct, rename=lambda name: f"jaxgrad.{name}"):
    """The metadata of safetensors. msgspec passes over other fields without building them."""

    format: str = "0"
    header: str = ""
    sha256: str = ""


class _Index(msgspec.Struct):
    entries: _Entries | None = msgspec.field(default=None, name="__metadata__")


class _Extent(msgspec.Struct):
    data_offsets: tuple[int, int] = (0, 0)


class _WithMetadata(msgspec.Struct):
    metadata: msgspec.Raw


def _parse(file: BinaryIO, path: FilePath, *, needs_metadata: bool) -> Contents:
    entries = _read_entries(file, path)
    try:
        tensors = safetensors.numpy.load(file.read())
    except (safetensors.SafetensorError, *_MALFORMED) as error:
        raise unreadable(path, f"it is cut short or damaged ({error}).") from error
    if entries.sha256 != _checksum(entries.header, tensors):
        raise unreadable(path, "it is damaged: its contents do not match its checksum.")

    try:
        header = _decoded_header(entries.header, needs_metadata=needs_metadata)
        dtypes, layout = header.pop("dtypes"), header.pop("layout", None)
        is_altered = layout is not None and layout != _layout(tensors)
        for name, dtype in dtypes.items():
            tensors[name] = tensors[name].view(_numeric_dtype(dtype)).squeeze(-1)
    except _MALFORMED as error:
        raise unreadable(path, f"its header is damaged ({error!r}).") from error
    if is_altered:
        raise unreadable(path, "it is damaged: its dtypes or shapes do not match its checksum.")
    check_nesting(header)
    if not isinstance(header.get("metadata", {}), dict):
        raise unreadable(path, "its header is damaged (the metadata is not a dict).")
    return Contents(header, tensors, has_checked_dtypes=layout is not None)


def _read_entries(file: BinaryIO, path: FilePath) -> _Entries:
    """Raises unless the index is that of a file which this release can read. Then rewinds."""
    # safetensors begins with its index: the length in 8 bytes, and then JSON.
    start, length = file.read(9), file.seek(0, os.SEEK_END)
    if start[8:] not in (b"{", b""):
        # torch.save writes a zip archive, or in its older format a pickle.
        hint = " It may be PyTorch's: see from_torch." if start.startswith((b"PK", b"\x80")) else ""
        raise unreadable(path, f"it is not a jaxgrad file, nor safetensors.{hint}")
    size = _header_size(start)
    if length < 8 + max(size, 1):
        raise unreadable(path, f"it is cut short, at {length:,} bytes, inside its header.")
    HEADER_BYTES.check(size)
    file.seek(8)
    index = file.read(size)
    try:
        entries = msgspec.json.decode(index, type=_Index).entries or _Entries()
        version = int(entries.format)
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

    # Each tensor has an object, as have the index itself and the entries.
    TENSORS.check(index.count(b"}") - entries.header.count("}") - 2)
    try:
        extents = msgspec.json.decode(index, type=dict[str, _Extent]).values()
    except _MALFORMED as error:
        raise unreadable(path, f"its header is damaged ({error}).") from error
    whole = 8 + size + max(each.data_offsets[1] for each in extents)
    if length != whole:
        raise unreadable(
            path, f"it is cut short or damaged: it has {length:,} bytes, and lists {whole:,}."
        )
    file.seek(0)
    return entries


def _decoded_header(text: str, *, needs_metadata: bool) -> Json:
    """As Python's objects, JSON can take thirty times the memory of its text."""
    if len(text) < _LONG_HEADER:
        return json.loads(text)
    rest = _without_metadata(text)
    # The metadata is the user's, and may hold anything. A long recipe is mostly names.
    if sum(map(rest.count, "[{,")) > 2 * _LONG_HEADER + len(rest) // 6:
        raise ValueError("it has far more values than any model needs")
    return json.loads(text if needs_metadata else rest)


def _without_metadata(text: str) -> str:
    key = '"metadata": '
    found = text.find(key + "{")
    if found < 0:
        return text
    # msgspec measures it without decoding, once what it would refuse is masked at equal length.
    plain = text.replace("NaN", "100").replace("Infinity", "10000000").replace("\\ud", "\\u0")
    start, length = found + len(key), len(msgspec.json.decode(plain, type=_WithMetadata).metadata)
    return text[:start] + "{}" + text[start + length :]


def _serialize(contents: Contents, path: FilePath) -> bytes:
    TENSORS.check(len(contents.tensors))
    check_nesting(contents.header)
    tensors, dtypes = {}, {}
    for name, values in contents.tensors.items():
        array = _storable(name, values, path)
        if array.dtype.name not in _SAFETENSORS_DTYPES:
            # Such as bfloat16. Each number is stored as its bytes, along one more axis.
            dtypes[name] = array.dtype.name
            array = array[..., None].view(np.uint8)
        tensors[name] = array
    # The checksum skips the index of safetensors, so the header repeats what the index says.
    header = contents.header | {"dtypes": dtypes, "layout": _layout(tensors)}
    text = json.dumps(header, default=_plain_scalar)
    HEADER_BYTES.check(len(text))
    # A file gets the oldest version that holds its model, so that older releases read it.
    recipe = contents.header.get("model")
    version = 1 if _fits_version_1(recipe) else 2 if _fits_version_2(recipe) else 3
    entries = {
        "jaxgrad.format": str(version),
        "jaxgrad.header": text,
        "jaxgrad.sha256": _checksum(text, tensors),
    }
    try:
        data = safetensors.numpy.save(tensors, entries)
    except safetensors.SafetensorError as error:  # Escaping can take a header past the limit.
        raise unwritable(path, f"{error}. {HEADER_BYTES.cure}") from error
    HEADER_BYTES.check(_header_size(data))
    return data


def _fits_version_1(recipe: Json) -> bool:
    match recipe:
        case {"kind": "mlp", "options": options}:
            is_new = "bias" in options or "omega" in options
            return isinstance(options["in_features"], list) and not is_new
        case {"kind": "chain", "steps": steps}:
            return not any(step["op"] in _STEPS_OF_VERSION_2 for step in steps)
        case {"kind": "standardized", "model": inner} | {"kind": "tree", "networks": inner}:
            has_only_old_keys = recipe.keys() <= {"kind", "columns", "model", "networks"}
            return has_only_old_keys and _fits_version_1(inner)
        case {"kind": "custom"}:
            return True
    return False


def _fits_version_2(recipe: Json) -> bool:
    match recipe:
        case {"kind": "grid" | "calibrated"}:
            return False
        case {"kind": "mlp", "options": {"omega": _} | {"embedded": _}}:
            return False
        case {"kind": "standardized", "model": inner}:
            has_axis = any("axis" in each for each in recipe.get("inputs", ()))
            is_new = has_axis or recipe.keys() & {"target_axis", "gives_logs", "is_masked"}
            return not is_new and _fits_version_2(inner)
        case {"kind": "tree", "networks": inner}:
            return "has_inner_boxes" not in recipe and _fits_version_2(inner)
        case {"kind": "ensemble", "members": members}:
            return all(map(_fits_version_2, members))
        case {"kind": "graph", "evaluation": evaluation, "training": training}:
            nodes = evaluation["nodes"] + (training["nodes"] if training else [])
            is_new = any(node["op"] in _OPERATIONS_OF_VERSION_3 for node in nodes)
            programs = filter(None, (evaluation, training))
            has_one_output = all(isinstance(each["output"], str) for each in programs)
            # A release would draw anew in each call, and by the chunk.
            draws = any(OPERATIONS[node["op"]].key_name == "rng" for node in evaluation["nodes"])
            return has_one_output and not (is_new or draws)
    return True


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


# Which of a file's tensors are the model's. A checkpoint also has those of its run.

TRAINING = "training/"
"""The prefix of the tensors that only a checkpoint has."""
BEST = f"{TRAINING}best."


def latest_weights(contents: Contents) -> NamedArrays:
    if "training" not in contents.header:  # Then the prefix is part of a layer's name.
        return contents.tensors
    return {name: v for name, v in contents.tensors.items() if not name.startswith(TRAINING)}


def best_weights(contents: Contents, path: FilePath) -> NamedArrays:
    """The weights after the epoch with the least validation loss."""
    if "training" not in contents.header:
        raise unreadable(
            path, "it was written by save, not by fit, so it has no best epoch. Omit best=True."
        )
    losses = contents.tensors.get(f"{TRAINING}val_loss")
    if losses is None:
        raise unreadable(
            path,
            "its run had no validation, so it has no best epoch. Omit best=True, or pass "
            "validation= to fit.",
        )
    if losses.ndim != 1 or len(losses) == 0 or losses.dtype.kind != "f":
        raise unreadable(path, "its validation losses are damaged.")
    kept = {n.removeprefix(BEST): v for n, v in contents.tensors.items() if n.startswith(BEST)}
    if kept:
        return kept
    # Only a run with patience keeps a copy of its best weights, but the last may be the best.
    epoch, last = int(np.argmin(losses)), len(losses) - 1
    if epoch != last:
        raise unreadable(
            path,
            f"its best epoch was {epoch}, but it has only the weights of epoch {last}, because "
            "its run had no patience. Omit best=True to load those, or train again.",
        )
    return latest_weights(contents)
