import asyncio
import base64
import io
import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import grpc
import numpy as np
import PIL.Image
import PIL.ImageSequence
import pytest

import tilewire
from tests.support.chats import CAT, CHATS, PHOTOS, QUESTION, ROCKET, SHARED_DATA, opened, saved
from tests.support.processes import assert_all_end, started, wait_until
from tilewire.client.images import image_message
from tilewire.v1 import inference_pb2 as api
from tilewire_encoder.pixels import decode

CHECKOUT = Path(__file__).parents[2]
GREEDY = {"temperature": 0, "max_tokens": 8, "ignore_eos": True, "return_token_ids": True}


def test_both_clients_keep_the_order_and_fail_a_prompt_alone(service, reference):
    images = [PHOTOS / "rocket.jpg", b"no image", opened(ROCKET), "absent.jpg"]
    prompts = [tilewire.Request(QUESTION, [image]) for image in images]

    async def ask():
        async with tilewire.AsyncClient(service.address) as client:
            return await client.generate_all(prompts, concurrency=2, **GREEDY)

    expected = reference.answer(CHATS["one image"]).tokens[:8]
    with tilewire.Client(service.address) as client:
        for results in client.generate_all(prompts, concurrency=2, **GREEDY), asyncio.run(ask()):
            assert [answer.choices[0].token_ids for answer in results[::2]] == [expected] * 2
            assert [error.reason for error in results[1::2]] == ["INVALID_IMAGE", "UNREADABLE_FILE"]
            assert results[1].code == grpc.StatusCode.INVALID_ARGUMENT
        with client.stream(QUESTION, [ROCKET], **GREEDY) as pieces:
            assert [token for piece in pieces for token in piece.choice.token_ids] == expected


def test_answers_logprobs_and_urls_arrive_as_the_stub_gives_them(service):
    options = {"temperature": 1, "seed": 3, "n": 2, "logprobs": 2, "max_tokens": 4}
    expected = service.generate(CHATS["one image"], max_dynamic_patch=1, **options)
    url = f"data:image/jpeg;base64,{base64.b64encode(ROCKET).decode()}"
    with tilewire.Client(service.address) as client:
        image = tilewire.Image(url, max_dynamic_patch=1)
        answer = client.generate(QUESTION, image, **GREEDY | options)
        fingerprint = client.model_info().fingerprint
    assert fingerprint == service.stub.GetModelInfo(api.GetModelInfoRequest()).fingerprint
    assert answer.prompt_token_ids == expected.prompt_token_ids

    def table(choices, read):
        rows = (one for choice in choices for one in choice.logprobs)
        return [read(entry) for row in rows for entry in (row.chosen, *row.top)]

    tokens, values = (lambda e: (e.token_id, e.token)), (lambda e: e.logprob)
    assert len(table(answer.choices, tokens)) == 2 * 4 * 3
    assert table(answer.choices, tokens) == table(expected.choices, tokens)
    assert table(answer.choices, values) == pytest.approx(table(expected.choices, values), abs=1e-4)


def test_both_clients_copy_a_page_before_the_generator_turns_it(service):
    pages = [opened(ROCKET).rotate(60 * page).resize((64, 64)) for page in range(6)]
    scan = saved(pages[0], "TIFF", save_all=True, append_images=pages[1:])
    options = GREEDY | {"max_tokens": 1, "logprobs": 2, "max_dynamic_patch": 1}

    def requests(images=None):
        images = images or PIL.ImageSequence.Iterator(opened(scan))
        return (tilewire.Request(QUESTION, image) for image in images)

    def marks(answers):
        return [sum(top.logprob for top in one.choices[0].logprobs[0].top) for one in answers]

    async def ask():
        async with tilewire.AsyncClient(service.address) as client:
            return await client.generate_all(requests(), **options)

    with tilewire.Client(service.address) as client:
        expected = marks(client.generate_all([*requests(pages)], **options))
        for answers in client.generate_all(requests(), **options), asyncio.run(ask()):
            assert marks(answers) == pytest.approx(expected, abs=1e-4)
    assert np.diff(sorted(expected)).min() > 1e-3


