"""Finds the state that a model keeps in Python from one call to the next.

A program is made from one call, so a counter or a generator would stand still in it. Comparing
results misses a branch that is seldom taken, but the state itself moves on every call. So all that
the model's code can reach is noted between calls. One change may be a cache that has been filled.
A second is state, unless the code only writes to it or prints it, as it does a log.
"""

import argparse
import collections
import dis
import functools
import gc
import io
import itertools
import operator
import pickle
import random
import re
import sys
import sysconfig
import types
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Literal, NamedTuple

import numpy as np
from flax import nnx

from jaxgrad._base.types import External

_SCALARS = frozenset([type(None), bool, int, float, str])
_SEQUENCES = (list, tuple, collections.deque)
_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator, np.random.BitGenerator)
_RECORDS = (types.SimpleNamespace, argparse.Namespace, collections.UserDict, collections.UserList)
FRAMEWORKS = ("torch", "flax", "jax", "numpy", "jaxgrad")
_LIBRARIES = (sysconfig.get_path("stdlib"), "site-packages", "dist-packages")
_WITH_GENERATORS = ("random", "numpy", "numpy.random")
_UNNAMED = """forward train eval __call__ __getattr__ __getitem__ __next__ __iter__ __enter__
    __bool__ __len__ __int__ __float__ __iadd__ __wrapped__ data""".split()
"""What runs, or is read, though no code names it."""
_FOLLOWED = ("__wrapped__", "dist", "_random_state")
"""The function behind a decorator, and the generator behind a distribution of SciPy's."""
_STORES = ("STORE_ATTR", "STORE_SUBSCR", "STORE_GLOBAL", "STORE_DEREF")
_ADDERS = ("append", "appendleft", "extend", "add", "add_", "update", "clear")
_REPORTS = re.compile(
    "_*(p?print|log|debug|info|warn|warning|error|write|report|add_scalars?|add_histogram"
    "|set_description|set_postfix|flush|refresh)(_.+)?"
)
"""The names of calls that show their arguments, and change no result."""
_SEEDED = ("default_rng", "Random", "RandomState")
_NEVER_SEEDED = ("SystemRandom", "urandom", "secrets")
MOST_ITEMS = 256
"""A larger container or array is data. Only its length is noted, since this runs on every call."""


class _Note(NamedTuple):
    kind: Literal["value", "draws", "length", "object", "unseen"]
    content: External
    names: tuple[str, ...]
    """By which code gets at it: an attribute or a variable, and then any keys."""


class Kept(NamedTuple):
    """The paths of what a model changes on every call, and reads."""

    draws: list[str]
    values: list[str]
    doubts: list[str]
    """What is often harmless: a container that grows, or a draw that may go unused."""


