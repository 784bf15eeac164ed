"""The OpenAI-compatible HTTP API."""

import asyncio
import json
import time
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager, suppress

from aiohttp import web
from aiohttp.typedefs import Handler

from tilewire.errors import Reason, RequestError, StartupError, quoted
from tilewire.serving.rpc import host_and_port
from tilewire.serving.status import as_request_error
from tilewire_gateway.gateway import Gateway
from tilewire_gateway.openai_request import ChatRequest, read_chat_request
from tilewire_gateway.openai_response import Json, Reply, error_body, failure

_UPLOAD_SECONDS = 120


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
        chat = await asyncio.to_thread(read_chat_request, await _read_body(http))
        reply = Reply(chat, self._gateway.model_name)
        if chat.stream:
            async with aclosing(self._chunks(chat, reply)) as chunks:
                return await _send_events(http, chunks)
        response = await self._gateway.generate(chat.request)
        # With logprobs, this can be megabytes.
        return await asyncio.to_thread(lambda: web.json_response(reply.whole(response)))

    async def _chunks(self, chat: ChatRequest, reply: Reply) -> AsyncGenerator[Json, None]:
        async with aclosing(self._gateway.stream(chat.request)) as pieces:
            async for piece in pieces:
                if chunk := reply.chunk(piece):
                    yield chunk
        if chat.include_usage:
            yield reply.usage_chunk(piece)


async def _read_body(http: web.Request) -> bytes:
    too_large = RequestError(
        Reason.REQUEST_TOO_LARGE,
        f"the body is over the limit of {http.client_max_size:,} bytes; "
        "save the images smaller or raise --max-request-bytes",
    )
    if (http.content_length or 0) > http.client_max_size:
        raise too_large
    try:
        return await asyncio.wait_for(http.read(), _UPLOAD_SECONDS)
    except web.HTTPRequestEntityTooLarge:  # it came in chunks, or compressed
        raise too_large from None
    except web.RequestPayloadError:
        raise web.HTTPBadRequest(text="the body does not fit its headers; send it again") from None
    except TimeoutError:
        raise web.HTTPRequestTimeout(text=f"send the body within {_UPLOAD_SECONDS} s") from None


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
            await send(json.dumps(failure(as_request_error(error, "gateway"))[1]))
        await send("[DONE]")
    return response


@web.middleware
async def _errors_as_json(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except web.HTTPException as error:
        message = f"{request.method} {quoted(request.path)}: {error.text}"
        status, body = error.status, error_body(error.status, message)
    except Exception as error:
        status, body = failure(as_request_error(error, "gateway"))
    return web.json_response(body, status=status)


@asynccontextmanager
async def http_server(
    gateway: Gateway, host: str, port: int, max_request_bytes: int
) -> AsyncIterator[int]:
    """Serves within the block, and yields the port."""
    routes = _Routes(gateway)
    app = web.Application(client_max_size=max_request_bytes, middlewares=[_errors_as_json])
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
