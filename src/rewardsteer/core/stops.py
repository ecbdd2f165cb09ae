"""Stop strings."""

from collections.abc import Sequence


def find_stop(text: str, stops: Sequence[str], start: int) -> int | None:
    """Where the first stop string at or after `start` begins."""
    return min((at for stop in stops if (at := text.find(stop, start)) >= 0), default=None)


def before_any_stop(text: str, stops: Sequence[str]) -> str:
    """`text` without an ending that more text could turn into a stop string."""
    for at in range(max(0, len(text) - max(map(len, stops), default=0)), len(text)):
        if any(stop.startswith(text[at:]) for stop in stops):
            return text[:at]
    return text
