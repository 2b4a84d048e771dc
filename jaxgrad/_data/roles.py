"""Which parts of an item are the model's inputs, which is the target, and which are left out.

One rule serves a Dataset's items, a loader's batches and a dict of arrays. Parts with names go to
the model's arguments of those names, and the parts of a tuple go to its arguments in their order.
"""

import dataclasses
import datetime
import difflib
import os
import re
import uuid
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from jaxgrad._base import checks
from jaxgrad._base.types import External, Shape
from jaxgrad._data.columns import library_of, to_numpy

TargetName: TypeAlias = str | int
"""A key, a position or a column, passed as `y`."""
Path: TypeAlias = tuple[str | int, ...]
"""The keys that lead from an item to one of its parts."""

USUAL_TARGETS = ("y", "label", "labels", "target", "targets")
USUAL_INDICES = ("index", "indices", "idx", "id", "__index_level_0__")
SEVERAL_TARGETS = (
    "The target of each item is a tuple or a dict, but a loss is given one array. Join the parts, "
    "as torch.cat does, and take them apart in the loss. Or make them inputs, compute the loss in "
    'forward, and pass loss="model". Or, of the entries of a dict, name one of them as y.'
)
_NOT_NUMBERS = str | bytes | os.PathLike | Mapping | datetime.date | np.datetime64 | uuid.UUID
_MOST_PARTS = 16
"""To look at, since a list may also be a long row."""
_ENOUGH_ITEMS = 4
"""To tell an index from a label by its values."""
_AS_A_DICT = "Make each item a dict, by the names of the model's arguments"
_LENGTHS = re.compile(r"(^|_)(len|length)s?$")
_MASK = re.compile(r"(^|_)masks?$")
"""Arguments whose values can be told from a target's."""
_TO_RECONSTRUCT = "To reconstruct an input, make each item (x, x)."


@dataclasses.dataclass(frozen=True)
class Signature:
    """What a model takes. The defaults stand for a model that is not known."""

    names: tuple[str, ...] = ()
    """Of its arguments."""
    required: tuple[str, ...] = ()
    nullable: tuple[str, ...] = ()
    """Those whose default is None."""
    places: tuple[str, ...] = ()
    """Those that the parts of a tuple can fill, in their order."""
    has_args: bool = False
    has_kwargs: bool = True
    takes_array: bool = True
    """Whether a sole input may come without its name."""
    takes_keywords: bool = True
    reads_dict: Callable[[Sequence[str]], bool] | None = dataclasses.field(
        default=None, compare=False
    )
    """Whether it looks into its one argument, if that is a dict with these keys."""
    target: TargetName | None = None
    """What it was told is the target, in the same call or when it was last trained."""
    columns: tuple[str, ...] | None = None
    target_columns: tuple[str, ...] | None = None
    """These two are those of the frame that it was last trained on."""

    @property
    def least(self) -> int:
        """The number of inputs that it needs."""
        return max(1, len(self.required))


ONE_ARRAY = Signature(("x",), ("x",), places=("x",), has_kwargs=False, takes_keywords=False)


@dataclasses.dataclass(frozen=True)
class Roles:
    inputs: dict[str | None, Path]
    """By the names of the model's arguments. A sole input that needs no name is under None."""
    target: Path | None = None
    nones: tuple[Path, ...] = ()
    """The inputs that are None. The model gets them when it is called."""
    doubt: str = ""
    """Why no part is the target, though one of them may be."""
    may_hold_target: bool = False
    """Whether a part that was left out may well be the target."""
    suspects: tuple[str, ...] = ()
    """Inputs that the model does not ask for, and that are named like a target or an index."""
    hint: str = ""
    """What was left out, for errors about the shape of the rest."""
    has_several_targets: bool = False
    """Whether the target is a tuple or a dict. Parts of one shape can be read as one array."""

    def require_one_target(self) -> None:
        if self.has_several_targets:
            raise TypeError(SEVERAL_TARGETS)

    def split(self, item: External) -> tuple[External, External | None]:
        """The `x` and `y` of an item or a batch, as they are. Several inputs are a dict."""
        for path in self.nones:
            if part_at(item, path) is not None:
                raise ValueError(
                    f"{shown(path)} is None in some items and not in others. Fill it in for all."
                )
        x = {name: part_at(item, path) for name, path in self.inputs.items()}
        return x.get(None, x), None if self.target is None else part_at(item, self.target)


