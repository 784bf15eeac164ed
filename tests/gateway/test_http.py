"""The HTTP door, through the official client."""

import base64
import json
import re
import urllib.error
import urllib.request
from typing import Literal

import jsonschema
import openai
import pydantic
import pytest

from tests.support.chats import CAT, CHATS, QUESTION, ROCKET
from tests.support.tiny import END
from tilewire.v1 import inference_pb2 as api
from tilewire_gateway.openai_request import ChatRequest
from tilewire_gateway.openai_response import Reply, as_json


@pytest.fixture(scope="module")
def client(service):
    with openai.OpenAI(base_url=f"{service.url}/v1", api_key="unused", max_retries=0) as client:
        yield client


def image_part(data, encode=base64.b64encode, **fields):
    url = f"data:image/jpeg;base64,{encode(data).decode()}"
    return {"type": "image_url", "image_url": {"url": url, **fields}}


def user(*content):
    return [{"role": "user", "content": list(content)}]


def chat(client, **options):
    defaults = {
        "model": "tiny",
        "messages": user(image_part(ROCKET), {"type": "text", "text": QUESTION}),
        "temperature": 0,
        "max_tokens": 32,
        "extra_body": {"ignore_eos": True},
    }
    return client.chat.completions.create(**defaults | options)


@pytest.fixture(scope="module")
def expected(reference):
    answer = reference.answer(CHATS["one image"])
    return answer, reference.processor.decode(answer.tokens, skip_special_tokens=True)


def test_a_plain_answer_equals_that_of_transformers(client, expected):
    response = chat(client)
    assert response.choices[0].message.content == expected[1]
    assert (response.choices[0].finish_reason, response.model) == ("length", "tiny")
    assert response.usage.prompt_tokens == len(expected[0].prompt)
    assert response.usage.total_tokens == len(expected[0].prompt) + 32


def test_a_streamed_answer_is_the_same(client, expected):
    *chunks, last = chat(client, stream=True, stream_options={"include_usage": True})
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == expected[1]
    assert [chunk.choices[0].finish_reason for chunk in chunks][-2:] == [None, "length"]
    assert chunks[0].choices[0].delta.role == "assistant"
    assert (last.choices, last.usage.completion_tokens) == ([], 32)


def test_a_stop_string_ends_the_answer_before_it(client, expected):
    stop = expected[1][12:15]
    response = chat(client, stop=stop, logprobs=True)
    choice = response.choices[0]
    assert (choice.message.content, choice.finish_reason) == (expected[1].split(stop)[0], "stop")
    assert choice.stop_reason == stop
    assert len(choice.logprobs.content) == response.usage.completion_tokens < 32


def test_logprobs_equal_those_of_transformers_plain_and_streamed(client, expected, reference):
    options = {"logprobs": True, "top_logprobs": 3}
    plain = chat(client, **options).choices[0].logprobs.content
    chunks = chat(client, stream=True, **options)
    streamed = [one for chunk in chunks for one in chunk.choices[0].logprobs.content]
    best = expected[0].logits.log_softmax(-1).topk(3).values
    for positions in plain, streamed:
        found = [top.logprob for position in positions for top in position.top_logprobs]
        assert found == pytest.approx(best.flatten().tolist(), abs=1e-3)
        assert [position.logprob for position in positions] == found[::3]
        text = bytes(byte for position in positions for byte in position.bytes)
        assert text.decode(errors="replace") == reference.processor.decode(expected[0].tokens)


def test_an_impossible_token_still_gives_valid_json():
    choice = api.Choice(logprobs=[{"chosen": {"token": b"\xe7", "logprob": float("-inf")}}])
    reply = Reply(ChatRequest(api.GenerateRequest(), False, False), "tiny")
    sent = as_json(reply.whole(api.GenerateResponse(choices=[choice])))
    body = json.dumps(json.loads(sent), allow_nan=False)
    assert '"logprob": -9999.0, "bytes": [231]' in body


def test_n_answers_and_their_token_ids_plain_and_streamed(client, expected):
    options = {"n": 3, "temperature": 1, "seed": 7, "max_tokens": 8}
    options["extra_body"] = {"ignore_eos": True, "return_token_ids": True}
    plain = chat(client, **options)
    *chunks, last = chat(client, stream=True, stream_options={"include_usage": True}, **options)
    assert len({choice.message.content for choice in plain.choices}) == 3
    for choice in plain.choices:
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert "".join(piece.delta.content for piece in own) == choice.message.content
        assert [token for piece in own for token in piece.token_ids] == choice.token_ids
        assert (own[0].delta.role, own[-1].finish_reason) == ("assistant", "length")
    assert plain.prompt_token_ids == chunks[0].prompt_token_ids == expected[0].prompt
    assert last.usage.completion_tokens == 24
    assert last.usage.prompt_tokens_details.cached_tokens > 0


