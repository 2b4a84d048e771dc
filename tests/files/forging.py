"""Files that `save` would not write, under a valid checksum."""

import hashlib
import json
from pathlib import Path

import safetensors.numpy

FORMAT1 = Path(__file__).parents[1] / "fixtures" / "format1"


def opened(path):
    """A file's header and its tensors as they are stored."""
    with safetensors.safe_open(path, "numpy") as file:
        header = json.loads(file.metadata()["jaxgrad.header"])
    return header, safetensors.numpy.load_file(path)


def forge(path, header, tensors):
    text = header if isinstance(header, str) else json.dumps(header)
    hasher = hashlib.sha256(text.encode())
    for name in sorted(tensors):
        hasher.update(name.encode() + tensors[name].tobytes())
    entries = {"format": "1", "header": text, "sha256": hasher.hexdigest()}
    entries = {f"jaxgrad.{key}": value for key, value in entries.items()}
    path.write_bytes(safetensors.numpy.save(tensors, entries))
    return path


def without_optional_keys(path):
    """Rewrites a file as the first release would have written it."""
    header, tensors = opened(path)
    del header["layout"], header["keys"]
    return forge(path, header, tensors)


def with_index(source, path, name, **entry):
    """Changes what the index of safetensors says of one tensor, and nothing else."""
    data = source.read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    index = json.loads(data[8:end])
    index[name] |= entry
    text = json.dumps(index).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data[end:])
    return path
