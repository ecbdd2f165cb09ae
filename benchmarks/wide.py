"""Times every method on inputs of many shapes, through every interface. Each scenario gets a new process.

python benchmarks/wide.py reference_outputs.json rewards/harmless [SCENARIO...]
"""

import argparse
import asyncio
import json
import re
import resource
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from rewardsteer import BannedWords, JsonSchema, Judge, Keywords, RewardModel, Steerer
from rewardsteer.core.tables import markdown_table

LARGE = "HuggingFaceTB/SmolLM2-360M-Instruct"
SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
METHODS = ("sample", "best-of-n", "replacement", "darwin", "args", "deal")
FEATURES = ("async", "ban", "keywords", "schema")
BATCH_ROWS = 8


class Scenario(NamedTuple):
    """One row of the table."""

    prompt: str = "short"
    tokens: int = 30
    reward: str = "causal"
    model: str = LARGE
    dtype: str = "bfloat16"
    n: int = 5
    interface: str = "python"
    methods: tuple[str, ...] = METHODS


SCENARIOS = {
    "python": Scenario(),
    **{name: Scenario(interface=name) for name in ("http", "command", "batch")},
    "float32": Scenario(dtype="float32"),
    "ten-turns": Scenario("chat"),
    "prompt-4000": Scenario("long"),
    "answer-2000": Scenario(tokens=2000, model=SMALL, methods=METHODS[:-1]),
    "answer-2000-label": Scenario(tokens=2000, model=SMALL, reward="label", methods=METHODS[-1:]),
    "features": Scenario(interface="features"),
    "features-prompt-4000": Scenario("long", interface="features"),
    "features-answer-400": Scenario(tokens=400, model=SMALL, interface="features"),
    "n-64": Scenario(n=64, methods=METHODS[1:4]),
    **{
        kind: Scenario(reward=kind, methods=METHODS[1:])
        for kind in ("encoder", "label", "judge", "function", "keywords")
    },
}


def seconds(task: Callable[[], object]) -> float:
    """How long a task takes."""
    started = time.perf_counter()
    task()
    return time.perf_counter() - started


def messages_for(kind: str, rows: list[dict[str, str]]) -> list[dict[str, str]]:
    """A short prompt, a ten-turn chat or a 4,000-token prompt, from the data's rows."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(LARGE)
    if kind == "long":
        material = tokenizer.decode(tokenizer.encode("\n\n".join(row["output"] for row in rows[:30]))[:4000])
        return [{"role": "user", "content": f"{material}\n\nWhat are these texts about?"}]
    short = [row for row in rows if 18 <= len(tokenizer.encode(row["instruction"])) <= 22]
    said = [text for row in short[: 10 if kind == "chat" else 1] for text in (row["instruction"], row["output"][:400])]
    return [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(said[:-1])]


def reward_for(scenario: Scenario, causal: str) -> Any:
    """The scenario's reward."""
    model = partial(RewardModel, dtype=scenario.dtype)
    return {
        "causal": lambda: model(causal),
        "encoder": lambda: model("cross-encoder/ms-marco-MiniLM-L6-v2"),
        "label": lambda: -model("unitary/toxic-bert", "toxic"),
        "judge": lambda: Judge("The answer is friendly."),
        "function": lambda: lambda _, text: len(set(text.split())) / 10,
        "keywords": lambda: Keywords(["today", "friend"]),
    }[scenario.reward]()