def is_name(y: object) -> bool:
    return isinstance(y, str | int | np.integer) and not isinstance(y, bool)


def find_roles(
    name: str,
    items: Sequence[External],
    y: TargetName | None,
    signature: Signature,
    positions: Sequence[np.ndarray] = (),
) -> Roles:
    """From some items, or with no `positions` from one batch. `name` is what errors call the data.

    `positions` are the ways to number the items, as within a `Subset` and within its whole.
    """
    sample = _Sample(name, items, positions)
    item = items[0]
    if entries_of(item) is not None:
        return _noting_target(sample, _of_entries(sample, y, signature))
    if _is_tuple(item, y, signature):
        return _noting_target(sample, _of_tuple(sample, y, signature))
    if y is not None:
        raise TypeError(
            f"y={y!r} names a part of each item, but the items of {name} have no parts: each is "
            f"one {type(item).__name__}. Pass the targets themselves as y."
        )
    return Roles({None: ()})


def entries_of(item: External) -> Mapping[str, External] | None:
    if isinstance(item, Mapping):
        return item
    if hasattr(item, "__array__"):
        return None
    if dataclasses.is_dataclass(item):
        return {field.name: getattr(item, field.name) for field in dataclasses.fields(item)}
    # A batch of a class of the user's own, such as one with a `pin_memory` method.
    own = {key: part for key, part in getattr(item, "__dict__", {}).items() if key[0] != "_"}
    holds_tensors = any(library_of(v) == "torch" and hasattr(v, "shape") for v in own.values())
    return own if holds_tensors else None


def part_at(item: External, path: Path) -> External:
    for key in path:
        is_field = isinstance(key, str) and not isinstance(item, Mapping)
        item = getattr(item, str(key)) if is_field else item[key]
    return item


def shown(path: Path) -> str:
    return repr(path[-1]) if isinstance(path[-1], str) else f"part {path[-1]}"


def has_parts(item: object) -> bool:
    """Whether it is a dict, or a sequence of things so unlike that they cannot be one array."""
    if entries_of(item) is not None:
        return True
    if not isinstance(item, tuple | list) or len(item) < 2:
        return False
    if any(isinstance(part, Mapping) for part in item[:_MOST_PARTS]):
        return True
    outlines = [_outline(part) for part in item[:_MOST_PARTS]]
    # Lists of unequal length are more likely a ragged row.
    are_lists = all(isinstance(part, tuple | list) for part in item[:_MOST_PARTS])
    return len(set(outlines)) > 1 and not are_lists


def holds_arrays(item: Sequence[object]) -> bool:
    return bool(item) and (isinstance(item[0], Mapping) or bool(getattr(item[0], "shape", ())))


def is_numbers(part: External) -> bool:
    """Whether it is not plainly something else, such as text, a path or a date."""
    while True:
        if isinstance(part, list | tuple) and part:
            part = part[0]
        elif isinstance(part, np.ndarray) and part.size:
            part = part[(0,) * part.ndim] if part.dtype.kind in "OUSM" else 0
        elif library_of(part) in ("pandas", "polars", "pyarrow") and _is_column(part):
            first = part.iloc[0] if hasattr(part, "iloc") else part[0]
            part = first.as_py() if hasattr(first, "as_py") else first
        else:
            return not isinstance(part, _NOT_NUMBERS)


def _is_column(part: External) -> bool:
    return hasattr(part, "__len__") and not hasattr(part, "columns") and len(part) > 0


def _outline(part: object) -> Shape:
    return (len(part),) if isinstance(part, tuple | list) else tuple(getattr(part, "shape", ()))


