"""Times our steps beside llama.cpp's on the same model, in turns, since a machine's speed drifts.

Usage: python benchmarks/llamacpp.py PATH/llama-batched-bench MODEL.gguf --model ID --quantize int4
"""

import argparse
import json
import statistics
import subprocess
from collections import defaultdict

import torch

from rewardsteer.bench.subjects import Subjects
from rewardsteer.bench.suite import STEP_CONTEXT, STEPS, Suite
from rewardsteer.config.models import hide_loading_bars
from rewardsteer.core.tables import markdown_table


def split(case: str) -> tuple[str, int]:
    """A case's name in `bench`, and its number of rows or tokens."""
    name, _, size = case.rpartition("-")
    return name, int(size)


def theirs(arguments: argparse.Namespace, case: str) -> float:
    """llama.cpp's seconds for a step of that many rows, for a prompt, or for an answer of that many tokens."""
    kind, size = split(case)
    sizes = {"step": (STEP_CONTEXT, STEPS, size), "prefill": (size, 1, 1)}
    prompt, tokens, rows = sizes.get(kind, (50, size, 1))
    flags = {"-m": arguments.gguf, "-npp": prompt, "-ntg": tokens, "-npl": rows, "-t": torch.get_num_threads()}
    flags |= {"-c": rows * 256 * (1 + (prompt + tokens) // 256), "--output-format": "jsonl"}
    command = [arguments.program, *(str(part) for flag in flags.items() for part in flag)]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    times = json.loads(output[output.index("{") :])
    return float({"step": times["t_tg"] / STEPS, "prefill": times["t_pp"]}.get(kind, times["t"]))


def ours(subjects: Subjects, case: str) -> float:
    """Our seconds for the same work, or for a search that gives an answer of that many tokens."""
    name, size = split(case)
    if name == "step":
        return Suite(subjects, None, None, 1, False).time(name, size, []).seconds
    return Suite(subjects, None, size, 1, False).time(name, None, []).seconds


def main() -> None:
    """Print a table of medians."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program")
    parser.add_argument("gguf")
    parser.add_argument(
        "cases", nargs="*", default=["step-1", "step-5", "step-40", "prefill-512"], help="or darwin-256"
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--reward", default="cross-encoder/ms-marco-MiniLM-L6-v2")
    parser.add_argument("--quantize")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_intermixed_args()
    hide_loading_bars()
    subjects = Subjects(arguments.model, None, "cpu", None, arguments.quantize, arguments.reward)
    times = defaultdict(list)
    for _ in range(arguments.repeats):
        for case in arguments.cases:
            times[case].append((ours(subjects, case), theirs(arguments, case)))
    rows = []
    for case, pairs in times.items():
        own, other = (statistics.median(side) for side in zip(*pairs, strict=True))
        rows.append((case, f"{own * 1000:,.1f}", f"{other * 1000:,.1f}", f"{other / own:.2f}x"))
    print(subjects.describe())
    print(markdown_table(("case", "ours, ms", "llama.cpp, ms", "faster by"), rows))


if __name__ == "__main__":
    main()