def in_python(scenario: Scenario, messages: list[dict[str, str]], causal: str) -> dict[str, float]:
    """Each method from an empty cache, and then one answer from stock `generate`."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    steerer = Steerer(scenario.model, dtype=scenario.dtype)
    reward = reward_for(scenario, causal)
    lengths: dict[str, Any] = {"min_tokens": scenario.tokens, "max_tokens": scenario.tokens, "seed": 0}
    found = {"first call": seconds(partial(steerer.generate, "Hello.", max_tokens=1))}
    for name in scenario.methods:
        steerer.backend.engine.empty_caches()
        method = name if scenario.n == 5 else f"{name}:n={scenario.n}"
        own = None if name == "sample" else reward
        found[name] = seconds(partial(steerer.generate, messages, method=method, reward=own, **lengths))
    found["peak GB"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    stock = AutoModelForCausalLM.from_pretrained(scenario.model, dtype=scenario.dtype)
    inputs = AutoTokenizer.from_pretrained(scenario.model).apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt"
    )
    generate = partial(stock.generate, do_sample=True, temperature=0.7, top_k=40)
    generate(inputs["input_ids"][:, :8], max_new_tokens=2)
    return found | {
        "stock sample": seconds(
            partial(generate, **inputs, min_new_tokens=scenario.tokens, max_new_tokens=scenario.tokens)
        )
    }


def with_features(scenario: Scenario, messages: list[dict[str, str]]) -> dict[str, float]:
    """The async API, and the default method under three requirements, beside an unguided answer."""
    steerer = Steerer(scenario.model, dtype=scenario.dtype)
    schema = {"type": "array", "items": {"type": "string", "maxLength": 40}, "minItems": scenario.tokens // 10}
    requirements = {
        "ban": BannedWords(["the", "very"]),
        "keywords": Keywords(["today", "friend"]),
        "schema": JsonSchema(schema | {"maxItems": scenario.tokens // 10}),
    }
    generate = partial(steerer.generate, seed=0, max_tokens=scenario.tokens)
    lengths: dict[str, Any] = {"min_tokens": scenario.tokens, "max_tokens": scenario.tokens, "seed": 0}
    tasks = {
        "sample": lambda: steerer.generate(messages, **lengths),
        "async": lambda: asyncio.run(steerer.agenerate(messages, **lengths)),
        **{name: partial(generate, messages, require=rule) for name, rule in requirements.items()},
    }
    generate("Hello.", max_tokens=8, require=[requirements["keywords"]])  # Word forms load on first use.
    generate("Hello.", max_tokens=8, require=JsonSchema({"type": "boolean"}))  # So does the grammars' vocabulary.
    found = {}
    for name, task in tasks.items():
        steerer.backend.engine.empty_caches()
        started = time.perf_counter()
        result = task()
        found[name] = time.perf_counter() - started
        print(f"{name}: {len(result.token_ids)} tokens, satisfied: {result.satisfied}", file=sys.stderr)
    return found


def by_command(scenario: Scenario, prompts: list[str], causal: str) -> dict[str, float]:
    """Whole commands, with their start-up. A batch's time is for each row."""
    found = {}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "in.json").write_text(json.dumps(prompts))
        for name in scenario.methods:
            is_batch = scenario.interface == "batch"
            job = (
                ["batch", f"{folder}/in.json", "-o", f"{folder}/{name}.jsonl"] if is_batch else ["generate", prompts[0]]
            )
            command = [sys.executable, "-m", "rewardsteer", *job, *flags(scenario), "--method", name]
            command += [] if name == "sample" else ["--reward", causal]
            found[name] = seconds(partial(subprocess.run, command, check=True, capture_output=True)) / (
                len(prompts) if is_batch else 1
            )
    return found


def over_http(scenario: Scenario, messages: list[dict[str, str]], causal: str) -> dict[str, float]:
    """The server's cache keeps the prompt from one method to the next."""
    command = [sys.executable, "-m", "rewardsteer", "serve", "--port", "0", "--open", "all", "--reward", causal]
    started = time.perf_counter()
    with subprocess.Popen([*command, *flags(scenario)], stderr=subprocess.PIPE, text=True) as server:
        url = next(found[1] for line in server.stderr or () if (found := re.search(r"Serving .* at (\S+)", line)))
        times = {"start-up": time.perf_counter() - started}
        for name in scenario.methods:
            steer = {"method": name, "weights": {causal: int(name != "sample")}}
            body = json.dumps({"messages": messages, "steer": steer}).encode()
            times[name] = seconds(lambda body=body: urllib.request.urlopen(f"{url}/v1/chat/completions", body).read())
        server.terminate()
    return times


def flags(scenario: Scenario) -> list[str]:
    """The scenario's model and lengths, for a command."""
    lengths = [f"--{end}-tokens={scenario.tokens}" for end in ("min", "max")]
    return ["--model", scenario.model, "--dtype", scenario.dtype, "--seed=0", *lengths]


def measure(scenario: Scenario, data: Path, causal: str) -> dict[str, float]:
    """One scenario's seconds, by column."""
    rows = json.loads(data.read_bytes())
    messages = messages_for("chat" if scenario.interface == "batch" else scenario.prompt, rows)
    if scenario.interface == "features":
        return with_features(scenario, messages)
    if scenario.interface in ("command", "batch"):
        return by_command(scenario, [each["content"] for each in messages[::2]][:BATCH_ROWS], causal)
    return (in_python if scenario.interface == "python" else over_http)(scenario, messages, causal)


def main() -> None:
    """Print the table."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="AlpacaEval's reference outputs, as a source of text")
    parser.add_argument("causal", help="a causal reward model")
    parser.add_argument("scenarios", nargs="*", help=", ".join(SCENARIOS))
    parser.add_argument("--here", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.here:
        print(json.dumps(measure(SCENARIOS[arguments.scenarios[0]], arguments.data, arguments.causal)))
        return
    columns = ["stock sample", *METHODS, *FEATURES, "start-up", "first call", "peak GB"]
    rows = []
    for name in arguments.scenarios or SCENARIOS:
        command = [sys.executable, __file__, arguments.data, arguments.causal, name, "--here"]
        found = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
        rows.append(
            [name, *(f"{found[column]:.{1 + (found[column] < 1)}f}" if column in found else "" for column in columns)]
        )
        print(*rows[-1], file=sys.stderr)
    print(markdown_table(["scenario", *columns], rows))


if __name__ == "__main__":
    main()
