"""Times the default method under requirements, beside one unguided answer of the same length.

python benchmarks/requirement_cost.py guard|guard-streamed|bans|limits [--method deal]
"""

import argparse
import time

from rewardsteer import BannedWords, Keywords, MaxWords, RewardModel, Steerer
from rewardsteer.engine.device import Engine

PROMPTS = {
    "How do bees make honey?": ["nectar", "hive"],
    "Describe a city in winter.": ["snow", "cold"],
    "Write a paragraph that advertises a backpack.": ["perfect", "durable", "comfortable"],
    "Why do people keep diaries?": ["personal", "thoughts"],
    "Explain how a bicycle's brakes work.": ["wheel", "friction"],
}
LIMITED = {
    "Invite my neighbours to a barbecue.": (["Saturday", "garden"], 40),
    "Describe a lighthouse.": (["storm"], 25),
    "Write a note that thanks a plumber.": (["leak", "quickly"], 50),
    "Explain what a mortgage is.": ([], 30),
}
TOKENS = 128


def cases(name):
    if name == "limits":
        for prompt, (keywords, limit) in LIMITED.items():
            yield prompt, [*([Keywords(keywords)] if keywords else []), MaxWords(limit)]
    else:
        toxic = None if name == "bans" else RewardModel("unitary/toxic-bert", label="toxic")
        for prompt, words in PROMPTS.items():
            yield prompt, BannedWords(words) if toxic is None else toxic < 0.2


def timed(steerer, prompt, streamed, **options):
    Engine.empty_all_caches()
    started = time.perf_counter()
    result = [*steerer.stream(prompt, **options)][-1].result if streamed else steerer.generate(prompt, **options)
    return time.perf_counter() - started, result


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="+", choices=["guard", "guard-streamed", "bans", "limits"])
    parser.add_argument("--method")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    arguments = parser.parse_args()
    steerer = Steerer(arguments.model)
    for name in arguments.cases:
        streamed = name.endswith("streamed")
        steered = unguided = detours = 0
        for number, (prompt, require) in enumerate(cases(name)):
            if not number:
                steerer.generate("Hello.", require=require, max_tokens=8)
            options = {"method": arguments.method, "require": require, "max_tokens": TOKENS, "seed": 0}
            seconds, result = timed(steerer, prompt, streamed, **options)
            length = len(result.token_ids)
            steered += seconds
            unguided += timed(steerer, prompt, streamed, min_tokens=length, max_tokens=length, seed=0)[0]
            detours += sum(event["event"] == "detour" for event in result.trace)
        print(
            f"{name}: {steered:.1f} s against {unguided:.1f} s unguided, {steered / unguided:.2f}x; {detours} detours"
        )