class Inventory:
    """What a model's code can reach by the names that it uses. It runs none of that code.

    Args:
        roots: The layers' attributes by path. A Flax model may stand for its own.
        layers: Those that the attributes belong to.
        content: Gives what another library's tensor holds, and None for any other object.
        ignored: Generators that are watched in another way.
    """

    def __init__(
        self,
        roots: Mapping[str, object],
        layers: Iterable[object] = (),
        content: Callable[[object], Hashable] = lambda value: None,
        ignored: Iterable[object] = (),
    ) -> None:
        self._content, self._ignored = content, set(map(id, ignored))
        self._notes: dict[str, _Note] = {}
        self._codes: list[types.CodeType] = []
        self._named = set(_UNNAMED)
        self._packages: set[str] = set()
        """Those that define a layer. Their code counts as the model's, wherever it is installed."""
        self._seen: dict[Hashable, object] = {}  # It holds them, so that no id is used twice.
        self._spaces: list[tuple[str, Mapping[str, object], set[str]]] = []
        """Each namespace with its path, and the names that have been looked up in it."""
        for layer in layers:
            self._seen[id(layer)] = layer
            self._enter_layer(type(layer))
        self._pending: list[tuple[str, object, tuple[str, ...]]] = [
            (path, value, (path.rpartition(".")[2],)) for path, value in roots.items()
        ]
        # A name leads to a method, whose code has more names.
        while True:
            while self._pending:
                self._visit(*self._pending.pop())
            for path, space, done in self._spaces:
                names = sorted((space.keys() & self._named) - done)
                done.update(names)
                self._pending += [(f"{path}.{name}", space.get(name), (name,)) for name in names]
            if not self._pending:
                break

    def changed_since(self, earlier: "Inventory") -> list[str]:
        if self._notes == earlier._notes:
            return []
        return [path for path, note in self._notes.items() if note != earlier._notes.get(path)]

    def kept_since(self, earlier: "Inventory", *, training: bool) -> Kept:
        """For a call that was not the first, and had the same rows as the one before."""
        kept = Kept([], [], [])
        for path in self.changed_since(earlier):
            note, old = self._notes[path], earlier._notes.get(path)
            if not (old and self._is_read(note)):
                continue
            if note.kind == "draws":
                # A LayerDrop often draws first, and only then looks at its mode or its rate.
                paths = kept.draws if training and not self._compares_with_zero() else kept.doubts
            elif note.kind == "length":
                # A list that is used up is an iterator by another name.
                is_used_up = old.kind == "length" and note.content < old.content
                paths = kept.values if is_used_up else kept.doubts
            elif note.kind == "value":
                paths = kept.values
            else:
                continue
            (paths if self._is_read(note, surely=True) else kept.doubts).append(path)
        return kept

    def is_assigned(self, name: str) -> bool:
        steps = itertools.chain.from_iterable(map(dis.get_instructions, self._codes))
        return any(step.opname == "STORE_ATTR" and step.argval == name for step in steps)

    def unseen(self) -> list[str]:
        """The sources that the code names, and in which a draw leaves no trace."""
        notes = self._notes.items()
        held = [p for p, note in notes if note.kind == "unseen" and note.names[0] in self._named]
        return [*held, *filter(None, map(_unseeded_in, self._codes))]

    def _is_read(self, note: _Note, *, surely: bool = False) -> bool:
        """By the last of its names that the code uses. With none, it gets there in another way."""
        # These read an entry without its key.
        first = -1 if self._named.isdisjoint(["values", "items"]) else 0
        used = [name for name in note.names if name in self._named][first:]
        for name in used:  # It grows by the names that get the value in turn.
            is_number = type(note.content) in (int, float) and name in note.names
            for code in self._codes:
                heirs = _heirs(code, name, is_number=is_number, surely=surely)
                if heirs is None:
                    return True
                used += {each for path in heirs for each in path[first:]}.difference(used)
        return not used

    def _compares_with_zero(self) -> bool:
        """Whether it has such a test as `draw < self.rate`, where every rate is 0."""
        for code in self._codes:
            for step, following in itertools.pairwise(dis.get_instructions(code)):
                if step.opname == "LOAD_ATTR" and following.argval in ("<", ">", ">="):
                    notes = [n for n in self._notes.values() if n.names[-1] == step.argval]
                    if notes and all(note.content == 0 for note in notes):
                        return True
        return False

    def _visit(self, path: str, value: External, names: tuple[str, ...]) -> None:
        kind = type(value)
        if kind in _SCALARS:
            self._notes[path] = _Note("value", value if value == value else "nan", names)
        elif issubclass(kind, (dict, set, *_SEQUENCES)):
            self._visit_container(path, value, names)
        else:
            self._notes[path] = _Note(*self._summary(value), names)
            if self._is_new(value, id(value)):
                self._enter(path, value, names)

    def _visit_container(self, path: str, value: External, names: tuple[str, ...]) -> None:
        base = next(each for each in (dict, set, *_SEQUENCES) if issubclass(type(value), each))
        length = base.__len__(value)
        self._notes[path] = _Note("length", length, names)
        # Under each name, since one layer may count in a list that another reads.
        if length > MOST_ITEMS or not self._is_new(value, (id(value), names[0])):
            return
        if base is dict:
            for key, item in list(dict.items(value)):
                if type(key) is str:
                    self._pending.append((f"{path}[{key!r}]", item, (*names, key)))
                else:
                    shown = key if type(key) in _SCALARS else hash(key)
                    self._pending.append((f"{path}[{shown}]", item, names))
        elif base is not set:
            items = enumerate(list(base.__iter__(value)))
            self._pending += [(f"{path}[{place}]", item, names) for place, item in items]
        if type(value) is not base:
            self._enter_object(path, value)

    def _summary(self, value: External) -> tuple[External, Hashable]:
        kind = type(value)
        if issubclass(kind, random.SystemRandom | itertools.cycle):
            return "unseen", None
        if issubclass(kind, _GENERATORS) and id(value) not in self._ignored:
            return "draws", _state_of(value)
        if issubclass(kind, np.ndarray | np.generic) and value.size <= MOST_ITEMS:
            return ("object", id(value)) if value.dtype.hasobject else ("value", value.tobytes())
        if issubclass(kind, int | float) or kind is itertools.count:
            return "value", repr(value)
        if kind is types.GeneratorType:
            return "value", repr(value.gi_frame and value.gi_frame.f_lasti)
        if kind.__module__ in ("builtins", "itertools") and hasattr(kind, "__length_hint__"):
            return "value", repr(operator.length_hint(value))
        content = self._content(value)
        return ("object", id(value)) if content is None else ("value", content)

    def _enter(self, path: str, value: External, names: tuple[str, ...]) -> None:
        """Goes on to what an object holds."""
        kind = type(value)
        parts: list[object] = []
        if kind is types.FunctionType:
            self._enter_function(path, value)
        elif kind is types.ModuleType:
            if value.__name__ in _WITH_GENERATORS or self._is_own(value.__name__):
                self._spaces.append((value.__name__, vars(value), set()))
        elif issubclass(kind, type):
            self._enter_class(value)
        elif nnx.Module in kind.__mro__:  # Flax's `issubclass` is slow.
            self._enter_layer(kind)
            for name, item in vars(value).items():
                if not str(name).startswith("_pytree__"):
                    self._pending.append((f"{path}.{name}".lstrip("."), item, (name,)))
        elif kind in (staticmethod, classmethod, property):
            parts = [value.fget if kind is property else value.__func__]
        elif kind is functools.partial:
            parts = [value.func, value.args, value.keywords]
        elif kind is types.MethodType:
            parts = [value.__self__, value.__func__]
        elif kind is types.BuiltinMethodType or kind is types.MethodWrapperType:
            parts = [value.__self__]
        elif hasattr(kind, "__next__") and not self._is_own(kind.__module__):
            # An iterator's place is in what it holds: another iterator, or a generator's variables.
            parts = [] if issubclass(kind, io.IOBase) else gc.get_referents(value)
        else:
            self._enter_object(path, value)
        self._pending += [(f"{path}<{place}>", part, names) for place, part in enumerate(parts)]

    def _enter_function(self, path: str, function: types.FunctionType) -> None:
        if function.__dict__:
            self._spaces.append((path, function.__dict__, set()))
        module = function.__globals__.get("__name__", "")
        if not self._is_own(module):
            return
        code = function.__code__
        uses = uses_of(code)
        self._codes += uses.codes
        self._named |= uses.names
        arguments = reversed(code.co_varnames[: code.co_argcount])
        held = dict(zip(arguments, reversed(function.__defaults__ or ()), strict=False))
        held |= function.__kwdefaults__ or {}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            held[name] = next(iter(gc.get_referents(cell)), None)  # It may be unassigned.
        self._pending += [(f"{path}.{name}", item, (name,)) for name, item in held.items()]
        for name in uses.globals_:
            self._pending.append((f"{module}.{name}", function.__globals__.get(name), (name,)))

    def _enter_object(self, path: str, value: object) -> None:
        """Of another library's object, such as a logger, only what is `_FOLLOWED`."""
        kind = type(value)
        try:  # `vars` would run a proxy's own code.
            space = object.__getattribute__(value, "__dict__")
        except AttributeError:
            space = {}
        if not (self._is_own(kind.__module__) or issubclass(kind, _RECORDS)):
            self._pending += [(f"{path}.{n}", space[n], (n,)) for n in _FOLLOWED if n in space]
            return
        self._enter_class(kind)
        slots = [name for each in kind.__mro__ for name in vars(each).get("__slots__", ())]
        space = {name: getattr(value, name, None) for name in slots} | space if slots else space
        self._spaces.append((path, space, set()))

    def _enter_layer(self, kind: type) -> None:
        package = kind.__module__.partition(".")[0]
        if package not in FRAMEWORKS:
            self._packages.add(package)
            self._enter_class(kind)

    def _enter_class(self, kind: type) -> None:
        for each in kind.__mro__:
            if self._is_own(each.__module__) and self._is_new(each, (id(each), "class")):
                self._spaces.append((each.__qualname__, vars(each), set()))

    def _is_new(self, value: object, key: Hashable) -> bool:
        is_new = key not in self._seen
        self._seen[key] = value
        return is_new

    def _is_own(self, module: object) -> bool:
        if type(module) is not str:  # A proxy's class has a property there.
            return False
        return not _is_library(module) or module.partition(".")[0] in self._packages


