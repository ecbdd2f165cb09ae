"""The routes."""

import asyncio
import time
from dataclasses import asdict
from typing import Any, TypeVar

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import BaseModel
from starlette.exceptions import HTTPException
from starlette.responses import HTMLResponse

from rewardsteer.config.requirement_kinds import REQUIREMENT_KINDS
from rewardsteer.methods.registry import METHODS
from rewardsteer.server.auth import Gate
from rewardsteer.server.errors import error_response, json_response
from rewardsteer.server.metrics import Metrics
from rewardsteer.server.protocol import ChatBody, CompletionBody, ScoreBody
from rewardsteer.server.replies import ResponseBuilder
from rewardsteer.server.searches import Searches, while_connected
from rewardsteer.server.service import Service
from rewardsteer.server.streaming import EventStream
from rewardsteer.view import playground_page

B = TypeVar("B", bound=BaseModel)


class Routes:
    """The handlers of one service."""

    def __init__(self, service: Service, metrics: Metrics) -> None:
        self._service = service
        self._metrics = metrics
        self._limits = service.rules.limits
        self._searches = Searches(service.steerer, self._limits.queue, metrics)
        self._card = {"id": service.name, "object": "model", "created": int(time.time()), "owned_by": "rewardsteer"}

    async def chat(self, http: Request) -> Response:
        """Answer a conversation."""
        return await self._generate(http, await self._read(http, ChatBody))

    async def completions(self, http: Request) -> Response:
        """Continue one text or several."""
        return await self._generate(http, await self._read(http, CompletionBody))

    async def score(self, http: Request) -> Response:
        """Score the client's own responses."""
        body = await self._read(http, ScoreBody)
        with self._searches.places(1):
            request = await asyncio.to_thread(self._service.scoring_request, body)
            scores = await while_connected(http.receive, self._service.steerer.score_request(request, body.responses))
        data = [{"index": index, **score.to_dict()} for index, score in enumerate(scores)]
        return json_response({"object": "list", "model": self._service.name, "data": data})

    async def models(self) -> Response:
        """List the one model."""
        return json_response({"object": "list", "data": [self._card]})

    async def model(self, name: str) -> Response:
        """Describe the one model."""
        self._service.check_model(name)
        return json_response(self._card)

    async def steer(self) -> Response:
        """Say what a client may ask for, and what it gets by default."""
        service = self._service
        usual = service.usual
        return json_response(
            {
                "model": service.name,
                "method": usual.method and usual.method.describe(),
                "methods": {name: kind().describe() for name, kind in METHODS.items()},
                "weights": {name: usual.weights.get(name, 0) for name in service.defaults.rewards},
                "requirements": {
                    key: {"form": kind.form.name.lower(), "help": kind.help} for key, kind in REQUIREMENT_KINDS.items()
                },
                "max_tokens": service.max_tokens,
                "seed": service.defaults.sampling.get("seed"),
                "open": asdict(service.rules.opened),
                "limits": asdict(self._limits),
            }
        )

    async def health(self) -> Response:
        """Show that the server is alive."""
        return json_response({"status": "ok"})

    async def metrics(self) -> Response:
        """Give the metrics in Prometheus's format."""
        return Response(generate_latest(self._metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def playground(self) -> Response:
        """Give the playground's page."""
        return HTMLResponse(playground_page(), headers={"X-Frame-Options": "DENY"})

    async def _generate(self, http: Request, body: ChatBody | CompletionBody) -> Response:
        service = self._service
        with_trace = service.wants_trace(body)
        with self._searches.places(1):
            requests = await asyncio.to_thread(service.requests, body)
        prefills = [request.conversation.prefill for request in requests]
        is_chat = isinstance(body, ChatBody)
        reply = ResponseBuilder(service.name, is_chat, service.rules.refusal, with_trace, prefills, body.n)
        if body.stream:
            return EventStream(self._searches, requests, reply, body.stream_options.include_usage)
        with self._searches.places(len(requests)):
            return json_response(reply.whole(await while_connected(http.receive, self._searches.answer(requests))))

    async def _read(self, http: Request, kind: type[B]) -> B:
        too_large = HTTPException(413, f"The body may have at most {self._limits.body_bytes:,} bytes: shorten it.")
        if int(http.headers.get("content-length", 0)) > self._limits.body_bytes:
            raise too_large
        body = bytearray()
        async for chunk in http.stream():
            body += chunk
            if len(body) > self._limits.body_bytes:
                raise too_large
        return kind.model_validate_json(body)


def create_app(service: Service, api_key: str | None) -> FastAPI:
    """The application. Without a key, it answers only as localhost."""

    async def refuse(_: Request, error: Any) -> Response:
        return error_response(error)

    # No documentation pages: they load their scripts from a CDN.
    app = FastAPI(openapi_url=None, exception_handlers={HTTPException: refuse})
    metrics = Metrics()
    routes = Routes(service, metrics)
    app.post("/v1/chat/completions")(routes.chat)
    app.post("/v1/completions")(routes.completions)
    app.post("/v1/score")(routes.score)
    app.get("/v1/models")(routes.models)
    app.get("/v1/models/{name:path}")(routes.model)
    app.get("/v1/steer")(routes.steer)
    app.get("/health")(routes.health)
    app.get("/metrics")(routes.metrics)
    app.get("/")(routes.playground)
    app.add_middleware(Gate, api_key=api_key, metrics=metrics)
    return app
