"""JSON over HTTP, with timeouts, retries and a bound on calls in flight. Cancelling a call closes its connection."""

import asyncio
import json
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from email.utils import parsedate_to_datetime
from typing import Any

import aiohttp
import tenacity

from rewardsteer.backends.remote.endpoint import Endpoint
from rewardsteer.errors import ServerError, SteerError, UnavailableError, summary

USUAL_REQUESTS = 16
BACK_OFF = tenacity.wait_exponential(multiplier=0.5, max=30) + tenacity.wait_random(0, 0.25)
LONGEST_WAIT = 120
CONNECT_SECONDS = 10
PASSING = {408, 429, 500, 502, 503, 504, 529}


class RefusedError(ServerError):
    """The server answered, with a status that trying again would not change."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class _PassingError(Exception):
    def __init__(self, message: str, status: int | None = None, wait: float = 0.0) -> None:
        super().__init__(message)
        self.status = status
        self.wait = wait


class Client:
    """Makes the calls to one server, from any of the private event loops."""

    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        self._key = (endpoint.api_key or "").strip()
        self.suggest_limit(USUAL_REQUESTS)

    def suggest_limit(self, requests: int) -> None:
        """Set how many calls a loop may have in flight, unless the user has."""
        self.limit = self.endpoint.max_requests or requests
        self._places: dict[asyncio.AbstractEventLoop, asyncio.Semaphore] = {}

    async def call(self, url: str, body: Mapping[str, Any] | None = None, retries: int | None = None) -> Any:
        """The JSON reply to a POST of `body`, or to a GET without one.

        A call keeps its place while it waits to try again, so a struggling server gets less work.
        """
        retrying = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception(lambda e: isinstance(e, _PassingError) and e.wait <= LONGEST_WAIT),
            stop=tenacity.stop_after_attempt(1 + (self.endpoint.retries if retries is None else retries)),
            wait=_wait,
            reraise=True,
        )
        try:
            async with self._places.setdefault(asyncio.get_running_loop(), asyncio.Semaphore(self.limit)):
                return await retrying(self._once, url, body)
        except _PassingError as error:
            if error.status == 500:  # The server is up, and may well answer other requests.
                raise RefusedError(f"{url} {error}", error.status) from None
            later = f" It asks for a wait of {error.wait:.0f} s." if error.wait > LONGEST_WAIT else ""
            raise UnavailableError(f"{url} {error}. Check the server, and try again.{later}") from None

    @contextmanager
    def reading(self, what: str) -> Iterator[None]:
        """Turns an error in picking a reply apart into one that names the server and `what` was expected."""
        try:
            yield
        except SteerError:
            raise
        except (LookupError, TypeError, AttributeError, ValueError) as error:
            problem = self._without_key(summary(error))
            raise ServerError(
                f"{self.endpoint.url} did not reply with {what} ({problem}): check its version."
            ) from None

    async def _once(self, url: str, body: Mapping[str, Any] | None) -> Any:
        try:
            async with _session().request(
                "GET" if body is None else "POST",
                url,
                json=body,
                headers={"Authorization": f"Bearer {self._key}"} if self._key else None,
                timeout=aiohttp.ClientTimeout(self.endpoint.timeout, sock_connect=CONNECT_SECONDS),
                allow_redirects=False,  # The key and the prompts go to this server alone.
            ) as response:
                status = response.status
                content = await response.read()
        except TimeoutError:
            raise _PassingError(f"did not answer in time (the timeout is {self.endpoint.timeout:g} s)") from None
        except aiohttp.ClientError as error:
            raise _PassingError(f"cannot be reached ({self._without_key(summary(error))})") from None
        if status == 200:
            with self.reading("JSON"):
                return json.loads(content.decode(errors="replace"))
        message = f"answered {status}: {self._complaint(content)}"
        if status in PASSING:
            raise _PassingError(message, status, _seconds(response.headers.get("Retry-After")))
        raise RefusedError(f"{url} {message}{' Check the API key.' if status in (401, 403) else ''}", status)

    def _complaint(self, content: bytes) -> str:
        text = content.decode(errors="replace")
        with suppress(ValueError, LookupError, TypeError):
            text = str(json.loads(text)["error"]["message"])
        return " ".join(self._without_key(text).split())[:300]

    def _without_key(self, text: str) -> str:
        return text.replace(self._key, "[key]") if self._key else text


# A pool of connections belongs to one loop. A forked child has new loops, and never touches its parent's sockets.
_pools: dict[asyncio.AbstractEventLoop, tuple[aiohttp.ClientSession, asyncio.Task[None]]] = {}


def _session() -> aiohttp.ClientSession:
    """The running loop's pool. A private loop cancels its tasks at exit, which closes it."""
    loop = asyncio.get_running_loop()
    if loop not in _pools:
        session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=4),  # Servers tend to hang up after 5 s.
            cookie_jar=aiohttp.DummyCookieJar(),
            trust_env=True,
        )
        _pools[loop] = session, asyncio.create_task(_keep_open(session))
    return _pools[loop][0]


async def _keep_open(session: aiohttp.ClientSession) -> None:
    async with session:
        await asyncio.Event().wait()


def _wait(state: tenacity.RetryCallState) -> float:
    error = state.outcome and state.outcome.exception()
    return max(BACK_OFF(state), error.wait if isinstance(error, _PassingError) else 0)


def _seconds(retry_after: str | None) -> float:
    """The header is a number of seconds or a date."""
    with suppress(ValueError):
        return max(0.0, float(retry_after or 0))
    with suppress(ValueError):
        return max(0.0, parsedate_to_datetime(retry_after or "").timestamp() - time.time())
    return 0.0