@pytest.mark.parametrize(
    ("token", "text", "reason"),
    [("x", "xxx", "length"), (END, "", "stop"), ("<image>", "", "length")],
)
def test_logit_bias_and_the_true_reason_for_an_empty_answer(client, reference, token, text, reason):
    bias = {reference.processor.tokenizer.convert_tokens_to_ids(token): 100}
    choice = chat(client, logit_bias=bias, max_tokens=3, extra_body={}).choices[0]
    assert (choice.message.content, choice.finish_reason) == (text, reason)


SCHEMA = {
    "type": "object",
    "properties": {"sky": {"enum": ["blue", "灰"]}, "launch": {"type": "boolean"}},
    "required": ["sky", "launch"],
    "additionalProperties": False,
}


def formed(client, **fields):
    choice = chat(client, max_tokens=300, extra_body=fields).choices[0]
    assert choice.finish_reason == "stop"
    return choice.message.content


@pytest.mark.parametrize(
    "fields",
    [
        {
            "response_format": {
                "type": "json_schema",
                "json_schema": {"name": "x", "schema": SCHEMA},
            }
        },
        {"structured_outputs": {"json": SCHEMA, "regex": None}},
        {"guided_json": json.dumps(SCHEMA), "response_format": {"type": "text"}},
    ],
)
def test_an_answer_fits_its_schema_and_keeps_its_order(client, fields):
    answer = json.loads(formed(client, **fields))
    jsonschema.validate(answer, SCHEMA)
    assert list(answer) == ["sky", "launch"]


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"structured_outputs": {"regex": " [0-9]{3}猫"}}, " [0-9]{3}猫"),
        ({"guided_regex": "[a-c]{4}"}, "[a-c]{4}"),
        ({"response_format": {"type": "regex_schema", "regex_schema": "[a-c]{4}"}}, "[a-c]{4}"),
        ({"structured_outputs": {"choice": ["a.b", "no"]}}, r"a\.b|no"),
        ({"guided_choice": ["yes", "no"]}, "yes|no"),
    ],
)
def test_an_answer_fits_its_regex_or_choice(client, fields, pattern):
    assert re.fullmatch(pattern, formed(client, **fields))


@pytest.mark.parametrize(
    "fields",
    [{"response_format": {"type": "json_object"}}, {"structured_outputs": {"json_object": True}}],
)
def test_json_object(client, reference, fields):
    ids = reference.processor.tokenizer.convert_tokens_to_ids(["}", "["])
    assert (
        json.loads(formed(client, logit_bias=dict(zip(ids, [50, 100], strict=True)), **fields))
        == {}
    )


def test_the_clients_own_parsing_works_and_its_message_can_be_sent_back(client):
    class Scene(pydantic.BaseModel):
        sky: Literal["blue", "grey"]

    turns = [{"role": "user", "content": "Hi"}]
    response = client.chat.completions.parse(
        model="tiny", messages=turns, response_format=Scene, temperature=0
    )
    message = response.choices[0].message
    assert isinstance(message.parsed, Scene)
    plain = {"role": "assistant", "content": message.content}
    echoed, typed = (
        chat(client, messages=[*turns, turn, *turns]).choices
        for turn in (message.model_dump(warnings=False), plain)
    )
    assert echoed == typed


def test_the_tile_budget_can_be_set_for_each_image(client):
    def prompt_tokens(budget, *fields):
        content = [image_part(ROCKET, **one) for one in fields]
        extra = {"mm_processor_kwargs": {"max_dynamic_patch": budget}}
        return chat(
            client, messages=user(*content), max_tokens=1, extra_body=extra
        ).usage.prompt_tokens

    assert prompt_tokens(None, {"detail": "low"}) == prompt_tokens(1, {"detail": None})
    mixed = prompt_tokens(4, {"detail": "high"}, {"max_dynamic_patch": 1})
    assert mixed == prompt_tokens(1, {"max_dynamic_patch": 4}, {})
    assert prompt_tokens(1, {}, {}) < mixed < prompt_tokens(4, {}, {})


