"""The HTTP door, through the official client."""

import base64
import json
import urllib.error
import urllib.request

import openai
import pytest

from tests.support.chats import CAT, CHATS, QUESTION, ROCKET


@pytest.fixture(scope="module")
def client(service):
    with openai.OpenAI(base_url=f"{service.url}/v1", api_key="unused", max_retries=0) as client:
        yield client


def image_part(data, encode=base64.b64encode):
    url = f"data:image/jpeg;base64,{encode(data).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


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
    choice = chat(client, stop=stop).choices[0]
    assert (choice.message.content, choice.finish_reason) == (expected[1].split(stop)[0], "stop")


@pytest.mark.parametrize("encode", [base64.encodebytes, lambda b: base64.b64encode(b).rstrip(b"=")])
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
        ({"extra_body": {"stop_token_ids": [9999]}}, 400, "stop_token_ids has 9999"),
        ({"extra_body": {"mm_processor_kwargs": {"max_dynamic_patch": 0}}}, 400, "patch is 0"),
        ({"tools": [{"type": "function"}]}, 400, "'tools' is not supported"),
    ],
)
def test_bad_input_gets_its_status_and_its_cause(client, options, status, message, stream):
    with pytest.raises(openai.APIStatusError) as caught:
        chat(client, stream=stream, **options)
    assert caught.value.status_code == status
    assert pytest.RaisesExc(match=message).matches(Exception(caught.value.body["message"]))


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