def doubt_about(paths: Iterable[str]) -> str:
    """The warning for what may be state, and may not."""
    return (
        f"The model uses {next(iter(paths))!r}, which changes in Python from one call to the next. "
        "jaxgrad compiles one call, so a result that depends on it stays as it is now. Count in a "
        "buffer or an nnx.Variable, and draw with torch or nnx.Rngs."
    )


@functools.lru_cache(1024)
def _is_library(module: str) -> bool:
    package = module.partition(".")[0]
    if package in FRAMEWORKS or package == "__main__":
        return package in FRAMEWORKS
    file = getattr(sys.modules.get(package), "__file__", None)
    return any(each in file for each in _LIBRARIES) if file else package in sys.stdlib_module_names


def _state_of(generator: External) -> Hashable:
    if isinstance(generator, random.Random):
        return random.Random.getstate(generator)
    if isinstance(generator, np.random.RandomState):
        return pickle.dumps(generator.get_state(legacy=False))
    bits: External = getattr(generator, "bit_generator", generator)
    return pickle.dumps(bits.state), getattr(bits.seed_seq, "n_children_spawned", None)


# What a function's bytecode shows. A notebook or a prompt may have kept no source.


class Uses(NamedTuple):
    codes: list[types.CodeType]
    """Its own, and those of its lambdas and comprehensions."""
    names: set[str]
    """Strings count too, for `state["step"]`."""
    globals_: list[str]


