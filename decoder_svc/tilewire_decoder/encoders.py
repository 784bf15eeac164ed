"""Pulls tiles from encoders, and checks each one against its span before anything uses it."""

import asyncio
import warnings
from collections.abc import AsyncGenerator, Callable, Sequence

import torch
from torch import Tensor

from tilewire.embeddings import Embeddings
from tilewire.errors import PeerLostError, Reason, RequestError
from tilewire.floats import count_non_finite
from tilewire.internal.v1 import encoder_pb2
from tilewire.internal.v1.encoder_pb2 import PullRequest
from tilewire.serving import tracing
from tilewire.serving.fleet import Fleet
from tilewire.serving.rpc import DECODED_HEADER
from tilewire_decoder.scheduling.request import Tile
from tilewire_kernels.native.finite import has_non_finite
from tilewire_kernels.native.library import runnable_libraries
from tilewire_kernels.reference import Kernels

# Nothing writes to a tile, so its tensor may share the message's bytes.
warnings.filterwarnings("ignore", "The given buffer is not writable", module=__name__)

_PULL = f"/{encoder_pb2.DESCRIPTOR.services_by_name['EncoderService'].full_name}/Pull"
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
    """Only those that this decoder was given: an assignment has an id, never an address."""

    def __init__(self, fleet: Fleet, vision_fingerprint: str, width: int, kernels: Kernels) -> None:
        self._fleet = fleet
        self._fingerprint = vision_fingerprint
        self._width = width
        self._kernels = kernels
        self._library = next(iter(runnable_libraries()), None)

    async def pull(
        self,
        encoder: str,
        image_key: bytes,
        tiles: Sequence[Tile],
        tiles_ahead: int,
        on_decoded: Callable[[], None],
    ) -> AsyncGenerator[Tensor, None]:
        """Yields [rows, width] for each of `tiles`, which are consecutive.

        Its deadline is the Generate call's, whose end cancels it.
        """
        if not (replica := self._fleet.find(encoder)):
            raise PeerLostError("the decoder cannot reach the encoder that holds it; try again")
        request = PullRequest(
            image_key=image_key,
            first_tile=tiles[0].index,
            tile_count=len(tiles),
            tiles_ahead=tiles_ahead,
        )
        method = replica.channel.unary_stream(
            _PULL, PullRequest.SerializeToString, Embeddings.unpack
        )
        call = method(request, metadata=tracing.outgoing())
        expected, received = sum(tile.rows for tile in tiles), 0
        with replica.calling(call):
            if (await call.initial_metadata()).get(DECODED_HEADER):
                on_decoded()
            for tile in tiles:
                message = await call.read()
                if not isinstance(message, Embeddings):
                    raise _mismatch(f"sent {received} rows for {expected} placeholders")
                received += message.header.rows
                embeddings = await self._place(self._check(message, tile))
                # Before the last tile is let go, or the answer could outrun this check.
                if tile is tiles[-1] and isinstance(extra := await call.read(), Embeddings):
                    raise _mismatch(
                        f"sent {received + extra.header.rows} rows for {expected} placeholders"
                    )
                yield embeddings

    async def _place(self, rows: Tensor) -> Tensor:
        kernels = self._kernels
        if kernels.device.type == "cpu":
            return rows
        return await asyncio.to_thread(
            lambda: kernels.transfers.upload_aside(rows.to(kernels.dtype))
        )

    def _check(self, embeddings: Embeddings, tile: Tile) -> Tensor:
        name, message, data = f"tile {tile.index + 1}", embeddings.header, embeddings.data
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
        flat = torch.frombuffer(data, dtype=dtype)
        if flat.data_ptr() % dtype.itemsize:
            flat = torch.frombuffer(bytearray(data), dtype=dtype)
        # Not by torch, which would start a second pool of threads beside the model's.
        is_cleared = self._library and not has_non_finite(self._library, flat)
        if not is_cleared and (bad := count_non_finite(data, dtype_name)):
            raise RequestError(
                Reason.NON_FINITE,
                f"the encoder sent {bad} non-finite values among the {values} of {name}; "
                "check its checkpoint and its --dtype",
            )
        return flat.view(tile.rows, self._width)
