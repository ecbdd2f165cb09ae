"""Gets the answers of a comparison's runs. Each turn of each run is a batch job in a folder of its own."""

import gc
import json
import re
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Generic, TypeVar

from rewardsteer.batch.answerer import UNANSWERED, Answerer, answers_manifest
from rewardsteer.batch.input import Input
from rewardsteer.batch.manifest import Manifest
from rewardsteer.batch.output import Output, manifest_path
from rewardsteer.batch.progress import write_rows
from rewardsteer.batch.rows import option_columns, require_columns
from rewardsteer.batch.settings import needed_columns, resumed
from rewardsteer.batch.work import work_here
from rewardsteer.config.defaults import Defaults
from rewardsteer.config.models import MODEL_SETTINGS, progress
from rewardsteer.config.run_config import RunConfig
from rewardsteer.config.steer_spec import STEER_SETTINGS
from rewardsteer.core.digest import digest
from rewardsteer.data.readers import Source
from rewardsteer.data.writing import json_line, replace_file
from rewardsteer.errors import InputError
from rewardsteer.evaluation.benchmarks.base import Answers, Benchmark, JsonRow
from rewardsteer.evaluation.experiments import EvalRun
from rewardsteer.steerer import Steerer

T = TypeVar("T")
POLICY_SETTINGS = [name for name in MODEL_SETTINGS if not name.startswith(("reward_", "judge_"))]
REWARD_SETTINGS = [name for name in MODEL_SETTINGS if name not in ("model", "base_url", "chat_template", "quantize")]
CLOCK = "seconds.json"


class Kept(Generic[T]):
    """The models of the last run, which the next may need too. Two runs' models may not fit together."""

    def __init__(self) -> None:
        self._kept: dict[str, T] = {}

    def get(self, key: str, load: Callable[[], T]) -> T:
        """The kept models if they have this key, and otherwise new ones in their place."""
        if key not in self._kept:
            self.drop()
            self._kept[key] = load()
        return self._kept[key]

    def drop(self) -> None:
        """Free the models."""
        self._kept.clear()
        gc.collect()


