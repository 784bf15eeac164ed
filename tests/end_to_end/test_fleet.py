"""Two of each tier, with keys, TLS, metrics and traces, as an operator would run them."""

import json
import os
import re
import secrets
import shutil
import ssl
import subprocess
import urllib.error
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from types import SimpleNamespace

import grpc
import openai
import pytest
import trustme
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc

from tests.support.chats import CAT, CHATS, COFFEE, QUESTION, ROCKET, ask
from tests.support.fleet import free_port, get, metric, wait_for_replicas
from tests.support.processes import FREE_PORTS, request, started, tilewire, tokens, wait_until
from tests.support.tiny import write_smolvlm
from tilewire import Client, Error
from tilewire.internal.v1.replica_pb2 import DescribeRequest
from tilewire.internal.v1.replica_pb2_grpc import ReplicaServiceStub
from tilewire.v1 import inference_pb2 as api
from tilewire.v1.inference_pb2_grpc import InferenceServiceStub

KEY, OTHER_KEY = "first-s3cret", "second-s3cret"


class Collector(trace_service_pb2_grpc.TraceServiceServicer):
    def __init__(self):
        self.spans = []

    def Export(self, request, _context):
        for each in request.resource_spans:
            tier = next(a for a in each.resource.attributes if a.key == "service.name")
            spans = (span for scope in each.scope_spans for span in scope.spans)
            self.spans += [(tier.value.string_value, span) for span in spans]
        return trace_service_pb2.ExportTraceServiceResponse()


@contextmanager
def collecting():
    collector, server = Collector(), grpc.server(ThreadPoolExecutor(2))
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(collector, server)
    collector.url = f"http://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    yield collector
    server.stop(0)


class Door:
    def __init__(self, process, authority):
        self.url, self.address = process.logged(r'HTTP on (\S+), gRPC on ([^"]+)').groups()
        self.tls = ssl.create_default_context(cadata=authority.cert_pem.bytes().decode())
        credentials = grpc.ssl_channel_credentials(authority.cert_pem.bytes())
        self.stub = InferenceServiceStub(grpc.secure_channel(self.address, credentials))

    def generate(self, chat, key=KEY, headers=(), **options):
        metadata = [("authorization", f"Bearer {key}"), *headers]
        return self.stub.Generate(request(chat, **options), metadata=metadata, timeout=60)

    def openai(self, key=KEY):
        http = openai.DefaultHttpxClient(verify=self.tls)
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=key, http_client=http)


@pytest.fixture(scope="module")
def fleet(tiny, tmp_path_factory):
    folder, authority = tmp_path_factory.mktemp("fleet"), trustme.CA()
    authority.cert_pem.write_to_path(ca := folder / "ca.pem")
    authority.issue_cert("tilewire").private_key_and_cert_chain_pem.write_to_path(folder / "tier")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(folder / "door")
    (folder / "keys").write_bytes(f"\ufeff# ours\r\n{KEY}\r\n\r\n {OTHER_KEY} ".encode())
    ports = {"encoder": [free_port(), free_port()], "decoder": [free_port() for _ in range(3)]}
    peers = {tier: [f"--{tier}=127.0.0.1:{port}" for port in ports[tier]] for tier in ports}
    stranger = write_smolvlm(tmp_path_factory.mktemp("stranger"), seed=1)

    with ExitStack() as stack:
        collector = stack.enter_context(collecting())

        def start(tier, model, *flags, **variables):
            common = [f"--tier-certfile={folder}/tier", f"--tier-ca-certs={ca}", "--metrics-port=0"]
            common += ["--log-format=json", "--log-level=debug"]
            common += [f"--otlp-traces-endpoint={collector.url}"]
            env = os.environ | {"OTEL_BSP_SCHEDULE_DELAY": "100", "TILEWIRE_DTYPE": "float32"}
            return stack.enter_context(started(tier, model, *common, *flags, env=env | variables))

        encoders = [start("encoder", tiny, f"--grpc-port={port}") for port in ports["encoder"]]
        decoders = [
            start("decoder", model, f"--grpc-port={port}", *peers["encoder"])
            for model, port in zip((stranger, tiny, tiny), ports["decoder"], strict=True)
        ]
        flags = [*FREE_PORTS, *peers["encoder"], *peers["decoder"], f"--ssl-certfile={folder}/door"]
        gateways = [
            start("gateway", tiny, *flags, f"--api-key-file={folder}/keys"),
            start("gateway", tiny, *flags, TILEWIRE_API_KEY=f"{KEY} {OTHER_KEY}"),
        ]
        processes = [*encoders, *decoders, *gateways]
        for process in processes:
            process.private = process.logged(r"metrics on (\S+)/metrics")[1]
        doors = [Door(gateway, authority) for gateway in gateways]
        for door in doors:
            wait_for_replicas(door.url, 2, 2, key=KEY, context=door.tls)
        yield SimpleNamespace(**locals())


