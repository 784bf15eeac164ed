"""Reads an OpenAI chat completion request into the public proto."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from tilewire.errors import Reason, RequestError, quoted
from tilewire.v1 import inference_pb2 as api
from tilewire_gateway.fields import NUMBER, Fields
from tilewire_gateway.media import is_data_url, read_data_url
from tilewire_gateway.openai_forms import read_form

_ROLES = {
    "system": api.ROLE_SYSTEM,
    "developer": api.ROLE_SYSTEM,
    "user": api.ROLE_USER,
    "assistant": api.ROLE_ASSISTANT,
}
_MAX_TOP_LOGPROBS = 20
_SAMPLING_FIELDS: dict[str, Any] = {
    **dict.fromkeys(
        ("temperature", "top_p", "repetition_penalty", "presence_penalty", "frequency_penalty"),
        NUMBER,
    ),
    **dict.fromkeys(("top_k", "min_tokens", "max_tokens", "seed", "n"), int),
    "ignore_eos": bool,
    "stop_token_ids": list,
}
_ALIASES = {"max_completion_tokens": "max_tokens", "min_new_tokens": "min_tokens"}
# The fields whose refusals quote none of a user's text, so that each such word in them is a name.
_COUNTS = ("max_tokens", "min_tokens", "max_dynamic_patch")
_TILE_BUDGET = "mm_processor_kwargs.max_dynamic_patch"
_MISTAKEN_NAMES = {"max_new_tokens": "max_tokens", "max_dynamic_patch": _TILE_BUDGET}
# Fields that change no answer, and unsupported ones at the value that turns them off.
_IGNORED = {
    "user",
    "metadata",
    "store",
    "service_tier",
    "parallel_tool_calls",
    "request_id",
    "safety_identifier",
    "prompt_cache_key",
    "prompt_cache_retention",
}
_IGNORED_IN_MESSAGES = {"name", "refusal", "parsed", "annotations"}
_NEUTRAL: dict[str, list[Any]] = {
    "modalities": [["text"]],
    "tool_choice": ["none", "auto"],
    "function_call": ["none", "auto"],
    "session_id": [-1],
    **{name: [0] for name in ("min_p", "priority")},
    **{name: [1] for name in ("best_of", "length_penalty")},
    **{name: [True] for name in ("skip_special_tokens", "add_generation_prompt", "do_preprocess")},
    **{
        name: [False]
        for name in (
            "echo",
            "use_beam_search",
            "include_stop_str_in_output",
            "continue_final_message",
            "add_special_tokens",
        )
    },
}


@dataclass(frozen=True)
class ChatRequest:
    request: api.GenerateRequest
    stream: bool
    include_usage: bool
    sent_as: Mapping[str, str] = field(default_factory=dict)  # by the proto's name for the field

    @contextmanager
    def naming_fields_as_sent(self) -> Iterator[None]:
        try:
            yield
        except RequestError as error:
            if error.param in _COUNTS:
                error.args = (re.sub("|".join(_COUNTS), lambda m: self._name(m[0]), str(error)),)
            error.param = error.param and self._name(error.param)
            raise

    def _name(self, in_proto: str) -> str:
        return self.sent_as.get(in_proto, in_proto)


def read_chat_request(content: bytes) -> ChatRequest:
    try:
        body = Fields(json.loads(content), "")
    except (ValueError, RecursionError) as error:
        message = f"the body is not valid JSON ({error})"
        raise RequestError(Reason.INVALID_REQUEST, message) from None

    request = api.GenerateRequest()
    for index, turn in enumerate(body.take("messages", list, required=True)):
        _read_message(Fields(turn, f"messages[{index}]"), request.messages.add())
    body.move(request, "model", str)
    body.move(request, "cache_salt", str)
    body.move(request, "return_token_ids", bool)
    sent_as = _read_sampling(body, request.sampling) | {"max_dynamic_patch": _TILE_BUDGET}

    processor = body.nested("mm_processor_kwargs")
    processor.move(request, "max_dynamic_patch", int)
    processor.refuse_the_rest()
    stream = bool(body.take("stream", bool))
    include_usage = bool(body.nested("stream_options").take("include_usage", bool))
    body.refuse_the_rest(_IGNORED, _NEUTRAL, _MISTAKEN_NAMES)
    return ChatRequest(request, stream, include_usage, sent_as)


def _read_sampling(body: Fields, sampling: api.SamplingParams) -> dict[str, str]:
    """Returns the JSON fields that were sent, where the proto's have other names."""
    sent_as = {}
    for name, kind in _SAMPLING_FIELDS.items():
        body.move(sampling, name, kind)
    for alias, name in _ALIASES.items():
        if (count := body.take(alias, int)) is not None:
            body.store(sampling, name, count, alias)
            sent_as[name] = alias
    stop = body.take("stop", (str, list)) or []
    body.store(sampling, "stop", [stop] if isinstance(stop, str) else stop)

    top = body.take("top_logprobs", int) or 0
    if not 0 <= top <= _MAX_TOP_LOGPROBS:
        raise body.invalid(
            "top_logprobs", f"is {quoted(top)}; it must be from 0 to {_MAX_TOP_LOGPROBS}"
        )
    if body.take("logprobs", bool):
        sampling.logprobs = top
    elif top:
        raise body.invalid("top_logprobs", "needs logprobs; set that to true")

    biases = body.take("logit_bias", dict) or {}
    try:
        by_id = {int(token): bias for token, bias in biases.items()}
    except ValueError:
        raise body.invalid(
            "logit_bias", f"is {quoted(biases)}; its keys must be token ids"
        ) from None
    body.store(sampling, "logit_bias", by_id)
    if named_form := read_form(body):
        sent_as["structured_outputs"], form = named_form
        sampling.structured_outputs.CopyFrom(form)
    return sent_as


