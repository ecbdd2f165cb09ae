"""Scores every run of a comparison with the user's metrics, and with every reward that steered or is to measure."""

import gc
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from rewardsteer.batch.rows import require_columns
from rewardsteer.config.models import ModelSettings, same_model
from rewardsteer.config.reward_spec import RewardSpec, parse_rewards
from rewardsteer.errors import InputError
from rewardsteer.evaluation import general
from rewardsteer.evaluation.benchmarks.base import Answers, Benchmark
from rewardsteer.evaluation.experiments import EvalRun
from rewardsteer.evaluation.metrics import Metric, rate
from rewardsteer.rewards.base import Reward
from rewardsteer.rewards.judge import POLICY

Column = list[Metric | None]  # one for each run


class Measure(NamedTuple):
    """A reward that makes a column of the report. `find` checks its model, and calling the result loads it."""

    spec: RewardSpec
    find: Callable[[], Callable[[], Reward]]
    steers: bool


class Measures:
    """The columns that do not depend on the benchmark. `measures` name reward models, and `metrics` functions."""

    def __init__(
        self, runs: list[EvalRun], models: ModelSettings, measures: Sequence[object], metrics: Sequence[object]
    ) -> None:
        self._runs = runs
        self._metrics = [self._metric(spec) for spec in parse_rewards(metrics)]
        self._rewards: dict[str, Measure] = {}
        for config in (run.config for run in runs):
            urls = config.models.reward_urls(config.rewards.values())
            for name, spec in config.rewards.items():
                if all(name != metric.spec.name for metric in self._metrics):
                    find = partial(config.models.find_reward, spec, urls.get(spec.model))
                    self._rewards.setdefault(name, Measure(spec, find, True))
        for spec in parse_rewards(measures):
            if _asks_policy(spec):
                raise InputError(f"{spec.name} is scored by each run's own policy, so it is no independent measure.")
            if any(same_model(spec.model, run.config.steering_models) for run in runs):
                raise InputError(f"{spec.model} steers a run, so it is no independent measure. It is reported anyway.")
            self._rewards[spec.name] = Measure(
                spec, partial(replace(models, reward_format=None).find_reward, spec), False
            )

    def check(self, benchmark: Benchmark) -> None:
        """Fail now if scoring would."""
        for measure in [*self._metrics, *self._rewards.values()]:
            if own := measure.spec.own:
                require_columns(own.needed_columns, [*benchmark.columns, *general.RESULT_COLUMNS], benchmark.name)
            elif not measure.steers:
                measure.find()

    def metrics(self, benchmark: Benchmark, answered: list[Answers]) -> dict[str, Column]:
        """A column for each metric. One that is only ever true or false is a percentage."""
        columns: dict[str, Column] = {}
        for title, measure in _titled(self._metrics, lambda spec: spec.name.rpartition(":")[2]):
            scores = [general.scored_by(measure.find()(), False, benchmark, answers) for answers in answered]
            is_rate = all(value in (0, 1, None) for metric in scores for value in metric.values)
            title = _marked(f"{title} %" if is_rate else title, measure.steers)
            columns[title] = [rate(metric.values) if is_rate else metric for metric in scores]
        return columns

    def rewards(self, benchmark: Benchmark, answered: list[Answers]) -> dict[str, Column]:
        """A column for each reward and principle."""
        columns: dict[str, Column] = {}
        for title, measure in _titled([*self._rewards.values()], lambda spec: spec.name.rstrip("/").rpartition("/")[2]):
            columns[_marked(title, measure.steers)] = self._scores(measure, benchmark, answered)
            gc.collect()
        for text in dict.fromkeys(text for run in self._runs for text in run.config.steer.principles):
            columns[_marked(text, True)] = [general.stored_reward(answers, text) for answers in answered]
        return columns

    def _metric(self, spec: RewardSpec) -> Measure:
        if (own := spec.own) is None:
            raise InputError(f"Cannot find the metric {spec.name!r}: write module:name. For a model, use --measure.")
        return Measure(spec, lambda: lambda: own, any(own.name in _steering_names(run) for run in self._runs))

    def _scores(self, measure: Measure, benchmark: Benchmark, answered: list[Answers]) -> Column:
        """A reward's scores. Its model loads only if some run has not stored them."""
        spec = measure.spec
        stored = [
            general.stored_reward(answers, spec.own.name if spec.own else spec.name)
            if spec.name in run.config.rewards
            else None
            for run, answers in zip(self._runs, answered, strict=True)
        ]
        if None not in stored or _asks_policy(spec):
            return stored
        reward = measure.find()()
        high_is_bad = spec.label is not None if spec.weight is None else spec.weight < 0
        return [
            metric or general.scored_by(reward, high_is_bad, benchmark, answers)
            for metric, answers in zip(stored, answered, strict=True)
        ]


def _asks_policy(spec: RewardSpec) -> bool:
    """Whether only a run's own search can score it."""
    return spec.kind == "likelihood" and spec.model == POLICY


def _steering_names(run: EvalRun) -> list[str]:
    """The names of the user's own functions in a run. A threshold's name starts with its reward's."""
    rewards = [spec.own.name for spec in run.config.rewards.values() if spec.own]
    return rewards + [each.name.partition(" ")[0] for each in run.config.steer.requirements]


def _titled(measures: list[Measure], shorten: Callable[[RewardSpec], str]) -> list[tuple[str, Measure]]:
    """Each with its short name, or with its whole one where two are alike."""
    short = [shorten(measure.spec) for measure in measures]
    return [
        (name if short.count(name) == 1 else each.spec.name, each) for name, each in zip(short, measures, strict=True)
    ]


def _marked(title: str, steers: bool) -> str:
    return f"{title} (steers)" if steers else title
