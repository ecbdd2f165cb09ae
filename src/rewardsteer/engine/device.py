"""A device's one engine thread and one memory budget."""

import os
import threading
import weakref
from collections.abc import Callable
from typing import ClassVar, Protocol, TypeVar

import torch

from rewardsteer.core.openmp import release_openmp_threads
from rewardsteer.engine.cuda.capture import free_cached_memory
from rewardsteer.engine.thread import DeviceThread
from rewardsteer.errors import InputError, summary

T = TypeVar("T")

# Of the memory that is free once the weights are loaded. The rest is for activations, or for other programs.
GPU_SHARE = 0.7
HOST_SHARE = 0.25
OVERFLOW_FLOAT16 = ("gemma2", "gemma3", "gemma4", "glm4", "plamo2")  # how their model types start


class Worker(Protocol):
    """A model that takes work on the device."""

    def abandon(self) -> None:
        """Drop all its sequences, because nobody waits for them."""


class Tenant(Protocol):
    """A model that keeps a pool on the device."""

    @property
    def slot_bytes(self) -> int:
        """How much of the budget one token takes."""

    @property
    def pool_bytes(self) -> int:
        """The size of its pool now."""

    @property
    def held(self) -> int:
        """How many slots live searches hold."""

    def set_limit(self, slots: int) -> None:
        """Keep the pool within this many slots."""


class Engine(DeviceThread):
    """One device's thread and cache budget. A scheduler posts one step at a time, so models alternate."""

    _engines: ClassVar[dict[torch.device, "Engine"]] = {}
    _creating = threading.Lock()

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self.workers: weakref.WeakSet[Worker] = weakref.WeakSet()
        self._tenants: weakref.WeakSet[Tenant] = weakref.WeakSet()
        self._budget: int | None = None

    @classmethod
    def on(cls, device: str | torch.device | None) -> "Engine":
        """The engine of a device, by default the best one."""
        resolved = resolve_device(device)
        with cls._creating:
            if resolved not in cls._engines:
                cls._engines[resolved] = cls(resolved)
            return cls._engines[resolved]

    @classmethod
    def all_tenants(cls) -> list[Tenant]:
        """The models that keep a pool, on every device."""
        return [tenant for engine in list(cls._engines.values()) for tenant in engine._tenants]

    @classmethod
    def empty_all_caches(cls) -> None:
        """Empty the pools on every device."""
        for engine in list(cls._engines.values()):
            engine.empty_caches()

    def add(self, tenant: Tenant) -> None:
        """Give a new pool its share. Call it on the engine's thread."""
        self._tenants.add(tenant)
        self.divide_budget()

    def remove(self, tenant: Tenant) -> None:
        """Stop counting a pool. Call it on the engine's thread."""
        self._tenants.discard(tenant)

    def making_room(self, load: Callable[[], T]) -> T:
        """Call `load`, on the engine's thread, with the pools emptied, and then share out what memory it left."""
        self._set_limits(0)
        self.free_memory()
        try:
            return load()
        finally:
            self.divide_budget()

    def set_budget(self, size: int | None) -> None:
        """Let all pools together take `size` bytes, or with None the default."""
        self._budget = size
        self.call(self.divide_budget)

    def empty_caches(self) -> None:
        """Empty this device's pools. Running searches compute their tokens again."""
        self.call(lambda: self.making_room(lambda: None))

    def divide_budget(self) -> None:
        """Measure the budget again and set each pool's limit. Call it on the engine's thread."""
        self._set_limits(self.slots_each())

    def slots_each(self) -> int:
        """How many slots the budget now gives each pool. They are equal, as all models read about the same tokens."""
        tenants = list(self._tenants)
        budget = self._default_budget(sum(t.pool_bytes for t in tenants)) if self._budget is None else self._budget
        return budget // max(1, sum(tenant.slot_bytes for tenant in tenants))

    def free_memory(self) -> None:
        """Hand a GPU back the memory of dropped models."""
        if self.device.type == "cuda":
            free_cached_memory(collect=True)  # Compiled layers refer to themselves.

    def _set_limits(self, slots: int) -> None:
        for tenant in list(self._tenants):
            tenant.set_limit(slots)

    def _default_budget(self, in_pools: int) -> int:
        if self.device.type == "cuda":
            free_cached_memory()
            return int(GPU_SHARE * (torch.cuda.mem_get_info(self.device)[0] + in_pools))
        import psutil  # Late, because `doctor` runs without it.

        return int(HOST_SHARE * (psutil.virtual_memory().available + in_pools))

    @classmethod
    def _before_fork(cls) -> None:
        """A child must not inherit half a step, nor a lock that torch holds during one."""
        cls._creating.acquire()
        release_openmp_threads()  # The child would wait for this thread's workers, which it does not have.
        for engine in cls._engines.values():
            if engine.device.type == "cpu":
                engine.pause()

    @classmethod
    def _after_fork_in_parent(cls) -> None:
        for engine in cls._engines.values():
            engine.resume()
        cls._creating.release()

    @classmethod
    def _after_fork_in_child(cls) -> None:
        cls._creating = threading.Lock()
        for engine in cls._engines.values():
            engine.restart_in_child()
            for worker in list(engine.workers) if engine.device.type == "cpu" else ():
                worker.abandon()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=Engine._before_fork,
        after_in_parent=Engine._after_fork_in_parent,
        after_in_child=Engine._after_fork_in_child,
    )


def resolve_device(name: str | torch.device | None) -> torch.device:
    """The device of that name, with its index. None and "auto" give CUDA, or else MPS, or else the CPU."""
    if name is None or name == "auto":
        name = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(f"The device {name!r} is not available ({summary(error)}): try cpu, cuda or mps.") from None


def fastest_dtype(device: torch.device, model_type: str = "") -> torch.dtype:
    """The quickest dtype in which a model of that type runs rightly on the device."""
    if device.type == "cuda":
        major, _ = torch.cuda.get_device_capability(device)
        if major == 7 and not model_type.startswith(OVERFLOW_FLOAT16):  # V100 and T4 have tensor cores for it alone.
            return torch.float16
        native = major >= 8
    else:
        native = device.type == "cpu" and (torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported())
    return torch.bfloat16 if native else torch.float32