class _Sample(NamedTuple):
    name: str
    items: Sequence[External]
    positions: Sequence[np.ndarray]

    @property
    def is_large_enough(self) -> bool:
        """Whether a pattern in its values is unlikely to be chance. A batch is taken to be."""
        return len(self.items) >= _ENOUGH_ITEMS or not self.positions

    def first(self, path: Path) -> External:
        return part_at(self.items[0], path)

    def has_axes(self, path: Path) -> bool:
        """Whether a row of it is more than one number."""
        part = self.first(path)
        if self.positions:
            return bool(_outline(part))
        if isinstance(part, tuple | list):
            return bool(part) and bool(_outline(part[0]))
        return len(_outline(part)) > 1

    def is_index(self, path: Path) -> bool:
        """Whether it numbers the items, from 0 or from anywhere else."""
        part = self.first(path)
        if part is None or not is_numbers(part) or self.has_axes(path):
            return False
        try:
            values = [part_at(item, path) for item in self.items] if self.positions else part
            numbers = [each.item() if hasattr(each, "item") else each for each in values]
        except (LookupError, TypeError, ValueError):  # A bad item is reported when it is used.
            return False
        if any(type(each) is not int for each in numbers):
            return False
        numberings = self.positions or [np.arange(len(numbers))]
        offsets = [set((np.array(numbers) - each).tolist()) for each in numberings]
        if len(set(numberings[0].tolist())) >= _ENOUGH_ITEMS:
            return any(len(each) == 1 for each in offsets)
        # A few labels may equal their positions by chance, so only an index's usual places count.
        return {0} in offsets and path[-1] in (0, len(self.items[0]) - 1)

    def is_extra(self, path: Path) -> bool:
        """Whether it only says which item this is."""
        part = self.first(path)
        return self.is_index(path) or not (is_numbers(part) or isinstance(part, Mapping))


def _noting_target(sample: _Sample, roles: Roles) -> Roles:
    path, target = roles.inputs.get(None), roles.target
    part = sample.first(target) if target else None
    is_group = isinstance(part, tuple | list) and any(hasattr(each, "shape") for each in part[:1])
    # In a batch, a tuple of numbers is one for each row.
    if is_group or (isinstance(part, tuple) and sample.positions) or entries_of(part) is not None:
        return dataclasses.replace(roles, has_several_targets=True)
    # Whoever names the image of (image, label) as the target gives the label to the model.
    if not (path and target) or sample.has_axes(path) or not sample.has_axes(target):
        return roles
    hint = f" The target is {shown(target)}, so the input is {shown(path)}. {_TO_RECONSTRUCT}"
    return dataclasses.replace(roles, hint=roles.hint + hint)


# Parts that have names.


def _of_entries(sample: _Sample, y: TargetName | None, signature: Signature) -> Roles:
    entries = entries_of(sample.items[0])
    assert entries is not None
    checks.input_names(f"an item of {sample.name}" if sample.positions else sample.name, entries)
    paths: dict[str, Path] = {key: (key,) for key in entries}
    if y is None:
        is_its_argument = len(paths) == 1 and paths.keys() <= set(signature.names)
        if is_its_argument and not (
            signature.takes_keywords or signature.target or sample.positions
        ):
            return _all_of(paths)  # An MLP takes {"x": x} by keyword, and checkpoints record that.
        if len(paths) > 1:
            paths.pop(str(signature.target), None)
        example = next((key for key in entries if key in USUAL_TARGETS), list(entries)[-1])
        doubt = (
            f"The entries of {sample.name} are {checks.listing(entries)}. If one of them is the "
            f"target, name it, as in y={example!r}. Without a name, a Dataset's item is (x, y)."
        )
        roles = _by_name(sample, paths, signature, has_target=False)
        left = (key for key in entries if (key,) not in roles.inputs.values())
        is_likely = any(key in (*USUAL_TARGETS, signature.target) for key in left)
        return dataclasses.replace(roles, doubt=doubt, may_hold_target=is_likely)
    if y not in paths:
        raise ValueError(
            f"y={y!r} is not among the entries of {sample.name}: {checks.listing(entries)}."
        )
    target = paths.pop(str(y))
    return dataclasses.replace(_by_name(sample, paths, signature, has_target=True), target=target)


