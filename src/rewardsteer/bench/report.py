"""Timings as a Markdown table."""

from collections.abc import Sequence
from typing import Any

from rewardsteer.bench.suite import Timing
from rewardsteer.core.tables import markdown_table

COLUMNS = ("case", "tokens", "ours", "plain", "faster by", "of our sample", "details")


def table(setup: dict[str, Any], timings: Sequence[Timing]) -> str:
    """The set-up in a line, and a row for each timing."""
    sample = next((timing for timing in timings if timing.case == "sample"), None)
    return f"{_pairs(setup)}\n\n{markdown_table(COLUMNS, [_row(timing, sample) for timing in timings])}"


def _row(timing: Timing, sample: Timing | None) -> tuple[str, ...]:
    plain = timing.plain_seconds
    comparable = sample is not None and sample.tokens == timing.tokens
    return (
        timing.case,
        str(timing.tokens),
        _duration(timing.seconds),
        _duration(plain) if plain else "",
        f"{plain / timing.seconds:.1f}x" if plain else "",
        f"{timing.seconds / sample.seconds:.2f}x" if sample and comparable else "",
        _pairs(timing.details),
    )


def _duration(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1000:.1f} ms"


def _pairs(values: dict[str, Any]) -> str:
    return ", ".join(f"{key} {value}" for key, value in values.items())
