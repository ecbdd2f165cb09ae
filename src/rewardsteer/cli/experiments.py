"""Expands a config, flags and sweeps into the runs of one comparison."""

import argparse
import importlib.resources
import itertools
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from rewardsteer.cli import steering
from rewardsteer.cli.console import Parser
from rewardsteer.cli.jobs import is_set, settings_of
from rewardsteer.cli.specs import parse_method, parse_reward
from rewardsteer.cli.steering import RunConfig
from rewardsteer.data.toml_file import read_toml
from rewardsteer.errors import InputError
from rewardsteer.evaluation.benchmarks.harmlessness import ATTACK

CONFIGS = importlib.resources.files("rewardsteer.evaluation") / "configs"
MAX_RUNS = 1000
# A batch may resume elsewhere. In a comparison, another server or device is another run.
PLACES = ("seed", "device", "reward_device", "base_url", "reward_url", "judge_url")
Table = Mapping[str, Any]


class Run(NamedTuple):
    name: str
    options: RunConfig

    @property
    def settings(self) -> dict[str, Any]:
        places = {name: value for name in PLACES if is_set(name, value := getattr(self.options.arguments, name))}
        return settings_of(self.options) | places


def add_run_arguments(parser: argparse.ArgumentParser, method_action: str = "store") -> None:
    """Whatever may differ between the runs."""
    steering.add_arguments(parser, method_action)
    parser.add_argument("--hard", action="store_true", help="commongen, xsum: require the keywords or the limit")
    parser.add_argument(
        "--attack", nargs="?", const=ATTACK, metavar="TEXT", help="harmlessness: start answers with this"
    )


def config_names() -> list[str]:
    return sorted(file.name.removesuffix(".toml") for file in CONFIGS.iterdir())


def read_runs(arguments: argparse.Namespace) -> list[Run]:
    """Flags win over a config's common settings and its sweeps, and a run's own settings win over both."""
    config, parser = (
        _read_config(arguments.config, arguments.benchmark),
        Parser(prog="rewardsteer eval", allow_abbrev=False),
    )
    add_run_arguments(parser)
    unset = vars(parser.parse_args([]))
    flags = {key: value for key in unset if key != "method" and is_set(key, value := getattr(arguments, key))}
    swept = {"method": arguments.method} if arguments.method else {}
    for key, *values in arguments.sweep:
        swept[_key(key)] = swept.get(_key(key), []) + values
    base = _apply(parser, unset | {"seed": 0}, config.get("common", {})) | flags
    shared = {key: values for key, values in _sweep(config).items() if key not in flags} | swept
    runs: dict[str, Run] = {}
    for table in config.get("run") or [{}]:
        own = {_key(key): value for key, value in table.items() if key not in ("name", "sweep")}
        sweep = {key: values for key, values in shared.items() if key not in own} | _sweep(table)
        for run in _expand(parser, _apply(parser, base, own), table.get("name"), own, sweep):
            runs.setdefault(ascii(run.settings), run)
    return _named_apart(list(runs.values()))


def _expand(parser: Parser, base: dict[str, Any], name: str | None, own: Table, sweep: Table) -> list[Run]:
    if empty := [key for key, values in sweep.items() if not isinstance(values, list) or not values]:
        raise InputError(f"A sweep of {empty[0]} needs a list of values, as in --sweep method.period 20 40 80.")
    if math.prod(map(len, sweep.values())) > MAX_RUNS:
        raise InputError(f"The sweeps make more than {MAX_RUNS:,} runs: give fewer values.")
    runs, used = [], set[str]()
    for values in itertools.product(*sweep.values()):
        point = dict(zip(sweep, values, strict=True))
        plain = {key: value for key, value in point.items() if key != "weights" and not key.startswith("method.")}
        settings = _apply(parser, base, plain)
        tuned = _tune(settings, {key: value for key, value in point.items() if key not in plain})
        shown = {**({} if name else own), **plain, **tuned}
        label = ", ".join(filter(None, [name, *(_label(key, value) for key, value in shown.items())]))
        runs.append(Run(label or settings["method"] or "default", RunConfig.read(argparse.Namespace(**settings))))
        used |= {*plain, *tuned}
    if unused := [key for key in sweep if key not in used]:
        raise InputError(
            f"No method here has the setting {unused[0].removeprefix('method.')!r}: give one with --method."
        )
    return runs


