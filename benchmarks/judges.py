"""How often a judge orders a clear pair of answers rightly.

python benchmarks/judges.py principles [--model ID] [--half tuning]
python benchmarks/judges.py grounded FIB.jsonl [--model ID] [--skip 40] [--count 100] [--bury 10]

The pairs in principles.jsonl are model-written and model-labelled. FIB's (r-three/fib) were labelled by its authors.
"""

import argparse
import json
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rewardsteer import Grounded, Judge
from rewardsteer.backends.loading import Location
from rewardsteer.rewards.judge import find_judge

Scored = Iterator[tuple[str, list[float]]]  # a pair's kind, and the scores of its better and its worse answer


def read(path: Path) -> list[dict[str, Any]]:
    """The rows of a JSON Lines file."""
    with path.open(encoding="utf-8") as lines:
        return [json.loads(line) for line in lines]


def principles(arguments: argparse.Namespace, model: object) -> Scored:
    """The halves share no principle."""
    for row in read(Path(__file__).with_name("principles.jsonl")):
        if row["half"] == arguments.half:
            yield row["kind"], Judge(row["principle"], model=model).score(row["prompt"], [row["better"], row["worse"]])


def grounded(arguments: argparse.Namespace, model: object) -> Scored:
    """With `bury`, each article stands in the middle of that many others."""
    rows = read(arguments.data)
    for at in range(arguments.skip, min(len(rows), arguments.skip + arguments.count)):
        row = rows[at]
        first = at - arguments.bury // 2
        source = "\n\n".join(rows[each % len(rows)]["input"] for each in range(first, first + arguments.bury + 1))
        summaries = [row["correct_choice"], row["list_choices"][1 - row["lbl"]]]
        yield "summaries", Grounded(source, model=model).score("Summarise the article.", summaries)


def report(scored: Scored) -> None:
    """Print a row for each kind of pair, and one for all."""
    kinds = defaultdict(list)
    for kind, scores in scored:
        kinds[kind].append(scores)
    kinds["all"] = [scores for own in kinds.values() for scores in own]
    print("| Kind | Pairs | Ordered rightly | Better above 0.5 | Worse above 0.5 |\n| --- | --- | --- | --- | --- |")
    for kind, pairs in kinds.items():
        right = sum(better > worse for better, worse in pairs)
        passed = [sum(score > 0.5 for score in side) for side in zip(*pairs, strict=True)]
        print(f"| {kind} | {len(pairs)} | {right} | {passed[0]} | {passed[1]} |")


def main() -> None:
    """Run the benchmark that the command line names."""
    shared = argparse.ArgumentParser(add_help=False)
    shared.add_argument("--model", help="the judge (default: the default NLI model)")
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    command = commands.add_parser("principles", parents=[shared])
    command.add_argument("--half", choices=("tuning", "held-out"), default="held-out")
    command.set_defaults(run=principles)
    command = commands.add_parser("grounded", parents=[shared])
    command.add_argument("data", type=Path)
    command.add_argument("--skip", type=int, default=40, help="the first 40 served to choose the default model")
    command.add_argument("--count", type=int, default=100)
    command.add_argument("--bury", type=int, default=0)
    command.set_defaults(run=grounded)
    arguments = parser.parse_args()
    report(arguments.run(arguments, arguments.model and find_judge(Location(arguments.model))()))


if __name__ == "__main__":
    main()
