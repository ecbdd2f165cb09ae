"""What every request passes first: the key, the host and the count."""

import ipaddress
import secrets
from contextlib import suppress
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from rewardsteer.server.errors import error_response
from rewardsteer.server.metrics import Metrics

PUBLIC = ("/", "/health")


class Gate:
    """Middleware that admits a request, counts its response, and turns any error into a reply."""

    def __init__(self, app: ASGIApp, api_key: str | None, metrics: Metrics) -> None:
        self._app = app
        self._key = api_key
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return

        async def counted(message: Message) -> None:
            if message["type"] == "http.response.start":
                self._metrics.responses.labels(getattr(scope.get("route"), "path", "other"), message["status"]).inc()
            await send(message)

        try:
            self._admit(scope["path"], Headers(scope=scope))
            await self._app(scope, receive, counted)
        except ClientDisconnect:
            self._metrics.cancelled.inc()
        except Exception as error:
            await error_response(error)(scope, receive, counted)

    def _admit(self, path: str, headers: Headers) -> None:
        if self._key is None:
            # Without a key, any web page that the operator opens could otherwise reach this port.
            host = headers.get("host", "localhost")
            origin = headers.get("origin")
            if not is_loopback(_hostname(host)) or (origin and origin.partition("://")[2] != host):
                raise HTTPException(403, "Without an API key, this server answers only as localhost: set a key.")
        elif path not in PUBLIC:
            scheme, _, given = headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not secrets.compare_digest(given.encode("latin-1"), self._key.encode()):
                raise HTTPException(401, "The API key is missing or wrong.", {"WWW-Authenticate": "Bearer"})


def is_loopback(host: str | None) -> bool:
    """Whether only this machine can reach `host`."""
    with suppress(ValueError):
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    return False


def _hostname(host: str) -> str | None:
    with suppress(ValueError):
        return urlsplit(f"//{host}").hostname
    return None
