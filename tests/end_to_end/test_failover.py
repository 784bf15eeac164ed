"""Replicas that die, stall and drain under `tilewire serve`, and requests that kill them."""

import json
import re
import signal
import time

import grpc
import openai
import psutil
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from tests.support.chats import CHATS, QUESTION, ROCKET, ask
from tests.support.faults.sitecustomize import FATAL, FATAL_IMAGE, SLOW, STUCK
from tests.support.fleet import get, metric, wait_for_replicas
from tests.support.load import CheckedLoad
from tests.support.processes import (
    FAULTY,
    assert_all_end,
    describe,
    separate_tiers,
    serve,
    started,
    text_and_tokens,
    tilewire,
    wait_until,
)
from tilewire.errors import Reason, RequestError

CHAT = CHATS["one image"]


@pytest.fixture(scope="module")
def running(tiny):
    flags = ["--encoders=2", "--decoders=2", "--stall-timeout=3", "--step-timeout=6"]
    flags += ["--max-queued-tiles=1024"]  # so that one encoder has room for all of a CheckedLoad
    with serve(tiny, *flags, env=FAULTY) as service:
        yield service


@pytest.fixture
def fleet(running):
    wait_for_replicas(running.url, 2, 2)
    return running


def child_with(service, argument):
    return next(child for child in service.process.descendants() if argument in child.cmdline())


def kill_the_busy_decoder(service):
    busy = next(address for address in service.workers if describe(address).decoder.requests)
    watchdog = child_with(service, f"--grpc-socket={busy.removeprefix('unix:')}")
    watchdog.children()[0].kill()


def restarts(service, tier):
    return len(re.findall(f"the {tier} .* and is restarted", service.process.log.read_text()))


def failovers(service):
    return metric(get(f"{service.url}/metrics"), "tilewire_failovers_total", tier="decoder")


def test_an_answer_goes_on_from_its_last_token_with_its_seed_penalties_and_grammar(fleet):
    options = {
        "temperature": 1,
        "seed": 7,
        "frequency_penalty": 0.5,
        "top_k": SLOW,
        "max_tokens": 400,
        "ignore_eos": False,
        "structured_outputs": {"regex": "[a-m]{150}[n-z]{150}"},
    }
    undisturbed, before = text_and_tokens(fleet.stream(CHAT, **options)), failovers(fleet)
    stream = fleet.stream(CHAT, **options)
    pieces = [next(stream) for _ in range(20)]
    kill_the_busy_decoder(fleet)
    assert text_and_tokens([*pieces, *stream]) == undisturbed
    assert re.fullmatch("[a-m]{150}[n-z]{150}", undisturbed[0])
    assert failovers(fleet) == before + 1


def test_a_stuck_step_shows_in_health_and_its_answer_goes_on_elsewhere(fleet, reference):
    stream = fleet.stream(CHAT, top_k=STUCK)
    stuck = wait_until(lambda: [a for a in fleet.workers if describe(a).stalled], "the stall")[0]
    with grpc.insecure_channel(stuck) as channel:
        watch = health_pb2_grpc.HealthStub(channel).Watch(
            health_pb2.HealthCheckRequest(), timeout=60
        )
        assert health_pb2.HealthCheckResponse.NOT_SERVING in (reply.status for reply in watch)
    assert text_and_tokens(stream)[1] == reference.answer(CHAT).tokens


def test_a_fatal_prompt_is_refused_after_two_deaths_and_its_batch_mates_are_not(fleet):
    before, fatal = restarts(fleet, "decoder"), ask("This one is fatal.")
    mates = [ask(f"Mate number {number}") for number in range(12)]
    expected = [text_and_tokens(fleet.stream(mate, max_tokens=200)) for mate in mates]
    streams = [fleet.stream(mate, max_tokens=200, top_k=SLOW) for mate in mates]
    firsts = [*map(next, streams)]
    for _ in range(3):
        with pytest.raises(RequestError, match=r"two decoders .* refused for \d+ s") as caught:
            fleet.generate(fatal, top_k=FATAL)
        assert caught.value.reason is Reason.QUARANTINED
    assert [text_and_tokens([a, *b]) for a, b in zip(firsts, streams, strict=True)] == expected
    wait_for_replicas(fleet.url, 2, 2)
    assert restarts(fleet, "decoder") == before + 2


