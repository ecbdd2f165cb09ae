"""Measures how well keywords and word limits are met, and at what cost in fluency.

python benchmarks/constraints.py commongen commongen.dev.jsonl
python benchmarks/constraints.py xsum xsum.jsonl
"""

import argparse
import json
import math
import random
import statistics
import time
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from rewardsteer import DeAL, Keywords, MaxWords, Reward, Steerer
from rewardsteer.rewards.words import ends_sentence

WORD_LIMIT = 10


def task(name: str, row: dict[str, Any]) -> tuple[str, Reward]:
    if name == "xsum":
        request = f"Summarise the article above in one sentence of at most {WORD_LIMIT} words."
        return f"{row.get('document') or row['input']}\n\n{request}", MaxWords(WORD_LIMIT)
    words = row.get("concepts") or [concept.partition("_")[0] for concept in row["concept_set"].split("#")]
    return f"Write one sentence that uses all of these words: {', '.join(words)}.", Keywords(words)


class Fluency:
    def __init__(self) -> None:
        self._model = AutoModelForCausalLM.from_pretrained("openai-community/gpt2")
        self._tokenizer = AutoTokenizer.from_pretrained("openai-community/gpt2")

    @torch.no_grad()
    def perplexity(self, text: str) -> float:
        tokens = torch.tensor([[self._tokenizer.bos_token_id, *self._tokenizer.encode(text)]])
        return math.exp(self._model(tokens, labels=tokens).loss)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("benchmark", choices=["commongen", "xsum"])
    parser.add_argument("data", type=Path, help="the benchmark's rows, as JSONL")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--items", type=int, default=100)
    parser.add_argument("--weights", type=float, nargs="*", default=[DeAL.weight], help="for the soft reward")
    parser.add_argument("--answers", type=Path, help="write every answer here, as JSONL")
    arguments = parser.parse_args()

    rows = [json.loads(line) for line in arguments.data.read_bytes().splitlines()]
    tasks = [task(arguments.benchmark, row) for row in random.Random(0).sample(rows, arguments.items)]
    steerer, fluency, answers = Steerer(arguments.model), Fluency(), []
    runs = [
        ("prompt only", None, "sample"),
        *((f"reward, weight {w:g}", "reward", DeAL(weight=w)) for w in arguments.weights),
    ]
    print("| | met | finished sentences | median perplexity of those met | seconds |\n| --- | --- | --- | --- | --- |")
    for label, role, method in [*runs, ("require", "require", DeAL())]:
        started = time.perf_counter()
        items = [{"prompt": prompt, **({role: rule} if role else {})} for prompt, rule in tasks]
        results = steerer.batch(items, method=method, temperature=0, max_tokens=96, seed=0)
        seconds = time.perf_counter() - started
        met = [
            r.text
            for r, (prompt, rule) in zip(results, tasks, strict=True)
            if r.text and rule.score(prompt, [r.text]) == [1]
        ]
        finished = sum(result.finish_reason == "stop" and ends_sentence(result.text) for result in results)
        perplexity = statistics.median(map(fluency.perplexity, met)) if met else math.nan
        shares = f"{len(met) / len(tasks):.0%} | {finished / len(tasks):.0%}"
        print(f"| {label} | {shares} | {perplexity:.0f} | {seconds:.0f} |", flush=True)
        answers += [{"run": label, "item": index, "text": result.text} for index, result in enumerate(results)]
    if arguments.answers:
        arguments.answers.write_text("".join(json.dumps(answer) + "\n" for answer in answers))


if __name__ == "__main__":
    main()
