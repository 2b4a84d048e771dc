"""Finds how a number depends on the size of the batch, from its values at some sizes.

`len(x)` must give a plain integer, so no symbol can be sent through a forward. Nearly every such
number is a + b n. The other forms are those that statistics over a batch need.
"""

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping

from jaxgrad._aten.ops import OPERATIONS
from jaxgrad._base.types import External

Number = int | float
_LARGEST_DIVISOR = 64


@dataclasses.dataclass(frozen=True)
class Formula:
    """One of the table's operations on sizes, without its prefix. "rows" is the size itself."""

    op: str
    operands: tuple["Formula | Number", ...] = ()


ROWS = Formula("rows")


class NoFormulaError(Exception):
    pass


def generalised(by_rows: Mapping[int, External]) -> External:
    """From nested tuples of one `outline`, a tuple with a formula for each number that varies."""
    first, *others = by_rows.values()
    if isinstance(first, tuple):
        if all(each == first for each in others):
            return first
        items = zip(*by_rows.values(), strict=True)
        return _like(first, [generalised(dict(zip(by_rows, each, strict=True))) for each in items])
    if not _is_number(first) or all(repr(each) == repr(first) for each in others):
        return first
    return _fit(by_rows)


def outline(value: External) -> External:
    """Nested tuples without their numbers."""
    if isinstance(value, tuple):
        return tuple(map(outline, value))
    return type(value) if _is_number(value) else value


def at(value: External, rows: int) -> External:
    """Nested tuples, with each formula worked out."""
    if isinstance(value, tuple):
        return _like(value, [at(each, rows) for each in value])
    if not isinstance(value, Formula):
        return value
    if value == ROWS:
        return rows
    return OPERATIONS[f"size_{value.op}"].function(*(at(each, rows) for each in value.operands))


def agree(first: External, second: External) -> bool:
    """Whether nested tuples are equal, but for the last digits of their floats."""
    if isinstance(first, tuple) and isinstance(second, tuple):
        return len(first) == len(second) and all(map(agree, first, second))
    if type(first) is type(second) is float:
        return math.isclose(first, second, rel_tol=1e-10) or repr(first) == repr(second)
    return type(first) is type(second) and first == second


def formulas_in(value: External) -> Iterator[Formula]:
    if isinstance(value, Formula):
        yield value
    elif isinstance(value, tuple):
        for item in value:
            yield from formulas_in(item)


def is_linear(formula: Formula) -> bool:
    inner = [each for each in formula.operands if isinstance(each, Formula)]
    is_affine = formula.op in ("rows", "float", "add", "mul") and len(inner) <= 1
    return is_affine and all(map(is_linear, inner))


def _fit(values: Mapping[int, Number]) -> Formula:
    """The simplest `outer(a + b inner(n))` that gives all the values."""
    is_float = type(next(iter(values.values()))) is float
    for inner in _inner_forms(max(values)):
        for outer, inverse in _OUTER_FORMS if is_float else _OUTER_FORMS[:1]:
            try:
                line = _line(inner, {n: inverse(value) for n, value in values.items()})
                formula = outer(line)
                if is_float and type(at(formula, max(values))) is int:
                    formula = Formula("float", (formula,))
                if all(agree(at(formula, n), value) for n, value in values.items()):
                    return formula
            except (ArithmeticError, ValueError):
                continue
    raise NoFormulaError


def _line(inner: Formula, targets: Mapping[int, Number]) -> Formula:
    """a + b `inner`, through the first and the last of the targets."""
    low, high = min(targets), max(targets)
    slope = _tidy((targets[high] - targets[low]) / (at(inner, high) - at(inner, low)))
    rise = slope * at(inner, low)
    offset = 0 if math.isclose(targets[low], rise, rel_tol=1e-12) else _tidy(targets[low] - rise)
    scaled = inner if slope == 1 else Formula("mul", (slope, inner))
    return scaled if offset == 0 else Formula("add", (offset, scaled))


def _tidy(number: Number) -> Number:
    return round(number) if math.isclose(number, round(number), rel_tol=1e-12) else number


def _inner_forms(most_rows: int) -> Iterator[Formula]:
    yield ROWS
    yield Formula("pow", (ROWS, 2))
    yield Formula("mul", (ROWS, Formula("add", (-1, ROWS))))
    for divisor in range(2, _LARGEST_DIVISOR + 1):
        yield Formula("floordiv", (ROWS, divisor))
        yield Formula("floordiv", (Formula("add", (divisor - 1, ROWS)), divisor))
        yield Formula("mod", (ROWS, divisor))
        yield Formula("mod", (Formula("mul", (-1, ROWS)), divisor))  # Padding to a multiple.
    for bound in range(2, most_rows):
        yield Formula("min", (bound, ROWS))
        yield Formula("max", (bound, ROWS))


_OUTER_FORMS: list[tuple[Callable[[Formula], Formula], Callable[[Number], Number]]] = [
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
    return tuple(items) if type(original) is tuple else type(original)(*items)