def test_a_fatal_image_is_refused_after_two_deaths_and_other_images_are_not(fleet):
    before = restarts(fleet, "encoder")

    def send_it():
        for _ in range(3):
            with pytest.raises(RequestError, match=r"image 1: two encoders") as caught:
                fleet.generate(ask(ROCKET + FATAL_IMAGE, QUESTION))
            assert caught.value.reason is Reason.QUARANTINED

    CheckedLoad(fleet).around(send_it, 90)
    wait_for_replicas(fleet.url, 2, 2)
    assert restarts(fleet, "encoder") == before + 2
    fleet.wait_until_nothing_is_held()


def test_a_client_that_stops_reading_holds_up_nobody_and_is_dropped(fleet, reference):
    client = openai.OpenAI(base_url=f"{fleet.url}/v1", api_key="unused")
    with client.chat.completions.create(
        model=client.models.list().data[0].id,
        messages=[{"role": "user", "content": "Hi"}],
        stream=True,
        n=16,
        logprobs=True,
        top_logprobs=20,
        max_tokens=2000,
        extra_body={"ignore_eos": True},
    ) as unread:
        assert text_and_tokens(fleet.stream(CHAT))[1] == reference.answer(CHAT).tokens
        fleet.process.logged(rf"\[{unread.response.headers['x-request-id']}\] cancelled")
        fleet.wait_until_nothing_is_held()


def test_a_gateway_comes_back_on_its_ports(fleet, reference):
    child_with(fleet, "gateway").kill()
    wait_until(lambda: fleet.process.log.read_text().count("ready: HTTP") == 2, "the gateway")
    grpc.channel_ready_future(fleet.channel).result(60)
    assert json.loads(get(f"{fleet.url}/health")) == {"status": "ok"}
    assert text_and_tokens(fleet.stream(CHAT))[1] == reference.answer(CHAT).tokens


def test_sigterm_finishes_what_is_under_way_and_refuses_the_rest(tiny):
    with serve(tiny, "--encoders=2", "--decoders=2", env=FAULTY) as service:
        wait_for_replicas(service.url, 2, 2)
        undisturbed = text_and_tokens(service.stream(CHAT, max_tokens=300))
        stream, tiers = (
            service.stream(CHAT, max_tokens=300, top_k=SLOW),
            service.process.descendants(),
        )
        first = next(stream)
        service.process.popen.terminate()
        service.process.logged("gateway: draining 1 calls")
        with pytest.raises(RequestError, match="shutting down"):
            service.generate(CHAT)
        assert text_and_tokens([first, *stream]) == undisturbed
        assert service.process.popen.wait(30) == 0
        assert_all_end(tiers)


def test_text_is_served_though_no_encoder_was_ever_alive(tiny, reference, tmp_path):
    absent, text = [f"unix:{tmp_path}/encoder"], CHATS["no image"]
    with separate_tiers(tiny, absent, gateway_flags=["--failover-timeout=1"]) as tiers:
        assert text_and_tokens(tiers.stream(text))[1] == reference.answer(text).tokens
        assert json.loads(get(f"{tiers.url}/health")) == {"status": "ok"}
        assert "serving text only" in tilewire("status", tiers.url).stdout
        with pytest.raises(RequestError, match=r"no encoder is ready .* does not answer") as caught:
            tiers.generate(CHAT)
        assert caught.value.reason is Reason.UNAVAILABLE


def test_a_decoder_that_is_paused_whole_for_longer_than_a_step_may_take_goes_on(tiny):
    with started("decoder", tiny, "--grpc-port=0", "--step-timeout=2") as decoder:
        address = decoder.logged(r"ready on (\S+)")[1]
        watchdog, (rank,) = psutil.Process(decoder.popen.pid), decoder.descendants()
        for process, seconds in (rank, 0.2), (watchdog, 3):
            process.suspend()
            time.sleep(seconds)
        for process in watchdog, rank:  # the watchdog first, to find its rank as it left it
            process.resume()
            time.sleep(0.2)
        assert decoder.popen.poll() is None
        assert describe(address).HasField("decoder")


def test_ctrl_c_cuts_a_drain_short_and_tells_the_client_why(tiny):
    with serve(tiny, "--encoders=0", env=FAULTY) as service:
        client = openai.OpenAI(base_url=f"{service.url}/v1", api_key="unused")
        stream = client.chat.completions.create(
            model=str(tiny),
            messages=[{"role": "user", "content": "Hi"}],
            stream=True,
            extra_body={"ignore_eos": True, "top_k": SLOW},
        )
        service.process.popen.terminate()
        service.process.logged("draining")
        service.process.popen.send_signal(signal.SIGINT)
        with pytest.raises(openai.APIError, match="the gateway is shutting down"):
            list(stream)
        assert service.process.popen.wait(30) == 0
