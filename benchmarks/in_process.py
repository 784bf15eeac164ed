"""The tower, the decode step and the scheduler, each alone in this process."""

import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from statistics import mean

import numpy as np
import torch

from benchmarks.figures import Limited, median_seconds
from benchmarks.limits import Memory, matmul_rate, weight_bytes
from benchmarks.workload import MODEL
from tests.support.ranks import load_rank
from tests.support.real_shapes import write_config
from tilewire.model.opening import OpenModel, open_model
from tilewire.planning.costs import decode_bytes, step_weights, tower_flops
from tilewire.sampling import Sampling
from tilewire.serving.heap import keep_freed_memory
from tilewire.serving.lifetime import settle_heap
from tilewire_decoder.runner import Runner as DecoderRunner
from tilewire_decoder.scheduling.blocks import BlockPool
from tilewire_decoder.scheduling.buffer import EmbeddingBuffer
from tilewire_decoder.scheduling.request import Request
from tilewire_decoder.scheduling.scheduler import Scheduler
from tilewire_decoder.scheduling.step import Chunk
from tilewire_encoder.runner import Runner as EncoderRunner
from tilewire_kernels.choice import choose_kernels
from tilewire_kernels.paging import BLOCK_SIZE

CPU = torch.device("cpu")
_CONTEXT = 300  # tokens: one InternVL tile and a question
_WEIGHT_BYTES = 270_000_000  # what a step of SmolVLM-256M reads


def _internvl(scratch: Path) -> OpenModel:
    return open_model(str(write_config(scratch / "1b", "InternVL3-1B")), "dummy")


def towers(rounds: int, scratch: Path) -> Iterator[Limited]:
    keep_freed_memory()  # as an encoder does
    for name, model in ("SmolVLM's", open_model(MODEL)), ("InternViT-300M", _internvl(scratch)):
        runner, side = (
            EncoderRunner(model, choose_kernels("auto", CPU, for_tower=True)),
            model.description.tiling.tile_size,
        )
        tiles = [
            *np.random.default_rng(0).integers(
                256, size=(runner.batch_tiles, side, side, 3), dtype=np.uint8
            )
        ]
        flops, ours, limits = tower_flops(model.description, len(tiles)), [], []
        for _ in range(rounds):
            limits.append(matmul_rate() / 1e9)
            ours.append(flops / median_seconds(partial(runner.run, tiles), 1) / 1e9)
        yield Limited(f"Tower, {name}", "GFLOP/s", ours, limits, "best packed matmul", least=0.7)


def decode(rounds: int, scratch: Path) -> Iterator[Limited]:
    model, memory, kernels = _internvl(scratch), Memory(), choose_kernels("auto", CPU)
    runner = DecoderRunner(load_rank(model, kernels=kernels, max_model_len=512))
    request = Request(range(_CONTEXT), Sampling(max_tokens=1, temperature=0))
    blocks = list(range(-(-_CONTEXT // BLOCK_SIZE)))
    runner.run([Chunk(request, 0, _CONTEXT, blocks, [], samples=True)])
    step = [Chunk(request, _CONTEXT - 1, _CONTEXT, blocks, [], samples=True)]
    language = model.description.language
    saved = step_weights(language) * (2 - weight_bytes(kernels))
    read, ours, limits = decode_bytes(language, 1, _CONTEXT, 2) - saved, [], []
    for _ in range(rounds):
        limits.append(memory.bandwidth() / 1e9)
        ours.append(read / median_seconds(partial(runner.run, step), 20) / 1e9)
    title = "Decode at InternVL3-1B shapes, one stream"
    yield Limited(title, "GB/s", ours, limits, "memory bandwidth", least=0.7)


def scheduler(rounds: int, _scratch: Path) -> Iterator[Limited]:
    settle_heap()  # as a decoder does
    few, many = zip(*((_step_ms(256), _step_ms(2560)) for _ in range(rounds)), strict=True)
    yield Limited("Scheduler step, 256 running", "ms", few, [1] * rounds, "the goal", most=1)
    # Linear, with a quarter to spare for the larger working set.
    tenfold = [10 * each for each in few]
    yield Limited(
        "Scheduler step, 2,560 running", "ms", many, tenfold, "ten times 256's", most=1.25
    )


def _step_ms(running: int) -> float:
    """The mean over three blocks of tokens, so that taking and publishing blocks count."""
    pool = BlockPool(running * (_CONTEXT // BLOCK_SIZE + 8), BLOCK_SIZE)
    planner = Scheduler(pool, EmbeddingBuffer(1 << 20), running * 2 * _CONTEXT, running)
    for index in range(running):
        prompt = [index] * (_CONTEXT + index % BLOCK_SIZE)
        planner.add(Request(prompt, Sampling(max_tokens=1000)))
    weights = np.ones(_WEIGHT_BYTES, np.uint8)

    def step_seconds() -> float:
        start = time.perf_counter()
        step = planner.next_step()
        paused = time.perf_counter()
        weights.max()  # as the model does, it pushes the scheduler's objects out of the caches
        resumed = time.perf_counter()
        planner.commit(step, [1] * len(step))
        if len(step) != running:
            raise RuntimeError(f"not all {running} requests were running")
        del step
        return time.perf_counter() - resumed + paused - start

    step_seconds()  # the prompts
    return 1e3 * mean(step_seconds() for _ in range(3 * BLOCK_SIZE))