class EvalRunner:
    """Answers one benchmark's items, in folders under `root`."""

    def __init__(self, benchmark: Benchmark, root: Path) -> None:
        self._benchmark = benchmark
        self._root = root
        self._policy = Kept[Steerer]()
        self._rewards = Kept[Defaults]()

    def check(self, runs: list[EvalRun]) -> list[Path]:
        """Check every run, and every model that is still needed, before the first loads. Returns the runs' folders."""
        rows_steer = bool(option_columns(self._benchmark.columns, [*STEER_SETTINGS], self._benchmark.prompt_columns))
        for run in runs:
            if odd := [key for key in run.benchmark_settings if key not in self._benchmark.takes]:
                raise InputError(f"{self._benchmark.name} does not take --{odd[0]}: leave it out.")
            try:
                require_columns(needed_columns(run.config), self._benchmark.columns, self._benchmark.name)
                run.config.check(rows_steer)
            except InputError as error:
                raise InputError(f"{run.name}: {error}") from None
        folders = [self._folder(run) for run in runs]
        new = [run.config for run, folder in zip(runs, folders, strict=True) if not folder.exists()]
        for config in {_policy_key(config): config for config in new}.values():
            config.models.find_policy()
        for config in {_rewards_key(config): config for config in new}.values():
            config.find_rewards()
        return folders

    def answer(self, run: EvalRun, folder: Path) -> Answers:
        """The run's answers. Those that its folder has are not searched for again."""
        answers = Answers(run.name, folder, run.settings, [], [])
        folder.mkdir(exist_ok=True)
        today = answers_manifest(run.config, run.benchmark_settings)
        began = today
        for turn in range(1, self._benchmark.turns + 1):
            answers.prompts.append(self._prompts(answers))
            path = folder / f"prompts-{turn}.jsonl"
            replace_file(path, map(json_line, answers.prompts[-1]))
            rows = Input(Source(path, usual_columns=self._benchmark.prompt_columns))
            output = Output(folder / f"answers-{turn}.jsonl", rows.fingerprints)
            with output.claim(began):
                if output.unanswered:
                    self._work(run, resumed(run.config, output.manifest, today), rows, output)
                output.sort()
                answers.turns.append(list(output.rows()))
            began = output.manifest  # Later turns have the first one's defaults.
        if began.has_earlier_defaults(today):
            self._benchmark.notes[_earlier_defaults_note(answers)] = None
        return answers

    def release(self) -> None:
        """Free the models."""
        self._policy.drop()
        self._rewards.drop()

    def _folder(self, run: EvalRun) -> Path:
        """A folder named by all that its answers depend on, so comparisons share it and no change overwrites it."""
        earlier = [""] * (self._benchmark.turns - 1)
        prompts = [self._benchmark.prompt(item, earlier, run.settings) for item in self._benchmark.items]
        prefix = re.sub(r"\W+", "-", run.settings.get("method", {}).get("name", "default"))[:40]

        def named(settings: Mapping[str, Any]) -> Path:
            hashed = digest(json.dumps([settings, prompts, run.contents], sort_keys=True))
            return self._root / f"{prefix}-{hashed % 2**48:012x}"

        # A method that has gained a setting has another description than its folder was named by.
        today = answers_manifest(run.config, run.benchmark_settings)
        for folder in sorted(self._root.glob(f"{prefix}-*")) if run.config.steer.method else ():
            stored = Manifest.read(manifest_path(folder / "answers-1.jsonl"))
            is_alike = stored and not stored.difference(today)
            if stored and is_alike and folder == named(run.settings | {"method": stored.settings["method"]}):
                return folder
        return named(run.settings)

    def _prompts(self, answers: Answers) -> list[JsonRow]:
        """The next turn's rows. After a failed turn there is no prompt, so it fails too, and both are tried again."""
        earlier = [answers.texts(turn) for turn in range(len(answers.turns))]
        return [
            {"prompt": ""} if None in said else self._benchmark.prompt(item, said, answers.settings)
            for item, *said in zip(self._benchmark.items, *earlier, strict=True)
        ]

    def _work(self, run: EvalRun, config: RunConfig, rows: Input, output: Output) -> None:
        from rewardsteer.engine.device import Engine

        progress.info("Running %s", run.name)
        loaded = self._rewards.get(_rewards_key(config), config.load_rewards)
        own = {name: spec.own for name, spec in config.rewards.items() if spec.own}
        defaults = config.sharing(replace(loaded, rewards={**loaded.rewards, **own}))
        steerer = self._policy.get(_policy_key(config), lambda: _warm(config.models.find_policy()()))
        soft = "hard" not in run.settings if "hard" in self._benchmark.takes else "soft" in run.settings
        answerer = Answerer(steerer, defaults, output.manifest, rows.source.prompt_columns, soft)
        Engine.empty_all_caches()  # or a run would gain from the one before it
        clock = output.path.with_name(CLOCK)
        started = time.perf_counter() - (seconds_spent(clock.parent) or 0.0)
        done = work_here(answerer, rows.pending(output.is_answered))
        write_rows(output, done, UNANSWERED, lambda: clock.write_text(json.dumps(time.perf_counter() - started)))


def seconds_spent(folder: Path) -> float | None:
    """How long the run in this folder has searched."""
    with suppress(FileNotFoundError, ValueError):
        return float(json.loads((folder / CLOCK).read_text()))
    return None


def _earlier_defaults_note(answers: Answers) -> str:
    used = ", ".join(sorted({row["method"]["name"] for row in answers.turns[0] if not row["error"]}))
    note = f"The run {answers.name!r} keeps the defaults of the release that began it, and its method is {used}."
    return f"{note} To run it with today's, remove the folder {answers.folder.name}."


def _warm(steerer: Steerer) -> Steerer:
    """Make one call, so that the first run does not pay for it."""
    steerer.generate("Hello.", max_tokens=2)
    return steerer


def _policy_key(config: RunConfig) -> str:
    return ascii([getattr(config.models, name) for name in POLICY_SETTINGS])


def _rewards_key(config: RunConfig) -> str:
    return ascii([*(getattr(config.models, name) for name in REWARD_SETTINGS), *sorted(config.rewards)])
