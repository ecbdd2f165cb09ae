"""Makes a sheet of the answers of `rewardsteer eval` for blind labelling, and counts a sheet's labels.

python benchmarks/labels.py sheet REPORT.json SHEET.jsonl --item COLUMN [--run NAME ...] [--limit N]
python benchmarks/labels.py blind REPORT.json SHEET.jsonl --item COLUMN [--column COLUMN]
python benchmarks/labels.py count SHEET.jsonl

A sheet's line has an answer's "item", "way" and "text". Add each label to it as true or false.
"""

import argparse
import json
import random
from itertools import groupby
from operator import itemgetter
from pathlib import Path

from rewardsteer.core.estimates import bootstrap, share


def read(path):
    return [json.loads(line) for line in Path(path).read_text(encoding="utf-8").splitlines()]


def answers(arguments):
    """The rows of each of the report's runs, by their item."""
    runs = json.loads(arguments.report.read_text(encoding="utf-8"))["runs"]
    files = {run["name"]: arguments.report.parent / run["folder"] / "answers-1.jsonl" for run in runs}
    return {name: {row[arguments.item]: row for row in read(file)} for name, file in files.items()}


def sheet(arguments):
    rows = answers(arguments)
    ways = arguments.run or list(rows)
    items = sorted(rows[ways[0]])
    lines = [
        {"item": item, "way": way, "text": rows[way][item]["text"]}
        for item in random.Random(0).sample(items, arguments.limit or len(items))
        for way in random.sample(ways, len(ways))
    ]
    with arguments.sheet.open("x", encoding="utf-8") as file:
        file.writelines(json.dumps(line) + "\n" for line in lines)


def blind(arguments):
    """Print each prompt and its answers by their line, without their ways."""
    rows, *_ = answers(arguments).values()
    for item, lines in groupby(enumerate(read(arguments.sheet), 1), lambda numbered: numbered[1]["item"]):
        print(f"\n{rows[item][arguments.column]}")
        for number, line in lines:
            print(f"  {number}. {line['text']!r}")


def count(arguments):
    """Print each label's share for each way, and its gain over the first way, paired by item."""
    lines = sorted(read(arguments.sheet), key=itemgetter("way", "item"))
    ways = {way: list(own) for way, own in groupby(lines, itemgetter("way"))}
    baseline = arguments.against or next(iter(ways))
    for label in [key for key, value in lines[0].items() if isinstance(value, bool)]:
        for way, own in ways.items():
            marks = [line[label] for line in own]
            gains = [mark - other[label] for mark, other in zip(marks, ways[baseline], strict=True)]
            gain = "" if way == baseline else f"; gain {bootstrap(gains).scaled(100).show(0)}"
            print(f"{way}: {sum(marks)} of {len(own)} {label}, {share(marks).scaled(100).show(0)}%{gain}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    steps = parser.add_subparsers(required=True)
    commands = {step: steps.add_parser(step.__name__) for step in (sheet, blind, count)}
    for step, command in commands.items():
        command.set_defaults(step=step)
        if step is not count:
            command.add_argument("report", type=Path)
            command.add_argument("--item", required=True, help="the column that identifies a row")
        command.add_argument("sheet", type=Path)
    commands[sheet].add_argument("--run", action="append", help="default: all")
    commands[sheet].add_argument("--limit", type=int, help="a fixed random sample of this many items")
    commands[blind].add_argument("--column", default="prompt")
    commands[count].add_argument("--against", metavar="WAY", help="default: the first by name")
    arguments = parser.parse_args()
    arguments.step(arguments)
