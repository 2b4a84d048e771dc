"""Results as Markdown."""

import statistics
from collections.abc import Iterable
from typing import Any

from benchmarks.common.results import Comparison, Measured, Result, Table, Timing


def markdown(result: Result) -> str:
    if isinstance(result, Table):
        return table(result.header, result.rows)
    return section(result) if isinstance(result, Comparison) else result


def table(header: Iterable[str], rows: Iterable[Iterable[Any]]) -> str:
    header = list(header)
    return "\n".join(map(line, [header, ["---"] * len(header), *rows]))


def line(cells: Iterable[Any]) -> str:
    texts = (with_range(cell) if isinstance(cell, Measured) else str(cell) for cell in cells)
    return f"| {' | '.join(texts)} |"


def with_range(cell: Measured) -> str:
    middle, low, high = (cell.show(pick(cell.values)) for pick in (statistics.median, min, max))
    if low == high:
        return middle
    # A unit that all three share is given once.
    unit = middle.lstrip("0123456789.,+-")
    if all(each.lstrip("0123456789.,+-") == unit for each in (low, high)):
        low, high = low.removesuffix(unit), high.removesuffix(unit)
    return f"{middle} ({low} to {high})"


def section(comparison: Comparison) -> str:
    unit, ours = comparison.unit, comparison.ours
    header = ["contender", "best setting", f"per {unit}", "ratio", "break-even"]
    header += [f"{unit}s per call", "first call", "memory"]

    def row(each: Timing) -> list[Any]:
        if each is ours:
            figures = [Measured([one / ours.units for one in ours.seconds], duration), "", ""]
        else:
            figures = [duration(each.per_unit), *against(comparison, each)]
        memory = "" if each.memory is None else mebibytes(each.memory)
        return [each.name, each.setting, *figures, f"{each.units:,}", duration(each.first), memory]

    return f"**{comparison.title}**\n\n" + table(
        header, map(row, [ours, *comparison.fastest_first])
    )


def summary_line(comparison: Comparison) -> str | None:
    """Beside the fastest peer in PyTorch, if any. All others have JAX in their names."""
    for peer in comparison.fastest_first:
        if not any(word in peer.name.lower() for word in ("jax", "flax", "optax")):
            return line([comparison.title, peer.name, *against(comparison, peer)])
    return None


def against(comparison: Comparison, other: Timing) -> tuple[Measured, str]:
    """The ratio and the break-even."""
    ratios, units = Measured(comparison.ratios(other), ratio), comparison.break_even(other)
    if other.name.startswith("jaxgrad"):  # It has to compile as well.
        return ratios, ""
    if units is None:
        return ratios, "never"
    count = max(float(f"{units:.2g}"), 1)
    return ratios, f"{count:,.0f} {comparison.unit}{'' if count < 1.5 else 's'}"


def duration(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    return f"{float(f'{seconds * scale:.3g}'):g} {unit}"


def ratio(value: float) -> str:
    return f"{value:,.0f}x" if value >= 20 else f"{value:.1f}x" if value >= 2 else f"{value:.2f}x"


def change(value: float) -> str:
    """Of a ratio."""
    return f"{value - 1:+z.0%}"


def mebibytes(size: float) -> str:
    return f"{size / 2**20:z,.0f} MiB"