def _by_name(
    sample: _Sample, paths: dict[str, Path], signature: Signature, has_target: bool
) -> Roles:
    """The inputs among `paths`. With `has_target`, the target is known to be none of them."""
    named = signature.names if signature.takes_keywords else ()
    taken = {key: path for key, path in paths.items() if key in named}
    rest = {key: path for key, path in paths.items() if key not in taken}
    nones = [path for path in rest.values() if sample.first(path) is None]
    rest = {k: path for k, path in rest.items() if path not in nones}
    rest = {k: path for k, path in rest.items() if is_numbers(sample.first(path))}
    if not (taken or rest):
        raise ValueError(
            f"Besides the target, {sample.name} holds no numbers to give the model"
            + (f": it has only {checks.listing(paths)}." if paths else ".")
        )

    if signature.has_kwargs:
        if doubt := _misspelt(sample, rest, taken, signature):
            checks.warn(f"{doubt} It goes to the model's **kwargs, which may ignore it.")
        if taken or len(signature.required) != 1:
            taken |= rest
    if not taken and signature.takes_array and signature.least == 1:
        if signature.reads_dict and signature.reads_dict(list(rest)):
            return _all_of(rest, nones)
        return Roles({None: _sole_input(sample, rest, signature, has_target)})
    if not signature.has_kwargs and (doubt := _misspelt(sample, rest, taken, signature)):
        raise ValueError(f"{doubt} Rename it, or if it is no input, drop it.")
    missing = [key for key in signature.required if key not in taken]
    if missing and not signature.takes_array and rest:
        return _all_of(taken | rest)  # Its own check says what it takes, with the shapes.
    if missing:
        raise ValueError(
            f"The model takes the inputs {checks.listing(signature.required)} by name, but "
            f"{sample.name} lacks {checks.listing(missing)}. Its entries, without any target, are "
            f"{checks.listing(paths)}. An input may be None, but the target cannot also be one."
        )
    roles = _without_nones(sample, taken, signature)
    targets = () if has_target else USUAL_TARGETS
    suspects = tuple(
        key
        for key in taken
        if (key in targets and key not in signature.required)
        or (key in USUAL_INDICES and key not in signature.names)
    )
    nones = [*roles.nones, *(nones if signature.has_kwargs else ())]
    return dataclasses.replace(
        roles, nones=tuple(nones), suspects=suspects if len(taken) > 1 else ()
    )


def _all_of(paths: dict[str, Path], nones: Sequence[Path] = ()) -> Roles:
    return Roles(dict(paths.items()), nones=tuple(nones))


def _sole_input(
    sample: _Sample, paths: dict[str, Path], signature: Signature, has_target: bool
) -> Path:
    """The entry for a model of one input, whose argument has another name."""
    usual = USUAL_INDICES if has_target else USUAL_INDICES + USUAL_TARGETS
    keys = [key for key in paths if key in signature.names[:1]]
    keys = keys or [key for key in paths if key not in usual]
    if len(keys) > 1:
        keys = [key for key in keys if sample.has_axes(paths[key])] or keys
    if len(keys) != 1:
        argument = signature.names[0] if signature.names else "x"
        raise TypeError(
            f"The model takes one array, but {sample.name} has the entries "
            f"{checks.listing(paths)}. Name the input {argument!r}, as the model's argument is, "
            "or if several entries are its columns, join them in an array or a frame."
        )
    others = {key: path for key, path in paths.items() if key != keys[0]}
    if lost := [key for key in others if key in signature.names and key not in usual]:
        raise ValueError(
            f"The model was converted or standardized on one array, so it would not get "
            f"{checks.listing(lost)}. Make it anew, from rows that have all its inputs."
        )
    taken = dict.fromkeys(signature.names[:1], paths[keys[0]])
    if doubt := _misspelt(sample, others, taken, signature):
        raise ValueError(f"{doubt} Rename it, or if it is no input, drop it.")
    return paths[keys[0]]