@pytest.mark.anyio
async def test_an_async_stream_goes_on_after_reads_that_time_out(service):
    found = []
    async with tilewire.AsyncClient(service.address) as client:
        whole = await client.generate("Hi", **GREEDY)
        async with client.stream("Hi", **GREEDY) as pieces:
            with pytest.raises(TimeoutError):
                async with asyncio.timeout(0):
                    await anext(pieces)
            async for piece in pieces:
                found += piece.choice.token_ids
        with pytest.raises(tilewire.Error, match="inside its `with` block"):
            await anext(pieces)
    assert found == whole.choices[0].token_ids


@pytest.mark.anyio
async def test_closing_an_async_client_is_an_error_to_its_readers(service):
    client = tilewire.AsyncClient(service.address)
    async with client.stream("Hi", **GREEDY) as pieces:
        await client.close()
        with pytest.raises(tilewire.Error) as caught:
            await anext(pieces)
    assert caught.value.reason == "CANCELLED"


@pytest.mark.anyio
async def test_closing_an_async_client_ends_its_list_of_prompts(service):
    def prompts():
        for number in range(40):
            taken.append(number)
            yield "Hi"

    client, taken = tilewire.AsyncClient(service.address), []
    work = asyncio.create_task(client.generate_all(prompts(), concurrency=2, **GREEDY))
    while not work.done():
        await client.close()
        await asyncio.sleep(0)
    assert (work.exception().reason, len(taken) < 40) == ("CANCELLED", True)


@pytest.mark.anyio
async def test_two_readers_of_an_async_stream_get_each_piece_once(service):
    async def read(pieces):
        return [token async for piece in pieces for token in piece.choice.token_ids]

    client = tilewire.AsyncClient(service.address)
    async with client, client.stream("Hi", **GREEDY) as pieces:
        assert sum(map(len, await asyncio.gather(read(pieces), read(pieces)))) == 8


def test_a_fork_may_use_a_client_only_if_its_parent_has_not(service):
    code = """
import os, sys, tilewire
client = tilewire.Client(sys.argv[1])
for _ in range(2):
    if not os.fork():
        try:
            print(client.model_info(timeout=30).model, flush=True)
        except tilewire.Error as error:
            print(error, flush=True)
        os._exit(0)
    os.wait()
    client.model_info()
"""
    said = subprocess.check_output([sys.executable, "-c", code, service.address], timeout=90)
    assert said.startswith(b"tiny\nthis client was used before a fork")


@pytest.mark.parametrize(
    ("prompts", "arguments", "message"),
    [
        (tilewire.Request("Hi"), {}, "for one, call generate"),
        ([{"role": "system", "content": "a"}, {"role": "user", "content": "b"}], {}, "for one"),
        ({"first": "Hi"}, {}, "dict's keys"),
        (["Hi"], {"concurrency": None}, "concurrency is None"),
    ],
)
def test_what_is_no_list_of_prompts_is_named(service, prompts, arguments, message):
    with tilewire.Client(service.address) as client, pytest.raises(tilewire.Error, match=message):
        client.generate_all(prompts, **arguments)


def test_numpys_numbers_serve_as_numbers(service):
    with tilewire.Client(service.address, timeout=np.int64(60)) as client:
        (answer,) = client.generate_all(["Hi"], concurrency=np.int64(2), **GREEDY)
        assert client.model_info(timeout=10**400).model == "tiny"
    assert answer.usage.completion_tokens == 8


def test_an_async_client_serves_one_event_loop_after_another(service):
    client = tilewire.AsyncClient(service.address)
    assert [asyncio.run(client.model_info()).model for _ in range(2)] == ["tiny"] * 2


@pytest.mark.parametrize(
    ("prompt", "arguments", "message"),
    [
        ("Hi", {"images": io.BytesIO(ROCKET)}, "image 1: a BytesIO is no image"),
        ([{"role": "user", "content": [{"type": "text"}]}], {}, "not OpenAI's dict"),
        ("Hi", {"json_schema": Path}, "model_json_schema"),
    ],
)
def test_a_habit_from_another_client_is_named(service, prompt, arguments, message):
    with tilewire.Client(service.address) as client, pytest.raises(tilewire.Error, match=message):
        client.generate(prompt, **arguments)


