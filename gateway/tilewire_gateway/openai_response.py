"""Writes answers and errors in OpenAI's shape, with vLLM's additions."""

import json
import time
from typing import Any

from grpc import StatusCode

from tilewire.errors import Reason, RequestError
from tilewire.v1 import inference_pb2 as api
from tilewire_gateway.openai_request import ChatRequest

Json = dict[str, Any]

_STATUSES = {
    StatusCode.INVALID_ARGUMENT: 400,
    StatusCode.UNAUTHENTICATED: 401,
    StatusCode.NOT_FOUND: 404,
    StatusCode.FAILED_PRECONDITION: 422,
    StatusCode.RESOURCE_EXHAUSTED: 429,
    StatusCode.UNAVAILABLE: 503,
    StatusCode.DEADLINE_EXCEEDED: 504,
}
_OWN_STATUSES = {Reason.REQUEST_TOO_LARGE: 413, Reason.FETCH_FAILED: 502}
_FINISH_REASONS = {api.FINISH_REASON_STOP: "stop", api.FINISH_REASON_LENGTH: "length"}
_LEAST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


class Reply:
    """To one request, whole or in chunks."""

    def __init__(self, chat: ChatRequest, model: str) -> None:
        self._request = chat.request
        self._head = {"created": int(time.time()), "model": model}
        self._begun: set[int] = set()

    def whole(self, response: api.GenerateResponse) -> Json:
        choices = [
            self._choice(choice, message={"role": "assistant", "content": choice.text})
            for choice in response.choices
        ]
        return self._body(response, "chat.completion", choices) | _usage(response.usage)

    def chunk(self, piece: api.GenerateStreamResponse) -> Json | None:
        """None if the piece has nothing to tell."""
        choice = piece.choice
        delta = {"content": choice.text}
        if choice.index not in self._begun:
            self._begun.add(choice.index)
            delta["role"] = "assistant"
        elif not (choice.text or choice.finish_reason or choice.logprobs or choice.token_ids):
            return None
        return self._body(piece, "chat.completion.chunk", [self._choice(choice, delta=delta)])

    def usage_chunk(self, last: api.GenerateStreamResponse) -> Json:
        return self._body(last, "chat.completion.chunk", []) | _usage(last.usage)

    def _body(
        self,
        source: api.GenerateResponse | api.GenerateStreamResponse,
        kind: str,
        choices: list[Json],
    ) -> Json:
        body = {"id": source.id, "object": kind, **self._head, "choices": choices}
        if source.prompt_token_ids and choices:
            body["prompt_token_ids"] = list(source.prompt_token_ids)
        return body

    def _choice(self, choice: api.Choice, **content: Json) -> Json:
        body: Json = {
            "index": choice.index,
            **content,
            "logprobs": None,
            "finish_reason": _FINISH_REASONS.get(choice.finish_reason),
            "stop_reason": self._stop_reason(choice),
        }
        if choice.logprobs:
            body["logprobs"] = {"content": [*choice.logprobs], "refusal": None}
        if self._request.return_token_ids:
            body["token_ids"] = list(choice.token_ids)
        return body

    def _stop_reason(self, choice: api.Choice) -> str | int | None:
        """As in vLLM, the model's own stop token is not named."""
        if choice.HasField("stop_token_id"):
            asked = choice.stop_token_id in self._request.sampling.stop_token_ids
            return choice.stop_token_id if asked else None
        return choice.stop_string or None


def _position(position: Any) -> Json:
    return _logprob(position.chosen) | {"top_logprobs": [*map(_logprob, position.top)]}


# Logprobs become dicts one position at a time. That saves memory, and lets threads switch.
as_json = json.JSONEncoder(default=_position).encode


def _logprob(entry: api.Logprob) -> Json:
    return {
        "token": entry.token.decode(errors="replace"),
        "logprob": max(_LEAST_LOGPROB, entry.logprob),
        "bytes": list(entry.token),
    }


def _usage(usage: api.Usage) -> Json:
    counts = {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
    }
    return {"usage": counts}


def error_body(
    status: int, message: str, code: str | None = None, param: str | None = None
) -> Json:
    kind = "invalid_request_error" if status < 500 else "server_error"
    return {"error": {"message": message, "type": kind, "param": param, "code": code}}


def failure(error: RequestError) -> tuple[int, Json]:
    status = _OWN_STATUSES.get(error.reason) or _STATUSES.get(error.code, 500)
    return status, error_body(status, str(error), error.reason.name.lower(), error.param)