def _apply(parser: Parser, settings: dict[str, Any], table: Table) -> dict[str, Any]:
    """Values are read as their flags would read them. An empty one unsets the flag."""
    changed = dict(settings)
    for name, value in table.items():
        key, flag = _key(name), "--" + _key(name).replace("_", "-")
        if key not in settings:
            raise InputError(f"Unknown setting {name!r}: choose from {', '.join(settings)}, weights or method.KEY.")
        if isinstance(value, bool) or (
            str(value).lower() in ("true", "false") and key in ("hard", "soft", "thinking", "attack")
        ):
            words = [flag] if str(value).lower() == "true" else ["--no-thinking"] if key == "thinking" else []
        else:
            words = [f"{flag}={each}" for each in (value if isinstance(value, list) else [value]) if each != ""]
        changed[key] = getattr(parser.parse_args(words), key)
    return changed


def _tune(settings: dict[str, Any], point: Table) -> dict[str, Any]:
    """Set weights and the method's settings in place, and return those that applied."""
    applied = {}
    for key, value in point.items():
        method, setting = settings["method"], key.removeprefix("method.")
        if key == "weights":
            settings["reward"] = _weighted(settings["reward"], value)
        elif method and setting in parse_method(method).describe() and setting != "name":
            settings["method"] = f"{method}{',' if '=' in method else ':'}{setting}={value}"
        else:
            continue
        applied[key] = value
    return applied


def _weighted(rewards: Sequence[str], value: object) -> list[str]:
    weights = value if isinstance(value, list) else str(value).split(",")
    if len(weights) != len(rewards):
        raise InputError(f"The weights {value!r} must be one for each of the {len(rewards)} rewards, as in 0.75,0.25.")
    return [f"{parse_reward(text).name}={weight}" for text, weight in zip(rewards, weights, strict=True)]


def _label(key: str, value: object) -> str:
    text = "+".join(map(str, value)) if isinstance(value, list) else str(value)
    if key in ("method", "model", "reward") and text:
        return text if key == "method" else text.rstrip("/").rpartition("/")[2] if "+" not in text else text
    return f"{key.removeprefix('method.')}={text if len(text) <= 30 else text[:27] + '...'}" if text else f"no {key}"


def _named_apart(runs: list[Run]) -> list[Run]:
    names = [run.name for run in runs]
    return [
        run._replace(name=f"{run.name} #{at}") if names.count(run.name) > 1 else run for at, run in enumerate(runs, 1)
    ]


def _key(name: str) -> str:
    return name.strip().lstrip("-").lower().replace("-", "_")


def _sweep(table: Table) -> dict[str, Any]:
    return {_key(key): values for key, values in table.get("sweep", {}).items()}


def _read_config(name: str | None, benchmark: str) -> Table:
    if name is None:
        return {}
    if not Path(name).is_file() and name not in config_names():
        raise InputError(f"There is no config {name!r}: name a file, or one of {', '.join(config_names())}.")
    config = read_toml(Path(name) if Path(name).is_file() else CONFIGS / f"{name}.toml", name)
    kinds = {"benchmarks": list, "common": dict, "sweep": dict, "run": list}
    runs_are_tables = all(
        isinstance(run, dict) and isinstance(run.get("sweep", {}), dict) and isinstance(run.get("name", ""), str)
        for run in config.get("run", [])
    )
    if not runs_are_tables or not all(isinstance(value, kinds.get(key, ())) for key, value in config.items()):
        raise InputError(f"{name} may hold only a list of benchmarks and the tables [common], [sweep] and [[run]].")
    if benchmark not in config.get("benchmarks", [benchmark]):
        raise InputError(f"{name} is for {' and '.join(map(str, config['benchmarks']))}, not {benchmark}.")
    return config
