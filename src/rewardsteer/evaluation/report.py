"""One comparison of runs, as Markdown and as JSON."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from rewardsteer.core.estimates import Estimate
from rewardsteer.core.tables import markdown_table
from rewardsteer.evaluation.metrics import Metric

FORMAT = 1
SECONDS = "seconds"


@dataclass(frozen=True)
class ReportEntry:
    """One run in a report: its metrics, its settings and the name of its folder."""

    name: str
    metrics: Mapping[str, Metric]
    settings: Mapping[str, Any]
    folder: str | None = None

    @cached_property
    def estimates(self) -> dict[str, Estimate]:
        """Each metric's value and interval."""
        return {name: found for name, metric in self.metrics.items() if (found := metric.estimate())}


@dataclass(frozen=True)
class Report:
    """The comparison of several runs on the same items."""

    benchmark: str
    items: int
    grader: str | None
    entries: Sequence[ReportEntry]
    notes: Sequence[str]

    @cached_property
    def columns(self) -> dict[str, Metric]:
        """The metrics that have a value in some run. A count that is zero everywhere says nothing."""
        return {
            name: metric
            for entry in self.entries
            for name, metric in entry.metrics.items()
            if any(
                name in other.estimates and (metric.kind != "count" or other.estimates[name].value)
                for other in self.entries
            )
        }

    @cached_property
    def gains(self) -> list[dict[str, Estimate]]:
        """Each run's gains over the first."""
        base = self.entries[0].metrics
        return [{}] + [
            {
                name: gain
                for name, metric in entry.metrics.items()
                if name in base and (gain := metric.gain_over(base[name]))
            }
            for entry in self.entries[1:]
        ]

    def to_markdown(self) -> str:
        """The tables and notes, as `rewardsteer eval` prints them."""
        graded = f", graded by {_as_text(self.grader)}" if self.grader else ""
        main, details = ([name for name, each in self.columns.items() if each.detail == kind] for kind in (False, True))
        estimates = [entry.estimates for entry in self.entries]
        compared = [name for name in main if any(name in gains for gains in self.gains)]
        parts = [
            f"{_as_text(self.benchmark)}, {self.items:,} items{graded}. Brackets hold 95% intervals.",
            self._table(main, estimates),
        ]
        parts += [self._table(details, estimates)] if details else []
        if compared:
            parts += [f"Gain over {_as_text(self.entries[0].name)}, paired by item:", self._table(compared, self.gains)]
        return "\n\n".join([*parts, *map(_as_text, self.notes)])

    def to_dict(self) -> dict[str, Any]:
        """The report as its JSON file holds it."""
        runs = [
            {
                "name": entry.name,
                "folder": entry.folder,
                "settings": entry.settings,
                "metrics": {name: estimate._asdict() for name, estimate in entry.estimates.items()},
                "gain_over_first": {name: gain._asdict() for name, gain in gains.items()},
            }
            for entry, gains in zip(self.entries, self.gains, strict=True)
        ]
        about = {"benchmark": self.benchmark, "items": self.items, "grader": self.grader, "notes": self.notes}
        return {"rewardsteer_eval": FORMAT, **about, "runs": runs}

    def _table(self, names: list[str], values: Sequence[Mapping[str, Estimate]]) -> str:
        rows = [
            [
                _as_text(entry.name),
                *(own[name].show(self.columns[name].digits) if name in own else "" for name in names),
            ]
            for entry, own in zip(self.entries, values, strict=True)
            if own
        ]
        return markdown_table(["run", *map(_as_text, names)], rows)


def _as_text(text: str) -> str:
    return re.sub(r"([\\|<\[*`$~]|&(?=\S)|\b_|_\b)", r"\\\1", " ".join(text.split()))
