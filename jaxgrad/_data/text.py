"""Text where numbers were expected: what it is, and so what to do about it."""

import re
from typing import Literal

import numpy as np

from jaxgrad._data.indices import spread_over

_AMOUNT = re.compile(
    r"""[-+\u2212(\s$€£¥₹]*
        (\d+ ([,.'\u2019\s]\d\d\d?)* ([.,]\d*)? | [.,]\d+) ([eE][-+]?\d+)?
        [-)\s%$€£¥₹]* (\s[A-Za-z°µ/]{1,4})?""",
    re.VERBOSE,
)
"""A number as people write it, such as 1,200.5, (1.200,50 €) or 12 kg."""
_DATE = re.compile(r"\s*\d{1,4}([-/.])(\d\d?|[A-Za-z]{3})\1(\d{4}|\d\d?)\b")


def kind_of_text(values: np.ndarray) -> Literal["dates", "amounts", "labels"]:
    """What half or more of the distinct values are, judged from a sample."""
    sample = {str(item) for item in values.flat[spread_over(values.size)] if item is not None}
    sample = {text for text in sample if text.strip() not in ("", "nan", "<NA>")}
    if 2 * sum(bool(_DATE.match(text)) for text in sample) > len(sample):
        return "dates"
    amounts = sum(bool(_AMOUNT.fullmatch(text)) for text in sample)
    return "amounts" if amounts and 2 * amounts >= len(sample) else "labels"


def first_misfit(values: np.ndarray) -> tuple[int, str] | None:
    """The row and the text of the first cell that a reader would not have taken for a number."""
    for place, item in enumerate(values.flat):
        if isinstance(item, str) and not _is_number(item):
            return place // (values.size // len(values)), str(item)
    return None


def describe_text(subject: str, source: str, values: np.ndarray, example: str) -> str:
    """The error for values that hold text. `source` is how the caller would write them."""
    kind = kind_of_text(values)
    encode = f"Encode labels with `classes, codes = np.unique({source}, return_inverse=True)`"
    if kind == "dates":
        return (
            f"{subject} holds dates as text, such as {example!r}. Drop it, or convert it to a "
            "number such as the hours since the first row."
        )
    if kind == "labels":
        return (
            f"{subject} holds text, such as {example!r}. {encode}, and features with "
            "`pandas.get_dummies` or Polars' `to_dummies`. If it marks a missing number, give it "
            "to the reader as `na_values` or `null_values`."
        )
    if (misfit := first_misfit(values)) is None:
        return (
            f"{subject} holds numbers as text, such as {example!r}. Convert amounts, as with "
            f"`pandas.to_numeric` or Polars' `cast`. {encode}."
        )
    row, text = misfit
    if _AMOUNT.fullmatch(text):
        cure = (
            "Tell the reader how they are written, as with `thousands=` and `decimal=` in pandas "
            "or `decimal_comma=` in Polars, or remove the signs and units and convert them."
        )
    else:
        cure = (
            "Correct it, or if it marks a missing number, give it to the reader as `na_values` or "
            "`null_values`."
        )
    return f"{subject} holds numbers, but has the text {text!r} at row {row}. {cure}"


def _is_number(text: str) -> bool:
    try:
        float(text)
    except ValueError:
        return False
    return True
