import json
import subprocess
from shutil import which

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from tests.support.chats import CHATS, ROCKET, ask
from tests.support.processes import tokens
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
def test_grpcurl_gets_an_answer_through_reflection(service):
    request = {
        "messages": [{"role": "ROLE_USER", "parts": [{"text": "Hi"}]}],
        "sampling": {"temperature": 0, "max_tokens": 32, "ignore_eos": True},
    }
    method = "tilewire.v1.InferenceService/Generate"
    output = subprocess.check_output(
        ["grpcurl", "-plaintext", "-d", json.dumps(request), service.address, method]
    )
    assert json.loads(output)["choices"][0]["text"] == service.generate(ask("Hi")).choices[0].text


def test_model_info(service):
    assert service.stub.GetModelInfo(api.GetModelInfoRequest()) == api.GetModelInfoResponse(
        model="tiny", max_model_len=2048, tile_size=64, tokens_per_tile=16, max_dynamic_patch=16
    )


def test_streamed_pieces_add_up_to_the_unary_answer(service):
    whole, pieces = service.generate(CHATS["one image"]), list(service.stream(CHATS["one image"]))
    assert "".join(piece.choice.text for piece in pieces) == whole.choices[0].text
    assert [token for piece in pieces for token in piece.choice.token_ids] == tokens(whole)
    assert (pieces[0].prompt_token_ids, pieces[-1].usage) == (whole.prompt_token_ids, whole.usage)


def test_a_stop_id_ends_the_answer_but_not_before_min_tokens(service):
    free = tokens(service.generate(ask("Hi")))
    stopped = service.generate(ask("Hi"), stop_token_ids=[free[3]])
    assert tokens(stopped) == free[: free.index(free[3]) + 1]
    assert stopped.choices[0].finish_reason == api.FINISH_REASON_STOP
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


def test_a_long_bad_value_still_fits_in_the_status(service):
    with pytest.raises(grpc.RpcError) as caught:
        service.stub.Generate(api.GenerateRequest(model="猫\n" * 100_000))
    assert caught.value.code() == grpc.StatusCode.NOT_FOUND
