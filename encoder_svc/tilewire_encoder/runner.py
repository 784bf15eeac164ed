"""Runs the tower on a batch of tiles."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from tilewire.embeddings import Embeddings
from tilewire.errors import Reason, ReplicaLostError, RequestError, StartupError, non_finite
from tilewire.internal.v1.encoder_pb2 import Dtype, PullResponse
from tilewire.model.opening import OpenModel
from tilewire.model.weights import read_weights
from tilewire_encoder.batcher import Encoded
from tilewire_encoder.cores import Cores
from tilewire_encoder.pixels import Pixels
from tilewire_encoder.tower import VisionTower
from tilewire_kernels.comparison import compare_tower_kernels
from tilewire_kernels.reference import Kernels

logger = logging.getLogger(__name__)

_GPU_BATCH_TILES = 16


class Runner:
    def __init__(self, model: OpenModel, kernels: Kernels, batch_tiles: int | None = None) -> None:
        self.on_gpu = kernels.device.type == "cuda"
        self.fingerprints = model.checkpoint.fingerprints()
        self._cores = Cores(torch.get_num_threads())
        self.queues = kernels.queues
        self.batches_at_once = 2 if self.queues else min(2, self._cores.count)
        # On a CPU, more only pushes activations out of the cache, and holds finished tiles back.
        usual = _GPU_BATCH_TILES if self.on_gpu else max(1, self._cores.count // 4)
        self.batch_tiles = batch_tiles or usual
        self._kernels = kernels
        self._tile_size = model.description.tiling.tile_size
        logger.info("computing in %s", kernels)
        tower = model.description.tower
        positions = (self._tile_size // tower.patch_size) ** 2 + 1
        StartupError.raise_any(
            compare_tower_kernels(kernels, tower.width, tower.heads, positions, tower.patch_size)
        )
        with read_weights(model.checkpoint, "vision") as weights:
            self._tower = VisionTower(model.description, weights, kernels)

    def warm_up(self) -> None:
        """On a GPU at every batch size, since cuDNN's attention compiles for each.

        The largest comes first, and torch keeps its memory, so a decoder beside it sees that.
        """
        grey = np.full((self._tile_size, self._tile_size, 3), 128, np.uint8)
        for count in range(self.batch_tiles if self.on_gpu else 1, 0, -1):
            if isinstance(outcome := self.run([grey] * count)[0], RequestError):
                raise StartupError(f"the self-test failed: {outcome}")

    def run(self, tiles: Sequence[Pixels]) -> list[Encoded]:
        return self.launch(tiles)()

    def launch(self, tiles: Sequence[Pixels]) -> Callable[[], list[Encoded]]:
        """Queues the work. The function, on any thread, waits for each tile's outcome."""
        with self._guard(), self._cores.sharing():
            try:
                rows, finite = self._queue(tiles)
            except torch.OutOfMemoryError:
                rows = None  # the halves run outside this block, whose traceback holds the memory
        if rows is None:
            return self._launch_halves(tiles)

        def collect() -> list[Encoded]:
            with self._guard():
                return list(map(self._outcome, rows(), finite().tolist()))

        return collect

    @torch.inference_mode()
    def _queue(self, tiles: Sequence[Pixels]) -> tuple[Callable[[], Tensor], Callable[[], Tensor]]:
        transfers = self._kernels.transfers
        pixels = transfers.upload_aside(torch.from_numpy(np.stack(tiles)))
        rows = self._tower(pixels, self._cores.take_share).unflatten(0, (len(tiles), -1))
        return transfers.download(rows), transfers.download(rows.isfinite().flatten(1).all(1))

    def _launch_halves(self, tiles: Sequence[Pixels]) -> Callable[[], list[Encoded]]:
        if len(tiles) == 1:
            error = RequestError(
                Reason.OVERLOADED,
                "the encoder's GPU has no memory left for one tile; try again, and if a decoder "
                "shares it, lower --gpu-memory-utilization",
            )
            return lambda: [error]
        logger.warning("%d tiles at once ran out of memory; lower --max-batch-tiles", len(tiles))
        half = len(tiles) // 2
        first, second = self.launch(tiles[:half]), self.launch(tiles[half:])
        return lambda: first() + second()

    @contextmanager
    def _guard(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if self._kernels.transfers.is_lost():
                raise ReplicaLostError(f"{self._kernels.device} failed with {error!r}") from error
            raise

    def _outcome(self, tile: Tensor, finite: bool) -> Encoded:
        if not finite:
            return non_finite("encoder", self._kernels.dtype_name)
        header = PullResponse(
            rows=tile.shape[0],
            width=tile.shape[1],
            dtype=Dtype.Value(f"DTYPE_{self._kernels.dtype_name.upper()}"),
            vision_fingerprint=self.fingerprints.vision,
        )
        return Embeddings(header, tile.flatten().view(torch.uint8).numpy().data)