@pytest.mark.parametrize(
    "encode",
    [base64.encodebytes, base64.urlsafe_b64encode, lambda b: base64.b64encode(b).rstrip(b"=")],
)
def test_base64_may_have_line_breaks_or_no_padding(client, expected, encode):
    messages = user(image_part(ROCKET, encode), {"type": "text", "text": QUESTION})
    assert chat(client, messages=messages).choices[0].message.content == expected[1]


def test_string_content_nulls_and_harmless_fields_are_accepted(client):
    as_list = chat(client, messages=user({"type": "text", "text": "Hi"}))
    extras = {"n": 1, "user": "someone", "seed": None, "stop": None, "tools": [], "logprobs": False}
    extras |= {"modalities": ["text"], "safety_identifier": "x", "prompt_cache_key": "y"}
    extras |= {"max_tokens": 32.0}
    as_string = chat(client, messages=[{"role": "user", "content": "Hi"}], **extras)
    assert as_string.choices[0].message == as_list.choices[0].message


def test_models_and_health(client, service):
    assert [model.id for model in client.models.list()] == ["tiny"]
    with urllib.request.urlopen(f"{service.url}/health") as response:
        assert response.status == 200


def _as_repr(data):
    """What an f-string makes of base64 that was not decoded: b'...'."""
    return repr(base64.b64encode(data)).encode()


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("options", "status", "message"),
    [
        ({"model": "other"}, 404, "'other' is not served here; use 'tiny'"),
        ({"messages": []}, 400, "messages is empty"),
        ({"messages": [{"role": "tool", "content": "x"}]}, 400, "role is 'tool'"),
        ({"messages": user()}, 400, r"messages\[0\] is empty"),
        ({"messages": user({"type": "video_url"})}, 400, "'video_url'; use text or image_url"),
        ({"messages": user(image_part(CAT), image_part(b"text"))}, 400, "image 2: these 4 bytes"),
        ({"messages": user(image_part(ROCKET[:9000]))}, 400, "image 1: the file is damaged"),
        ({"messages": user({"type": "image_url", "image_url": "cat.png"})}, 400, "base64"),
        ({"temperature": -1}, 400, "temperature is -1.0; it must be 0 or more"),
        ({"temperature": "hot"}, 400, "it must be a number"),
        ({"top_p": 0}, 400, "top_p is 0"),
        ({"max_tokens": 0}, 400, "max_tokens is 0"),
        ({"max_tokens": 2**40}, 400, "out of range"),
        ({"max_tokens": 2000}, 400, "max_tokens is 2,000, but the limit is 2,048"),
        ({"stop": [""]}, 400, "stop takes"),
        ({"stop": [1]}, 400, "wrong type"),
        ({"extra_body": {"min_tokens": 33}}, 400, "min_tokens is 33"),
        ({"extra_body": {"min_new_tokens": 33, "session_id": -1}}, 400, "min_new_tokens is 33"),
        ({"max_completion_tokens": 0}, 400, "^max_completion_tokens is 0"),
        ({"max_completion_tokens": 2000}, 400, "lower max_completion_tokens to"),
        (
            {"extra_body": {"min_tokens": 5, "max_completion_tokens": 4}},
            400,
            r"^min_tokens is 5; it must be from 0 to max_completion_tokens \(4\)",
        ),
        (
            {"extra_body": {"guided_regex": "(max_tokens", "max_completion_tokens": 4}},
            400,
            r"\(max_tokens",
        ),
        ({"extra_body": {"max_new_tokens": 4}}, 400, "not supported; send it as max_tokens$"),
        ({"extra_body": {"max_dynamic_patch": 4}}, 400, "as mm_processor_kwargs.max_dynamic_patch"),
        ({"extra_body": {"temprature": 1}}, 400, "^'temprature' is not supported; leave it out"),
        ({"extra_body": {"echo": True}}, 400, "^'echo' is not supported with the value True"),
        ({"messages": user(image_part(CAT, _as_repr))}, 400, "url: it is not valid base64"),
        ({"extra_body": {"stop_token_ids": [9999]}}, 400, "stop_token_ids has 9999"),
        (
            {"extra_body": {"mm_processor_kwargs": {"max_dynamic_patch": 0}}},
            400,
            "^mm_processor_kwargs.max_dynamic_patch is 0",
        ),
        ({"tools": [{"type": "function"}]}, 400, "'tools' is not supported"),
        (
            {"messages": user({"type": "image_url", "image_url": "file:///a"})},
            400,
            "no local files",
        ),
        ({"messages": user(image_part(CAT, max_dynamic_patch=0))}, 400, "image 1: max_dynamic"),
        ({"messages": user(*[image_part(b"")] * 65)}, 400, "65 images, over the limit of 64"),
        ({"extra_body": {"guided_json": {"type": "nonsense"}}}, 400, "nonsense"),
        ({"extra_body": {"guided_regex": "("}}, 400, "regex"),
        ({"messages": user({"type": "text", "text": "a b " * 1500})}, 400, "the prompt needs"),
        ({"messages": user({"type": "text", "text": "a b " * 50_000})}, 400, "needs at least"),
    ],
)
def test_bad_input_gets_its_status_its_cause_and_a_field_that_was_sent(
    client, options, status, message, stream
):
    with pytest.raises(openai.APIStatusError) as caught:
        chat(client, stream=stream, **options)
    assert caught.value.status_code == status
    assert pytest.RaisesExc(match=message).matches(Exception(caught.value.body["message"]))
    assert re.match(r"\w+", caught.value.param)[0] in options.get("extra_body", options)


