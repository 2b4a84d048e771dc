"""Files that `save` would not write, under a valid checksum."""

import copy
import functools
import hashlib
import json
import operator
from pathlib import Path

import numpy as np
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


ODD_VALUES = [None, True, 0, -1, 2, 10**9, 10**30, 0.5, float("nan"), "", "x", "a.b", "tree"]
ODD_VALUES += [[], [0], [-1], [[1]], [10**9] * 9, {}, {"kind": "mlp"}, {"head.kernel": "f4,("}]
ODD_ARRAYS = [
    lambda array: array[None],
    lambda array: array.reshape(-1)[:1].reshape(()),
    lambda array: np.atleast_1d(array)[:0],
    lambda array: np.atleast_1d(array)[..., :1],
    lambda array: np.stack([array, array], -1).reshape(*array.shape[:-1], -1),
    lambda array: array.astype(np.int32),
    lambda array: array.astype(np.float16),
    lambda array: array.astype(bool),
    lambda array: array + 1,
    lambda array: np.flip(array),
]


def places(value, path=()):
    """The path of every value in some JSON."""
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield (*path, key)
            yield from places(value[key], (*path, key))


def mutated(header, tensors, rng):
    header, tensors = copy.deepcopy(header), dict(tensors)
    owner, is_removed = tensors, rng.random() < 0.15
    if rng.random() < 0.6:
        *path, key = rng.choice([p for p in places(header) if p[0] != "training" or len(p) == 1])
        owner, value = functools.reduce(operator.getitem, path, header), rng.choice(ODD_VALUES)
    else:
        key = rng.choice(sorted(tensors))
        value = np.array(rng.choice(ODD_ARRAYS)(tensors[key]), order="C")
    if is_removed:
        del owner[key]
    else:
        owner[key] = value
    return header, tensors
