"""Reads a forward for a batch of any size, from recordings at a few.

`len(x)` must give a plain integer, so no symbol can be sent through a forward. Instead, numbers
that differ between the recordings become formulas. Nearly every one is a + b n, and the other forms
are those that statistics over a batch need.

The formulas are then put to the test at many more sizes, in rehearsals that compute nothing. A size
that fails is recorded too, which either corrects a formula or shows that the forward does something
else there.
"""

import contextlib
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence

from jaxgrad._aten.ir import instances_in
from jaxgrad._aten.ops import OPERATIONS
from jaxgrad._base.types import External
from jaxgrad._torch import batches
from jaxgrad._torch.errors import Refusal, refusal
from jaxgrad._torch.lower import BATCH_SIZE, Formula, Replayed, Request, replay, varying_slices
from jaxgrad._torch.modules import UserModule
from jaxgrad._torch.record import Recording, Script, key_of, record, rehearsed

_Number = int | float

_FIRST_SIZES = (4, 7)
"""With the example's own, they fix a + b n and confirm it."""
_SIZES_FOR_CURVES = (2, 5, 6, 8, 9, 16, 17, 33)
_LARGEST = 2**20 + 1
_REHEARSED = (*range(2, 10), *(2**n for n in range(4, 21)), _LARGEST)
_MOST_RECORDED_ROWS = 4097
_MOST_RECORDINGS = 24
_LARGEST_DIVISOR = 64


def for_any_size(request: Request, first: Recording) -> Replayed:
    """The replay of `first`, with formulas in its draft."""
    reader = _SizeReader(request, first)
    wanted = list(_FIRST_SIZES)
    # Each round records the sizes that the last one has cast doubt on.
    while wanted:
        for rows in wanted:
            reader.record(rows)
        general = reader.generalised({n: each.script for n, each in reader.recordings.items()})
        wanted = reader.unrecorded(_sizes_that_cut(general)) or reader.failed_rehearsal(general)
        if not wanted:
            replayed = reader.replay(general)
            # Few sizes can fit more than one curve.
            if not all(map(_is_linear, instances_in(Formula, general, replayed.draft))):
                wanted = reader.unrecorded(_SIZES_FOR_CURVES)
    return replayed


def key_for_sizes(source: UserModule, first: Recording, *, training: bool) -> Hashable:
    """What one recording cannot show of a forward that reads sizes: if 3 was `len(x)`, say."""
    scripts = {batches.ROWS: first.script}
    for rows in (1, _FIRST_SIZES[0]):
        with contextlib.suppress(Exception):  # Then its absence is what the key says.
            batch = batches.resized(first.batch, rows)
            scripts[rows] = record(source, batch, training=training).script
    two = {rows: script for rows, script in scripts.items() if rows > 1}
    # Two sizes fix a line, which is enough to rehearse a batch too large to run.
    if len(two) == 2 and _outline(first.script) == _outline(two[_FIRST_SIZES[0]]):
        general = generalised(two)
        scripts[_LARGEST] = rehearsed(source, first.batch, at(general, _LARGEST), training=training)
    is_on_one_row = training and source.batch_size == 1  # Only then is that size binding.
    return is_on_one_row, *((rows, key_of(script)) for rows, script in scripts.items())


