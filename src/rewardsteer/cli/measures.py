"""Scores every run of a comparison with every reward model: those that steered any run, and those of --measure."""

import argparse
import gc
from collections.abc import Callable
from typing import NamedTuple

from rewardsteer.cli import models, servers
from rewardsteer.cli.experiments import Run
from rewardsteer.cli.specs import RewardSpec, parse_reward
from rewardsteer.errors import InputError
from rewardsteer.evaluation import general
from rewardsteer.evaluation.benchmarks.base import Answers
from rewardsteer.evaluation.metrics import Metric
from rewardsteer.rewards.base import Reward


class Measure(NamedTuple):
    spec: RewardSpec
    arguments: argparse.Namespace
    url: str | None
    steers: bool

    def find(self) -> Callable[[], Reward]:
        return models.find_reward(self.arguments, self.spec, self.url)


class Measures:
    def __init__(self, arguments: argparse.Namespace, runs: list[Run]) -> None:
        self._principles = list(dict.fromkeys(text for run in runs for text in run.options.steer.principles))
        self._measures: dict[str, Measure] = {}
        for _, options in runs:
            urls = servers.reward_urls(options.arguments.reward_url, options.specs)
            for name, spec in options.specs.items():
                self._measures.setdefault(name, Measure(spec, options.arguments, urls.get(spec.model), True))
        own_format = argparse.Namespace(**vars(arguments) | {"reward_format": None})
        for spec in map(parse_reward, arguments.measure):
            if any(models.same_model(spec.model, run.options.steering_models()) for run in runs):
                raise InputError(f"{spec.model} steers a run, so it is no independent measure. It is reported anyway.")
            self._measures[spec.name] = Measure(spec, own_format, None, False)

    def check(self) -> None:
        for measure in self._measures.values():
            if not measure.steers:
                measure.find()

    def score(self, answered: list[Answers]) -> list[dict[str, Metric]]:
        short = [name.rstrip("/").rpartition("/")[2] for name in self._measures]
        columns: dict[str, list[Metric | None]] = {}
        for (name, measure), title in zip(self._measures.items(), short, strict=True):
            title = title if short.count(title) == 1 else name
            columns[f"{title} (steers)" if measure.steers else title] = list(_score(name, measure, answered))
            gc.collect()
        for text in self._principles:
            columns[f"{text} (steers)"] = [general.stored_reward(answers, text) for answers in answered]
        return [
            {title: metric for title, column in columns.items() if (metric := column[at])}
            for at in range(len(answered))
        ]


def _score(name: str, measure: Measure, answered: list[Answers]) -> list[Metric]:
    """The model loads only if some run lacks its scores."""
    stored = [general.stored_reward(answers, name) for answers in answered]
    if None not in stored:
        return [*filter(None, stored)]
    reward = measure.find()()
    return [metric or general.scored_by(reward, answers) for metric, answers in zip(stored, answered, strict=True)]
