"""What is behind the names in a run, so that a retrained model or an edited function counts as another."""

import hashlib
import os
import re
import secrets
import sys
from collections.abc import Iterator
from dataclasses import fields, is_dataclass
from enum import Enum
from pathlib import Path
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType

from rewardsteer.config.run_config import RunConfig
from rewardsteer.core.digest import digest
from rewardsteer.core.settings import listed

MODEL_FILES = (".safetensors", ".bin", ".json", ".jinja")
SAMPLES = 256
SAMPLE_BYTES = 4096
PLAIN = (str, bytes, int, float, os.PathLike, re.Pattern, Enum, type(None))


def contents_of(config: RunConfig) -> list[str]:
    """A hash for each of the run's local model files, modules and Python objects."""
    values = [*(value for name, value in config.given.items() if name != "method"), *_of_method(config.steer.method)]
    objects = [each for value in values for each in listed(value) if not isinstance(each, (*PLAIN, dict))]
    hashes = [f"{digest(*_parts(each, set())):x}" for each in objects]
    return [*(_sampled(file) for file in _model_files(config) + _modules(config) if file.is_file()), *hashes]


def _of_method(method: object) -> list[object]:
    """A method's settings, and its class if that has no file to hash, as in a notebook."""
    settings = [getattr(method, each.name) for each in fields(method) if each.init] if is_dataclass(method) else []
    has_file = method is None or hasattr(sys.modules.get(type(method).__module__), "__file__")
    return settings if has_file else [*settings, type(method)]


def _model_files(config: RunConfig) -> list[Path]:
    rewards = [spec.model for spec in config.rewards.values() if spec.own is None]
    names = [config.given.get("model"), config.given.get("judge_model"), *rewards]
    paths = [Path(name).expanduser() for name in names if isinstance(name, str | os.PathLike)]
    inside = [file for path in paths if path.is_dir() for file in sorted(path.iterdir()) if file.suffix in MODEL_FILES]
    return inside + [path for path in paths if path.suffix == ".gguf"]


def _modules(config: RunConfig) -> list[Path]:
    """The files of the modules that define the user's method, and whatever is named as module:Name."""
    names = [spec.model.partition(":")[0] for spec in config.rewards.values() if spec.own and ":" in spec.model]
    required = [each for each in config.given.get("require", ()) if isinstance(each, str)]
    names += [text.partition(":")[0] for text in required if not {"<", ">"} & set(text)]  # A threshold's is a reward's.
    own = [name for name in (type(config.steer.method).__module__, *names) if name.partition(".")[0] != "rewardsteer"]
    return [Path(source) for name in own if (source := getattr(sys.modules.get(name), "__file__", None))]


def _sampled(path: Path) -> str:
    """A hash of a file. A small one is read whole, and of weights a megabyte from all over tells as much."""
    size = path.stat().st_size
    hashed = hashlib.blake2b(digest_size=8)
    with path.open("rb") as file:
        for start in range(0, size, max(SAMPLE_BYTES, size // SAMPLES)):
            file.seek(start)
            hashed.update(file.read(SAMPLE_BYTES))
    return hashed.hexdigest()


def _parts(value: object, seen: set[int]) -> Iterator[object]:
    """All that a Python value's behaviour rests on. What cannot be looked into, as a loaded model, is new each time."""
    if isinstance(value, PLAIN):
        yield value
    elif id(value) not in seen:
        seen.add(id(value))
        parts = _inside(value)
        yield len(parts)
        for part in parts:
            yield from _parts(part, seen)


def _inside(value: object) -> list[object]:
    if isinstance(value, FunctionType):
        used = [value.__globals__[name] for name in _names(value.__code__) if name in value.__globals__]
        used += [cell.cell_contents for cell in value.__closure__ or ()]
        own = [each for each in used if not _is_imported(each, value.__module__)]
        return [value.__code__, value.__defaults__, value.__kwdefaults__, *own]
    if isinstance(value, CodeType):
        return [value.co_code, *value.co_names, *value.co_consts]
    if isinstance(value, dict):
        return [*value, *value.values()]
    if isinstance(value, list | tuple | set | frozenset):
        return [*value] if isinstance(value, list | tuple) else [*sorted(map(repr, value))]
    return [secrets.token_hex()]


def _names(code: CodeType) -> list[str]:
    """The names that some code uses, with those in its comprehensions and inner functions."""
    return [*code.co_names, *(name for each in code.co_consts if isinstance(each, CodeType) for name in _names(each))]


def _is_imported(value: object, importer: str) -> bool:
    is_code = isinstance(value, type | FunctionType | BuiltinFunctionType)
    return isinstance(value, ModuleType) or (is_code and value.__module__ != importer)
