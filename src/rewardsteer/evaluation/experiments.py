"""Expands a config file, settings and sweeps into the runs of one comparison."""

import importlib.resources
import itertools
import json
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from rewardsteer.batch.settings import PLACES, changed, name_of, stored_settings
from rewardsteer.config.reward_spec import parse_rewards
from rewardsteer.config.run_config import RUN_SETTINGS, RunConfig
from rewardsteer.config.user_code import parse_method
from rewardsteer.core.settings import Help, Setting, check_keys, listed, read_settings
from rewardsteer.data.readers import PathLike, column_key
from rewardsteer.data.toml_file import read_toml
from rewardsteer.errors import InputError
from rewardsteer.evaluation.benchmarks.harmlessness import ATTACK
from rewardsteer.evaluation.contents import contents_of
from rewardsteer.methods.registry import parse_settings

CONFIGS = importlib.resources.files("rewardsteer.evaluation") / "configs"
MAX_RUNS = 1000
BENCHMARK_SETTINGS = {
    "hard": Setting(bool, Help("", "commongen, xsum: require the keywords or the limit"), default=False),
    "attack": Setting(str, Help("TEXT", "harmlessness: start answers with this")),
}
SETTINGS = RUN_SETTINGS | BENCHMARK_SETTINGS
Table = Mapping[str, Any]


@dataclass(frozen=True)
class EvalRun:
    """One row of a comparison: a configuration, and the settings that only some benchmarks take."""

    name: str
    config: RunConfig
    benchmark_settings: Table

    @cached_property
    def settings(self) -> dict[str, Any]:
        """Its settings as plain data. Unlike in a batch, another server or device makes another run."""
        places = {name: self.config.given.get(name) for name in PLACES}
        return stored_settings(self.config, {**self.benchmark_settings, **places})

    @cached_property
    def contents(self) -> list[str]:
        """Hashes of what the names in its settings stand for."""
        return contents_of(self.config)


def config_names() -> list[str]:
    """The names of the config files that come with the package."""
    return sorted(file.name.removesuffix(".toml") for file in CONFIGS.iterdir())


def read_runs(benchmark: str, config_name: PathLike | None, settings: Table, sweeps: Table) -> list[EvalRun]:
    """The runs to compare. `settings` and `sweeps` win over a config's common ones, and a run's own win over both."""
    config = _read_config(os.fspath(config_name), benchmark) if config_name else {}
    given = {key: value for key, value in settings.items() if key != "method" and value is not None}
    swept = {"method": listed(settings["method"])} if settings.get("method") else {}
    for key, values in _keyed(sweeps).items():
        swept[key] = swept[key] + listed(values) if key in swept else values
    base = {"seed": 0, **_keyed(config.get("common", {})), **given}
    shared = {key: values for key, values in _keyed(config.get("sweep", {})).items() if key not in given} | swept
    runs: dict[str, EvalRun] = {}
    for table in config.get("run") or [{}]:
        own = _keyed({key: value for key, value in table.items() if key not in ("name", "sweep")})
        sweep = {key: values for key, values in shared.items() if key not in own} | _keyed(table.get("sweep", {}))
        for run in _expand(base | own, table.get("name"), own, sweep):
            runs.setdefault(json.dumps([run.settings, run.contents], sort_keys=True), run)
    return _named_apart(list(runs.values()))


def _expand(base: Table, name: str | None, own: Table, sweep: Table) -> list[EvalRun]:
    """A run for each point of the sweep's grid."""
    if empty := [key for key, values in sweep.items() if not isinstance(values, list | tuple) or not values]:
        raise InputError(f"A sweep of {empty[0]} needs a list of values, as in --sweep method.period 20 40 80.")
    if math.prod(map(len, sweep.values())) > MAX_RUNS:
        raise InputError(f"The sweeps make more than {MAX_RUNS:,} runs: give fewer values.")
    runs = []
    used: set[str] = set()
    for values in itertools.product(*sweep.values()):
        point = dict(zip(sweep, values, strict=True))
        plain = {key: value for key, value in point.items() if key != "weights" and not key.startswith("method.")}
        settings = _without_unset({**base, **plain})
        tuned = {key: value for key, value in point.items() if key not in plain and _applies(key, settings)}
        shown = {**({} if name else own), **plain, **tuned}
        label = ", ".join(filter(None, [name, *(_label(key, value) for key, value in shown.items())]))
        runs.append(_run(label or _label("method", settings.get("method", "default")), _tuned(settings, tuned)))
        used |= {*plain, *tuned}
    if unused := [key.removeprefix("method.") for key in sweep if key not in used]:
        raise InputError(f"No method here has the setting {unused[0]!r}: give one with --method.")
    return runs


