import os
import signal
import subprocess
import sys
import time
from contextlib import ExitStack

import grpc
import pytest
import torch

from tests.soak import FLAGS, soak
from tests.support.chats import CHATS, ask
from tests.support.fleet import free_port
from tests.support.internvl import InternVl
from tests.support.pipeline import Pipeline
from tests.support.processes import (
    DEADLINE,
    assert_all_end,
    assert_decoder_answers,
    ranks_of,
    separate_tiers,
    serve,
    started,
    tilewire,
    tokens,
)
from tests.support.ranks import CPU, NEXT_MODEL
from tilewire_decoder.group import Group
from tilewire_decoder.meeting import meet

REAL_HEAD_LAYOUTS = [
    {"heads": (14, 2)},
    {"heads": (28, 4), "backbone": "qwen3"},
    {"heads": (40, 8)},
    {"heads": (48, 8), "backbone": "internlm2", "attention_bias": True, "hidden_size": 144},
    {"heads": (64, 8), "backbone": "phi3"},
]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return [InternVl(tmp_path_factory.mktemp("heads"), **layout) for layout in REAL_HEAD_LAYOUTS]


_SUM_OF_ROWS = """
import sys, torch
from tilewire_decoder.group import Group
from tilewire_decoder.meeting import meet
rank, size = int(sys.argv[1]), int(sys.argv[2])
group = Group(torch.device("cpu"), rank, size, meet(sys.argv[3], rank, size))
shares = torch.randn(size, 8, 576, generator=torch.Generator().manual_seed(0)).bfloat16()
sums = [group.sum(shares[rank, :rows].clone()) for rows in (1, 8)]
torch.distributed.barrier()
torch.distributed.destroy_process_group()
exact = shares.double().sum(0).bfloat16()
print([torch.equal(each, exact[: len(each)]) for each in sums])
"""


@pytest.mark.parametrize("size", [2, 3])
def test_a_bfloat16_row_sums_to_the_same_alone_and_in_a_batch(tmp_path, size):
    arguments = str(size), (tmp_path / "meeting").as_uri()
    with ExitStack() as stack:
        ranks = []
        for rank in range(size):
            command = [sys.executable, "-c", _SUM_OF_ROWS, str(rank), *arguments]
            ranks.append(stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE)))
            stack.callback(ranks[-1].kill)
        assert {each.communicate(timeout=DEADLINE)[0] for each in ranks} == {b"[True, True]\n"}


@pytest.mark.parametrize("size", [1, 2, 3, 4, 8])
def test_every_size_gives_the_logits_and_tokens_of_transformers(models, tmp_path, size):
    meeting, folders = (tmp_path / "meeting").as_uri(), [model.original for model in models]
    with ExitStack() as stack:
        for rank in range(1, size):
            command = [
                sys.executable,
                "-m",
                "tests.support.ranks",
                str(rank),
                str(size),
                meeting,
                *folders,
            ]
            follower = stack.enter_context(
                subprocess.Popen(command, env=os.environ | {"OMP_NUM_THREADS": "1"})
            )
            stack.callback(follower.kill)
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(1)
        group = Group(CPU, 0, size, meet(meeting, 0, size))
        if size > 1:
            stack.callback(torch.distributed.destroy_process_group)
        for model in models:
            assert size == 1 or model.model.config.text_config.vocab_size % size
            expected, pipeline = (
                model.answer(CHATS["one image"]),
                Pipeline(model.original, group=group),
            )
            logits = pipeline.forced_logits(
                pipeline.prepare(CHATS["one image"]), expected.tokens, 50
            )
            group.share(NEXT_MODEL.pack())
            torch.testing.assert_close(logits, expected.logits, atol=2e-4, rtol=0)
            assert logits.argmax(1).tolist() == expected.tokens


@pytest.fixture(scope="module")
def four(internvl):
    with serve(internvl.original, *FLAGS, "--step-timeout=6") as running:
        yield running