@functools.lru_cache(4096)
def uses_of(code: types.CodeType) -> Uses:
    inner = [uses_of(each) for each in code.co_consts if isinstance(each, types.CodeType)]
    strings = [each for each in code.co_consts if type(each) is str]
    names = {*code.co_names, *code.co_freevars, *code.co_varnames[: code.co_argcount], *strings}
    # It would lead into the constructor of every class, and from there through a whole library.
    names.discard("__init__")
    globals_ = {step.argval for step in dis.get_instructions(code) if "GLOBAL" in step.opname}
    return Uses(
        [code, *(each for uses in inner for each in uses.codes)],
        names.union(*(uses.names for uses in inner)),
        sorted(globals_.union(*(uses.globals_ for uses in inner))),
    )


@functools.lru_cache(4096)
def _heirs(
    code: types.CodeType, name: str, *, is_number: bool, surely: bool
) -> list[list[str]] | None:
    """The paths of the state that it sets from `name`. None if `name` may reach a result.

    With `surely`, a branch that prints is taken to do no more.
    """
    steps = list(dis.get_instructions(code))
    arguments = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    shared = [*uses_of(code).globals_, *code.co_freevars]

    def loads(name: object, *, local: bool) -> list[dis.Instruction]:
        found = [step for step in steps if "LOAD" in step.opname and name in _names(step)]
        return [step for step in found if ("FAST" in step.opname) == local]

    # A variable may have the same name by chance, but an argument may have it as its default.
    uses = loads(name, local=False) + (loads(name, local=True) if name in arguments else [])
    if uses and is_number:  # So may a function, as `h.sum()` has beside `self.sum`.
        calls = [step for step in steps if step.opname.startswith("CALL")]
        starts = [_span(call)[0] for call in calls if _spelling(steps, call)[-1:] == [name]]
        uses = [use for use in uses if _span(use)[0] not in starts]
    heirs = []
    for use in uses:  # It grows by the uses of the variables that get the value.
        effects = list(_effects(steps[steps.index(use) :]))
        changes = [effect for effect in effects if not _is_report(steps, effect)]
        if surely and changes != effects:
            continue
        for change in changes:
            if change.opname.startswith("STORE_FAST"):
                later = [step for each in _names(change) for step in loads(each, local=True)]
                uses += [step for step in later if step not in uses]
                continue
            path = _spelling(steps, change)
            if change.opname.startswith("CALL") and path[1:] and path[-1] in _ADDERS:
                path.pop()
            elif change.opname not in _STORES:
                return None
            if name in path:  # An update of itself, as in `self.name += 1`.
                continue
            if path[1:] and path[0] in arguments[:1]:
                path.pop(0)
            elif not path or path[0] not in shared:
                return None
            # A library may read what is set on another object, as it does a Dropout's `p`.
            if path[1:] and change.opname != "STORE_SUBSCR":
                return None
            heirs.append(path)
    return heirs


