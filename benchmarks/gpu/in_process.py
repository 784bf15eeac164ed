"""Tilewire's tower and decoder steps, with no wire between them."""

from collections.abc import Sequence
from pathlib import Path

import torch

from benchmarks.gpu.work import PHOTO, TILES, Work
from tests.support.ranks import load_rank
from tilewire.images import open_image
from tilewire.model.opening import open_model
from tilewire.model.weights import read_weights
from tilewire.sampling import Sampling
from tilewire_decoder.runner import Runner
from tilewire_decoder.scheduling.request import Request
from tilewire_decoder.scheduling.step import Chunk, Inlay
from tilewire_encoder.pixels import cut_tiles
from tilewire_encoder.tower import VisionTower
from tilewire_kernels.choice import choose_kernels
from tilewire_kernels.paging import BLOCK_SIZE

_DECODE_STEPS = 20


class Tower:
    def __init__(self, folder: Path, work: Work) -> None:
        model, self._work = open_model(str(folder), "dummy"), work
        self._tiling = model.description.tiling
        with read_weights(model.checkpoint, "vision") as weights:
            kernels = choose_kernels(work.dtype, work.device)
            self._tower = VisionTower(model.description, weights, kernels)

    def _pixels(self) -> torch.Tensor:
        with open_image(PHOTO) as image:
            grid = self._tiling.plan(image.upright_size, TILES - 1).grid
        tiles = cut_tiles(PHOTO, self._tiling, TILES - 1, grid)
        assert len(tiles) == TILES
        return torch.stack([torch.tensor(tile) for tile in tiles]).to(self._work.device)

    def from_the_file(self) -> torch.Tensor:
        return self._tower(self._pixels())

    def seconds(self) -> float:
        pixels = self._pixels()
        return self._work.seconds(lambda: self._tower(pixels))


class Decoder:
    def __init__(self, folder: Path, work: Work) -> None:
        self._work, self._blocks_each = work, -(-(work.context + work.answer) // BLOCK_SIZE)
        rank = load_rank(
            open_model(str(folder), "dummy"),
            kernels=choose_kernels(work.dtype, work.device),
            max_num_seqs=work.clients,
            max_model_len=self._blocks_each * BLOCK_SIZE,
            gpu_memory_utilization=0.6,
        )
        assert rank.blocks >= work.clients * self._blocks_each, "the GPU is too small"
        self._runner = Runner(rank)

    def _chunk(self, sequence: int, start: int, end: int, inlays: Sequence[Inlay] = ()) -> Chunk:
        tokens = [(sequence + at) % 256 for at in range(end)]
        blocks = range(sequence * self._blocks_each, (sequence + 1) * self._blocks_each)
        request = Request(tokens, Sampling(max_tokens=1, temperature=0))
        return Chunk(request, start, end, list(blocks), inlays, samples=True)

    def prefill_seconds(self) -> float:
        step = [self._chunk(0, 0, self._work.context)]
        return self._work.seconds(lambda: self._runner.run(step))

    def first_token_seconds(self, tower: Tower, prompt_tokens: int) -> float:
        def run() -> None:
            rows = tower.from_the_file()
            self._runner.run([self._chunk(0, 0, prompt_tokens, [Inlay(1, rows, 0, len(rows))])])

        return self._work.seconds(run)

    def decode_seconds(self, batch: int) -> float:
        """A step with its sampling, overlapped as the engine does it."""
        context, runner = self._work.context, self._runner
        for sequence in range(batch):  # so that the cache holds real values
            runner.run([self._chunk(sequence, 0, context)])
        step = [self._chunk(sequence, context - 1, context) for sequence in range(batch)]

        def run() -> None:
            collect = runner.sample(step, runner.forward(step))
            for _ in range(_DECODE_STEPS - 1):
                logits = runner.forward(step)
                collect()
                collect = runner.sample(step, logits)
            collect()

        return self._work.seconds(run) / _DECODE_STEPS