class _SizeReader:
    def __init__(self, request: Request, first: Recording) -> None:
        self._request, self._first = request, first
        self.recordings = {batches.ROWS: first}
        self._tried = {batches.ROWS}

    def unrecorded(self, sizes: Iterable[int]) -> list[int]:
        return sorted(set(sizes) - self._tried)

    def record(self, rows: int) -> None:
        request, first = self._request, self._first
        self._tried.add(rows)
        if rows > _MOST_RECORDED_ROWS or len(self._tried) > _MOST_RECORDINGS:
            raise self._refusal(rows)
        try:
            batch = batches.resized(first.batch, rows)
            recording = record(request.source, batch, training=request.training)
        except Exception as error:  # The user's forward may raise anything.
            return self._differs(rows, error)
        if _outline(recording.script) != _outline(first.script):
            # Even one row must agree, if that is what the run trains on, or if an output is of the
            # whole batch, as a loss is. No larger batch then has a result to compare with.
            chosen = request.source.chosen.get(request.training)
            is_of_batch = chosen is not None and any(each.axis is None for each in chosen.outputs)
            is_run = rows == request.source.batch_size if request.training else is_of_batch
            if is_run:
                raise self._refusal(rows)
            return self._differs(rows)
        self.recordings[rows] = recording

    def replay(self, general: Script) -> Replayed:
        # Lowering makes numbers of its own, such as the sizes of views, which need formulas too.
        by_rows = {n: replay(self._request, each, general) for n, each in self.recordings.items()}
        first = by_rows[batches.ROWS]
        drafts = {}
        for rows, each in by_rows.items():
            if _outline(each.draft) == _outline(first.draft):
                drafts[rows] = each.draft
            else:
                self._differs(rows)
        return first._replace(draft=self.generalised(drafts))

    def generalised(self, by_rows: dict[int, External]) -> External:
        try:
            return generalised(by_rows)
        except _NoFormulaError:
            raise self._refusal(max(by_rows)) from None

    def failed_rehearsal(self, general: Script) -> list[int]:
        """The least size at which the forward departs from `general`, if there is one."""
        request, first = self._request, self._first
        if first.suspects is None:  # Only torch's own layers read a size.
            return []
        # A bound may be on the number of elements, and be compared by <, == or >.
        counts = (call.result for call in first.script.calls if call.name == "numel")
        per_row = {1, *(max(count // batches.ROWS, 1) for count in counts)}
        sizes = {abs(suspect) // count for suspect in first.suspects for count in per_row}
        near = {size + step for size in sizes for step in (-1, 0, 1)}
        for rows in self.unrecorded([1, *_REHEARSED, *(n for n in near if 1 < n < _LARGEST)]):
            with contextlib.suppress(ZeroDivisionError):  # As n / (n - 1) does for one row.
                script = at(general, rows)
                found = rehearsed(request.source, first.batch, script, training=request.training)
                if not agree(found, script):
                    return [rows]
        return []

    def _differs(self, rows: int, cause: Exception | None = None) -> None:
        # On one row torch itself takes other paths. `refuse_mixing_rows` judges that by results.
        if rows > 1:
            raise self._refusal(rows) from cause

    def _refusal(self, rows: int) -> Refusal:
        replay(self._request, self._first)  # It raises if the data, and not the size, is the cause.
        own = (each for each in self._first.callers.values() if not each.is_torch)
        lines = list(dict.fromkeys(f"{each.file}:{each.line}" for each in own))
        where = f" (it reads a size at {', '.join(lines[:3])})" if lines else ""
        size = "1 row" if rows == 1 else f"{rows} rows"
        return refusal(
            f"a forward that does something else for {size} than for {batches.ROWS}{where}",
            "jaxgrad chooses the size of a batch. Use x.shape[0] only as a size: do not loop over "
            "it, branch on it or split the batch.",
        )


def _sizes_that_cut(general: Script) -> Iterator[int]:
    """The least sizes at which a fixed bound falls inside the batch, as 65 does for `x[:64]`."""
    for call in general.calls:
        cuts: list[tuple[External, Sequence[External]]] = []
        if call.name in ("__getitem__", "__setitem__"):
            cuts = [(size, bounds) for _, size, bounds in varying_slices(call)]
        elif call.name == "split":
            given = dict(zip(("split_size", "dim"), call.args[1:], strict=False))
            given.update(call.kwargs)
            cuts = [(call.shape[given.get("dim", 0)], [given.get("split_size")])]
        for size, bounds in cuts:
            for bound in bounds:
                if isinstance(size, Formula) and type(bound) is int and abs(bound) < _LARGEST:
                    sizes = range(batches.ROWS, _LARGEST)
                    yield next((n for n in sizes if at(size, n) > abs(bound)), batches.ROWS)


class _NoFormulaError(Exception):
    """None of the known forms gives a number at all its sizes."""


def generalised(by_rows: Mapping[int, External]) -> External:
    """From nested tuples of one `_outline`, a tuple with a formula for each number that varies."""
    first, *others = by_rows.values()
    if isinstance(first, tuple):
        if all(each == first for each in others):
            return first
        items = zip(*by_rows.values(), strict=True)
        return _like(first, [generalised(dict(zip(by_rows, each, strict=True))) for each in items])
    # By their text, since NaN differs from itself.
    if not _is_number(first) or all(repr(each) == repr(first) for each in others):
        return first
    return _fit(by_rows)


def _outline(value: External) -> External:
    """Nested tuples without their numbers."""
    if isinstance(value, tuple):
        return tuple(map(_outline, value))
    return type(value) if _is_number(value) else value


def at(value: External, rows: int) -> External:
    """Nested tuples, with each formula worked out."""
    if isinstance(value, tuple):
        return _like(value, [at(each, rows) for each in value])
    if not isinstance(value, Formula):
        return value
    if value == BATCH_SIZE:
        return rows
    return OPERATIONS[f"size_{value.op}"].function(*(at(each, rows) for each in value.operands))


def agree(first: External, second: External) -> bool:
    """Whether nested tuples are equal, but for the last digits of their floats."""
    if isinstance(first, tuple) and isinstance(second, tuple):
        return len(first) == len(second) and all(map(agree, first, second))
    if type(first) is type(second) is float:
        return math.isclose(first, second, rel_tol=1e-10) or repr(first) == repr(second)
    return type(first) is type(second) and first == second


def _is_linear(formula: Formula) -> bool:
    inner = [each for each in formula.operands if isinstance(each, Formula)]
    is_affine = formula.op in ("rows", "float", "add", "mul") and len(inner) <= 1
    return is_affine and all(map(_is_linear, inner))


def _fit(values: Mapping[int, _Number]) -> Formula:
    """The simplest `outer(a + b inner(n))` that gives all the values."""
    is_float = type(next(iter(values.values()))) is float
    for inner in _inner_forms(max(values)):
        for outer, inverse in _OUTER_FORMS if is_float else _OUTER_FORMS[:1]:
            try:
                line = _line(inner, {n: inverse(value) for n, value in values.items()})
                formula = outer(line)
                # The type of a number decides the dtype of the arithmetic that it enters.
                if is_float and type(at(formula, max(values))) is int:
                    formula = Formula("float", (formula,))
                if all(agree(at(formula, n), value) for n, value in values.items()):
                    return formula
            except (ArithmeticError, ValueError):
                continue
    raise _NoFormulaError


def _line(inner: Formula, targets: Mapping[int, _Number]) -> Formula:
    """a + b `inner`, through the first and the last of the targets."""
    low, high = min(targets), max(targets)
    slope = _tidy((targets[high] - targets[low]) / (at(inner, high) - at(inner, low)))
    rise = slope * at(inner, low)
    # `_tidy` is relative, so it cannot take a rounding error for 0.
    offset = 0 if math.isclose(targets[low], rise, rel_tol=1e-12) else _tidy(targets[low] - rise)
    scaled = inner if slope == 1 else Formula("mul", (slope, inner))
    return scaled if offset == 0 else Formula("add", (offset, scaled))


def _tidy(number: _Number) -> _Number:
    return round(number) if math.isclose(number, round(number), rel_tol=1e-12) else number


def _inner_forms(most_rows: int) -> Iterator[Formula]:
    yield BATCH_SIZE
    yield Formula("pow", (BATCH_SIZE, 2))
    yield Formula("mul", (BATCH_SIZE, Formula("add", (-1, BATCH_SIZE))))
    for divisor in range(2, _LARGEST_DIVISOR + 1):
        yield Formula("floordiv", (BATCH_SIZE, divisor))
        # Rounded up, as the length of `x[::divisor]` is.
        yield Formula("floordiv", (Formula("add", (divisor - 1, BATCH_SIZE)), divisor))
        yield Formula("mod", (BATCH_SIZE, divisor))
        yield Formula("mod", (Formula("mul", (-1, BATCH_SIZE)), divisor))  # Padding to a multiple.
    for bound in range(2, most_rows):
        yield Formula("min", (bound, BATCH_SIZE))
        yield Formula("max", (bound, BATCH_SIZE))


_OUTER_FORMS: list[tuple[Callable[[Formula], Formula], Callable[[_Number], _Number]]] = [
    (lambda t: t, lambda v: v),
    (lambda t: Formula("truediv", (1, t)), lambda v: 1 / v),
    (lambda t: Formula("truediv", (t, Formula("add", (-1, t)))), lambda v: v / (v - 1)),
    (lambda t: Formula("pow", (Formula("float", (t,)), 0.5)), lambda v: v**2),
    (lambda t: Formula("pow", (Formula("float", (t,)), -0.5)), lambda v: v**-2),
]
"""Each with its inverse: t, 1 / t, t / (t - 1) for an unbiased variance, and the two roots."""


def _is_number(value: object) -> bool:
    return type(value) in (int, float)


def _like(original: External, items: list[External]) -> External:
    """A plain or a named tuple, as `original` is."""
    return tuple(items) if type(original) is tuple else type(original)(*items)
