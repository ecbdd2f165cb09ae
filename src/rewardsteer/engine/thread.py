"""The thread that does one device's torch work."""

import atexit
import logging
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from queue import SimpleQueue
from typing import TypeVar

import torch

from rewardsteer.core.openmp import release_openmp_threads
from rewardsteer.errors import ModelError

T = TypeVar("T")

log = logging.getLogger("rewardsteer")


class DeviceThread:
    """Runs tasks in arrival order, on a thread that starts with the first of them.

    It is not an executor, whose locks forbid posting from a finalizer and whose thread cannot start again after a fork.
    """

    _thread: threading.Thread | None

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.is_interrupting = False  # whether the running task was let in by one that gave way
        self._refusal: str | None = None
        self._resumed = threading.Event()
        self._reset()

    def post(self, task: Callable[[], object]) -> None:
        """Queue `task`, which nobody waits for."""
        if self._refusal:
            return
        self._tasks.put(task)
        with self._starting:
            if self._thread is None:
                self._thread = threading.Thread(target=self._serve, name=f"rewardsteer-{self.device}", daemon=True)
                self._thread.start()
                atexit.register(self._stop)

    def submit(self, task: Callable[[], T]) -> Future[T]:
        """Queue `task`, and give the future of its result."""
        self.check_usable()
        future: Future[T] = Future()
        self.post(lambda: _settle(future, task))
        return future

    def call(self, task: Callable[[], T]) -> T:
        """Run `task` on the thread and wait for it."""
        release_openmp_threads()
        return self.submit(task).result()

    def rest(self) -> None:
        """Stop competing with the caller's own torch code, until the next step."""
        self.post(release_openmp_threads)

    def check_usable(self) -> None:
        """Raise if posted work would never run."""
        if self._refusal:
            raise ModelError(self._refusal)

    def give_way(self) -> None:
        """From inside a long task, run the tasks that are waiting now. Those that it lets in cannot give way again."""
        if self.is_interrupting:
            return
        self.is_interrupting = True
        for _ in range(self._tasks.qsize()):
            self._run_next()
        self.is_interrupting = False

    def pause(self) -> None:
        """Wait until the thread is between tasks, and keep it there until `resume`."""
        if self._refusal or self._thread in (None, threading.current_thread()):
            return
        paused = threading.Event()
        resumed = self._resumed = threading.Event()
        self.rest()
        self.post(paused.set)
        self.post(resumed.wait)
        paused.wait()

    def resume(self) -> None:
        """Let a paused thread go on."""
        self._resumed.set()

    def restart_in_child(self) -> None:
        """Forget the parent's thread and tasks, after a fork."""
        self._reset()
        if self.device.type != "cpu":
            advice = 'start it with multiprocessing.get_context("spawn"), or use threads'
            self._refusal = f"A forked process cannot use its parent's {self.device}: {advice}."

    def _reset(self) -> None:
        self._tasks: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self._starting = threading.RLock()
        self._thread = None
        self.is_interrupting = False

    def _serve(self) -> None:
        torch.set_grad_enabled(False)
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
        with suppress(SystemExit):
            while True:
                self._run_next()

    def _run_next(self) -> None:
        task = self._tasks.get()
        try:
            if self.device.type == "cuda":
                with without_cudnn_attention():
                    task()
            else:
                task()
        except Exception:
            log.exception("A task on %s failed.", self.device)

    def _stop(self) -> None:
        """Python aborts if it has to kill a thread that is inside torch."""
        self._refusal = "Python is exiting, so models no longer run."
        if self._thread:
            self._tasks.put(sys.exit)
            self._thread.join()


def _settle(future: Future[T], task: Callable[[], T]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(task())
        except BaseException as error:
            future.set_exception(error)


@contextmanager
def without_cudnn_attention() -> Iterator[None]:
    """Keep torch's attention off cuDNN, which plans anew for each shape and so at every step of decoding."""
    was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        if was_enabled:  # Otherwise another device's thread may be the one that will restore it.
            torch.backends.cuda.enable_cudnn_sdp(True)
