"""What loopback would hide: above all, a decoder on two machines, started as the manual says."""

import signal
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.support.chats import CHATS
from tests.support.machines import two_machines
from tests.support.processes import (
    DEADLINE,
    TILEWIRE,
    assert_decoder_answers,
    gateway_to,
    text_and_tokens,
    wait_until,
)

GROUP = ["--tp=2", "--nnodes=2", "--master-addr=10.1.0.1"]
FLAGS = ["--dtype=float32", "--step-timeout=6"]
HOLD_AFTER_LOADING = """
import time, tilewire.serving.heap
tilewire.serving.heap.keep_freed_memory = lambda: print("held", flush=True) or time.sleep(3600)
"""
NEEDS_IPV6 = pytest.mark.skipif(not Path("/proc/net/if_inet6").exists(), reason="needs IPv6")


@pytest.fixture
def machines(tmp_path):
    with two_machines(tmp_path) as both:
        yield both


@pytest.fixture
def start(machines, internvl, tmp_path):
    with ExitStack() as stack:

        def decoder(number, *flags, **options):
            socket = tmp_path / str(number)
            command = "decoder", internvl.original, f"--grpc-socket={socket}", *FLAGS, *flags
            process = stack.enter_context(machines[number].start(*command, **options))
            process.socket = socket
            return process

        yield decoder


def when_ready(decoder):
    decoder.logged("rank 0: ready")
    return f"unix:{decoder.socket}"


def last_words(*decoders):
    assert [each.popen.wait(DEADLINE) for each in decoders] == [1] * len(decoders)
    logs = [each.log.read_text() for each in decoders]
    assert "Traceback" not in "".join(logs)
    return logs


@pytest.mark.parametrize("master", ["10.1.0.1", "first"])
def test_they_answer_as_transformers_and_both_end_when_cut_apart(machines, start, internvl, master):
    both = [start(n, *GROUP, f"--master-addr={master}", f"--node-rank={n}") for n in range(2)]
    assert_decoder_answers(internvl, when_ready(both[0]))
    machines[1].run("ip route add blackhole 10.1.0.1")  # neither side is told
    for log in last_words(*both):
        assert "did not end within 6 s" in log


@NEEDS_IPV6
def test_a_network_with_ipv6_alone(machines, start, internvl):
    for number, machine in enumerate(machines, 1):
        machine.run("ip -4 address flush wire", f"ip address add fd00::{number}/64 dev wire nodad")
    first, _ = (start(n, *GROUP, "--master-addr=fd00::1", f"--node-rank={n}") for n in range(2))
    assert_decoder_answers(internvl, when_ready(first))


@pytest.mark.parametrize("stopped", [0, 1])
def test_sigterm_on_either_lets_an_answer_finish(start, internvl, stopped):
    both = [start(n, *GROUP, f"--node-rank={n}", "--drain-timeout=600") for n in range(2)]
    with gateway_to(internvl.original, when_ready(both[0])) as service:
        stream = service.stream(CHATS["no image"], max_tokens=900)
        opening = next(stream)
        service.process.popen.send_signal(signal.SIGSTOP)  # so that the call is still open
        both[stopped].popen.terminate()
        both[0].logged("draining 1 calls")
        service.process.popen.send_signal(signal.SIGCONT)
        assert len(text_and_tokens([opening, *stream])[1]) == 900
    assert [both[n].popen.wait(DEADLINE) for n in (0, stopped)] == [0, 0]


def test_a_planned_stop_of_machine_0_is_no_failed_step_on_the_other(start):
    first, second = (start(n, *GROUP, f"--node-rank={n}") for n in range(2))
    when_ready(first)
    first.popen.terminate()
    assert "another rank stopped or was cut off after step" in last_words(second)[0]


def test_sigterm_before_the_first_step_waits_for_no_other_machine(start, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(HOLD_AFTER_LOADING)
    first = start(0, *GROUP, program=["env", f"PYTHONPATH={tmp_path}", *TILEWIRE])
    second = start(1, *GROUP, "--node-rank=1", "--drain-timeout=600")
    first.logged("held")
    second.popen.terminate()
    assert second.popen.wait(DEADLINE) == 0
    second.logged("nothing to drain")


@NEEDS_IPV6
def test_a_gateway_on_all_addresses_gives_its_status_past_a_proxy(machines, internvl, monkeypatch):
    monkeypatch.setenv("http_proxy", "http://10.1.0.2:3128")  # where nothing listens
    for name in "no_proxy", "NO_PROXY":
        monkeypatch.delenv(name, raising=False)
    flags = "--host=::", "--decoder=dns:decoderz:1"
    with machines[0].start("gateway", internvl.original, *flags) as gateway:
        gateway.logged("cannot look up")
        for host in "10.1.0.1", "[::1]":
            command = [*machines[0].enter, *TILEWIRE, "status", f"{host}:8000"]
            said = subprocess.run(command, capture_output=True, text=True, timeout=DEADLINE).stdout
            assert "none has been found at dns:decoderz:1" in said


def test_torchrun_starts_them_too(start, internvl):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--master-addr=first"]
    first, _ = (start(n, program=[*torchrun, f"--node-rank={n}", "-m", "tilewire"]) for n in (0, 1))
    assert_decoder_answers(internvl, when_ready(first))


def test_a_firewall_that_opens_only_the_master_port_is_named_on_both(machines, start):
    machines[1].run(
        "ip rule add priority 1 ipproto tcp dport 29500 lookup main",
        "ip rule add priority 2 ipproto tcp to 10.1.0.1 blackhole",
    )
    for log in last_words(*(start(n, *GROUP, f"--node-rank={n}") for n in range(2))):
        assert "could not connect through wire at 10.1.0." in log
        assert "open all ports between their machines" in log


def test_a_machine_that_cannot_load_ends_the_other(start):
    both = start(0, *GROUP), start(1, *GROUP, "--node-rank=1", "--kv-cache-memory-bytes=1")
    first, second = last_words(*both)
    assert "--kv-cache-memory-bytes" in second
    assert "lost another rank while starting" in first


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--node-rank=0"], "both run rank 0; start them all again, each with a --node-rank"),
        (["--node-rank=1", "--tp=4"], "on another machine; start them all again with the same"),
    ],
)
def test_a_slip_in_one_command_is_named_instead_of_waited_for(start, flags, message):
    both = start(0, *GROUP), start(1, *GROUP, *flags)
    wait_until(lambda: any(each.popen.poll() == 1 for each in both), "a refusal")
    assert message in "".join(each.log.read_text() for each in both)