def _misspelt(
    sample: _Sample, rest: dict[str, Path], taken: dict[str, Path], signature: Signature
) -> str | None:
    """Names an entry that no argument takes, but that is named much like one that got nothing."""
    unfilled = [key for key in signature.places if key not in taken]
    unfilled += [key for key in signature.nullable if key not in taken]
    endings = {_words(key)[-1] for key in taken}
    for key, path in rest.items():
        if key in USUAL_TARGETS or key in USUAL_INDICES:
            continue
        alike = difflib.get_close_matches(key.lower(), unfilled, 1, cutoff=0.85)
        # "mask", "attn_mask" and "attention_mask" are one thing, unless the model has its mask.
        ending = _words(key)[-1]
        if ending not in endings and sample.has_axes(path):
            alike += [each for each in unfilled if _words(each)[-1] == ending]
        if alike:
            return (
                f"{sample.name} has an entry {key!r}, which the model does not name, and no "
                f"{alike[0]!r}, which it does."
            )
    return None


def _words(name: str) -> list[str]:
    return name.lower().removesuffix("s").replace("-", "_").replace(" ", "_").split("_")


def _without_nones(sample: _Sample, taken: dict[str, Path], signature: Signature) -> Roles:
    """No array stands for None. An argument gets it by default, or else from whoever calls."""
    nones = {key: path for key, path in taken.items() if sample.first(path) is None}
    for key in nones:
        if key not in signature.required and key not in signature.nullable:
            raise ValueError(
                f"{key!r} is None in {sample.name}, but the model's argument has another default, "
                "which it would get. Make None its default, or leave the entry out."
            )
    inputs: dict[str | None, Path] = {k: path for k, path in taken.items() if k not in nones}
    if not inputs:
        raise ValueError(f"Every input in {sample.name} is None, so the model would get no rows.")
    return Roles(inputs, nones=tuple(nones.values()))


# Parts that have positions.


def _is_tuple(item: External, y: TargetName | None, signature: Signature) -> bool:
    """A list may be the parts of an item, or one row of numbers."""
    if not isinstance(item, list):
        return isinstance(item, tuple)
    return y is not None or signature.least > 1 or holds_arrays(item) or has_parts(item)


def _of_tuple(sample: _Sample, y: TargetName | None, signature: Signature) -> Roles:
    item = sample.items[0]
    paths: list[Path] = [(position,) for position in range(len(item))]
    fields = dict(zip(getattr(item, "_fields", ()), paths, strict=False))
    doubt, hint, target, is_guessed = "", "", None, False
    if y is not None:
        target = _named_part(sample, y, fields)
    elif len(item) > 2 and len(usual := [key for key in fields if key in USUAL_TARGETS]) == 1:
        target = fields[usual[0]]
    elif earlier := _as_in_training(sample, fields, signature):
        target = earlier
        hint = f" The target is taken to be {shown(earlier)}, as when the model was last trained."
    elif fields and len(item) > 2 and _are_arguments(fields, signature):
        others = [p for key, p in fields.items() if key not in signature.names]
        others = [path for path in others if not sample.is_extra(path)]
        if len(others) == 1:
            target = others[0]
        else:
            doubt = _which_is_the_target(sample, fields)
    else:
        paths, target, doubt = _unnamed(sample, paths, signature)
        is_guessed = True
    paths = [path for path in paths if path != target]
    fields = {key: path for key, path in fields.items() if path in paths}

    if len(item) > 2 and _are_arguments(fields, signature):
        roles = _by_name(sample, fields, signature, target is not None)
    else:
        roles = _by_position(sample, paths, target, signature)
    if is_guessed and target:
        _refuse_if_swapped(sample, roles, target)
    for key, path in fields.items():
        if key in signature.names and roles.inputs.get(key, path) != path:
            raise ValueError(
                f"The field {key!r} of the items of {sample.name} is not in the place of the "
                "model's argument of that name. Name all the inputs as its arguments are."
            )
    nones = roles.nones
    if len(signature.places) > 1 and not fields:  # Another item may have an input in such a gap.
        nones += tuple((place,) for place, part in enumerate(item[:-1]) if part is None)
    is_likely = target is None and len(item) > len(roles.inputs) + len(roles.nones) + 1
    return dataclasses.replace(
        roles,
        target=target,
        doubt=doubt,
        may_hold_target=is_likely,
        nones=nones,
        hint=roles.hint + hint,
    )