def tower_passes(fleet):
    texts = (get(f"{encoder.private}/metrics") for encoder in fleet.encoders)
    return [metric(text, "tilewire_encoder_tiles_total", source="tower") for text in texts]


def test_an_image_is_spread_and_costs_no_second_tower_pass_through_another_gateway(
    fleet, reference
):
    before, chat = tower_passes(fleet), CHATS["one image"]
    assert tokens(fleet.doors[0].generate(chat, salt="spread")) == reference.answer(chat).tokens
    after = tower_passes(fleet)
    assert sorted(new - old for new, old in zip(after, before, strict=True)) == [6, 7]
    again = fleet.doors[1].generate(ask("Other words first.", ROCKET), salt="spread")
    assert (again.usage.cached_tokens, tower_passes(fleet)) == (0, after)


@pytest.mark.parametrize(
    "opening", [(CAT, QUESTION), ("A long text. " * 30,)], ids=["image", "text"]
)
def test_a_second_turn_prefills_only_what_is_new_also_through_another_gateway(fleet, opening):
    for salt in "abcdef":
        first = fleet.doors[0].generate(ask(*opening), salt=salt, max_tokens=1)
        chat = [("user", *opening), ("assistant", "Yes."), ("user", COFFEE, "And this?")]
        second = fleet.doors[1].generate(chat, salt=salt, max_tokens=1)
        assert second.usage.cached_tokens == first.usage.prompt_tokens // 32 * 32


def test_one_key_never_hits_anothers_cache_entries(fleet):
    def cost(key):
        before = sum(tower_passes(fleet))
        usage = fleet.doors[0].generate(CHATS["one image"], key, salt="same").usage
        return bool(usage.cached_tokens), sum(tower_passes(fleet)) - before

    assert [*map(cost, [KEY, OTHER_KEY, OTHER_KEY])] == [(False, 13), (False, 13), (True, 0)]


@pytest.mark.parametrize(
    "header", [None, "Bearer wrong", f"Basic {KEY}", f"Bearer {KEY[:-1]}", KEY]
)
def test_no_call_is_answered_without_a_key(fleet, header):
    one, stub = request(ask("Hi")), fleet.doors[0].stub
    calls = {
        "Generate": one,
        "GenerateStream": api.GenerateStreamRequest(request=one),
        "GenerateBatch": api.GenerateBatchRequest(requests=[one]),
        "GetModelInfo": api.GetModelInfoRequest(),
    }
    assert {*calls} == {*api.DESCRIPTOR.services_by_name["InferenceService"].methods_by_name}
    for name, message in calls.items():
        with pytest.raises(grpc.RpcError) as caught:
            next(getattr(stub, name)(message, metadata=[("authorization", header)] * bool(header)))
        assert caught.value.code() is grpc.StatusCode.UNAUTHENTICATED


def test_no_route_but_health_opens_without_a_key(fleet):
    for door in fleet.doors:
        assert get(f"{door.url}/health", context=door.tls)
        for route in "metrics", "status", "v1/models":
            with pytest.raises(urllib.error.HTTPError, match="401"):
                get(f"{door.url}/{route}", context=door.tls)
            assert get(f"{door.url}/{route}", OTHER_KEY, door.tls)
        with pytest.raises(openai.AuthenticationError, match="not valid"):
            door.openai("wrong").chat.completions.create(model="", messages=[])


def test_the_python_client_needs_the_key_and_the_authority(fleet):
    def answer(**access):
        with Client(fleet.doors[0].address, **access) as client:
            return client.generate("Hi", max_tokens=2, ignore_eos=True)

    assert answer(api_key=KEY, tls=fleet.ca).usage.completion_tokens == 2
    with pytest.raises(Error, match="not valid"):
        answer(api_key="wrong", tls=fleet.ca)
    with pytest.raises(Error, match="whether it uses TLS"):
        answer(api_key=KEY)


