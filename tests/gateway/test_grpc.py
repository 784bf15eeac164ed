import json
import re
import subprocess
from pathlib import Path
from shutil import which

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from tests.support.chats import CHATS, ROCKET, ask
from tests.support.processes import DEADLINE, request, text_and_tokens, tokens
from tilewire.errors import Reason, RequestError
from tilewire.v1 import inference_pb2 as api


def test_every_tier_has_health_and_reflection(service):
    offered = set()
    for address in [service.address, *service.workers]:
        with grpc.insecure_channel(address) as channel:
            health = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
            assert health.status == health.SERVING
            offered |= set(ProtoReflectionDescriptorDatabase(channel).get_services())
    assert offered >= {
        "tilewire.v1.InferenceService",
        "tilewire.internal.v1.EncoderService",
        "tilewire.internal.v1.DecoderService",
    }


@pytest.mark.skipif(not which("grpcurl"), reason="grpcurl is not installed")
def test_the_grpcurl_example_in_the_docs_runs(service):
    page = (Path(__file__).parents[2] / "docs" / "api.md").read_text()
    example = re.search(r"```sh\n(grpcurl .*?)```", page, re.DOTALL)[1]
    command = example.replace("127.0.0.1:50051", service.address)
    assert command != example
    output = subprocess.check_output(["sh", "-c", command], timeout=DEADLINE)
    expected = service.generate(ask("Hello"), max_tokens=16, ignore_eos=False)
    assert json.loads(output)["choices"][0]["text"] == expected.choices[0].text


def test_model_info(service):
    info = service.stub.GetModelInfo(api.GetModelInfoRequest())
    assert re.fullmatch("[0-9a-f]{32}", info.fingerprint)
    info.ClearField("fingerprint")
    assert info == api.GetModelInfoResponse(
        model="tiny", max_model_len=2048, tile_size=64, tokens_per_tile=16, max_dynamic_patch=16
    )


def test_each_of_n_answers_is_that_of_its_own_seed_and_the_image_is_encoded_once(service):
    chat, options = CHATS["one image"], {"temperature": 1, "max_tokens": 8}
    before = service.state("encoder").encoded_tiles
    together = service.generate(chat, n=3, seed=2**63 - 2, **options)
    assert service.state("encoder").encoded_tiles - before == 13
    alone = [service.generate(chat, seed=s, **options) for s in (2**63 - 2, 2**63 - 1, -(2**63))]
    assert [(c.index, c.text, c.token_ids) for c in together.choices] == [
        (index, one.choices[0].text, tokens(one)) for index, one in enumerate(alone)
    ]
    assert len({choice.text for choice in together.choices}) == 3
    assert together.prompt_token_ids == alone[0].prompt_token_ids
    assert together.usage == api.Usage(
        prompt_tokens=alone[0].usage.prompt_tokens, completion_tokens=24
    )


def test_a_batch_keeps_its_order_and_each_request_fails_alone(service):
    chats = [CHATS["one image"], ask(ROCKET[:9000]), ask("Hi")]
    batch = api.GenerateBatchRequest(requests=map(request, chats))
    first, bad, last = service.stub.GenerateBatch(batch, timeout=DEADLINE).results
    assert [tokens(first.response), tokens(last.response)] == [
        tokens(service.generate(chat)) for chat in chats[::2]
    ]
    assert (bad.error.code, bad.error.reason) == (3, "INVALID_IMAGE")
    with pytest.raises(grpc.RpcError, match="1,025 requests; send at most 1,024"):
        service.stub.GenerateBatch(api.GenerateBatchRequest(requests=[{}] * 1025))


def test_streamed_pieces_add_up_to_the_unary_answer(service):
    whole, pieces = service.generate(CHATS["one image"]), list(service.stream(CHATS["one image"]))
    assert text_and_tokens(pieces) == (whole.choices[0].text, tokens(whole))
    assert (pieces[0].prompt_token_ids, pieces[-1].usage) == (whole.prompt_token_ids, whole.usage)


def test_a_stop_id_ends_the_answer_but_not_before_min_tokens(service):
    free = tokens(service.generate(ask("Hi")))
    stopped = service.generate(ask("Hi"), stop_token_ids=[free[3]])
    assert tokens(stopped) == free[: free.index(free[3]) + 1]
    assert stopped.choices[0].finish_reason == api.FINISH_REASON_STOP
    assert stopped.choices[0].stop_token_id == free[3]
    held = tokens(service.generate(ask("Hi"), stop_token_ids=[free[3]], min_tokens=10))
    assert len(held) > 10
    assert free[3] not in held[:10]


def test_the_models_own_stop_token_ends_the_answer(service, reference):
    options = {"temperature": 100, "seed": 1, "max_tokens": None}
    endless = tokens(service.generate(ask("Hi"), **options))
    stopped = tokens(service.generate(ask("Hi"), ignore_eos=False, **options))
    assert stopped == endless[: endless.index(reference.processor.tokenizer.eos_token_id) + 1]


def test_a_seed_gives_the_same_answer_alone_and_in_a_batch(service):
    options = {"temperature": 1, "top_p": 0.9, "top_k": 50, "repetition_penalty": 1.2}
    alone = [tokens(service.generate(chat, seed=-5, **options)) for chat in CHATS.values()]
    together = service.generate_together([*CHATS.values()], seed=-5, **options)
    assert [tokens(response) for response in together] == alone
    unseeded = service.generate_together([ask("Hi")] * 2, **options)
    assert tokens(unseeded[0]) != tokens(unseeded[1])


def test_a_prompt_over_the_limit_is_refused_before_any_encoding(service):
    before = service.state("encoder").encoded_tiles
    with pytest.raises(
        RequestError,
        match=r"\(2,080 for 10 images\).*limit is 2,048; lower max_dynamic_patch to 11$",
    ) as caught:
        service.generate(ask(*[ROCKET] * 10))
    assert caught.value.reason is Reason.CONTEXT_LENGTH_EXCEEDED
    assert service.state("encoder").encoded_tiles == before


@pytest.mark.parametrize(
    ("name", "value"), [("top_p", 2), ("structured_outputs", api.StructuredOutputs(regex="("))]
)
def test_a_trailer_names_the_field_whichever_tier_refuses_it(service, name, value):
    with pytest.raises(grpc.RpcError) as caught:
        service.stub.Generate(request(ask("Hi"), ignore_eos=False, **{name: value}), DEADLINE)
    assert dict(caught.value.trailing_metadata())["tilewire-param"] == name


def test_a_long_bad_value_still_fits_in_the_status(service):
    with pytest.raises(grpc.RpcError) as caught:
        service.stub.Generate(api.GenerateRequest(model="猫\n" * 100_000))
    assert caught.value.code() == grpc.StatusCode.NOT_FOUND
