"""Errors as OpenAI's clients expect them."""

import json
import logging
from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.responses import Response

from rewardsteer.errors import InputError, UnavailableError
from rewardsteer.server.rules import ForbiddenError
from rewardsteer.server.service import UnknownModelError

log = logging.getLogger("rewardsteer")

KINDS = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error", 500: "server_error"}
CODES = {401: "invalid_api_key", 429: "queue_full"}


def json_response(value: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    """A JSON response, in ASCII since an error may quote text that is not valid Unicode."""
    return Response(json.dumps(value), status, headers, "application/json")


def describe(error: Exception) -> tuple[int, dict[str, Any]]:
    """The status and the body for an error."""
    if isinstance(error, ValidationError):
        first = max(error.errors(), key=lambda each: len(each["loc"]))
        param = ".".join(map(str, first["loc"]))[:200] or None
        reason = "this server does not support it" if first["type"] == "extra_forbidden" else first["msg"]
        return _described(400, f"{param or 'The body'}: {reason.removeprefix('Value error, ')}.", param)
    if isinstance(error, HTTPException):
        return _described(error.status_code, error.detail)
    if isinstance(error, UnknownModelError):
        return _described(404, str(error), "model", "model_not_found")
    if isinstance(error, InputError):
        return _described(403 if isinstance(error, ForbiddenError) else 400, str(error))
    log.error("A request failed", exc_info=error)  # Its text may quote an answer that the requirements would withhold.
    status = 503 if isinstance(error, UnavailableError) else 500
    return _described(status, "The search failed. The server's log says why.")


def error_response(error: Exception) -> Response:
    """The reply for an error."""
    status, body = describe(error)
    return json_response(body, status, getattr(error, "headers", None))


def _described(
    status: int, message: str, param: str | None = None, code: str | None = None
) -> tuple[int, dict[str, Any]]:
    kind = KINDS.get(min(status, 500), "invalid_request_error")
    return status, {"error": {"message": message, "type": kind, "param": param, "code": code or CODES.get(status)}}
