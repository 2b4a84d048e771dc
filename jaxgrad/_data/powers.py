"""Sizes rounded to powers of two, so that few shapes occur and programs are shared."""


def power_of_two_above(count: int) -> int:
    """The least that is `count` or more."""
    return 1 << max(count - 1, 0).bit_length()


def power_of_two_within(limit: int) -> int:
    """The greatest that is `limit` or less, but at least 1."""
    return 1 << max(limit.bit_length() - 1, 0)
