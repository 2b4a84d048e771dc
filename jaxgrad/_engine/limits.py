"""How much work a program takes at a time, on a CPU and on an accelerator."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Limits:
    """A chunk is the rows that a model sees at once. A block is what one call is given."""

    chunk_rows: int
    chunk_bytes: int
    """The memory that a call is meant to hold."""
    chunk_activation_bytes: int
    """The size of a chunk's layers along sequences and over images, or that of the weights."""
    chunk_moved_bytes: int
    """The size of a chunk's rows and results."""
    block_rows: int
    block_bytes: int
    """The size of a block's rows and results, unless one chunk alone is larger."""
    training_rows: int
    """The rows of all the steps in one call."""
    training_bytes: int
    """Their size, if `block_bytes` has room for only a few steps."""


CPU = Limits(
    chunk_rows=512,  # The activations of a small network then stay in cache.
    chunk_bytes=2**25,
    chunk_activation_bytes=2**22,
    chunk_moved_bytes=2**25,
    block_rows=2**14,
    block_bytes=2**22,
    training_rows=2**20,
    training_bytes=2**24,
)

# A block is one chunk unless the caller asks for smaller ones: a GPU reads a loop's traced count
# back to the host at every turn, where separate calls queue up.
ACCELERATOR = Limits(
    chunk_rows=2**17,
    chunk_bytes=2**30,
    chunk_activation_bytes=2**27,
    chunk_moved_bytes=2**26,
    block_rows=2**17,
    block_bytes=2**26,
    training_rows=2**20,
    training_bytes=2**26,
)
