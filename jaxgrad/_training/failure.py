"""An error that is one network's own, on its way out of code that serves several."""

import contextlib
from collections.abc import Iterator


class SlotError(Exception):
    """The epoch loop ends that network with `error`. No user sees this one."""

    def __init__(self, slot: int, error: Exception) -> None:
        self.slot, self.error = slot, error


@contextlib.contextmanager
def blaming(slot: int) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise SlotError(slot, error) from error