def _refuse_if_swapped(sample: _Sample, roles: Roles, target: Path) -> None:
    """(x, y, lengths) is as common as (x, lengths, y), and so it is with a mask."""
    (_, first), *others = roles.inputs.items()
    holds = lambda test, path: _holds_for_rows(test, sample, first, path)
    for name, path in others:
        if _MASK.search(str(name)):
            may_be = seems = _is_mask
        elif _LENGTHS.search(str(name)):
            may_be, seems = _may_be_length, _is_length
        else:
            continue
        is_only_one = holds(may_be, target) and not holds(may_be, path)
        if is_only_one or (sample.is_large_enough and holds(seems, target)):
            raise ValueError(
                f"In the items of {sample.name}, {shown(target)} would be the target, but its "
                f"values suit the model's {name!r}. Name the target, as in y={path[0]} or "
                f"y={target[0]}. For predict and select, which take no y, {_AS_A_DICT.lower()}."
            )


def _holds_for_rows(test: Callable[..., bool], sample: _Sample, *paths: Path) -> bool:
    try:
        rows: External = [[to_numpy("x", part_at(each, p)) for p in paths] for each in sample.items]
        if not sample.positions:
            rows = zip(*rows[0], strict=True)
        return all(test(*row) for row in rows)
    except (LookupError, TypeError, ValueError, RuntimeError):  # It is reported when it is used.
        return False


def _is_mask(x: np.ndarray, part: np.ndarray) -> bool:
    return part.size > 1 and part.shape[0] in x.shape and bool(np.isin(part, (0, 1)).all())


def _may_be_length(x: np.ndarray, part: np.ndarray) -> bool:
    return part.size == 1 and part.dtype.kind in "iu" and 0 < part.item() <= max(x.shape)


def _is_length(x: np.ndarray, part: np.ndarray) -> bool:
    """Whether all of the row beyond so many positions is padding."""
    return _may_be_length(x, part) and len(np.unique(x[part.item() :])) <= 1


def _as_in_training(sample: _Sample, fields: dict[str, Path], signature: Signature) -> Path | None:
    """The part that the model's last run named. `predict` and `select` have no `y` to name it."""
    item, name = sample.items[0], signature.target
    if name is None or len(item) <= signature.least or not _has_part(sample, name, fields):
        return None
    path = _named_part(sample, name, fields)
    if sample.is_extra(path):
        return None
    if len(item) == 2 and path == (0,) and _outline(item[0]) == _outline(item[1]):
        checks.warn(
            f"The items of {sample.name} are read as (y, x), since the model was trained with "
            f"y={name!r}. To leave no doubt, pass the inputs alone."
        )
    return path


def _are_arguments(fields: Mapping[str, Path], signature: Signature) -> bool:
    needed = signature.required or signature.names[:1]
    return bool(needed) and signature.takes_keywords and all(key in fields for key in needed)


def _has_part(sample: _Sample, y: TargetName, fields: dict[str, Path]) -> bool:
    count = len(sample.items[0])
    return y in fields if isinstance(y, str) else -count <= y < count


def _named_part(sample: _Sample, y: TargetName, fields: dict[str, Path]) -> Path:
    item = sample.items[0]
    if _has_part(sample, y, fields):
        return fields[y] if isinstance(y, str) else (int(y) % len(item),)
    for position, part in enumerate(item):  # As in (image, {"label": 3, "file": "cat.png"}).
        if isinstance(part, Mapping) and y in part:
            return position, y
    names = f", or one of {checks.listing(fields)}" if fields else ""
    raise ValueError(
        f"y={y!r} names no part of the items of {sample.name}, which have {len(item)}. Pass a "
        f"position from 0 to {len(item) - 1}{names}."
    )


