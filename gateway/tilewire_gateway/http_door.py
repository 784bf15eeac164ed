"""The OpenAI-compatible HTTP API."""

import asyncio
import json
import time
from contextlib import aclosing

from aiohttp import web
from aiohttp.typedefs import Handler

from tilewire.errors import Reason, RequestError, quoted
from tilewire.serving import tracing
from tilewire.serving.connections import close_after, refuse_if_crowded
from tilewire.serving.http import metrics_response
from tilewire.serving.status import as_request_error
from tilewire_gateway import metrics
from tilewire_gateway.entrance import Entrance, Visit
from tilewire_gateway.gateway import Gateway
from tilewire_gateway.openai_request import ChatRequest, read_chat_request
from tilewire_gateway.openai_response import Reply, as_json, error_body, failure
from tilewire_gateway.status import status_of

_UPLOAD_SECONDS = 120


class _Events:
    """Its headers go with the first event, so that a refusal still has its own status."""

    def __init__(self, http: web.Request, entrance: Entrance) -> None:
        headers = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache"}
        self.response = web.StreamResponse(headers=headers)
        self._http = http
        self._entrance = entrance

    async def send(self, data: str) -> None:
        if not self.response.prepared:
            await self.response.prepare(self._http)
        await self._entrance.deliver(self.response.write(f"data: {data}\n\n".encode()))


class _Routes:
    def __init__(self, gateway: Gateway, entrance: Entrance) -> None:
        self._gateway = gateway
        self._entrance = entrance
        self._started = int(time.time())

    async def health(self, _http: web.Request) -> web.Response:
        if problem := self._entrance.problem():
            # This route needs no key, and the cause names addresses.
            veiled = RequestError(problem.reason, "not ready; `tilewire status` says why")
            raise veiled if self._entrance.keys else problem
        return web.json_response({"status": "ok"})

    async def metrics(self, http: web.Request) -> web.Response:
        self._entrance.keys.tenant_of(_authorization(http))
        router = self._gateway.router
        return metrics_response(await metrics.scrape([router.encoders, router.decoders]))

    async def status(self, http: web.Request) -> web.Response:
        self._entrance.keys.tenant_of(_authorization(http))
        return web.json_response(status_of(self._gateway, self._entrance))

    async def models(self, http: web.Request) -> web.Response:
        self._entrance.keys.tenant_of(_authorization(http))
        info = self._gateway.model_info()
        model = {
            "id": info.model,
            "object": "model",
            "created": self._started,
            "owned_by": "tilewire",
            "max_model_len": info.max_model_len,
        }
        return web.json_response({"object": "list", "data": [model]})

    async def chat(self, http: web.Request) -> web.StreamResponse:
        events = _Events(http, self._entrance)
        try:
            return await self._chat(http, events)
        except ConnectionError:  # the client has left, or has stopped reading
            if http.transport:
                http.transport.abort()
            return events.response

    async def _chat(self, http: web.Request, events: _Events) -> web.StreamResponse:
        size = min(http.content_length or 0, http.client_max_size)
        try:
            async with self._entrance.visit(_authorization(http), size) as visit:
                refuse_if_crowded(http)
                chat = await asyncio.to_thread(read_chat_request, await _read_body(http, visit))
                reply = Reply(chat, self._gateway.model_name)
                with chat.naming_fields_as_sent():
                    if not chat.stream:
                        return await self._whole(http, chat, reply, visit)
                    await self._stream(chat, reply, visit, events)
        except RequestError as error:
            if not events.response.prepared:
                raise
            await events.send(json.dumps(failure(error)[1]))
        await events.send("[DONE]")
        return events.response

    async def _whole(
        self, http: web.Request, chat: ChatRequest, reply: Reply, visit: Visit
    ) -> web.Response:
        answer = await self._gateway.generate(chat.request, visit)
        # With logprobs, this can be megabytes.
        response = await asyncio.to_thread(
            lambda: web.json_response(reply.whole(answer), dumps=as_json)
        )
        await response.prepare(http)
        await self._entrance.deliver(response.write_eof())
        return response

    async def _stream(self, chat: ChatRequest, reply: Reply, visit: Visit, events: _Events) -> None:
        async with aclosing(self._gateway.stream(chat.request, visit)) as pieces:
            async for piece in pieces:
                if chunk := reply.chunk(piece):
                    await events.send(as_json(chunk))
        if chat.include_usage:
            await events.send(json.dumps(reply.usage_chunk(piece)))


def _authorization(http: web.Request) -> str:
    return http.headers.get("Authorization", "")


async def _read_body(http: web.Request, visit: Visit) -> bytes:
    """A body that comes in chunks, or compressed, is measured as it arrives."""
    pieces: list[bytes] = []
    size, declared = 0, http.content_length or 0
    try:
        async with asyncio.timeout(_UPLOAD_SECONDS):
            while max(size, declared) <= http.client_max_size:
                if not (piece := await http.content.readany()):
                    return b"".join(pieces)
                pieces.append(piece)
                visit.hold(size := size + len(piece))
    except web.RequestPayloadError:
        problem = "the body does not fit its headers; send it again"
        raise RequestError(Reason.INVALID_REQUEST, problem) from None
    except TimeoutError:
        problem = f"the body did not arrive within {_UPLOAD_SECONDS} s; send it faster or smaller"
        raise RequestError(Reason.TIMEOUT, problem) from None
    raise RequestError(
        Reason.REQUEST_TOO_LARGE,
        f"the body is over the limit of {http.client_max_size:,} bytes; "
        "save the images smaller or raise --max-request-bytes",
    )


@web.middleware
async def _errors_as_json(request: web.Request, handler: Handler) -> web.StreamResponse:
    tracing.adopt(request.headers)
    headers = {}
    try:
        return await handler(request)
    except web.HTTPException as error:
        message = f"{request.method} {quoted(request.path)}: {error.text}"
        status, body = error.status, error_body(error.status, message)
    except Exception as caught:
        refusal = as_request_error(caught, "gateway")
        status, body = failure(refusal)
        if refusal.retry_after:
            headers["Retry-After"] = str(refusal.retry_after)
        if refusal.reason is Reason.UNAUTHENTICATED:
            headers["WWW-Authenticate"] = "Bearer"
    return web.json_response(body, status=status, headers=headers)


def http_door(gateway: Gateway, entrance: Entrance, max_request_bytes: int) -> web.Application:
    async def finish_headers(_http: web.Request, response: web.StreamResponse) -> None:
        response.headers["X-Request-Id"] = tracing.request_id.get()
        if entrance.calls.draining:  # so that the client's next try reaches another gateway
            close_after(response)

    routes = _Routes(gateway, entrance)
    app = web.Application(client_max_size=max_request_bytes, middlewares=[_errors_as_json])
    app.on_response_prepare.append(finish_headers)
    app.router.add_get("/health", routes.health)
    app.router.add_get("/metrics", routes.metrics)
    app.router.add_get("/status", routes.status)
    app.router.add_get("/v1/models", routes.models)
    app.router.add_post("/v1/chat/completions", routes.chat)
    return app
