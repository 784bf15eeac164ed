"""A client that leaves frees its request, which nothing else would end here."""

import asyncio
import fcntl
import signal
import sys
import threading
from traceback import extract_stack

import pytest

import tilewire
from tests.support.chats import CAT, CHATS, ask
from tests.support.faults.sitecustomize import GATE
from tests.support.fleet import get, metric, wait_for_replicas
from tests.support.processes import FAULTY, serve, wait_until

# Far more than gRPC buffers, so that the answers cannot end unread.
ENDLESS = {"n": 128, "logprobs": 20, "ignore_eos": True}


@pytest.fixture(scope="module")
def gate(tmp_path_factory):
    return tmp_path_factory.mktemp("tower") / "gate"


@pytest.fixture(scope="module")
def patient(tiny, gate):
    flags = "--stall-timeout=3600", "--request-timeout=3600", "--max-batch-tiles=1"
    with serve(tiny, *flags, env=FAULTY | {GATE: str(gate)}) as service:
        wait_for_replicas(service.url, 1, 1)
        yield service


@pytest.fixture
def wait_until_cancelled(patient):
    def cancelled():
        text = get(f"{patient.url}/metrics")
        return metric(text, "tilewire_requests_total", outcome="cancelled")

    def wait():
        wait_until(lambda: cancelled() == before + 1, "the cancellation")
        patient.wait_until_nothing_is_held()

    before = cancelled()
    return wait


def test_a_cancelled_call_frees_all_of_its_answers(patient, wait_until_cancelled):
    stream = patient.stream(CHATS["one image"], max_tokens=None, **ENDLESS)
    next(piece for piece in stream if piece.choice.index == 7)
    stream.cancel()
    wait_until_cancelled()


def test_cancelling_stops_the_tower(patient, gate, wait_until_cancelled):
    with gate.open("w") as closed:
        fcntl.flock(closed, fcntl.LOCK_EX)
        stream = patient.stream(CHATS["one image"])
        wait_until(gate.read_bytes, "a tile in the tower")
        assert patient.state("encoder").pending_tiles == 13
        stream.cancel()
        wait_until_cancelled()
    patient.generate(ask(CAT), max_dynamic_patch=1, max_tokens=1)  # behind whatever is queued
    assert len(gate.read_bytes()) <= 2 + 1  # the passes that had begun, and the cat


def test_leaving_a_stream(patient, wait_until_cancelled):
    with tilewire.Client(patient.address) as client:
        with client.stream("Hi", **ENDLESS) as pieces:
            next(pieces)
        wait_until_cancelled()
        with pytest.raises(tilewire.Error, match="read it inside its `with` block"):
            next(pieces)


def test_a_stream_does_not_seem_whole_after_ctrl_c(patient, gate, wait_until_cancelled):
    def interrupt():
        wait_until(gate.read_bytes, "a tile in the tower")
        main = threading.main_thread().ident
        wait_until(lambda: "grpc" in str(extract_stack(sys._current_frames()[main])), "a read")
        signal.pthread_kill(main, signal.SIGINT)

    with gate.open("w") as closed, tilewire.Client(patient.address) as client:
        fcntl.flock(closed, fcntl.LOCK_EX)
        with client.stream("Hi", [CAT], cache_salt="Ctrl-C") as pieces:
            threading.Thread(target=interrupt).start()
            with pytest.raises(KeyboardInterrupt):
                next(pieces)
            wait_until_cancelled()
            with pytest.raises(tilewire.Error, match="interrupted; ask again"):
                list(pieces)


def test_a_stream_that_failed_fails_each_read(patient):
    with tilewire.Client(patient.address) as client, client.stream("Hi", [b"no image"]) as pieces:
        for _ in range(2):
            with pytest.raises(tilewire.Error) as caught:
                list(pieces)
            assert caught.value.reason == "INVALID_IMAGE"


@pytest.mark.anyio
async def test_leaving_an_async_stream(patient, wait_until_cancelled):
    async with tilewire.AsyncClient(patient.address) as client:
        async with client.stream("Hi", **ENDLESS) as pieces:
            await anext(pieces)
        await asyncio.to_thread(wait_until_cancelled)
        with pytest.raises(tilewire.Error, match="read it inside its `with` block"):
            await anext(pieces)
