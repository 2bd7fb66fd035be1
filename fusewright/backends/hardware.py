"""Sizes that all backends share. Device code uses this too, so it imports nothing."""

WARP = 32
VECTOR_BYTES = 16
"""The widest access of one thread, and the alignment that TMA needs."""
CACHE_LINE = 128
STAGE_K_BYTES = 128
"""Bytes of K in one pipeline stage, which is also the span of the widest swizzle."""


def ceil_div(size: int, by: int) -> int:
    return -(-size // by)


def round_up(size: int, multiple: int) -> int:
    return ceil_div(size, multiple) * multiple
