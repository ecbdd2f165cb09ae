"""The file OUT.jsonl.run: a job's settings, and all that it left to the release that began it.

A job ends as it began. Under a later release its rows keep their fields, the same columns set options, and whatever the
command leaves out has its earlier default.
"""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from rewardsteer.data.writing import json_line, replace_file
from rewardsteer.errors import InputError
from rewardsteer.request.options import random_seed

FORMAT = 2
ANSWERS = "answers"
SCORES = "scores"


@dataclass(frozen=True)
class Manifest:
    """What defines a job. A method's settings are named as in `method.period`, in `defaults` and in messages."""

    kind: str
    settings: Mapping[str, Any]  # those that were given, under the flags' names
    fields: Sequence[str]  # what the job adds to each row
    option_columns: Sequence[str]  # the input's columns that may set a row's options
    defaults: Mapping[str, Any]
    default_methods: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # by `situation`
    exports: Sequence[str] = ()  # the other files that the job has written, relative to its output

    @classmethod
    def read(cls, path: Path) -> Self | None:
        """The manifest in this file, if there is such a file."""
        if not path.exists():
            return None
        with suppress(ValueError, TypeError, KeyError, AttributeError):
            stored = json.loads(path.read_bytes())
            if (version := stored.pop("rewardsteer_batch")) <= FORMAT:
                return cls(**(_from_format_1(stored) if version == 1 else stored))
        raise InputError(f"{path} is not from this release or an earlier one: choose another output.")

    def write(self, path: Path) -> None:
        """Save it, whole or not at all."""
        replace_file(path, [json_line({"rewardsteer_batch": FORMAT, **asdict(self)})])

    def seeded(self, seed: int | None = None) -> Self:
        """With its own seed, or else `seed`, or else a new one."""
        return replace(self, settings={"seed": random_seed() if seed is None else seed, **self.settings})

    def outdated_defaults(self, today: "Manifest") -> dict[str, Any]:
        """Our value of each setting that both leave to a default, where that default has since changed."""
        ours = _flat(self.settings)
        theirs = _flat(today.settings)
        outdated = {}
        for name, then in self.defaults.items():
            now = today.defaults.get(name)
            # The model and a method's settings are stored even if they are left out.
            is_left_out = theirs.get(name) == now if name == "model" or "." in name else name not in theirs
            if now != then and is_left_out and ours.get(name, then) == then:
                outdated[name] = then
        return outdated

    def has_earlier_defaults(self, today: "Manifest") -> bool:
        """Whether a job that began today with the same command might be answered in another way."""
        unused = set() if "principle" in self.settings else {"judge_model"}
        has_other_method = "method" not in self.settings and self.default_methods != today.default_methods
        return has_other_method or bool(self.outdated_defaults(today).keys() - unused)

    def difference(self, today: "Manifest", allowed: Sequence[str] = ()) -> str | None:
        """The first setting that `today` gives another value. One that the method has gained may be at its default."""
        ours = _flat(self.settings)
        theirs = _flat(today.settings)
        unstated = {**today.defaults, **self.defaults}
        for name in {**ours, **theirs}:
            if ours.get(name, unstated.get(name)) != theirs.get(name) and name not in allowed:
                flag = name.replace("method.", "method's ") if "." in name else name.replace("_", "-")
                return f"--{flag} {ours.get(name, 'unset')}, not {theirs.get(name, 'unset')}"
        return None


def situation(reward: str, has_requirements: bool) -> str:
    """What a default method can depend on. `reward` is "preference", "label" or "none"."""
    return f"{reward}, with requirements" if has_requirements else reward


def method_settings(described: Mapping[str, Any]) -> dict[str, Any]:
    """The settings in a method's description, named as in `method.period`."""
    return {f"method.{key}": value for key, value in described.items() if key != "name"}


def _flat(settings: Mapping[str, Any]) -> dict[str, Any]:
    method = settings.get("method")
    return {**settings, "method": method["name"], **method_settings(method)} if method else dict(settings)


def _from_format_1(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Format 1 held only the settings. The rest is what version 0.1.0 did, and must never change."""
    methods: dict[str, dict[str, Any]] = {
        "best-of-n": {"n": 5, "reject": 0.0, "after": 16},
        "replacement": {"n": 5, "period": 40, "keep": 3},
        "darwin": {"n": 5, "cycles": 1, "period": 40, "keep": 3, "beams_per_mutation": 1, "mutation": "rewrite"},
        "deal": {"k": 5, "lookahead": 32, "weight": None},
        "args": {"k": 10, "weight": 1.5},
    }
    fields = "text token_ids reward rewards finish_reason satisfied unmet attempt method seed thoughts pair notes error"
    columns = "method weights principles keywords ban max_words regex require system temperature"
    defaults = {
        "model": "HuggingFaceTB/SmolLM2-360M-Instruct",
        "judge_model": "policy",
        "max_tokens": 1024,
        "top_k": 40,
        "top_p": 1.0,
    }
    own_method = methods.get(stored["settings"].get("method", {}).get("name"), {})
    chosen = {
        situation(reward, has_requirements): "best-of-n" if reward == "preference" else "deal"
        for reward in ("preference", "label", "none")
        for has_requirements in (False, True)
    } | {situation("none", False): "sample"}
    return {
        "kind": ANSWERS,
        "settings": stored["settings"],
        "fields": [*fields.split(), "stats", "trace"],
        "option_columns": columns.split(),
        "defaults": defaults | method_settings(own_method),
        "default_methods": {case: {"name": name, **methods.get(name, {})} for case, name in chosen.items()},
        "exports": stored["pairs"],
    }