def test_the_doors_speak_only_tls(fleet):
    door = fleet.doors[0]
    with pytest.raises(OSError, match=r"closed|reset"):
        get(f"{door.url.replace('https', 'http')}/health")
    with grpc.insecure_channel(door.address) as channel, pytest.raises(grpc.RpcError) as caught:
        InferenceServiceStub(channel).GetModelInfo(api.GetModelInfoRequest(), timeout=60)
    assert caught.value.code() is grpc.StatusCode.UNAVAILABLE


@pytest.mark.parametrize("tier", ["encoder", "decoder"])
def test_a_worker_answers_only_a_certificate_from_its_own_authority(fleet, tier):
    address = f"127.0.0.1:{fleet.ports[tier][1]}"

    def answers(channel):
        with channel:
            call = ReplicaServiceStub(channel).Describe.future(DescribeRequest(), timeout=60)
            return call.code() is grpc.StatusCode.OK

    def secure(authority=None):
        own = authority and authority.issue_cert("tilewire").private_key_and_cert_chain_pem.bytes()
        credentials = grpc.ssl_channel_credentials(fleet.ca.read_bytes(), own, own)
        return grpc.secure_channel(address, credentials, [("grpc.default_authority", "tilewire")])

    channels = [grpc.insecure_channel(address), secure(), secure(trustme.CA())]
    assert [*map(answers, [*channels, secure(fleet.authority)])] == [False, False, False, True]


def test_a_gateway_without_a_fit_certificate_is_told_what_to_give(fleet, tiny, tmp_path):
    trustme.CA().cert_pem.write_to_path(other := tmp_path / "other.pem")
    for flags in [], [f"--tier-certfile={fleet.folder}/tier", f"--tier-ca-certs={other}"]:
        with started("gateway", tiny, *FREE_PORTS, *fleet.peers["decoder"], *flags) as gateway:
            assert gateway.logged(r"gateway: the decoder at \S+ does not answer .*--tier-certfile")


def test_status_names_the_flag_that_fits_a_failure(fleet):
    url = fleet.doors[0].url
    for arguments, remedy in [
        ([url], "--tls-ca-file"),
        ([url, f"--tls-ca-file={fleet.folder}/keys"], "--tls-ca-file"),
        ([url.removeprefix("https://")], "https://"),
        ([fleet.gateways[0].private], "--port"),
    ]:
        result = tilewire("status", *arguments)
        assert (result.returncode, remedy in result.stderr.rpartition("; ")[2]) == (1, True)


def test_status_shows_each_replica_and_the_stranger_has_had_no_traffic(fleet):
    arguments = ["status", fleet.doors[0].url, f"--tls-ca-file={fleet.ca}"]
    refused, shown = tilewire(*arguments), tilewire(*arguments, f"--api-key={KEY}")
    assert (refused.returncode, "--api-key" in refused.stderr, shown.returncode) == (1, True, 0)
    rows = re.findall(r"^(\w+) +127\S+ +(\w+) +(.*)", shown.stdout, re.MULTILINE)
    assert [state for _, state, _ in rows] == ["ready", "ready", "mismatched", "ready", "ready"]
    assert re.search("serves another model .*fingerprint", rows[2][2])
    assert "queued tokens 0" in rows[3][2]
    steps = get(f"{fleet.decoders[0].private}/metrics")
    assert metric(steps, "tilewire_stage_seconds_count", stage="step") == 0
    assert "serves another model" in fleet.gateways[0].log.read_text()


def spans_of(fleet, trace):
    return [(tier, span) for tier, span in fleet.collector.spans if span.trace_id.hex() == trace]