def test_a_batch_at_four_ranks(four, internvl):
    responses = four.generate_together([*CHATS.values()])
    assert [*map(tokens, responses)] == [internvl.answer(chat).tokens for chat in CHATS.values()]


def test_a_short_soak(four):
    endings = soak(four, 200)
    assert (endings.total(), len(endings)) == (200, 4)


def test_min_tokens_with_stop_words_that_the_vocabulary_lacks(four):
    stop = ["<|action_end|>", "</s>", "猫"]
    response = four.generate(ask("Hi"), stop=stop, min_tokens=20, max_tokens=20, ignore_eos=False)
    assert response.usage.completion_tokens == 20


def test_an_idle_group_outlasts_its_step_deadline_without_spinning(four):
    def cpu_seconds():
        return max(sum(rank.cpu_times()[:2]) - before.get(rank, 0) for rank in ranks)

    ranks, before = ranks_of(four.process).values(), {}
    before = {rank: sum(rank.cpu_times()[:2]) for rank in ranks}
    time.sleep(8)
    assert cpu_seconds() < 1
    assert len(tokens(four.generate(ask("Hi")))) == 32


def test_ranks_on_one_machine_listen_only_on_loopback(four):
    connections = [c for rank in ranks_of(four.process).values() for c in rank.net_connections()]
    hosts = {c.laddr.ip for c in connections if c.status == "LISTEN"}
    assert set() < hosts <= {"127.0.0.1", "::1"}


@pytest.mark.parametrize(
    ("rank", "number", "busy", "message"),
    [
        (1, signal.SIGKILL, True, r"rank 1 was ended by SIGKILL in step \d+"),
        (1, signal.SIGSTOP, True, r"step \d+ did not end within 3 s"),
        (0, signal.SIGSTOP, True, r"step \d+ did not end within 3 s"),
        (
            1,
            signal.SIGSTOP,
            False,
            r"step \d+ did not end within 3 s",
        ),
    ],
)
def test_a_killed_or_frozen_rank_ends_the_group_and_clients_hear_of_it(
    internvl, rank, number, busy, message
):
    flags, impatient = ["--tp=2", "--step-timeout=3"], ["--failover-timeout=0"]
    with separate_tiers(internvl.original, [], *flags, gateway_flags=impatient) as tiers:
        ranks = ranks_of(tiers.decoder)
        if busy:
            stream = tiers.stream(ask("Hi"), max_tokens=1000)
            next(stream)
        ranks[rank].send_signal(number)
        if not busy:
            stream = tiers.stream(ask("Hi"))
        with pytest.raises(grpc.RpcError) as caught:
            list(stream)
        assert caught.value.code() == grpc.StatusCode.UNAVAILABLE
        assert tiers.decoder.popen.wait(30) == 1
        tiers.decoder.logged(message)
        assert_all_end(ranks.values())


def test_a_group_across_two_nodes_answers_and_ends_as_one(internvl):
    flags = [
        "--tp=2",
        "--nnodes=2",
        f"--master-port={free_port()}",
        "--grpc-port=0",
        "--dtype=float32",
    ]
    with (
        started("decoder", internvl.original, *flags) as first,
        started("decoder", internvl.original, *flags, "--node-rank=1") as second,
    ):
        assert_decoder_answers(internvl, first.logged(r"ready on (\S+)")[1])
        second.popen.send_signal(signal.SIGINT)
        assert first.popen.wait(30) == 1


def test_a_group_under_torchrun(internvl):
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        f"--master-port={free_port()}",
    ]
    flags = ["--grpc-port=0", "--dtype=float32"]
    with started(
        "decoder", internvl.original, *flags, program=[*torchrun, "-m", "tilewire"]
    ) as launcher:
        assert_decoder_answers(internvl, launcher.logged(r"ready on (\S+)")[1])
        assert len(ranks_of(launcher)) == 2


def test_a_size_that_cannot_work_is_refused_with_those_that_can(internvl):
    result = tilewire("decoder", internvl.original, "--tp", 16)
    assert result.returncode == 1
    assert "14 attention heads; use any size from 1 to 14" in result.stderr
