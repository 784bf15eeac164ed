"""The whole decoder as it runs on a GPU: Triton kernels, padded replays and overlapped steps."""

import os
import socket
from contextlib import contextmanager
from importlib.util import find_spec

import pytest
import torch

from tests.support.chats import CAT, QUESTION, ROCKET, ask, opened, saved
from tests.support.device import DEVICE, DTYPES, ON_GPU, triton_kernels
from tests.support.fleet import free_port
from tests.support.internvl import InternVl
from tests.support.pipeline import Pipeline
from tests.support.processes import encoder, separate_tiers, serve, started
from tests.support.ranks import load_rank
from tilewire.errors import ReplicaLostError
from tilewire.model.opening import open_model
from tilewire.sampling import Sampling
from tilewire_decoder.graphs import batch_sizes
from tilewire_decoder.plan import Plan
from tilewire_decoder.runner import Runner
from tilewire_decoder.scheduling.request import Request
from tilewire_decoder.scheduling.step import Chunk

pytestmark = pytest.mark.gpu

LENGTH = 32 if ON_GPU else 8
SMALL = {"max_num_seqs": 4, "max_num_batched_tokens": 24, "max_model_len": 96}
CACHE = {"kv_cache_memory_bytes": 1 << 20}
PHOTOS = [saved(opened(photo).resize((56, 56))) for photo in (ROCKET, CAT)]
CHATS = [ask(PHOTOS[0], QUESTION), ask(PHOTOS[1], QUESTION), ask("Hi")]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return InternVl(tmp_path_factory.mktemp("gpu"), "qwen3", "6B", heads=(6, 2))


@contextmanager
def served(model, ranks, flags, monkeypatch):
    """The service, and the process whose log has the decoder's lines."""
    if not ON_GPU or ranks <= torch.cuda.device_count():
        with serve(model.hf, *flags, "--gpu-memory-utilization=0.5") as service:
            yield service, service.process
        return
    # NCCL lets two ranks share a GPU only if it takes them for two machines.
    for name in "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME":
        monkeypatch.setenv(name, socket.if_indextoname(1))
    flags = [*flags, "--nnodes=2", f"--master-port={free_port()}", "--dtype=float32"]
    flags.append(f"--kv-cache-memory-bytes={CACHE['kv_cache_memory_bytes']}")
    second = os.environ | {"NCCL_HOSTID": "second"}
    with (
        started("decoder", model.hf, *flags, "--node-rank=1", env=second),
        encoder(model.hf) as tower,
        separate_tiers(model.hf, [tower.address], *flags) as service,
    ):
        yield service, service.decoder


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_served_batch_gives_the_tokens_of_transformers(model, ranks, monkeypatch):
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in SMALL.items()]
    flags += [f"--device={DEVICE.type}", "--attention-backend=triton", f"--tp={ranks}"]
    expected = [model.answer(chat).tokens[:LENGTH] for chat in CHATS]
    assert expected[0] != expected[1]
    # A penalty needs each token on the host, while the next step is already under way.
    options = {"max_new_tokens": LENGTH, "do_sample": False, "eos_token_id": None}
    penalized = model.model.generate(**model.inputs(CHATS[2]), repetition_penalty=0.2, **options)
    assert penalized[0, -LENGTH:].tolist() != expected[2]

    with served(model, ranks, flags, monkeypatch) as (service, decoder):
        streams = [
            service.stream(CHATS[0], max_tokens=LENGTH),
            service.stream(CHATS[1], max_tokens=LENGTH, stop_token_ids=[expected[1][4]]),
            service.stream(CHATS[2], max_tokens=LENGTH, repetition_penalty=0.2),
        ]
        if find_spec("llguidance"):  # a form needs each token on the host too
            form = {"structured_outputs": {"regex": "1猫"}, "ignore_eos": False}
            assert service.generate(CHATS[2], **form).choices[0].text == "1猫"
        answers = [
            [id_ for piece in stream for id_ in piece.choice.token_ids] for stream in streams
        ]
        service.wait_until_nothing_is_held()
        decoder.logged(r"with the Triton kernels \(towers: SDPA, prefill: Triton\)")
        decoder.logged("graphs replay up to 4 decodes")
    stopped = expected[1][: expected[1].index(expected[1][4]) + 1]
    assert answers == [expected[0], stopped, penalized[0, -LENGTH:].tolist()]


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
def test_logits_in_16_bits_stay_near_those_of_transformers(model, dtype):
    expected = model.answer(CHATS[0])
    pipeline = Pipeline(model.hf, kernels=triton_kernels(dtype), **SMALL | CACHE)
    logits = pipeline.forced_logits(pipeline.prepare(CHATS[0]), expected.tokens[:4], budget=7)
    error = (logits - expected.logits[:4]).norm() / expected.logits[:4].norm()
    assert error < {torch.float16: 1e-2, torch.bfloat16: 8e-2}[dtype]


