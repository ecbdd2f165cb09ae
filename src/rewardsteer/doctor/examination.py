"""Runs the doctor's checks in order, and turns each outcome into a finding."""

import importlib.metadata
import logging
import platform
from collections.abc import Callable, Iterator
from functools import partial
from logging.handlers import BufferingHandler
from typing import NamedTuple

import torch

from rewardsteer import __version__
from rewardsteer.doctor.attention import check_attention
from rewardsteer.doctor.runners import check_dropped_model, check_steps
from rewardsteer.doctor.sampling import check_sampler
from rewardsteer.doctor.timing import time_steps
from rewardsteer.engine.device import Engine, fastest_dtype
from rewardsteer.errors import message_of

LIBRARIES = ("torch", "transformers", "triton", "llvmlite")
MAX_WARNINGS = 100


class Finding(NamedTuple):
    """One item of the report. `passed` is False after a wrong value, an error or a fall to a slower path."""

    subject: str
    detail: str
    passed: bool = True

    def __str__(self) -> str:
        verdict = "ok      " if self.passed else "FAILED  "
        return f"{verdict}{self.subject}: {self.detail}".replace("\n", "\n" + " " * len(verdict))


def examine(device: str | torch.device | None = None) -> Iterator[Finding]:
    """Check a device, by default the one that models would use, and give each finding as it is made."""
    engine = Engine.on(device)
    device = engine.device
    dtype = fastest_dtype(device)
    yield Finding("versions", _versions())
    yield Finding("device", f"{_describe(device)}, default dtype {_name(dtype)}")
    checks: dict[str, Callable[[], str]] = {}
    for each in _dtypes(device):
        checks[f"attention in {_name(each)}"] = partial(check_attention, device, each)
        checks[f"steps in {_name(each)}"] = partial(check_steps, device, each)
    checks["sampler"] = partial(check_sampler, device)
    checks["two models"] = partial(check_dropped_model, engine, dtype)
    checks["speed"] = partial(time_steps, device, dtype)
    for subject, check in checks.items():
        yield _run(engine, subject, check)


def _run(engine: Engine, subject: str, check: Callable[[], str]) -> Finding:
    """Every fall to a slower path logs a warning, so a warning fails the check."""
    log = logging.getLogger("rewardsteer")
    warnings = BufferingHandler(MAX_WARNINGS)
    warnings.setLevel(logging.WARNING)
    level = log.level
    log.setLevel(min(log.getEffectiveLevel(), logging.WARNING))
    log.addHandler(warnings)
    try:
        detail = engine.call(check)
    except Exception as error:
        return Finding(subject, message_of(error), passed=False)
    finally:
        log.removeHandler(warnings)
        log.setLevel(level)
        engine.post(engine.free_memory)
        engine.rest()
    if warnings.buffer:
        return Finding(subject, f"{warnings.buffer[0].getMessage()}\n{detail}", passed=False)
    return Finding(subject, detail)


def _versions() -> str:
    own = [f"rewardsteer {__version__}", f"Python {platform.python_version()}"]
    return ", ".join([*own, *map(_version_of, LIBRARIES), platform.platform()])


def _version_of(library: str) -> str:
    try:
        return f"{library} {importlib.metadata.version(library)}"
    except importlib.metadata.PackageNotFoundError:
        return f"no {library}"


def _describe(device: torch.device) -> str:
    if device.type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        memory = f"{gpu.total_memory / 1e9:.0f} GB"
        return f"{device}, {gpu.name}, sm_{gpu.major}{gpu.minor}, {memory}, CUDA {torch.version.cuda}"
    instructions = torch.backends.cpu.get_cpu_capability()
    return f"{device}, {platform.machine()} with {instructions}, threads {torch.get_num_threads()}"


def _dtypes(device: torch.device) -> list[torch.dtype]:
    lacks_bfloat16 = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] < 8
    return [torch.float32, torch.float16, *([] if lacks_bfloat16 else [torch.bfloat16])]


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
