"""How often `JsonSchema` gives valid JSON on real schemas, and its time a token beside unguided sampling.

    python benchmarks/json_schemas.py SCHEMAS.jsonl [--model ID] [--rows 32] [--every 1] [--answers OUT.jsonl]

Each line of the file has a function's `name` and its `schema`, as JSONSchemaBench's Glaive set does. Both sides
get the same prompts, already in the cache, and write the same number of tokens. Compiling counts as guided time.
"""

import argparse
import asyncio
import json
import time
from collections import Counter
from pathlib import Path
from typing import Any

import jsonschema

from rewardsteer import InputError, JsonSchema, Result, Steerer
from rewardsteer.core.conversation import Conversation

MAX_TOKENS = 512


class Case:
    """A schema that compiles, with a request for it."""

    def __init__(self, row: dict[str, Any]) -> None:
        self.requirement = JsonSchema(row["schema"])
        self.request = f"Make up a realistic example request to {row['name'].rpartition('_')[0].replace('_', ' ')}."
        self.hinted = f"{self.request} {self.requirement.instruction(Conversation.parse(self.request))}"

    def is_valid(self, result: Result) -> bool:
        """By the jsonschema package itself, on the text."""
        validator = jsonschema.Draft202012Validator(self.requirement.schema)
        return result.finish_reason == "stop" and validator.is_valid(json.loads(result.text))


async def run_group(steerer: Steerer, cases: list[Case], totals: Counter[str], seconds: list[float]) -> list[Result]:
    """Answer `cases` together with their schemas and then without, and add to the totals."""

    async def timed(side: int, requests: list[tuple[str, dict[str, Any]]]) -> list[Result]:
        started = time.perf_counter()
        answers = (steerer.agenerate(prompt, method="sample", seed=0, **options) for prompt, options in requests)
        results = await asyncio.gather(*answers)
        seconds[side] += time.perf_counter() - started
        return results

    await steerer.abatch([case.hinted for case in cases], max_tokens=1)
    guided = await timed(0, [(case.request, {"require": case.requirement, "max_tokens": MAX_TOKENS}) for case in cases])
    lengths = [len(result.token_ids) or MAX_TOKENS for result in guided]
    options = [{"min_tokens": length, "max_tokens": length} for length in lengths]
    unguided = await timed(1, [(case.hinted, own) for case, own in zip(cases, options, strict=True)])
    assert [each.stats.prompt_tokens for each in guided] == [each.stats.prompt_tokens for each in unguided]
    totals["tokens"] += sum(lengths)
    totals["valid"] += sum(map(Case.is_valid, cases, guided))
    totals["repaired"] += sum(any(event["event"] == "repair" for event in result.trace) for result in guided)
    totals["near the limit"] += sum(length > MAX_TOKENS - 64 for length in lengths)
    return guided


def main() -> None:
    """Print the counts and the times."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("schemas", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rows", type=int, default=32, help="answers at a time")
    parser.add_argument("--every", type=int, default=1, help="take every Nth schema")
    parser.add_argument("--answers", type=Path, help="keep the answers here")
    arguments = parser.parse_args()

    steerer = Steerer(arguments.model)
    steerer.generate("Warm up.", require=JsonSchema({"type": "boolean"}))
    totals: Counter[str] = Counter()
    seconds = [0.0, 0.0]
    cases = []
    started = time.perf_counter()
    for line in arguments.schemas.read_text(encoding="utf-8").splitlines()[:: arguments.every]:
        try:
            cases.append(Case(json.loads(line)))
        except InputError as error:
            print(f"Refused: {error}")
    seconds[0] += time.perf_counter() - started

    groups = [cases[at : at + arguments.rows] for at in range(0, len(cases), arguments.rows)]
    results = [result for group in groups for result in asyncio.run(run_group(steerer, group, totals, seconds))]
    if arguments.answers:
        arguments.answers.write_text("".join(json.dumps(each.text) + "\n" for each in results), encoding="utf-8")
    guided, unguided = (1000 * side / totals["tokens"] for side in seconds)
    print(f"{len(cases)} schemas compiled; {dict(totals)}")
    print(f"{guided:.2f} ms a token with the schema and {unguided:.2f} without: {guided / unguided:.2f}x")


if __name__ == "__main__":
    main()
