"""Sequences of token ids."""

from collections.abc import Sequence

Tokens = tuple[int, ...]


def common_prefix_length(a: Sequence[object], b: Sequence[object]) -> int:
    """How many leading items two sequences of one type share. Bisecting on slices is far quicker than a loop."""
    low, high = 0, min(len(a), len(b))
    while low < high:
        middle = (low + high + 1) // 2
        if a[low:middle] == b[low:middle]:
            low = middle
        else:
            high = middle - 1
    return low
