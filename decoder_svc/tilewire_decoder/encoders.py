"""Pulls tiles from encoders, and checks each one against its span before anything uses it."""

import asyncio
from collections.abc import AsyncGenerator, Sequence

import torch
from torch import Tensor

from tilewire.errors import Reason, RequestError
from tilewire.floats import count_non_finite
from tilewire.internal.v1 import encoder_pb2
from tilewire.internal.v1.encoder_pb2 import PullRequest, PullResponse
from tilewire.internal.v1.encoder_pb2_grpc import EncoderServiceStub
from tilewire.serving.replicas import Replica
from tilewire.serving.status import status_as_errors
from tilewire_decoder.scheduling.request import Tile
from tilewire_kernels.reference import Kernels

_DTYPES = {
    encoder_pb2.DTYPE_FLOAT32: (torch.float32, "F32"),
    encoder_pb2.DTYPE_BFLOAT16: (torch.bfloat16, "BF16"),
    encoder_pb2.DTYPE_FLOAT16: (torch.float16, "F16"),
}


def _mismatch(problem: str) -> RequestError:
    return RequestError(
        Reason.MISMATCH, f"the encoder {problem}; start all tiers from the same checkpoint"
    )


class Encoders:
    """Only those that this decoder was given: a span names an encoder, and is no address."""

    def __init__(
        self, replicas: Sequence[Replica], vision_fingerprint: str, width: int, kernels: Kernels
    ) -> None:
        self._replicas = replicas
        self._fingerprint = vision_fingerprint
        self._width = width
        self._kernels = kernels

    async def pull(
        self, encoder: str, image_key: bytes, tiles: Sequence[Tile], timeout: float | None
    ) -> AsyncGenerator[Tensor, None]:
        """Yields [rows, width] for each of `tiles`, which are consecutive."""
        stub = EncoderServiceStub((await self._find(encoder)).channel)
        request = PullRequest(image_key=image_key, first_tile=tiles[0].index, tile_count=len(tiles))
        call = stub.Pull(request, timeout=timeout)
        expected, received = sum(tile.rows for tile in tiles), 0
        try:
            with status_as_errors("encoder"):
                for tile in tiles:
                    message = await call.read()
                    if not isinstance(message, PullResponse):
                        raise _mismatch(f"sent {received} rows for {expected} placeholders")
                    received += message.rows
                    embeddings = await asyncio.to_thread(self._receive, message, tile)
                    # Before the last tile is let go, or the answer could outrun this check.
                    if tile is tiles[-1] and isinstance(extra := await call.read(), PullResponse):
                        raise _mismatch(
                            f"sent {received + extra.rows} rows for {expected} placeholders"
                        )
                    yield embeddings
        finally:
            call.cancel()

    async def _find(self, encoder: str) -> Replica:
        def known() -> Replica | None:
            return next((r for r in self._replicas if r.info.replica_id == encoder), None)

        if not known():  # the gateway may have met a new replica first
            await asyncio.gather(*(replica.refresh(patient=True) for replica in self._replicas))
        if replica := known():
            return replica
        raise RequestError(
            Reason.UNAVAILABLE,
            "the decoder cannot reach the encoder that holds it; "
            "give gateways and decoders the same --encoder addresses",
        )

    def _receive(self, message: PullResponse, tile: Tile) -> Tensor:
        rows, kernels = self._check(message, tile), self._kernels
        if kernels.device.type == "cpu":
            return rows
        return kernels.transfers.upload_aside(rows.to(kernels.dtype))

    def _check(self, message: PullResponse, tile: Tile) -> Tensor:
        name, data = f"tile {tile.index + 1}", bytearray(message.data)
        if message.vision_fingerprint != self._fingerprint:
            raise _mismatch(
                f"has the fingerprint {message.vision_fingerprint}, but the decoder's model "
                f"needs {self._fingerprint}"
            )
        if message.tile != tile.index:
            raise _mismatch(f"sent tile {message.tile + 1} in place of {name}")
        if message.rows != tile.rows:
            raise _mismatch(f"sent {message.rows} rows for the {tile.rows} placeholders of {name}")
        if message.width != self._width:
            raise _mismatch(f"sent rows {message.width} wide, but the decoder's are {self._width}")
        if message.dtype not in _DTYPES:
            raise _mismatch(f"sent the unknown dtype {message.dtype}")
        dtype, dtype_name = _DTYPES[message.dtype]
        values = tile.rows * self._width
        if len(data) != values * dtype.itemsize:
            raise _mismatch(f"sent {len(data)} bytes for {name}, not {values * dtype.itemsize}")
        # In numpy, as torch would start a second pool of threads beside the model's.
        if bad := count_non_finite(data, dtype_name):
            raise RequestError(
                Reason.NON_FINITE,
                f"the encoder sent {bad} non-finite values among the {values} of {name}; "
                "check its checkpoint and its --dtype",
            )
        return torch.frombuffer(data, dtype=dtype).view(tile.rows, self._width)
