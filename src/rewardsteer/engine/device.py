"""A device's one engine thread and one memory budget."""

import threading
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import ClassVar, Protocol, TypeVar

import psutil
import torch

from rewardsteer.core.openmp import release_openmp_threads
from rewardsteer.errors import InputError, summary

T = TypeVar("T")

# Of the memory that is free once the weights are loaded. The rest is for activations, or for other programs.
GPU_SHARE, HOST_SHARE = 0.7, 0.25


class Tenant(Protocol):
    """A model that keeps a pool on the device."""

    @property
    def slot_bytes(self) -> int: ...
    @property
    def pool_bytes(self) -> int: ...
    @property
    def held(self) -> int: ...
    def set_limit(self, slots: int) -> None: ...


class Engine:
    """Runs all of a device's torch work in arrival order. A scheduler posts one step at a time, so models alternate."""

    _engines: ClassVar[dict[torch.device, "Engine"]] = {}
    _creating = threading.Lock()

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._thread = ThreadPoolExecutor(1, f"rewardsteer-{device}", self._start_thread)
        self._tenants: weakref.WeakSet[Tenant] = weakref.WeakSet()
        self._budget: int | None = None

    @classmethod
    def on(cls, device: str | torch.device | None) -> "Engine":
        resolved = resolve_device(device)
        with cls._creating:
            if resolved not in cls._engines:
                cls._engines[resolved] = cls(resolved)
            return cls._engines[resolved]

    @classmethod
    def all_tenants(cls) -> list[Tenant]:
        return [tenant for engine in list(cls._engines.values()) for tenant in engine._tenants]

    @classmethod
    def empty_all_caches(cls) -> None:
        for engine in list(cls._engines.values()):
            engine.empty_caches()

    def post(self, task: Callable[[], object]) -> None:
        with suppress(RuntimeError):  # Python is exiting, so nobody waits for the work.
            self._thread.submit(task)

    def call(self, task: Callable[[], T]) -> T:
        """Run `task` on the engine thread and wait for it."""
        release_openmp_threads()
        return self._thread.submit(task).result()

    def rest(self) -> None:
        """Stop competing with the caller's own torch code, until the next step."""
        self.post(release_openmp_threads)

    def add(self, tenant: Tenant) -> None:
        self._tenants.add(tenant)
        self.divide_budget()

    def set_budget(self, size: int | None) -> None:
        self._budget = size
        self.call(self.divide_budget)

    def empty_caches(self) -> None:
        budget = self._budget
        self.set_budget(0)
        self.set_budget(budget)

    def divide_budget(self) -> None:
        """A policy and its rewards read about the same tokens, so each may have the same number of slots."""
        tenants = list(self._tenants)
        budget = self._default_budget(sum(t.pool_bytes for t in tenants)) if self._budget is None else self._budget
        for tenant in tenants:
            tenant.set_limit(budget // sum(t.slot_bytes for t in tenants))

    def _default_budget(self, in_pools: int) -> int:
        if self.device.type != "cuda":
            return int(HOST_SHARE * (psutil.virtual_memory().available + in_pools))
        torch.cuda.empty_cache()
        return int(GPU_SHARE * (torch.cuda.mem_get_info(self.device)[0] + in_pools))

    def _start_thread(self) -> None:
        torch.set_grad_enabled(False)
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)


def resolve_device(name: str | torch.device | None) -> torch.device:
    if name is None or name == "auto":
        name = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(f"The device {name!r} is not available ({summary(error)}): try cpu, cuda or mps.") from None


def fastest_dtype(device: torch.device) -> torch.dtype:
    if device.type == "cuda":
        native = torch.cuda.get_device_capability(device)[0] >= 8
    else:
        native = device.type == "cpu" and (torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported())
    return torch.bfloat16 if native else torch.float32
