"""Times the default vote on one GSM8K question at a time, beside one greedy answer to it.

python benchmarks/vote_cost.py gsm8k_test.jsonl [--quantize int4] [--count 10]
"""

import argparse
import json
import random
from pathlib import Path

from requirement_cost import timed

from rewardsteer import Steerer

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("problems", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--quantize", default="int8")
    parser.add_argument("--count", type=int, default=10)
    arguments = parser.parse_args()
    steerer = Steerer(arguments.model, quantize=arguments.quantize)
    steerer.generate("Hello.", method="vote", max_tokens=8)
    lines = random.Random(0).sample(arguments.problems.read_text(encoding="utf-8").splitlines(), arguments.count)
    greedy, votes = [], []
    for question in (json.loads(line)["question"] for line in lines):
        greedy.append(timed(steerer, question, False, temperature=0, max_tokens=256)[0])
        votes.append(timed(steerer, question, False, method="vote", max_tokens=256, seed=0)[0])
    ratios = [vote / one for vote, one in zip(votes, greedy, strict=True)]
    print(
        f"A vote takes {sum(votes) / len(lines):.1f} s against {sum(greedy) / len(lines):.1f} s, "
        f"{sum(votes) / sum(greedy):.2f}x; single questions range from {min(ratios):.1f}x to {max(ratios):.1f}x"
    )