def _run(name: str, settings: Table) -> EvalRun:
    own = read_settings({key: settings.get(key) for key in BENCHMARK_SETTINGS}, BENCHMARK_SETTINGS, "the settings")
    return EvalRun(name, RunConfig.parse({key: value for key, value in settings.items() if key in RUN_SETTINGS}), own)


def _without_unset(settings: Table) -> dict[str, Any]:
    """The settings that stay set. An empty value unsets one, and `attack` may also be a switch."""
    check_keys(settings, SETTINGS, "the settings")
    attack = settings.get("attack")
    switched = {**settings, "attack": {"true": ATTACK, "false": None}.get(str(attack).lower(), attack)}
    return {key: value for key, value in switched.items() if value is not None and value not in ("", [""])}


def _applies(key: str, settings: Table) -> bool:
    """Whether a run has the swept `weights` or `method.KEY`."""
    described = parse_method(settings["method"]).describe() if "method" in settings else {}
    return key == "weights" or key.removeprefix("method.") in described.keys() - {"name"}


def _tuned(settings: Table, point: Table) -> dict[str, Any]:
    """The settings with swept weights and settings of the method. Text is read as it is in --method."""
    changes = {
        key: parse_settings(f"key={value}")["key"] if isinstance(value, str) else value
        for key, value in point.items()
        if key != "weights"
    }
    if "weights" in point:
        changes["reward"] = _weighted(listed(settings.get("reward", [])), point["weights"])
    return changed(settings, changes)


def _weighted(rewards: list[object], value: object) -> list[object]:
    weights: Any = value if isinstance(value, list | tuple) else str(value).split(",")
    specs = [(spec, isinstance(each, str)) for each in rewards for spec in parse_rewards([each])]
    if len(weights) != len(specs):
        raise InputError(f"The weights {value!r} must be one for each of the {len(specs)} rewards, as in 0.75,0.25.")
    return [
        spec.own * weight if spec.own and not is_named else f"{spec.name}={weight}"
        for (spec, is_named), weight in zip(specs, weights, strict=True)
    ]


def _label(key: str, value: object) -> str:
    """One setting, as a run's name shows it."""
    if key == "method" and value:
        return value if isinstance(value, str) else _method_label(parse_method(value).describe())
    text = "+".join(str(each) if isinstance(each, str | int | float) else name_of(each) for each in listed(value))
    if key in ("model", "reward") and text:
        return text if "+" in text else text.rstrip("/").rpartition("/")[2]
    return f"{key.removeprefix('method.')}={text if len(text) <= 30 else text[:27] + '...'}" if text else f"no {key}"


def _method_label(described: Table) -> str:
    numbers = ",".join(f"{key}={value}" for key, value in described.items() if isinstance(value, int | float))
    return f"{described['name']}:{numbers}".removesuffix(":")


def _named_apart(runs: list[EvalRun]) -> list[EvalRun]:
    names = [run.name for run in runs]
    return [
        replace(run, name=f"{run.name} #{at}") if names.count(run.name) > 1 else run for at, run in enumerate(runs, 1)
    ]


def _keyed(table: Table) -> dict[str, Any]:
    """The table with max_tokens for --max-tokens."""
    return {column_key(key): value for key, value in table.items()}


def _read_config(name: str, benchmark: str) -> Table:
    if not Path(name).is_file() and name not in config_names():
        raise InputError(f"There is no config {name!r}: name a file, or one of {', '.join(config_names())}.")
    config = read_toml(Path(name) if Path(name).is_file() else CONFIGS / f"{name}.toml", name)
    kinds = {"benchmarks": list, "common": dict, "sweep": dict, "run": list}
    is_whole = all(isinstance(value, kinds.get(key, ())) for key, value in config.items()) and all(
        isinstance(run, dict) and isinstance(run.get("sweep", {}), dict) and isinstance(run.get("name", ""), str)
        for run in config.get("run", [])
    )
    if not is_whole:
        raise InputError(f"{name} may hold only a list of benchmarks and the tables [common], [sweep] and [[run]].")
    if benchmark not in config.get("benchmarks", [benchmark]):
        raise InputError(f"{name} is for {' and '.join(map(str, config['benchmarks']))}, not {benchmark}.")
    return config
