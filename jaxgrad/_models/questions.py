"""The question that each live model was last trained on. It is kept as its seen columns are."""

import dataclasses
from collections.abc import Sequence
from typing import TypeVar

from jaxgrad._base import checks
from jaxgrad._base.types import Model
from jaxgrad._data.questions import Category, Question, codes_differ
from jaxgrad._models.modes import unwrapped
from jaxgrad._models.seen_columns import notes_of
from jaxgrad._models.traits import wrapped_by

T = TypeVar("T")


def question_of(model: Model) -> Question:
    """A wrapper's is that of the models inside it. Raises if they have other codes."""
    inner = [question_of(each) for each in wrapped_by(model).values()]
    if not inner:
        return notes_of(model).get("question", Question())
    columns = dict.fromkeys(name for each in inner for name in each.categories)
    return Question(
        next((each.windows for each in inner if each.windows), None),
        {name: _agreed(name, [e.categories.get(name, ()) for e in inner]) for name in columns},
        next((each.levels for each in inner if each.levels), None),
        any(each.gives_logs for each in inner),
    )


def remember_question(model: Model, question: Question) -> None:
    for _, inner in unwrapped(model):
        notes_of(inner)["question"] = question


def with_question_of(source: Model, copy: T) -> T:
    remember_question(copy, question_of(source))
    return copy


def after_training(model: Model, given: Question) -> Question:
    """Plain rows, such as those of `batch`, leave the windows that it knows as they are."""
    kept = given if given.windows else question_of(model)
    return dataclasses.replace(given, windows=kept.windows, categories=kept.categories)


def warn_of_another_question(model: Model, given: Question) -> None:
    if differences := question_of(model).differences(given):
        cure = " Windows.like(model, frame) makes windows like its own." if given.windows else ""
        checks.warn(
            f"The model was trained with {', and '.join(differences)}, so it answers another "
            f"question than this call asks.{cure}"
        )


def _agreed(column: str, by_member: Sequence[tuple[Category, ...]]) -> tuple[Category, ...]:
    """Members may know more or fewer values, as those of several folds do."""
    longest = max(by_member, key=len)
    for member, values in enumerate(by_member):
        if codes_differ(values, longest):
            raise ValueError(
                f"Members {by_member.index(longest)} and {member} of the Ensemble have other codes "
                f"for the categories of {column!r}. Train the first, and the others on "
                "Windows.like(first, frame)."
            )
    return longest