def _read_message(fields: Fields, message: api.Message) -> None:
    role = fields.take("role", str, required=True)
    if role not in _ROLES:
        raise fields.invalid("role", f"is {quoted(role)}; use system, user or assistant")
    message.role = _ROLES[role]
    content = fields.take("content", (str, list), required=role != "assistant")
    fields.refuse_the_rest(_IGNORED_IN_MESSAGES)
    if not isinstance(content, list):
        fields.store(message.parts.add(), "text", content or "", "content")
        return
    for index, part in enumerate(content):
        _read_part(Fields(part, f"{fields.path}content[{index}]"), message.parts.add())


def _read_part(fields: Fields, part: api.Part) -> None:
    kind = fields.take("type", str, required=True)
    if kind == "text":
        fields.move(part, "text", str, required=True)
    elif kind == "image_url":
        source = fields.take("image_url", (str, dict), required=True)
        source = {"url": source} if isinstance(source, str) else source
        _read_image(Fields(source, fields.path + kind), part.image)
    else:
        name = f"{fields.path}type"
        raise RequestError(
            Reason.UNSUPPORTED, f"{name} is {quoted(kind)}; use text or image_url", name
        )
    fields.refuse_the_rest()


def _read_image(fields: Fields, image: api.Image) -> None:
    url, name = fields.take("url", str, required=True), f"{fields.path}url"
    try:
        if is_data_url(url):  # at once, so that the proto never holds the longer form
            image.data = read_data_url(url)
        else:
            image.url = url
    except RequestError as error:
        raise RequestError(error.reason, f"{name}: {error}", name) from None
    except UnicodeError:  # not quoted, as it may hold a password
        raise fields.invalid("url", "is not valid Unicode") from None

    detail = fields.take("detail", str)
    if detail not in (None, "auto", "high", "low"):
        raise fields.invalid("detail", f"is {quoted(detail)}; use auto, high or low")
    if detail == "low":
        image.max_dynamic_patch = 1
    fields.move(image, "max_dynamic_patch", int)
    fields.refuse_the_rest()
