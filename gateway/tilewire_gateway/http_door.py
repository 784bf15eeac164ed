"""The OpenAI-compatible HTTP API."""

import asyncio
import json
import time
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager, suppress
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler
from grpc import StatusCode

from tilewire.errors import RequestError, StartupError, quoted
from tilewire.serving.rpc import MAX_REQUEST_BYTES, host_and_port
from tilewire.serving.status import as_request_error
from tilewire.v1 import inference_pb2 as api
from tilewire_gateway.gateway import Gateway
from tilewire_gateway.openai_request import ChatRequest, read_chat_request

Json = dict[str, Any]

_UPLOAD_SECONDS = 120
_STATUSES = {
    StatusCode.INVALID_ARGUMENT: 400,
    StatusCode.NOT_FOUND: 404,
    StatusCode.RESOURCE_EXHAUSTED: 429,
    StatusCode.UNAVAILABLE: 503,
    StatusCode.DEADLINE_EXCEEDED: 504,
}
_FINISH_REASONS = {api.FINISH_REASON_STOP: "stop", api.FINISH_REASON_LENGTH: "length"}


class _Routes:
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._started = int(time.time())

    async def health(self, _request: web.Request) -> web.Response:
        if problem := self._gateway.router.problem():
            raise problem
        return web.json_response({"status": "ok"})

    async def models(self, _request: web.Request) -> web.Response:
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
        try:
            body = await asyncio.wait_for(http.read(), _UPLOAD_SECONDS)
        except TimeoutError:
            raise web.HTTPRequestTimeout(text=f"send the body within {_UPLOAD_SECONDS} s") from None
        chat = await asyncio.to_thread(read_chat_request, body)
        if chat.stream:
            async with aclosing(self._chunks(chat)) as chunks:
                return await _send_events(http, chunks)

        response = await self._gateway.generate(chat.request)
        choices = [
            _choice(choice, message={"role": "assistant", "content": choice.text})
            for choice in response.choices
        ]
        head = self._head(response.id, "chat.completion")
        return web.json_response(head | {"choices": choices, "usage": _usage(response.usage)})

    async def _chunks(self, chat: ChatRequest) -> AsyncGenerator[Json, None]:
        head: Json = {}
        async with aclosing(self._gateway.stream(chat.request)) as pieces:
            async for piece in pieces:
                delta = {"content": piece.choice.text}
                if not head:
                    head = self._head(piece.id, "chat.completion.chunk")
                    delta["role"] = "assistant"
                elif not piece.choice.text and not piece.choice.finish_reason:
                    continue
                yield head | {"choices": [_choice(piece.choice, delta=delta)]}
        if chat.include_usage:
            yield head | {"choices": [], "usage": _usage(piece.usage)}

    def _head(self, request_id: str, kind: str) -> Json:
        model = self._gateway.model_name
        return {"id": request_id, "object": kind, "created": int(time.time()), "model": model}


async def _send_events(http: web.Request, chunks: AsyncIterator[Json]) -> web.StreamResponse:
    async def send(data: str) -> None:
        await response.write(f"data: {data}\n\n".encode())

    first = await anext(chunks)  # before the headers, so that a refusal has its own status
    response = web.StreamResponse(
        headers={"Content-Type": "text/event-stream", "Cache-Control": "no-cache"}
    )
    with suppress(ConnectionError):  # the client left
        await response.prepare(http)
        try:
            await send(json.dumps(first))
            async for chunk in chunks:
                await send(json.dumps(chunk))
        except ConnectionError:
            raise
        except Exception as error:
            await send(json.dumps(_failure(as_request_error(error, "gateway"))[1]))
        await send("[DONE]")
    return response


def _choice(choice: api.Choice, **content: Json) -> Json:
    finish_reason = _FINISH_REASONS.get(choice.finish_reason)
    return {"index": choice.index, **content, "logprobs": None, "finish_reason": finish_reason}


def _usage(usage: api.Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
    }


def _error_body(status: int, message: str, code: str | None = None) -> Json:
    kind = "invalid_request_error" if status < 500 else "server_error"
    return {"error": {"message": message, "type": kind, "param": None, "code": code}}


def _failure(error: RequestError) -> tuple[int, Json]:
    status = _STATUSES.get(error.code, 500)
    return status, _error_body(status, str(error), error.reason.name.lower())


@web.middleware
async def _errors_as_json(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except web.HTTPException as error:
        message = f"{request.method} {quoted(request.path)}: {error.text}"
        status, body = error.status, _error_body(error.status, message)
    except Exception as error:
        status, body = _failure(as_request_error(error, "gateway"))
    return web.json_response(body, status=status)


@asynccontextmanager
async def http_server(gateway: Gateway, host: str, port: int) -> AsyncIterator[int]:
    """Serves within the block, and yields the port."""
    routes = _Routes(gateway)
    app = web.Application(client_max_size=MAX_REQUEST_BYTES, middlewares=[_errors_as_json])
    app.router.add_get("/health", routes.health)
    app.router.add_get("/v1/models", routes.models)
    app.router.add_post("/v1/chat/completions", routes.chat)
    # Cancelling the handler when its client leaves is what stops the work in the other tiers.
    runner = web.AppRunner(app, handler_cancellation=True, access_log=None, shutdown_timeout=0.5)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, host, port).start()
        except OSError as error:
            raise StartupError(
                f"cannot listen on {host_and_port(host, port)} for HTTP ({error.strerror}); "
                "choose another --port or --host"
            ) from error
        yield runner.addresses[0][1]
    finally:
        await runner.cleanup()
