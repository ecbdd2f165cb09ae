"""A chart of each run's quality against its time."""

import textwrap
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import FormatStrFormatter, LogLocator, NullFormatter

from rewardsteer.evaluation.report import SECONDS, Report

MARKERS = "osD^vP"


def plot(report: Report, path: Path) -> None:
    """Save a chart of the first column, which is the benchmark's headline where it has one."""
    quality = next(iter(report.columns))
    entries = [entry for entry in report.entries if {quality, SECONDS} <= entry.estimates.keys()]
    figure = Figure((8, max(4, 0.3 * len(entries))), dpi=120, layout="constrained")
    axes = figure.subplots()
    points: list[Any] = []
    for index, entry in enumerate(entries):
        value, low, high, _ = entry.estimates[quality]
        spread = None if low is None or high is None else [[max(0, value - low)], [max(0, high - value)]]
        marker = MARKERS[index % len(MARKERS)]
        points.append(axes.errorbar(entry.estimates[SECONDS].value, value, spread, fmt=marker, capsize=3))
    axes.set_xscale("log")
    axes.xaxis.set(major_locator=LogLocator(subs=(1, 2, 5)), major_formatter=FormatStrFormatter("%g"))
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.set_xlabel("seconds for each item")
    axes.set_ylabel(textwrap.fill(quality, 45), parse_math=False)
    axes.set_title(f"{report.benchmark}, {report.items:,} items, 95% intervals", parse_math=False)
    axes.grid(alpha=0.3)
    legend = figure.legend(points, [textwrap.fill(entry.name, 40) for entry in entries], loc="outside right center")
    for text in legend.get_texts():
        text.set_parse_math(False)
    figure.savefig(path)
