"""Streamed chat completions from any OpenAI-compatible server."""

import base64
import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

import aiohttp

from tilewire.bench.trace import BenchError, Send, Target, Trace, without_login
from tilewire.bench.workload import Question

_QUOTED_CHARACTERS = 300
_REMEDIES = {
    401: "; check --api-key",
    403: "; check --api-key",
    404: "; check the URL's path, and --model",
}
_TEXT_FIELDS = ("content", "reasoning_content", "reasoning")


class HttpDoor:
    def __init__(self, target: Target, session: aiohttp.ClientSession) -> None:
        self.model = target.model or ""
        self._target = target
        self._session = session
        root = target.server.rstrip("/").removesuffix("/chat/completions").removesuffix("/v1")
        self._base = f"{root}/v1"

    async def first_model(self) -> str:
        async with self._request("GET", "models") as response:
            if not (models := json.loads(await response.read())["data"]):
                raise BenchError("the server lists no model; name one with --model")
            return str(models[0]["id"])

    def prepare(self, question: Question) -> Send:
        content: list[dict[str, Any]] = [{"type": "text", "text": question.text}]
        if question.image:
            url = f"data:image/jpeg;base64,{base64.b64encode(question.image).decode()}"
            content.insert(0, {"type": "image_url", "image_url": {"url": url}})
        body: dict[str, Any] = {
            "model": self.model,
            "messages": [{"role": "user", "content": content}],
            "temperature": 0,
            "max_tokens": question.max_tokens,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        if self._target.ignore_eos:
            body["ignore_eos"] = True
        if tiles := self._target.max_dynamic_patch:
            body["mm_processor_kwargs"] = {"max_dynamic_patch": tiles}
        return partial(self._send, json.dumps({**body, **self._target.extra_body}).encode())

    async def _send(self, body: bytes, trace: Trace) -> None:
        finished = False
        async with self._request("POST", "chat/completions", body) as response:
            async for line in response.content:
                if line.startswith(b"data:") and (data := line[5:].strip()) != b"[DONE]":
                    finished |= _note(json.loads(data), trace)
        if not finished and response.content_type == "application/json":
            raise BenchError("the answer was not streamed; the server must honour stream: true")
        if not finished:
            raise BenchError("the stream ended without a finish_reason; see the server's log")

    @asynccontextmanager
    async def _request(
        self, method: str, route: str, body: bytes | None = None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        url = without_login(whole_url := f"{self._base}/{route}")
        try:
            async with self._session.request(method, whole_url, data=body) as response:
                if response.status != 200:
                    text = (await response.text(errors="replace"))[:_QUOTED_CHARACTERS]
                    remedy = _REMEDIES.get(response.status, "")
                    remedy += "; try --no-ignore-eos" * ("ignore_eos" in text)
                    raise BenchError(f"{url} answered {response.status}: {text}{remedy}")
                yield response
        except TimeoutError:
            seconds = self._target.timeout
            raise BenchError(f"no whole answer within {seconds:g} s; raise --timeout") from None
        except aiohttp.ClientResponseError:  # it would quote the bytes that came
            raise BenchError(
                f"{url} does not speak HTTP/1; for gRPC, give its address without http://"
            ) from None
        except aiohttp.ClientSSLError as error:
            remedy = "use http:// if it has no TLS, or name its authority's file in SSL_CERT_FILE"
            raise BenchError(f"{url} failed ({error}); {remedy}") from None
        except aiohttp.ClientError as error:
            raise BenchError(
                f"the connection to {url} failed ({error}); check its address, and that it runs"
            ) from None
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            problem = f"{url} did not answer as OpenAI's API does ({error!r})"
            raise BenchError(f"{problem}; check its address") from None


def _note(chunk: dict[str, Any], trace: Trace) -> bool:
    """Returns whether the chunk ends the answer."""
    if error := chunk.get("error"):
        raise BenchError(f"the stream failed: {json.dumps(error)[:_QUOTED_CHARACTERS]}")
    if usage := chunk.get("usage"):
        trace.prompt_tokens = usage.get("prompt_tokens")
        trace.output_tokens = usage.get("completion_tokens")
        trace.cached_tokens = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
    choice = (chunk.get("choices") or [{}])[0]
    # A chunk with only a role is no token: some servers send it before they compute anything.
    if any(map((choice.get("delta") or {}).get, _TEXT_FIELDS)):
        trace.note_piece()
    return bool(choice.get("finish_reason"))


@asynccontextmanager
async def open_http(target: Target) -> AsyncIterator[HttpDoor]:
    async with aiohttp.ClientSession(
        # A kept connection may be one that the server is just closing, which would fail a request.
        connector=aiohttp.TCPConnector(limit=0, force_close=True),
        headers=target.headers | {"content-type": "application/json"},
        timeout=aiohttp.ClientTimeout(total=target.timeout),
    ) as session:
        door = HttpDoor(target, session)
        door.model = door.model or await door.first_model()
        yield door
