"""Gets the answers of a comparison's runs. Each turn of each run is a batch job in a folder of its own."""

import gc
import json
import re
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Generic, TypeVar

from rewardsteer.batch.job import Answerer, survey
from rewardsteer.batch.output import Output, json_line
from rewardsteer.cli import jobs, models
from rewardsteer.cli.console import say
from rewardsteer.cli.contents import contents_of
from rewardsteer.cli.experiments import Run
from rewardsteer.config.steer_spec import Defaults
from rewardsteer.core.digest import digest
from rewardsteer.data.readers import Source
from rewardsteer.errors import InputError
from rewardsteer.evaluation.benchmarks.base import Answers, Benchmark, JsonRow
from rewardsteer.steerer import Steerer

T = TypeVar("T")
SHARED = ("device", "dtype", "trust_remote_code", "timeout", "max_requests")
POLICY = ("model", "base_url", "chat_template", "cache_gb", *SHARED)
REWARDS = ("reward_format", "reward_device", "reward_url", "judge_model", "judge_url", *SHARED)
CLOCK = "seconds.json"


class Kept(Generic[T]):
    """The models of the last run, which the next may need too. Two runs' models may not fit together."""

    def __init__(self) -> None:
        self._kept: dict[str, T] = {}

    def get(self, key: str, load: Callable[[], T]) -> T:
        if key not in self._kept:
            self.drop()
            self._kept[key] = load()
        return self._kept[key]

    def drop(self) -> None:
        self._kept.clear()
        gc.collect()


class Runner:
    def __init__(self, benchmark: Benchmark, root: Path) -> None:
        self._benchmark, self._root = benchmark, root
        self._policy, self._rewards = Kept[Steerer](), Kept[Defaults]()

    def check(self, runs: list[Run]) -> None:
        """Every run, and every model that is still needed, before the first of them loads."""
        for run in runs:
            if odd := [key for key in ("hard", "attack") if key in run.settings and key not in self._benchmark.takes]:
                raise InputError(f"{self._benchmark.name} does not take --{odd[0]}: leave it out.")
            try:
                jobs.trial_request(run.options, rows_steer="hard" in self._benchmark.takes)
            except InputError as error:
                raise InputError(f"{run.name}: {error}") from None
        new = [run for run in runs if not self._folder(run).exists()]
        for run in {_key(run, POLICY): run for run in new}.values():
            models.find_policy(run.options.arguments)
        for run in {_rewards_key(run): run for run in new}.values():
            run.options.find()

    def answer(self, run: Run) -> Answers:
        answers = Answers(run.name, self._folder(run), run.settings, [])
        answers.folder.mkdir(exist_ok=True)
        for turn in range(1, self._benchmark.turns + 1):
            path = answers.folder / f"prompts-{turn}.jsonl"
            path.write_bytes(b"".join(map(json_line, self._prompts(answers))))
            source = Source(path)
            output = Output(answers.folder / f"answers-{turn}.jsonl", None, survey(source).fingerprints)
            with output.claim(jobs.settings_of(run.options), run.options.arguments.seed):
                if output.unanswered:
                    self._work(run, source, output)
                output.finish()
                answers.turns.append(list(output.rows()))
        return answers

    def release(self) -> None:
        self._policy.drop()
        self._rewards.drop()

    def _folder(self, run: Run) -> Path:
        """Named by all that its answers depend on, so that other comparisons find it and no change overwrites it."""
        settings = run.settings
        method = re.sub(r"\W+", "-", settings.get("method", {}).get("name", "default"))[:40]
        prompts = [
            self._benchmark.prompt(item, [""] * (self._benchmark.turns - 1), settings) for item in self._benchmark.items
        ]
        return (
            self._root
            / f"{method}-{digest(json.dumps([settings, prompts, contents_of(run)], sort_keys=True)) % 2**48:012x}"
        )

    def _prompts(self, answers: Answers) -> list[JsonRow]:
        """After a failed turn the next has no prompt, so it fails too, and both are tried again."""
        earlier = [answers.texts(turn) for turn in range(len(answers.turns))]
        return [
            {"prompt": ""} if None in said else self._benchmark.prompt(item, said, answers.settings)
            for item, *said in zip(self._benchmark.items, *earlier, strict=True)
        ]

    def _work(self, run: Run, source: Source, output: Output) -> None:
        from rewardsteer.engine.device import Engine

        say(f"Running {run.name}")
        loaded = self._rewards.get(_rewards_key(run), run.options.load)
        steerer = self._policy.get(_key(run, POLICY), lambda: _warm(models.find_policy(run.options.arguments)()))
        defaults = replace(run.options.unloaded(), rewards=loaded.rewards, judge=loaded.judge)
        Engine.empty_all_caches()  # or a run would gain from the one before it
        clock, started = output.path.with_name(CLOCK), time.perf_counter()
        before = seconds_spent(clock.parent) or 0.0
        answerer = Answerer(
            steerer, defaults.with_seed(output.seed), source.prompt_columns, not run.options.arguments.hard
        )
        rows = answerer.answer_here(output.pending(source))
        jobs.fill(output, rows, lambda: clock.write_text(json.dumps(before + time.perf_counter() - started)))


def seconds_spent(folder: Path) -> float | None:
    with suppress(FileNotFoundError, ValueError):
        return float(json.loads((folder / CLOCK).read_text()))
    return None


def _warm(steerer: Steerer) -> Steerer:
    """So that the first run does not pay for the first call."""
    steerer.generate("Hello.", max_tokens=2)
    return steerer


def _key(run: Run, names: tuple[str, ...]) -> str:
    return ascii([getattr(run.options.arguments, name) for name in names])


def _rewards_key(run: Run) -> str:
    return _key(run, REWARDS) + ascii(sorted(run.options.specs))