def test_local_tiers_start_in_a_running_loop_and_keep_to_a_schema_at_two_ranks(tiny, service):
    schema = {"type": "array", "items": {"enum": [1, "猫", None]}, "minItems": 3, "maxItems": 3}
    options = {"json_schema": schema, "temperature": 0, "max_dynamic_patch": 1}

    async def ask():
        flags = {"limit_mm_per_prompt": {"image": np.int64(1)}, "enforce_eager": np.True_}
        with tilewire.local(tiny, tp=2, dtype="float32", **flags) as own:
            return own.generate_all(
                [tilewire.Request(QUESTION, [ROCKET] * count, **options) for count in (1, 2)]
            )

    answer, refusal = asyncio.run(ask())
    assert [item in (1, "猫", None) for item in json.loads(answer.text)] == [True] * 3
    assert "over the limit of 1" in refusal.message
    with tilewire.Client(service.address) as client:
        assert answer.text == client.generate(QUESTION, [ROCKET], **options).text


def test_a_pil_image_gives_the_pixels_of_its_file():
    exif = PIL.Image.Exif()
    exif[274] = 6
    kinds = [("RGB", "JPEG"), ("CMYK", "JPEG"), ("RGB", "TIFF"), ("RGBA", "WEBP"), ("P", "PNG")]
    files = [saved(opened(CAT).convert(mode), kind, exif=exif) for mode, kind in kinds]
    for data in files + [path.read_bytes() for path in SHARED_DATA.glob("pngsuite/*.png")]:
        sent, original = decode(image_message(opened(data)).data), decode(data)
        assert (sent.size, sent.tobytes() == original.tobytes()) == (original.size, True)


def test_every_field_of_the_api_is_an_option():
    messages = api.GenerateRequest, api.SamplingParams, api.StructuredOutputs
    fields = {name for message in messages for name in message.DESCRIPTOR.fields_by_name}
    assert fields - {*tilewire.Options.__annotations__} == {
        "messages",
        "sampling",
        "structured_outputs",
    }


def test_imports_stay_light_and_need_none_of_grpcs_extras():
    code = (
        "import sys, tilewire; assert 'grpc' not in sys.modules;"
        "sys.modules.update({'grpc_status': None, 'google.rpc': None}); from tilewire import *;"
        "assert not {'torch', 'transformers'} & {*sys.modules}"
    )
    subprocess.run([sys.executable, "-c", code], check=True, timeout=60)


def test_a_failed_start_names_its_cause(tiny):
    with (
        pytest.raises(tilewire.Error, match="--no-such-flag"),
        tilewire.local(tiny, no_such_flag=1),
    ):
        pass


def test_local_tiers_end_when_python_is_killed(tiny):
    code = "import sys, tilewire\nwith tilewire.local(sys.argv[1]): input()"
    with started(tiny, program=[sys.executable, "-c", code], stdin=subprocess.PIPE) as process:
        wait_until(lambda: len(process.descendants()) >= 4, "the tiers to start")
        tiers = process.descendants()
        process.popen.kill()
        assert_all_end(tiers)


def test_a_forked_worker_does_not_keep_the_local_tiers_of_a_killed_python(tiny):
    code = """
import os, signal, sys, tilewire
with tilewire.local(sys.argv[1]):
    if worker := os.fork():
        print(f"worker {worker}.", file=sys.stderr)
    signal.pause()
"""
    with started(tiny, program=[sys.executable, "-c", code]) as process:
        worker = int(process.logged(r"worker (\d+)\.")[1])
        try:
            tiers = [each for each in process.descendants() if each.pid != worker]
            process.popen.kill()
            assert_all_end(tiers)
        finally:
            os.kill(worker, signal.SIGKILL)


@pytest.mark.parametrize("page", ["README.md", "docs/python.md"])
def test_the_examples_run(page, service, tiny, capsys):
    examples = re.findall(r"```python\n(.*?)```", (CHECKOUT / page).read_text(), re.DOTALL)
    assert examples
    for example in examples:
        for old, new in {
            "HuggingFaceTB/SmolVLM-256M-Instruct": tiny if ".local(" in example else "tiny",
            "127.0.0.1:50051": service.address,
            "http://127.0.0.1:8000": service.url,
            "photo.jpg": PHOTOS / "rocket.jpg",
        }.items():
            example = example.replace(old, str(new))
        assert not re.search(r"Client\(\)", example), "an example must name its address"
        exec(example, {})
        assert capsys.readouterr().out
