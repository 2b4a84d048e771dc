"""How much a file may ask of its reader. The writer keeps to the same limits."""

from typing import NamedTuple

from jaxgrad._types import Json


class LimitError(ValueError):
    """Its message is a clause, to follow "Cannot save" or "Cannot load"."""


class Limit(NamedTuple):
    most: int
    unit: str
    cure: str

    def check(self, count: int) -> None:
        if count > self.most:
            raise LimitError(f"it has more than the {self.most:,} {self.unit} allowed. {self.cure}")


# This one is also the limit of safetensors itself.
HEADER_BYTES = Limit(100_000_000, "bytes of header", "Keep large metadata in a file of its own.")
NESTING = Limit(200, "levels of nesting", "Flatten the metadata.")
TENSORS = Limit(200_000, "arrays", "Stack small arrays into larger ones.")
WRAPPERS = Limit(16, "nested wrappers and trees", "Save the inner model.")
MEMBERS = Limit(10_000, "members of an ensemble", "Save them in several files.")
STEPS = Limit(10_000, "steps in a chain", "Save the model in parts.")
NODES = Limit(100_000, "operations in a graph", "Save the model in parts.")


def check_nesting(value: Json) -> None:
    """Goes level by level, because recursion is what deep nesting breaks."""
    level, depth = [value], 0
    while level:
        depth += 1
        NESTING.check(depth)
        # By identity, so that a list that holds itself twice does not double each level.
        inner = {
            id(item): item
            for outer in level
            for item in (outer.values() if isinstance(outer, dict) else outer)
            if isinstance(item, dict | list | tuple)
        }
        level = list(inner.values())