def rank_of(model, **changes):
    kernels = triton_kernels(torch.float32)
    return load_rank(open_model(str(model.hf)), None, kernels, **SMALL | CACHE | changes)


@pytest.fixture(scope="module")
def rank(model):
    return rank_of(model)


def test_padded_replays_give_the_logits_of_eager_steps(model, rank, monkeypatch):
    blocks = [[5, 0], [3], [1]]
    steps = [
        [(0, 31, blocks[0]), (0, 2, blocks[1]), (0, 3, blocks[2])],
        [(31, 32, blocks[0]), (2, 3, blocks[1]), (3, 4, blocks[2])],  # padded to 4
        [(4, 5, blocks[2])],
        [(5, 6, blocks[2]), (3, 4, blocks[1]), (32, 33, blocks[0])],  # over the last steps' rows
    ]

    def logits(which):
        for runs in steps:
            # None is the padding's token 0, or a padding row could overwrite it unnoticed.
            tokens = [own[0] + 7 * at for start, end, own in runs for at in range(start, end)]
            yield which.compute(Plan(1, tokens, range(len(tokens)), runs)).clone()

    replayed, replay = [], rank._graphs.replay
    monkeypatch.setattr(rank._graphs, "replay", lambda *a: replayed.append(a) or replay(*a))
    found, eager = list(logits(rank)), list(logits(rank_of(model, enforce_eager=True)))
    assert len(replayed) == 3
    torch.testing.assert_close(found, eager, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("most", "count"), [(1, 1), (5, 4), (256, 23), (9999, 39)])
def test_every_batch_has_a_graph_with_little_padding(most, count):
    sizes = batch_sizes(most)
    assert (len(sizes), sizes[-1]) == (count, min(most, 512))
    assert all(0 < b - a <= min(16, max(1, a)) for a, b in zip([0, *sizes], sizes, strict=False))


def one_step(**sampling):
    request = Request([1, 2, 3], Sampling(9, **sampling))
    return [Chunk(request, 2, 3, [0], [], samples=True)]


@contextmanager
def forbidding_waits():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
def test_queueing_a_step_never_waits_for_the_device(rank):
    runner, step = Runner(rank), one_step(top_p=0.5, top_k=9, repetition_penalty=2, logprobs=2)
    runner.run([Chunk(step[0].request, 0, 2, [0], [], samples=False)])
    with forbidding_waits():
        collect = runner.sample(step, runner.forward(step))
    assert len(collect()[0].logprobs.top) == 2


@pytest.mark.parametrize(("lost", "raised"), [(False, MemoryError), (True, ReplicaLostError)])
def test_only_an_error_that_ruins_the_device_ends_the_replica(rank, monkeypatch, lost, raised):
    def fail(*_arguments):
        raise MemoryError

    monkeypatch.setattr(rank.kernels.transfers, "upload", fail)
    monkeypatch.setattr(rank.kernels.transfers, "is_lost", lambda: lost)
    with pytest.raises(raised):
        Runner(rank).run(one_step())


def test_an_idle_replica_notices_a_lost_device(rank, monkeypatch):
    monkeypatch.setattr(rank.kernels.transfers, "is_lost", lambda: True)
    with pytest.raises(ReplicaLostError, match="has stopped working"):
        Runner(rank).run([])
