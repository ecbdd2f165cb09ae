"""Runs a job's rows on Ray Data. The driver alone reads the input and writes the output, so resuming is the same."""

import json
import logging
import math
import os
import pickle
from collections.abc import Callable, Generator
from itertools import islice
from typing import Any

from rewardsteer.batch.job import Answerer
from rewardsteer.batch.output import Output
from rewardsteer.batch.rows import output_row
from rewardsteer.batch.stage import answer_all
from rewardsteer.data.readers import Record, Source
from rewardsteer.errors import InputError, SteerError, summary

LARGEST_BLOCK = {"CPU": 32, "GPU": 256}
BLOCKS_AT_ONCE = 2  # for each worker, so that one block's last rows share their steps with the next one's first


class Worker:
    """Our errors travel as data: Ray would bury their one line in a traceback, or restart the worker for ever."""

    def __init__(self, load: Callable[[], Answerer]) -> None:
        self._answerer: Answerer | SteerError
        try:
            self._answerer = load()
        except SteerError as error:
            self._answerer = error

    async def __call__(self, block: dict[str, Any]) -> dict[str, Any]:
        try:
            if isinstance(self._answerer, SteerError):
                raise self._answerer
            rows: list[tuple[int, Record]] = [pickle.loads(item) for item in block["item"]]
            starts = (self._answerer.answer(*row) for row in rows)
            results = await answer_all(self._answerer.steerer, starts)
        except SteerError as error:
            return {"answer": [json.dumps({"failure": str(error), "is_input": isinstance(error, InputError)})]}
        return {"answer": [json.dumps(output_row(*row, result)) for row, result in zip(rows, results, strict=True)]}


def answer_on_ray(
    source: Source, output: Output, load: Callable[[], Answerer], address: str | None, workers: int | None, on_cpu: bool
) -> Generator[dict[str, Any], None, None]:
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    import ray

    try:
        ray.init(address, include_dashboard=False, log_to_driver=False, logging_level=logging.ERROR)
    except (OSError, ValueError) as error:
        raise InputError(
            f"Cannot reach a Ray cluster at {address} ({summary(error)}): start one with ray start."
        ) from None
    try:
        for answer in _pipeline(ray, source, output, load, workers, on_cpu).iter_batches(
            batch_size=None, prefetch_batches=0
        ):
            for row in map(json.loads, answer["answer"]):
                if "row" not in row:
                    raise (InputError if row["is_input"] else SteerError)(row["failure"])
                if not output.is_answered(row["row"]):
                    yield row
    except ray.exceptions.RayError as error:
        raise SteerError(f"Ray gave up ({summary(error)}). Run the same command again: it will resume.") from error
    finally:
        ray.shutdown()


def _pipeline(
    ray: Any, source: Source, output: Output, load: Callable[[], Answerer], workers: int | None, on_cpu: bool
) -> Any:
    import pyarrow

    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = context.print_on_execution_start = False
    logging.getLogger("ray.data").setLevel(logging.ERROR)
    count, kind, resources = _share_out([node["Resources"] for node in ray.nodes() if node["Alive"]], workers, on_cpu)
    size = min(LARGEST_BLOCK[kind], math.ceil(output.unanswered / (2 * BLOCKS_AT_ONCE * count)))
    pending = (pickle.dumps(row) for row in output.pending(source))
    blocks = [ray.put(pyarrow.table({"item": block})) for block in iter(lambda: list(islice(pending, size)), [])]
    return ray.data.from_arrow_refs(blocks).map_batches(
        Worker,
        fn_constructor_args=(load,),
        batch_size=None,
        compute=ray.data.ActorPoolStrategy(size=min(count, len(blocks)), max_concurrent_calls_per_actor=BLOCKS_AT_ONCE),
        **resources,
    )


def _share_out(nodes: list[dict[str, float]], workers: int | None, on_cpu: bool) -> tuple[int, str, dict[str, int]]:
    """How many workers, of which kind, and what each is given: a GPU, or its part of a machine's cores."""
    gpus = 0 if on_cpu else int(sum(node.get("GPU", 0) for node in nodes))
    cores = [int(node["CPU"]) for node in nodes if node.get("CPU", 0) >= 1]
    count, most = workers or gpus or len(cores), gpus or sum(cores)
    if not 0 < count <= most:
        raise InputError(f"The cluster has room for {most:,} workers, not {count:,}: lower --workers, or add machines.")
    if gpus:
        return count, "GPU", {"num_gpus": 1}
    return (
        count,
        "CPU",
        {"num_cpus": max(each for each in range(1, max(cores) + 1) if sum(own // each for own in cores) >= count)},
    )
