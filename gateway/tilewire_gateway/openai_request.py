"""Reads an OpenAI chat completion request into the public proto."""

import binascii
import json
from dataclasses import dataclass
from typing import Any

from google.protobuf.message import Message as Proto

from tilewire.errors import Reason, RequestError, quoted
from tilewire.v1 import inference_pb2 as api

_ROLES = {
    "system": api.ROLE_SYSTEM,
    "developer": api.ROLE_SYSTEM,
    "user": api.ROLE_USER,
    "assistant": api.ROLE_ASSISTANT,
}
_NUMBER = (int, float)
_TYPE_NAMES: dict[Any, str] = {
    _NUMBER: "a number",
    int: "an integer",
    bool: "true or false",
    str: "a string",
    list: "a list",
    dict: "an object",
    (str, list): "a string or a list",
    (str, dict): "a string or an object",
}
_SAMPLING_FIELDS: dict[str, Any] = {
    **dict.fromkeys(
        ("temperature", "top_p", "repetition_penalty", "presence_penalty", "frequency_penalty"),
        _NUMBER,
    ),
    **dict.fromkeys(("top_k", "min_tokens", "max_tokens", "seed"), int),
    "ignore_eos": bool,
    "stop_token_ids": list,
}
# Fields that change no answer, and unsupported ones at the value that turns them off.
_IGNORED = {
    "user",
    "metadata",
    "store",
    "service_tier",
    "parallel_tool_calls",
    "name",
    "refusal",
    "safety_identifier",
    "prompt_cache_key",
    "prompt_cache_retention",
}
_NEUTRAL: dict[str, list[Any]] = {
    "n": [1],
    "min_p": [0],
    "modalities": [["text"]],
    "logprobs": [False],
    "top_logprobs": [0],
    "response_format": [{"type": "text"}],
    "tool_choice": ["none", "auto"],
    "detail": ["auto", "high"],
}
_HINTS = {
    "detail": ", and for one tile set mm_processor_kwargs.max_dynamic_patch to 1",
    "max_dynamic_patch": ", and set mm_processor_kwargs.max_dynamic_patch",
}


@dataclass(frozen=True)
class ChatRequest:
    request: api.GenerateRequest
    stream: bool
    include_usage: bool


def _invalid(message: str) -> RequestError:
    return RequestError(Reason.INVALID_REQUEST, message)


def _why(error: Exception) -> str:
    if isinstance(error, UnicodeError):
        return "is not valid Unicode"
    return "has an item of the wrong type" if isinstance(error, TypeError) else "is out of range"


class _Object:
    """A JSON object whose fields are taken one by one. Null counts as absent."""

    def __init__(self, value: Any, path: str) -> None:
        if not isinstance(value, dict):
            raise _invalid(f"{path or 'the body'} is {quoted(value)}; it must be an object")
        self.path = f"{path}." if path else ""
        self._fields = {name: field for name, field in value.items() if field is not None}

    def take(self, name: str, kind: Any, required: bool = False) -> Any:
        value = self._fields.pop(name, None)
        if kind is int and isinstance(value, float) and value.is_integer():
            return int(value)
        if value is None:
            if required:
                raise _invalid(f"{self.path}{name} is missing; it must be {_TYPE_NAMES[kind]}")
        elif not isinstance(value, kind) or isinstance(value, bool) != (kind is bool):
            raise _invalid(f"{self.path}{name} is {quoted(value)}; it must be {_TYPE_NAMES[kind]}")
        return value

    def nested(self, name: str) -> "_Object":
        return _Object(self.take(name, dict) or {}, self.path + name)

    def store(self, target: Proto, name: str, value: Any) -> None:
        try:
            target.MergeFrom(type(target)(**{name: value}))
        except (TypeError, ValueError, OverflowError) as error:
            raise _invalid(f"{self.path}{name} is {quoted(value)}, which {_why(error)}") from None

    def move(self, target: Proto, name: str, kind: Any, required: bool = False) -> None:
        self.store(target, name, self.take(name, kind, required))

    def refuse_the_rest(self) -> None:
        """Ignoring a field would give another answer than the one asked for, in silence."""
        for name, value in self._fields.items():
            if name not in _IGNORED and value not in [[], {}, *_NEUTRAL.get(name, [])]:
                raise RequestError(
                    Reason.UNSUPPORTED,
                    f"{quoted(self.path + name)} is not supported with the value {quoted(value)}; "
                    "leave it out" + _HINTS.get(name, ""),
                )


def read_chat_request(content: bytes) -> ChatRequest:
    try:
        body = _Object(json.loads(content), "")
    except (ValueError, RecursionError) as error:
        raise _invalid(f"the body is not valid JSON ({error})") from None

    request = api.GenerateRequest()
    for index, message in enumerate(body.take("messages", list, required=True)):
        _read_message(_Object(message, f"messages[{index}]"), request.messages.add())
    body.move(request, "model", str)
    body.move(request, "cache_salt", str)
    for name, kind in _SAMPLING_FIELDS.items():
        body.move(request.sampling, name, kind)
    body.store(request.sampling, "max_tokens", body.take("max_completion_tokens", int))
    stop = body.take("stop", (str, list)) or []
    body.store(request.sampling, "stop", [stop] if isinstance(stop, str) else stop)

    processor = body.nested("mm_processor_kwargs")
    processor.move(request, "max_dynamic_patch", int)
    processor.refuse_the_rest()
    stream = bool(body.take("stream", bool))
    include_usage = bool(body.nested("stream_options").take("include_usage", bool))
    body.refuse_the_rest()
    return ChatRequest(request, stream, include_usage)


def _read_message(fields: _Object, message: api.Message) -> None:
    role = fields.take("role", str, required=True)
    if role not in _ROLES:
        raise _invalid(f"{fields.path}role is {quoted(role)}; use system, user or assistant")
    message.role = _ROLES[role]
    content = fields.take("content", (str, list), required=True)
    fields.refuse_the_rest()
    if isinstance(content, str):
        content = [{"type": "text", "text": content}]
    for index, part in enumerate(content):
        _read_part(_Object(part, f"{fields.path}content[{index}]"), message.parts.add())


def _read_part(fields: _Object, part: api.Part) -> None:
    kind = fields.take("type", str, required=True)
    if kind == "text":
        fields.move(part, "text", str, required=True)
    elif kind == "image_url":
        source = fields.take("image_url", (str, dict), required=True)
        image = _Object({"url": source} if isinstance(source, str) else source, fields.path + kind)
        part.image.data = _read_data_url(image.take("url", str, required=True), f"{image.path}url")
        image.refuse_the_rest()
    else:
        raise RequestError(
            Reason.UNSUPPORTED, f"{fields.path}type is {quoted(kind)}; use text or image_url"
        )
    fields.refuse_the_rest()


def _read_data_url(url: str, path: str) -> bytes:
    header, _, payload = url.partition(",")
    if not (header.lower().startswith("data:") and header.lower().endswith(";base64")):
        raise RequestError(
            Reason.UNSUPPORTED,
            f"{path} is {quoted(url)}; send the file itself, as data:image/jpeg;base64,...",
        )
    try:
        return binascii.a2b_base64(payload + "==")  # skips line breaks and surplus padding
    except ValueError as error:
        raise RequestError(Reason.INVALID_IMAGE, f"{path} is not valid base64 ({error})") from None
