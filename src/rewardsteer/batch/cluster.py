"""Runs a job's rows on Ray. The driver alone reads the input and writes the output, so resuming is the same."""

import logging
import math
import os
from collections.abc import Callable, Generator, Iterator
from typing import Any

from rewardsteer.batch.pool import WorkerDiedError, WorkerPool
from rewardsteer.batch.work import Done, Fields, Pending, RowWorker
from rewardsteer.data.readers import Record
from rewardsteer.errors import InputError, SteerError, check_integer, import_extra, summary


class RayWorker:
    """The actor that holds one copy of the models."""

    def __init__(self, load: Callable[[], RowWorker]) -> None:
        self._load = load

    async def start(self) -> int:
        """Load the models, and return how many rows they take at a time."""
        self._worker = self._load()
        return self._worker.concurrency

    async def work(self, row: int, record: Record) -> Fields:
        """Do one row."""
        return await self._worker.work(row, record)


class RayHandle:
    """The driver's side of one actor. Ray's errors become ours."""

    def __init__(self, ray: Any, resources: dict[str, int], load: Callable[[], RowWorker]) -> None:
        self._errors = ray.exceptions
        try:
            self._actor = ray.remote(**resources)(RayWorker).remote(load)
        except TypeError as error:
            raise InputError("A loaded model cannot be sent to Ray's workers: give its name or folder.") from error

    async def start(self) -> int:
        """See `RayWorker.start`."""
        return int(await self._outcome(self._actor.start.remote()))

    async def work(self, row: int, record: Record) -> Fields:
        """See `RayWorker.work`."""
        return dict(await self._outcome(self._actor.work.remote(row, record)))

    async def _outcome(self, call: Any) -> Any:
        try:
            return await call
        except self._errors.RayTaskError as error:
            if isinstance(error.cause, SteerError):
                raise error.cause from None
            raise SteerError(f"A worker failed with {summary(error.cause)}") from error
        except self._errors.RayError as error:
            raise WorkerDiedError(summary(error)) from error


def check_ray(ray: str | bool | None, workers: int | None) -> None:
    """Check the options that ask for Ray."""
    if workers is not None:
        check_integer("--workers", workers, 1, 100_000)
        if not ray:
            raise InputError("--workers needs --ray: one process already keeps its device busy.")
    if ray:
        import_extra("ray", "ray", "--ray")


def work_on_ray(
    pending: Iterator[Pending],
    count: int,
    load: Callable[[], RowWorker],
    address: str | None,
    workers: int | None,
    on_cpu: bool,
) -> Generator[Done, None, None]:
    """The `count` pending rows, as they finish."""
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    import ray

    is_ours = not ray.is_initialized()  # A caller's own connection stays open.
    try:
        if is_ours:
            ray.init(address, include_dashboard=False, log_to_driver=False, logging_level=logging.ERROR)
    except (OSError, ValueError) as error:
        advice = "start one with ray start"
        raise InputError(f"Cannot reach a Ray cluster at {address} ({summary(error)}): {advice}.") from None
    try:
        size, resources = share_out([node["Resources"] for node in ray.nodes() if node["Alive"]], workers, on_cpu)
        pool = WorkerPool(lambda: RayHandle(ray, resources, load), min(size, count), math.ceil(count / size))
        yield from pool.work(pending, count)
    finally:
        if is_ours:
            ray.shutdown()


def share_out(nodes: list[dict[str, float]], workers: int | None, on_cpu: bool) -> tuple[int, dict[str, int]]:
    """How many workers there are, and what each is given: a GPU, or its part of a machine's cores."""
    gpus = 0 if on_cpu else int(sum(node.get("GPU", 0) for node in nodes))
    cores = [int(node["CPU"]) for node in nodes if node.get("CPU", 0) >= 1]
    count = workers or gpus or len(cores)
    most = gpus or sum(cores)
    if not 0 < count <= most:
        raise InputError(f"The cluster has room for {most:,} workers, not {count:,}: lower --workers, or add machines.")
    if gpus:
        return count, {"num_gpus": 1}
    fitting = (each for each in range(1, max(cores) + 1) if sum(own // each for own in cores) >= count)
    return count, {"num_cpus": max(fitting)}
