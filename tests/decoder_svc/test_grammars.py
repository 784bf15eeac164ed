"""Random walks through each form's allowed tokens, judged by jsonschema and re."""

import asyncio
import json
import random
import re
import threading
from contextlib import suppress
from datetime import date, datetime, time

import jsonschema
import numpy as np
import pytest

from tilewire.errors import Reason, RequestError
from tilewire.sampling import Sampling
from tilewire.v1.inference_pb2 import StructuredOutputs
from tilewire_decoder.grammars import trial
from tilewire_decoder.grammars.compiler import Compiler
from tilewire_decoder.grammars.grammar import grammar_text

pytestmark = pytest.mark.anyio

SPELLINGS = [*(bytes([byte]) for byte in range(256)), b"", b"", b'{"', b'"}', b'", "', b"total"]
STOP, ROLE = 256, 257
INVOICE = {
    "type": "object",
    "properties": {
        "total": {"type": "integer", "minimum": 0, "maximum": 99},
        "lines": {"type": "array", "items": {"$ref": "#/$defs/line"}, "maxItems": 3},
    },
    "required": ["total", "lines"],
    "additionalProperties": False,
    "$defs": {"line": {"anyOf": [{"type": "string", "maxLength": 4}, {"enum": ["猫", None]}]}},
}
OPTIONS = ["yes", 'say "no"\n', "yes, 猫 😀", "a|b", "/\\", "\x00\t\x7f"]
DAYS = [f"{year:04}-02-29" for year in range(2401)] + [
    f"{year}-{month:02}-{day:02}"
    for year in ("0000", "0001", "0010", "0100", "2023", "2024")
    for month in range(14)
    for day in range(33)
]
TIMES = ["00:00:00Z", "23:59:59.5+01:00", "23:59:60Z"]
CHAIN = {str(i): {"$ref": f"#/$defs/{i + 1}"} for i in range(20_000)} | {"20000": {"type": "null"}}


async def compiled(stop_ids=(STOP,), compiler=None, **form):
    async def spellings():
        return SPELLINGS

    form = StructuredOutputs(**form)
    sampling = Sampling(99, structured_outputs=form, stop_token_ids=frozenset(stop_ids))
    return await (compiler or Compiler()).grammar(sampling, b"salt", b"key", spellings)


def allowed(grammar, answer):
    return np.flatnonzero(np.unpackbits(grammar.allowed_after(answer), bitorder="little")).tolist()


async def walks(**form):
    compiler, texts = Compiler(), []
    for seed in range(40):
        grammar, rng, answer = await compiled(compiler=compiler, **form), random.Random(seed), []
        while (token := rng.choice(allowed(grammar, answer))) != STOP:
            assert token != ROLE
            answer.append(token)
        texts.append(b"".join(SPELLINGS[token] for token in answer).decode())
    return texts


async def test_every_walk_through_a_schema_fits_it():
    texts = await walks(json_schema=json.dumps(INVOICE))
    for text in texts:
        jsonschema.validate(json.loads(text), INVOICE)
        assert text.startswith('{"total": ')
    assert len(set(texts)) > 30


@pytest.mark.parametrize(
    "pattern",
    [
        r"[0-9]{2}/(ab|é)+\n?",
        "(?x)\r\n\t[0-9]{3}  # area/zone\r\n\t- [0-9]{4}  # number\r\n",
        "(?x)# first\nabc # last",
        "(?x: a\n b )\n\tc",
        r"\\/\/[/]\\",
        re.escape("".join(map(chr, range(128)))),
    ],
    ids=range(6),
)
async def test_every_walk_through_a_regex_matches_it(pattern):
    assert all(re.fullmatch(pattern, text) for text in await walks(regex=pattern))


async def test_a_verbose_pattern_on_one_line_holds_in_a_schema():
    schema = {"properties": {"pattern": {"type": "string", "pattern": "(?x)^ a b $"}}}
    schema |= {"type": "object", "required": ["pattern"], "additionalProperties": False}
    assert set(await walks(json_schema=json.dumps(schema))) == {'{"pattern": "ab"}'}


