"""Times the server, over real sockets on loopback."""

import json
import socket
import statistics
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.client import HTTPConnection
from typing import Any, Self

import uvicorn

from rewardsteer.bench.subjects import Subjects
from rewardsteer.config.defaults import Defaults
from rewardsteer.errors import SteerError
from rewardsteer.server.app import create_app
from rewardsteer.server.rules import Rules
from rewardsteer.server.service import Service

CLIENTS = 8


class Served:
    """A server on a thread of this process, for as long as the `with` block lasts."""

    def __init__(self, subjects: Subjects, prompt: str, tokens: int) -> None:
        self._subjects = subjects
        self._prompt = prompt
        self._sampling: dict[str, Any] = {"min_tokens": tokens, "max_tokens": tokens, "seed": 0}
        service = Service(subjects.steerer, "bench", Defaults(rewards={"reward": subjects.reward}), Rules())
        self._server = uvicorn.Server(uvicorn.Config(create_app(service, None), log_level="warning"))
        self._socket = socket.create_server(("127.0.0.1", 0))
        self._thread = threading.Thread(target=self._server.run, args=([self._socket],))

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._server.should_exit = True
        self._thread.join()

    def clients(self, repeats: int) -> tuple[float, dict[str, Any]]:
        """Time streamed unguided answers to different prompts."""

        def at_once(count: int) -> None:
            with ThreadPoolExecutor(count) as threads:
                list(threads.map(self._post, (f"{number}. {self._prompt}" for number in range(count))))

        one, many = self._in_turns([partial(at_once, 1), partial(at_once, CLIENTS)], repeats)
        return many, {"clients": CLIENTS, "tokens a second of one client": f"{CLIENTS * one / many:.1f}x"}

    def overhead(self, repeats: int) -> tuple[float, dict[str, Any]]:
        """Time the same replacement search, called directly and streamed over HTTP."""
        subjects = self._subjects
        call = partial(
            subjects.steerer.generate, self._prompt, method="replacement", reward=subjects.reward, **self._sampling
        )
        post = partial(self._post, self._prompt, {"method": "replacement", "weights": {"reward": 1}})
        direct, served = self._in_turns([call, post], repeats)
        return served, {"against a direct call": f"{served / direct - 1:+.1%}"}

    def _in_turns(self, tasks: list[Callable[[], object]], repeats: int) -> list[float]:
        _, *rounds = ([self._timed(task) for task in tasks] for _ in range(1 + repeats))
        return [statistics.median(times) for times in zip(*rounds, strict=True)]

    def _timed(self, task: Callable[[], object]) -> float:
        self._subjects.engine.empty_caches()
        started = time.perf_counter()
        task()
        return time.perf_counter() - started

    def _post(self, prompt: str, steer: dict[str, Any] | None = None) -> None:
        body = {"messages": [{"role": "user", "content": prompt}], "stream": True, "steer": steer, **self._sampling}
        connection = HTTPConnection(*self._socket.getsockname())
        connection.request("POST", "/v1/chat/completions", json.dumps(body))
        reply = connection.getresponse().read()
        connection.close()
        if b'"finish_reason": "length"' not in reply:
            raise SteerError(f"The server did not answer in full: {reply[-300:].decode().strip()}")