@pytest.mark.parametrize(
    ("fields", "param", "code"),
    [
        ({"n": 0}, "n", "invalid_request"),
        ({"n": 129}, "n", "invalid_request"),
        ({"top_p": 2}, "top_p", "invalid_request"),
        ({"top_logprobs": 2}, "top_logprobs", "invalid_request"),
        ({"logprobs": True, "top_logprobs": 21}, "top_logprobs", "invalid_request"),
        ({"logit_bias": {"cat": 1}}, "logit_bias", "invalid_request"),
        ({"logit_bias": {"1": "x"}}, "logit_bias", "invalid_request"),
        ({"logit_bias": {"9999": 1}}, "logit_bias", "invalid_request"),
        ({"max_completion_tokens": 2**40}, "max_completion_tokens", "invalid_request"),
        ({"max_completion_tokens": 0}, "max_completion_tokens", "invalid_request"),
        ({"max_completion_tokens": 2000}, "max_completion_tokens", "context_length_exceeded"),
        ({"response_format": {"type": "xml"}}, "response_format.type", "invalid_request"),
        ({"guided_choice": []}, "guided_choice", "invalid_request"),
        ({"structured_outputs": {"regex": "("}}, "structured_outputs.regex", "invalid_request"),
        (
            {"response_format": {"type": "regex_schema", "regex_schema": "("}},
            "response_format",
            "invalid_request",
        ),
        (
            {"guided_regex": "a", "stop_token_ids": list(range(300))},
            "guided_regex",
            "invalid_request",
        ),
        ({"guided_regex": "a", "guided_choice": ["a"]}, "guided_choice", "invalid_request"),
        ({"guided_regex": "a", "stop": "a"}, "stop", "invalid_request"),
        ({"guided_regex": "a", "min_tokens": 1}, "min_tokens", "invalid_request"),
        ({"guided_regex": "a", "ignore_eos": True}, "ignore_eos", "invalid_request"),
        ({"structured_outputs": {"grammar": "x"}}, "structured_outputs.grammar", "unsupported"),
        ({"skip_special_tokens": False}, "skip_special_tokens", "unsupported"),
    ],
)
def test_an_error_names_its_field(client, fields, param, code):
    with pytest.raises(openai.BadRequestError) as caught:
        chat(client, extra_body=fields)
    assert (caught.value.param, caught.value.code) == (param, code)


def test_a_fault_in_plain_content_names_no_part(service):
    body = b'{"messages": [{"role": "user", "content": "cut in an emoji \\ud83d"}]}'
    with pytest.raises(urllib.error.HTTPError) as caught:
        urllib.request.urlopen(f"{service.url}/v1/chat/completions", body)
    assert json.load(caught.value)["error"]["param"] == "messages[0].content"


@pytest.mark.parametrize(
    ("body", "status"),
    [
        (b"", 400),
        (b"[]", 400),
        (b"\xff\xfe\xfd", 400),
        (b"[" * 100_000, 400),
        (b'{"messages": [{"role": "user", "content": "\\ud800"}]}', 400),
        (b'{"messages": [{"role": "user", "content": "x"}], "temperature": NaN}', 400),
        (bytes((64 << 20) + 1), 413),
    ],
    ids=lambda value: str(value)[:20] if isinstance(value, int) else repr(value[:20]),
)
def test_a_malformed_body_gets_an_error_in_json(service, body, status):
    with pytest.raises(urllib.error.HTTPError) as caught:
        urllib.request.urlopen(f"{service.url}/v1/chat/completions", body)
    assert caught.value.code == status
    assert json.load(caught.value)["error"]["type"] == "invalid_request_error"