def _is_report(steps: list[dis.Instruction], effect: dis.Instruction) -> bool:
    return effect.opname.startswith("CALL") and any(
        map(_REPORTS.fullmatch, _spelling(steps, effect)[-1:])
    )


def _effects(steps: list[dis.Instruction]) -> Iterator[dis.Instruction]:
    """The stores, calls and returns of the first statement, and of all that its test decides."""
    start = decided = steps[0].offset
    # From Python 3.12 on, a short return is copied to each place that would jump to it.
    returns = {_span(step): step.offset for step in steps if step.opname.startswith("RETURN")}
    line = None  # That of the latest effect.
    for last, step in itertools.pairwise(steps):
        name, is_decided = step.opname, step.offset < decided
        gives_none = (name, step.argval) == ("RETURN_CONST", None) or (
            name == "RETURN_VALUE" and (last.opname, last.argval) == ("LOAD_CONST", None)
        )
        if line is not None and not is_decided:
            # The line may go on, as in `a = b = name`.
            if _span(step)[0][0] != line or gives_none or name.startswith("JUMP"):
                return
            if name == "POP_TOP":
                continue
        if gives_none or step.opcode in dis.hasjrel:
            # An early return, or the end of a round of a loop, decides on all that follows.
            decided = max(
                decided, sys.maxsize if gives_none or step.argval <= start else step.argval
            )
        elif name.startswith("RETURN") and step.offset < returns[_span(step)]:
            decided = max(decided, returns[_span(step)])
        elif name.startswith(("STORE", "RETURN", "YIELD", "RAISE", "DELETE")):
            line = _span(step)[0][0]
            yield step
        elif name == "POP_TOP" and last.opname.startswith("CALL"):
            line = _span(step)[0][0]
            yield last


def _spelling(steps: list[dis.Instruction], effect: dis.Instruction) -> list[str]:
    """The names in a call's function or a store's target: self, a and b for `self.a["b"] = 1`."""
    start, end = _span(effect)
    path: list[object] = []
    for step in steps[: steps.index(effect) + 1]:
        first, last = _span(step)
        is_key = step.opname == "LOAD_CONST" and effect.opname in _STORES and first > start
        if (first == start or is_key) and last <= end:
            path += _names(step)[-1:] if "FAST" in step.opname else [step.argval]
    return [name for name in dict.fromkeys(path) if type(name) is str]


def _names(step: dis.Instruction) -> tuple[object, ...]:
    """One instruction may take two variables."""
    return step.argval if type(step.argval) is tuple else (step.argval,)


_Span = tuple[tuple[int, int], tuple[int, int]]
"""Its first and last place in the source, as lines and columns."""


def _span(step: dis.Instruction) -> _Span:
    line, last_line, column, last_column = (each or 0 for each in step.positions or [0] * 4)
    return (line, column), (last_line, last_column)


@functools.lru_cache(4096)
def _unseeded_in(code: types.CodeType) -> str | None:
    """A generator that it makes for one call, from the system's entropy."""
    steps = [s for s in dis.get_instructions(code) if s.opname not in ("PUSH_NULL", "PRECALL")]
    for step, following in itertools.pairwise(steps):
        has_no_seed = step.argval in _SEEDED and (following.opname, following.arg) == ("CALL", 0)
        if has_no_seed or step.argval in _NEVER_SEEDED:
            return step.argval
    return None
