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

from rewardsteer.methods.registry import METHODS
from rewardsteer.server.auth import Gate
from rewardsteer.server.failures import error_response, json_response
from rewardsteer.server.metrics import Metrics
from rewardsteer.server.protocol import ChatBody, CompletionBody, ScoreBody
from rewardsteer.server.replies import ResponseBuilder
from rewardsteer.server.searches import EventStream, Searches, elsewhere, while_connected
from rewardsteer.server.service import Service, UnknownModelError
from rewardsteer.view import playground_page

B = TypeVar("B", bound=BaseModel)


class Routes:
    def __init__(self, service: Service, metrics: Metrics) -> None:
        self._service, self._metrics, self._limits = service, metrics, service.rules.limits
        self._searches = Searches(service.steerer, self._limits.queue, metrics)
        self._card = {"id": service.name, "object": "model", "created": int(time.time()), "owned_by": "rewardsteer"}

    async def chat(self, http: Request) -> Response:
        return await self._generate(http, await self._read(http, ChatBody))

    async def completions(self, http: Request) -> Response:
        return await self._generate(http, await self._read(http, CompletionBody))

    async def score(self, http: Request) -> Response:
        body = await self._read(http, ScoreBody)
        with self._searches.places(1):
            request = await asyncio.to_thread(self._service.scoring_request, body)
            scores = await while_connected(http.receive, elsewhere(self._service.score(request, body.responses)))
        return json_response({"object": "list", "model": self._service.name, "data": scores})

    async def models(self) -> Response:
        return json_response({"object": "list", "data": [self._card]})

    async def model(self, name: str) -> Response:
        if name != self._service.name:
            raise UnknownModelError(f"That model is not served here: use {self._service.name!r}.")
        return json_response(self._card)

    async def steer(self) -> Response:
        """What a client may ask for."""
        service = self._service
        return json_response(
            {
                "model": service.name,
                "method": service.usual_method and service.usual_method.describe(),
                "methods": {name: kind().describe() for name, kind in METHODS.items()},
                "weights": {name: service.defaults.steer.weights.get(name, 0) for name in service.defaults.rewards},
                "open": asdict(service.rules.opened),
                "limits": asdict(self._limits),
            }
        )

    async def health(self) -> Response:
        return json_response({"status": "ok"})

    async def metrics(self) -> Response:
        return Response(generate_latest(self._metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def playground(self) -> Response:
        return HTMLResponse(playground_page(), headers={"X-Frame-Options": "DENY"})

    async def _generate(self, http: Request, body: ChatBody | CompletionBody) -> Response:
        service, with_trace = self._service, self._service.wants_trace(body)
        with self._searches.places(1):
            requests = await asyncio.to_thread(service.requests, body)
        prefills = [request.conversation.prefill for request in requests]
        reply = ResponseBuilder(
            service.name, isinstance(body, ChatBody), service.rules.refusal, with_trace, prefills, body.n or 1
        )
        if body.stream:
            return EventStream(
                self._searches, requests, reply, bool(body.stream_options and body.stream_options.include_usage)
            )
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
    async def refuse(_: Request, error: Any) -> Response:
        return error_response(error)

    # No documentation pages: they load their scripts from a CDN.
    app, metrics = FastAPI(openapi_url=None, exception_handlers={HTTPException: refuse}), Metrics()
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
