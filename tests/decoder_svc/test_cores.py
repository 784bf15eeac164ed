import os
from types import SimpleNamespace

import pytest
import torch

from tests.support.ranks import load_rank
from tilewire.model.opening import open_model
from tilewire_decoder.cores import SharedCores, patience, shared_cores
from tilewire_decoder.runner import Runner

NEAR, FAR = "unix:encoder-0", "encoders:50051"


@pytest.mark.parametrize(
    ("device", "ranks", "encoders", "threads", "cpus", "expected"),
    [
        ("cpu", 1, [NEAR], 2, 2, SharedCores(2)),
        ("cpu", 1, [NEAR, NEAR], 9, 16, SharedCores(9)),
        ("cpu", 1, [NEAR], 8, 16, None),
        ("cpu", 1, [NEAR], 1, 1, None),
        ("cpu", 1, [NEAR, FAR], 2, 2, None),
        ("cpu", 2, [NEAR], 2, 2, None),
        ("cuda", 1, [NEAR], 2, 2, None),
    ],
)
def test_a_decoder_makes_room_only_for_encoders_that_need_its_cores(
    monkeypatch, device, ranks, encoders, threads, cpus, expected
):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    monkeypatch.setattr(os, "cpu_count", lambda: cpus)
    settings = SimpleNamespace(tensor_parallel_size=ranks, encoder=encoders)
    assert shared_cores(settings, torch.device(device)) == expected


@pytest.mark.parametrize(
    ("mode", "device", "encoders", "seconds"),
    [
        ("throughput", "cpu", [NEAR], 1),
        ("balanced", "cpu", [NEAR], 0),
        ("throughput", "cpu", [NEAR, FAR], 0),
        ("throughput", "cuda", [NEAR], 0),
    ],
)
def test_decodes_wait_only_if_asked_and_an_encoder_gains(mode, device, encoders, seconds):
    settings = SimpleNamespace(performance_mode=mode, encoder=encoders)
    assert patience(settings, torch.device(device)) == seconds


@pytest.mark.usefixtures("set_threads")
def test_steps_take_half_of_the_threads_for_as_long_as_the_encoder_is_busy(tiny):
    runner, seen = Runner(load_rank(open_model(str(tiny))), SharedCores(4)), []
    for runner.encoder_is_busy in False, True, False:
        runner.self_test()
        seen.append(torch.get_num_threads())
    assert seen == [4, 2, 4]