def test_one_id_and_one_trace_follow_a_request_and_its_words_are_in_neither(fleet):
    trace, parent = "ab" * 16, "cd" * 8
    headers = [("x-request-id", "order-17"), ("traceparent", f"00-{trace}-{parent}-01")]
    assert fleet.doors[0].generate(ask(CAT, "Zanzibar"), headers=headers).id == "order-17"
    expected = {
        "tilewire-gateway": {"request", "load_images", "prepare", "stage_images"},
        "tilewire-decoder": {"Generate", "queue", "pull_tiles", "prefill", "decode"},
        "tilewire-encoder": {"Stage", "Pull", "decode_image"},
    }

    def spans():
        own = spans_of(fleet, trace)
        names = {tier: {span.name for of, span in own if of == tier} for tier in expected}
        found = [span for _, span in own]
        roots = {s.parent_span_id.hex() for s in found} - {s.span_id.hex() for s in found}
        return names == expected and roots == {parent} and found

    found = wait_until(spans, "all spans, in one tree under the caller's")

    logs = "".join(process.log.read_text() for process in fleet.processes)
    lines = [json.loads(line) for line in logs.splitlines()]
    sources = {line["source"] for line in lines if line.get("request_id") == "order-17"}
    assert sources == {"gateway", "encoder", "decoder"}
    assert not re.search("Zanzibar|s3cret", logs + str(found))


@pytest.mark.parametrize(
    ("options", "stages", "timed", "status"),
    [
        ({}, {"queue", "prefill", "decode"}, [1, 1, 1], ""),
        ({"stop": [*"aeot"], "max_tokens": 900}, {"queue", "prefill", "decode"}, [1, 1, 1], ""),
        (
            {"structured_outputs": {"regex": "("}, "ignore_eos": False},
            {"queue"},
            [0, 0, 0],
            "INVALID_REQUEST",
        ),
    ],
    ids=["at its length", "at a stop string", "refused"],
)
def test_a_decoder_traces_each_stage_begun_and_times_each_completed(
    fleet, options, stages, timed, status
):
    def counts():
        text = "".join(get(f"{decoder.private}/metrics") for decoder in fleet.decoders)
        name = "tilewire_stage_seconds_count"
        return [metric(text, name, stage=stage) for stage in ("queue", "prefill", "decode")]

    def names():
        found = {span.name for tier, span in spans_of(fleet, trace) if tier == "tilewire-decoder"}
        return "Generate" in found and found  # which ends last

    before, trace = counts(), secrets.token_hex(16)
    with suppress(grpc.RpcError):
        headers = [("traceparent", f"00-{trace}-{'cd' * 8}-01")]
        fleet.doors[0].generate(ask("Hi"), headers=headers, **options)
    assert wait_until(names, "the decoder's spans") == {"Generate", *stages}
    assert [new - old for new, old in zip(counts(), before, strict=True)] == timed
    queue = next(span for _, span in spans_of(fleet, trace) if span.name == "queue")
    assert queue.status.message == status


def test_http_replies_and_errors_carry_the_id(fleet, tiny):
    create = fleet.doors[0].openai().chat.completions.create
    chat = {"model": str(tiny), "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
    reply = create(**chat, extra_headers={"X-Request-Id": 'not "fit" for a log'})
    assert re.fullmatch(r"chatcmpl-\w{24}", reply.id)
    assert reply._request_id == reply.id
    with pytest.raises(openai.BadRequestError) as caught:
        create(**chat, top_p=7, extra_headers={"X-Request-Id": "order-18"})
    assert caught.value.request_id == "order-18"


def test_the_gateways_counts_are_those_of_the_answers(fleet):
    names = ["prompt_tokens_total", "completion_tokens_total", "cached_tokens_total"]
    names += ["first_token_seconds_count", "requests_total"]

    def counts():
        text = get(f"{fleet.gateways[1].private}/metrics")
        return [metric(text, f"tilewire_{name}") for name in names]

    before = counts()
    usages = [fleet.doors[1].generate(CHATS["one image"], salt="count").usage for _ in range(2)]
    added = [new - old for new, old in zip(counts(), before, strict=True)]
    assert added == [2 * usages[0].prompt_tokens, 64, usages[1].cached_tokens, 2, 2]


@pytest.mark.skipif(not shutil.which("promtool"), reason="promtool is not installed")
def test_every_tiers_metrics_are_clean_also_when_serve_joins_them(fleet, service):
    service.generate(CHATS["one image"])
    joined = get(f"{service.url}/metrics")
    assert metric(joined, "tilewire_encoder_tiles_total", worker="encoder-0") >= 13
    assert metric(joined, "tilewire_stage_seconds_count", worker="decoder-0", stage="prefill") >= 1
    for text in joined, *(get(f"{process.private}/metrics") for process in fleet.processes):
        command = ["promtool", "check", "metrics"]
        result = subprocess.run(command, input=text, capture_output=True, text=True, timeout=60)
        assert (result.returncode, result.stdout + result.stderr) == (0, "")