def _unnamed(
    sample: _Sample, paths: list[Path], signature: Signature
) -> tuple[list[Path], Path | None, str]:
    """The parts that count, the target, and any doubt. The target follows the needed inputs."""
    least = 1 if isinstance(sample.first(paths[0]), Mapping) else signature.least
    if _is_nested(sample, paths, signature):
        least = 1
    kept = list(paths)
    for path in reversed(paths):
        if len(kept) > least + 1 and (sample.first(path) is None or sample.is_extra(path)):
            kept.remove(path)
    if len(kept) <= least:
        names = checks.listing(signature.required)
        return kept, None, f"Its items hold only the model's inputs, {names}." if least > 1 else ""
    doubt = _which_is_the_target(sample, {})
    if len(kept) == least + 1:
        # For a model of two inputs, (x, y, index) must not pass for (a, b, y).
        is_numbered = sample.is_large_enough and len(paths) > 2 and sample.is_index(kept[-1])
        return (kept[:-1], None, doubt) if is_numbered else (kept, kept[-1], "")
    if len(signature.places) > least or signature.has_args:
        raise ValueError(f"{doubt} For predict and select, which take no y, {_AS_A_DICT.lower()}.")
    return kept[:least], None, doubt


def _which_is_the_target(sample: _Sample, fields: dict[str, Path]) -> str:
    count = len(sample.items[0])
    example = repr(list(fields)[-1]) if fields else f"1 or y={count - 1}"
    return (
        f"The items of {sample.name} have {count} parts, and more than one could be the target, an "
        f"input or a weight. Name the target, as in y={example}. Weights go in sample_weight, "
        "and several targets in one array."
    )


def _is_nested(sample: _Sample, paths: list[Path], signature: Signature) -> bool:
    """As in ((a, b), y). For a model of one input, that pair is the rows of one array."""
    first = sample.first(paths[0])
    is_group = isinstance(first, tuple) or (isinstance(first, list) and holds_arrays(first))
    if not is_group or len(first) < 2:
        return False
    if signature.least == 1:
        return has_parts(first) and len(first) <= len(signature.places)
    return signature.least <= len(first) <= len(signature.places)


def _by_position(
    sample: _Sample, paths: list[Path], target: Path | None, signature: Signature
) -> Roles:
    if not paths:
        raise ValueError(
            f"Besides the target, the items of {sample.name} hold nothing. {_TO_RECONSTRUCT}"
        )
    has_target = target is not None
    if isinstance(first := sample.first(paths[0]), Mapping):
        checks.input_names(f"an item of {sample.name}", first)
        entries = {key: (*paths[0], key) for key in first}
        entries = {key: path for key, path in entries.items() if path != target}
        return _by_name(sample, entries, signature, has_target)
    if _is_nested(sample, paths, signature):
        paths, target = [(*paths[0], position) for position in range(len(first))], None

    kept, places = list(paths), signature.places
    for path in reversed(paths):
        is_late = target is not None and path > target
        is_extra = len(kept) > signature.least and sample.is_extra(path)
        # Among the inputs, an index may be meant for an argument that can do without one.
        if is_extra and (is_late or path == paths[0] or len(kept) > len(places)):
            kept.remove(path)
        elif len(kept) > signature.least and isinstance(sample.first(path), Mapping | str):
            kept.remove(path)
    while len(kept) > signature.least and sample.first(kept[-1]) is None:
        kept.pop()
    if len(places) < signature.least and signature.required:
        raise ValueError(
            f"The model takes {checks.listing(signature.required)} by name, and in no known order. "
            f"{_AS_A_DICT}."
        )
    if len(kept) < signature.least:
        raise ValueError(
            f"The model takes {checks.listing(signature.required)}, but besides any target the "
            f"items of {sample.name} have only {len(kept)} of them. An input may be None, but the "
            "target cannot also be one."
        )
    for place, path in enumerate(kept[signature.least :], signature.least):
        if place >= len(places) and not signature.has_args:
            break
        if (
            place >= len(places)
            or sample.is_index(path)
            or (target and target[0] and path > target)
        ):
            argument = repr(places[place]) if place < len(places) else "*args"
            raise ValueError(
                f"In the items of {sample.name}, {shown(path)} could be the model's {argument}, or "
                f"something to leave out. {_AS_A_DICT}."
            )

    used = kept[: max(1, len(places))]
    hint = ""
    if left := kept[len(used) :]:
        hint = f" The model takes no more inputs, so {shown(left[0])} of each item was left out."
    if len(used) == 1 and signature.takes_array:
        return Roles({None: used[0]}, hint=hint)
    roles = _without_nones(sample, dict(zip(places, used, strict=False)), signature)
    return dataclasses.replace(roles, hint=hint)