@pytest.mark.parametrize(
    ("bounds", "inside", "outside"),
    [
        ({"exclusiveMinimum": 0, "maximum": 0.5}, "0.000001", "0"),
        ({"exclusiveMinimum": 1.0, "exclusiveMaximum": 1.5}, "1.25", "1"),
        ({"minimum": -0.1, "exclusiveMaximum": 0}, "-0.05", "-0"),
        ({"minimum": 2, "exclusiveMinimum": True, "maximum": 2.5}, "2.5", "2"),
        ({"allOf": [{"exclusiveMaximum": -1}, {"minimum": -1.5}]}, "-1.5", "-1"),
        ({"type": "integer", "exclusiveMinimum": 0, "maximum": 2**63 - 1}, "1", "0"),
        ({"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}, "-5", str(2**63)),
        ({"type": "integer", "minimum": 10**18 + 1, "maximum": 2**61}, str(2**60), str(10**18)),
        ({"type": "integer", "maximum": 10**18 + 1000}, str(10**18), str(10**18 + 1001)),
        ({"maximum": 0.5, "example": {"enum": [2**60]}}, "0.5", "0.6"),
        ({"type": "integer", "exclusiveMaximum": 8}, "7", "8"),
    ],
    ids=str,
)
async def test_a_bound_holds_at_its_edge(bounds, inside, outside):
    number = {"type": "number"} | bounds
    schema = json.dumps({"$ref": "#/$defs/enum", "$defs": {"enum": number}})
    assert STOP in allowed(await compiled(json_schema=schema), list(inside.encode()))
    grammar, answer = await compiled(json_schema=schema), []
    for token in *outside.encode(), STOP:
        if token not in allowed(grammar, answer):
            break
        answer.append(token)
    assert STOP not in answer


@pytest.mark.parametrize("extra", [{}, {"pattern": "^[0-9]"}, {"allOf": [{"minLength": 2}]}])
@pytest.mark.parametrize(
    ("name", "parse", "moments"),
    [
        ("date", date.fromisoformat, DAYS),
        ("time", time.fromisoformat, TIMES),
        ("date-time", datetime.fromisoformat, [f"{d}T{t}" for d in DAYS for t in TIMES]),
    ],
    ids=["date", "time", "date-time"],
)
async def test_a_date_or_time_is_allowed_only_if_python_reads_it(name, parse, moments, extra):
    def is_read(text):
        with suppress(ValueError):
            return bool(parse(text))
        return False

    schema = json.dumps({"type": "string", "format": name} | extra)
    grammar = grammar_text(StructuredOutputs(json_schema=schema))
    matcher = trial.started_matcher(trial.tokenizer_of(SPELLINGS), grammar)
    for moment in moments:
        tokens = list(json.dumps(moment).encode())
        assert (matcher.validate_tokens(tokens) == len(tokens)) == is_read(moment), moment
    assert all(is_read(json.loads(text).upper()) for text in await walks(json_schema=schema))


async def test_a_value_that_looks_like_a_schema_stays_as_it_is():
    value = {"exclusiveMinimum": 0, "pattern": "(?x)\n", "id": 2**53}
    texts = await walks(json_schema=json.dumps({"const": value}))
    assert all(json.loads(text) == value for text in texts)


async def test_walks_reach_every_choice_and_nothing_else():
    assert set(await walks(choice={"options": OPTIONS})) == set(OPTIONS)


async def test_a_long_compile_holds_up_no_other(monkeypatch):
    compiler, began, may_end = Compiler(), threading.Event(), threading.Event()

    def slow_for_one(tokenizer, grammar, real=trial.started_matcher):
        if "large" in grammar:
            began.set()
            may_end.wait(30)
        return real(tokenizer, grammar)

    monkeypatch.setattr(trial, "started_matcher", slow_for_one)
    large = asyncio.create_task(compiled(compiler=compiler, regex="large"))
    assert await asyncio.to_thread(began.wait, 30)
    small = await compiled(compiler=compiler, regex="small")
    assert (allowed(small, []), large.done()) == ([ord("s")], False)
    may_end.set()
    assert allowed(await large, []) == [ord("l")]


async def test_a_resumed_answer_goes_on_where_it_was():
    assert allowed(await compiled(regex="abc"), list(b"ab")) == [ord("c")]


async def test_a_stop_token_cannot_end_an_answer_that_does_not_fit_yet():
    grammar = await compiled(stop_ids=[STOP, ord("a")], regex="[ab]c")
    assert (allowed(grammar, []), allowed(grammar, list(b"bc"))) == ([ord("b")], [ord("a"), STOP])


@pytest.mark.parametrize(
    ("form", "message"),
    [
        ({"regex": "(a"}, "unclosed group"),
        ({"regex": "猫" * 400 + "(a"}, r"used: unclosed group, at '\(a' in a regex; correct"),
        ({"regex": "a" * 400 + r"\b"}, r"has \\b, .* another look-around"),
        ({"regex": "(?i"}, "at the end of a regex"),
        ({"regex": "abc\\"}, "ends in a lone backslash"),
        ({"regex": "(?x)a # b\\\nc"}, "ends in a lone backslash"),
        ({"regex": "(?x)a # b\n[z-a]"}, "used: invalid character class range, .* several lines"),
        ({"json_schema": json.dumps({"items": {"pattern": "(?x)a # b\nc"}})}, "must be one line"),
        ({"json_schema": json.dumps({"patternProperties": {"(?ix)a\tb": {}}})}, "must be one line"),
        ({"json_schema": json.dumps({"enum": [1, 2**53 + 1]})}, "9007199254740993 is beyond"),
        ({"json_schema": json.dumps({"items": {"const": {"id": -(2**60) - 1}}})}, "be a string"),
        ({"regex": "a$b"}, r"an inner \^ or \$"),
        ({"json_schema": '{"oneOf": [{"minimum": 1}, {"maximum": 3}]}'}, "needs anyOf instead"),
        ({"json_schema": json.dumps({"pattern": "a" * 400 + "(?=b)"})}, r"look-ahead.* at '\(\?=b"),
        ({"json_schema": json.dumps({"$ref": "#/" + "a" * 400})}, "does not exist"),
        ({"json_schema": json.dumps({"type": "\n    a\n    ^\nerror: b" + "\r" * 999})}, "used"),
        ({"json_schema": "{"}, "EOF"),
        ({"json_schema": json.dumps({"name": "a", "schema": INVOICE})}, "OpenAI's wrapper"),
        ({"json_schema": '{"type": "text"}'}, "Invalid type: text"),
        ({"json_schema": '{"type": "array", "uniqueItems": true}'}, "uniqueItems"),
        ({"json_schema": '{"$ref": "#"}'}, "no text fits"),
        ({"json_schema": json.dumps({"$ref": "#/$defs/0", "$defs": CHAIN})}, "too deeply nested"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_a_bad_form_is_refused_with_its_cause(form, message):
    with pytest.raises(RequestError, match=message) as caught:
        await compiled(**form)
    assert (str(caught.value).isprintable(), len(str(caught.value)) < 400) == (True, True)
    assert caught.value.reason is Reason.INVALID_REQUEST
