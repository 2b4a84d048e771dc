"""Reads a forward for a batch of any size, from recordings at a few.

Numbers that differ between the recordings become formulas. Those are then put to the test at many
more sizes, in rehearsals that compute nothing. A size that fails is recorded too, which either
corrects a formula or shows that the forward does something else there.
"""

import contextlib
from collections.abc import Hashable, Iterator, Sequence

from jaxgrad._torch.errors import Refusal, refusal
from jaxgrad._torch.graphs import batches, formulas
from jaxgrad._torch.graphs.formulas import Formula, NoFormulaError, agree, at, outline
from jaxgrad._torch.graphs.recording import (
    Recording,
    Script,
    key_of,
    record,
)
from jaxgrad._torch.graphs.rehearsal import rehearsed
from jaxgrad._torch.graphs.replay import Replayed, Request, replay, varying_slices
from jaxgrad._torch.graphs.source import UserModule
from jaxgrad._types import External

_FIRST_SIZES = (4, 7)
"""With the example's own, they fix a + b n and confirm it."""
_SIZES_FOR_CURVES = (2, 5, 6, 8, 9, 16, 17, 33)
_LARGEST = 2**20 + 1
_REHEARSED = (*range(2, 10), *(2**n for n in range(4, 21)), _LARGEST)
_MOST_RECORDED_ROWS = 4097
_MOST_RECORDINGS = 24


def for_any_size(request: Request, first: Recording) -> Replayed:
    """The replay of `first`, with formulas in its draft."""
    reader = _SizeReader(request, first)
    wanted = list(_FIRST_SIZES)
    while wanted:
        for rows in wanted:
            reader.record(rows)
        general = reader.generalised({n: each.script for n, each in reader.recordings.items()})
        wanted = reader.unrecorded(_sizes_that_cut(general)) or reader.failed_rehearsal(general)
        if not wanted:
            replayed = reader.replay(general)
            if not all(map(formulas.is_linear, formulas.formulas_in((general, replayed.draft)))):
                wanted = reader.unrecorded(_SIZES_FOR_CURVES)
    return replayed


def key_for_sizes(source: UserModule, first: Recording, *, training: bool) -> Hashable:
    """What one recording cannot show of a forward that reads sizes: if 3 was `len(x)`, say."""
    scripts = {batches.ROWS: first.script}
    for rows in (1, _FIRST_SIZES[0]):
        with contextlib.suppress(Exception):  # Then its absence is what the key says.
            scripts[rows] = record(
                source, batches.resized(first.batch, rows), training=training
            ).script
    two = {rows: script for rows, script in scripts.items() if rows > 1}
    if len(two) == 2 and outline(first.script) == outline(two[_FIRST_SIZES[0]]):
        general = formulas.generalised(two)
        scripts[_LARGEST] = rehearsed(source, first.batch, at(general, _LARGEST), training=training)
    is_on_one_row = training and source.batch_size == 1  # Only then is that size binding.
    return is_on_one_row, *((rows, key_of(script)) for rows, script in scripts.items())


class _SizeReader:
    def __init__(self, request: Request, first: Recording) -> None:
        self._request, self._first = request, first
        self.recordings = {batches.ROWS: first}
        self._tried = {batches.ROWS}

    def unrecorded(self, sizes: Iterator[int] | Sequence[int]) -> list[int]:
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
        if outline(recording.script) != outline(first.script):
            if request.training and rows == request.source.batch_size:
                raise self._refusal(rows)
            return self._differs(rows)
        self.recordings[rows] = recording

    def replay(self, general: Script) -> Replayed:
        by_rows = {n: replay(self._request, each, general) for n, each in self.recordings.items()}
        first = by_rows[batches.ROWS]
        drafts = {}
        for rows, each in by_rows.items():
            if outline(each.draft) == outline(first.draft):
                drafts[rows] = each.draft
            else:
                self._differs(rows)
        return first._replace(draft=self.generalised(drafts))

    def generalised(self, by_rows: dict[int, External]) -> External:
        try:
            return formulas.generalised(by_rows)
        except NoFormulaError:
            raise self._refusal(max(by_rows)) from None

    def failed_rehearsal(self, general: Script) -> list[int]:
        """The least size at which the forward departs from `general`, if there is one."""
        request, first = self._request, self._first
        if first.suspects is None:
            return []
        counts = (call.result for call in first.script.calls if call.name == "numel")
        per_row = {1, *(max(count // batches.ROWS, 1) for count in counts)}
        sizes = {abs(suspect) // count for suspect in first.suspects for count in per_row}
        near = {size + step for size in sizes for step in (-1, 0, 1)}
        for rows in self.unrecorded([1, *_REHEARSED, *(n for n in near if 1 < n < _LARGEST)]):
            with contextlib.suppress(ZeroDivisionError):  # As n / (n - 1) does for one row.
                script = at(general, rows)
                if not agree(
                    rehearsed(request.source, first.batch, script, training=request.training),
                    script,
                ):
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
            given = dict(zip(("split_size", "dim"), call.args[1:], strict=False)) | dict(
                call.kwargs
            )
            cuts = [(call.shape[given.get("dim", 0)], [given.get("split_size")])]
        for size, bounds in cuts:
            for bound in bounds:
                if isinstance(size, Formula) and type(bound) is int and abs(bound) < _LARGEST:
                    sizes = range(batches.ROWS, _LARGEST)
                    yield next((n for n in sizes if at(size, n) > abs(bound)), batches.ROWS)
