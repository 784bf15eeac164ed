"""Runs the tower on a batch of tiles. All of it happens on the model thread."""

import logging
from collections.abc import Sequence

import numpy as np
import torch

from tilewire.errors import RequestError, StartupError, non_finite
from tilewire.internal.v1.encoder_pb2 import Dtype, PullResponse
from tilewire.model.opening import OpenModel
from tilewire.model.weights import read_weights
from tilewire_encoder.pixels import Pixels
from tilewire_encoder.tower import VisionTower
from tilewire_kernels.choice import NoDeviceError, choose_device, choose_kernels

logger = logging.getLogger(__name__)


class Runner:
    def __init__(self, model: OpenModel, dtype: str, device: str) -> None:
        try:
            kernels = choose_kernels(dtype, choose_device(device))
        except NoDeviceError as error:
            raise StartupError(str(error)) from error
        self.fingerprints = model.checkpoint.fingerprints()
        # A larger batch only pushes activations out of the cache, and holds finished tiles back.
        self.batch_tiles = max(1, torch.get_num_threads() // 2)
        self._dtype_name = kernels.dtype_name
        self._tile_size = model.description.tiling.tile_size
        logger.info("computing in %s", kernels)
        with read_weights(model.checkpoint, "vision") as weights:
            self._tower = VisionTower(model.description, weights, kernels)

    def self_test(self) -> None:
        (outcome,) = self.run([np.full((self._tile_size, self._tile_size, 3), 128, np.uint8)])
        if isinstance(outcome, RequestError):
            raise StartupError(f"the self-test failed: {outcome}")

    @torch.inference_mode()
    def run(self, tiles: Sequence[Pixels]) -> list[PullResponse | RequestError]:
        """Each tile's embeddings, ready to send but for the tile's index."""
        rows = self._tower(torch.from_numpy(np.stack(tiles))).cpu()
        return [self._message(tile) for tile in rows.chunk(len(tiles))]

    def _message(self, tile: torch.Tensor) -> PullResponse | RequestError:
        if not tile.isfinite().all():
            return non_finite("encoder", self._dtype_name)
        return PullResponse(
            rows=tile.shape[0],
            width=tile.shape[1],
            dtype=Dtype.Value(f"DTYPE_{self._dtype_name.upper()}"),
            vision_fingerprint=self.fingerprints.vision,
            data=tile.view(torch.uint8).numpy().tobytes(),
        )
