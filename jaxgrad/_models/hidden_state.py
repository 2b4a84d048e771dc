"""Finds the state that a model keeps in Python from one call to the next.

A program is made from one call, so a counter or a generator would stand still in it. Comparing
results misses a branch that is seldom taken, but the state itself moves on every call. So all that
the model's code can reach is noted between calls. One change may be a cache that has been filled.
A second is state, unless the code only writes to it, as it does to a log.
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
    growing: list[str]
    """Containers. Reading one is often harmless, as when a log is cut to a length."""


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

    def kept_since(self, earlier: "Inventory") -> Kept:
        """For a call that was not the first, and had the same rows as the one before."""
        paths = collections.defaultdict(list)
        for path in self.changed_since(earlier):
            note, old = self._notes[path], earlier._notes.get(path)
            if old and (note.kind == "draws" or self._is_read(note.names)):
                # A list that is used up is an iterator by another name.
                is_used_up = note.kind == old.kind == "length" and note.content < old.content
                paths["value" if is_used_up else note.kind].append(path)
        return Kept(paths["draws"], paths["value"], paths["length"])

    def is_assigned(self, name: str) -> bool:
        steps = itertools.chain.from_iterable(map(dis.get_instructions, self._codes))
        return any(step.opname == "STORE_ATTR" and step.argval == name for step in steps)

    def unseen(self) -> list[str]:
        """The sources that the code names, and in which a draw leaves no trace."""
        notes = self._notes.items()
        held = [p for p, note in notes if note.kind == "unseen" and note.names[0] in self._named]
        return [*held, *filter(None, map(_unseeded_in, self._codes))]

    def _is_read(self, names: tuple[str, ...]) -> bool:
        """By the last of `names` that the code uses. With none, it gets there in some other way."""
        used = [name for name in names if name in self._named]
        if self._named.isdisjoint(["values", "items"]):  # These read an entry without its key.
            used = used[-1:]
        return not used or any(_reads(code, name) for code in self._codes for name in used)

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
            return "value", value.gi_frame and value.gi_frame.f_lasti
        if kind.__module__ in ("builtins", "itertools") and hasattr(kind, "__length_hint__"):
            return "value", operator.length_hint(value)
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
    globals_ = {step.argval for step in dis.get_instructions(code) if "GLOBAL" in step.opname}
    return Uses(
        [code, *(each for uses in inner for each in uses.codes)],
        names.union(*(uses.names for uses in inner)),
        sorted(globals_.union(*(uses.globals_ for uses in inner))),
    )


@functools.lru_cache(4096)
def _reads(code: types.CodeType, name: str) -> bool:
    """Whether it uses `name` outside such statements as `self.name += 1` and `name.append(h)`."""
    steps = [step for step in dis.get_instructions(code) if step.opname.startswith(("LOAD", "ST"))]
    # One instruction may load two variables.
    uses = [
        _span(s) for s in steps if name in (s.argval if type(s.argval) is tuple else [s.argval])
    ]
    updates = list(_updates(code, uses))
    return not all(any(_is_within(use, update) for update in updates) for use in uses)


_Span = tuple[tuple[int, int], tuple[int, int]]
"""Its first and last place in the source, as lines and columns."""


def _updates(code: types.CodeType, uses: list[_Span]) -> Iterator[_Span]:
    """The assignments to one of `uses`, and the calls that add to one."""
    steps = list(dis.get_instructions(code))
    with_locals = {_span(step)[0][0] for step in steps if step.opname.startswith("STORE_FAST")}
    for place, step in enumerate(steps):
        start, end = span = _span(step)
        if not any(_is_within(use, span) for use in uses):
            continue
        if step.opname in _STORES:
            # The new value is written after its target, and computed before the store.
            ends = [last for first, last in map(_span, steps[:place]) if first >= start]
            # It is read after all if a variable gets it too.
            yield span if start[0] in with_locals else (start, max([end, *ends]))
        elif step.opname in ("LOAD_ATTR", "LOAD_METHOD") and step.argval in _ADDERS:
            yield from (_span(s) for s in steps if s.opname == "CALL" and _span(s)[0] == start)


def _span(step: dis.Instruction) -> _Span:
    line, last_line, column, last_column = (each or 0 for each in step.positions or [0] * 4)
    return (line, column), (last_line, last_column)


def _is_within(inner: _Span, outer: _Span) -> bool:
    return outer[0] <= inner[0] and inner[1] <= outer[1]


@functools.lru_cache(4096)
def _unseeded_in(code: types.CodeType) -> str | None:
    """A generator that it makes for one call, from the system's entropy."""
    steps = [s for s in dis.get_instructions(code) if s.opname not in ("PUSH_NULL", "PRECALL")]
    for step, following in itertools.pairwise(steps):
        has_no_seed = step.argval in _SEEDED and (following.opname, following.arg) == ("CALL", 0)
        if has_no_seed or step.argval in _NEVER_SEEDED:
            return step.argval
    return None
