"""Runs the tower on a batch of tiles. All of it happens on the model thread."""

import logging
from collections.abc import Sequence

import numpy as np
import torch

from tilewire.errors import Reason, RequestError
from tilewire.internal.v1.encoder_pb2 import Dtype, PullResponse
from tilewire.model.checkpoint import Checkpoint
from tilewire.model.description import Description
from tilewire.model.weights import read_weights
from tilewire_encoder.pixels import Pixels
from tilewire_encoder.towers.siglip import Siglip
from tilewire_kernels.choice import choose_kernels

logger = logging.getLogger(__name__)

_TOWERS = {"siglip": Siglip}


class Runner:
    def __init__(self, description: Description, checkpoint: Checkpoint, dtype: str) -> None:
        kernels = choose_kernels(dtype)
        self.fingerprints = checkpoint.fingerprints(description)
        # A larger batch only pushes activations out of the cache, and holds finished tiles back.
        self.batch_tiles = max(1, torch.get_num_threads() // 2)
        self._dtype_name = str(kernels.dtype).removeprefix("torch.")
        logger.info("computing in %s with the %s kernels", self._dtype_name, kernels.name)
        with read_weights(checkpoint, description.tower.prefixes, "vision") as weights:
            self._tower = _TOWERS[description.tower.family](description, weights, kernels)

    @torch.inference_mode()
    def run(self, tiles: Sequence[Pixels]) -> list[PullResponse | RequestError]:
        """Each tile's embeddings, ready to send but for the tile's index."""
        rows = self._tower(torch.from_numpy(np.stack(tiles))).cpu()
        return [self._message(tile) for tile in rows.chunk(len(tiles))]

    def _message(self, tile: torch.Tensor) -> PullResponse | RequestError:
        if not tile.isfinite().all():
            return RequestError(
                Reason.NON_FINITE,
                f"the encoder computed non-finite embeddings in {self._dtype_name}; "
                "check that the checkpoint is undamaged",
            )
        return PullResponse(
            rows=tile.shape[0],
            width=tile.shape[1],
            dtype=Dtype.Value(f"DTYPE_{self._dtype_name.upper()}"),
            vision_fingerprint=self.fingerprints.vision,
            data=tile.view(torch.uint8).numpy().tobytes(),
        )
