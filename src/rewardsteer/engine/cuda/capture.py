"""Captures and replays one model's CUDA graphs."""

import gc
import threading
import weakref
from collections.abc import Callable, Hashable
from typing import ClassVar

import torch

STREAMS = 32  # torch hands out this many on a device, in rotation.

# torch allows one capture at a time in a process, and no freeing of cached memory during it.
_capturing = threading.RLock()


class Graphs:
    """One model's CUDA graphs, with a stream and a memory pool of their own.

    Destroying a graph frees its stream's cuBLAS workspace, which every graph captured on that stream uses. So no two
    models share a stream, and a model's graphs are only ever dropped together.
    """

    _alive: ClassVar["weakref.WeakSet[Graphs]"] = weakref.WeakSet()

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._memory = torch.cuda.graph_pool_handle()
        self._graphs: dict[Hashable, torch.cuda.CUDAGraph] = {}
        with _capturing:
            taken = [other._stream for other in self._alive]
            offered = (torch.cuda.Stream(device) for _ in range(STREAMS))
            stream = next((stream for stream in offered if stream not in taken), None)
            if stream is None:
                raise RuntimeError(f"{STREAMS} other models have all the streams of {device}")
            self._stream: torch.cuda.Stream = stream
            self._alive.add(self)

    def __contains__(self, key: Hashable) -> bool:
        return key in self._graphs

    def warm_up(self, forward: Callable[[], None]) -> None:
        """Run `forward` on the capturing stream, which compiles what is new and gives the stream its workspace."""
        current = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(current)
        try:
            with torch.cuda.stream(self._stream):
                forward()
        finally:
            current.wait_stream(self._stream)

    def capture(self, key: Hashable, forward: Callable[[], None]) -> None:
        """Record the kernels that `forward` launches, without running them."""
        graph = self._graphs[key] = torch.cuda.CUDAGraph()
        # Thread-local, because a user's reward may be using the GPU on another thread.
        capturing = torch.cuda.graph(graph, self._memory, self._stream, capture_error_mode="thread_local")
        # A capture that fails leaves its stream as the current one, so the outer block restores that.
        with _capturing, torch.cuda.stream(self._stream), capturing:
            forward()

    def replay(self, key: Hashable) -> None:
        """Launch a captured graph on the current stream."""
        self._graphs[key].replay()


def free_cached_memory(collect: bool = False) -> None:
    """Hand the GPUs back what torch keeps for reuse, and with `collect` what only the collector can free."""
    with _capturing:
        if collect:
            gc.collect()
        torch.cuda.empty_cache()
