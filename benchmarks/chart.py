"""Draws docs/performance.png from the tables of docs/performance.md, so that each figure is written once."""

import re
from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).parent.parent / "docs"
ROW = re.compile(r"^\| ([^|]+?) \|.* ([\d.]+) s \| ([\d.]+) s \| ([\d.]+x) \|$", re.MULTILINE)

names, ours, plain, ratios = zip(*ROW.findall((DOCS / "performance.md").read_text(encoding="utf-8")), strict=True)
figure = Figure((8, 0.45 * len(names) + 1), dpi=120, layout="constrained")
axes = figure.subplots()
places = range(len(names))
axes.barh([at + 0.2 for at in places], list(map(float, plain)), 0.4, color="#b0b0b0", label="plain")
bars = axes.barh([at - 0.2 for at in places], list(map(float, ours)), 0.4, color="#1f77b4", label="rewardsteer")
axes.bar_label(bars, ratios, padding=3)
axes.set_yticks(places, names)
axes.set(xlabel="seconds for one answer, SmolLM2-135M on 2 CPU cores", ylim=(len(names) - 0.4, -0.6))
axes.legend(reverse=True)
figure.savefig(DOCS / "performance.png")
