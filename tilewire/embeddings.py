"""A tile's PullResponse, written with one copy of its numbers and read with none.

Through protobuf they would be copied four times on the encoder and twice on the decoder, which
costs more than gRPC itself. What travels is still an ordinary PullResponse.
"""

from dataclasses import dataclass
from typing import Self

from tilewire.internal.v1.encoder_pb2 import PullResponse

_VARINT, _WITH_LENGTH = 0, 2  # protobuf's wire types, the only two that the message has
_DATA_TAG = PullResponse.DATA_FIELD_NUMBER << 3 | _WITH_LENGTH


@dataclass(frozen=True)
class Embeddings:
    header: PullResponse  # without its data
    data: memoryview

    def pack(self, tile: int) -> bytes:
        """Fields may come in any order, and repeat. Here the numbers start at the ninth byte."""
        size = len(self.data)
        length = [size >> shift & 0x7F | 0x80 for shift in range(0, 28, 7)] + [size >> 28]
        lead = PullResponse(dtype=self.header.dtype).SerializeToString()
        rest = self.header.SerializeToString() + PullResponse(tile=tile).SerializeToString()
        return b"".join([lead, bytes([_DATA_TAG, *length]), self.data, rest])

    @classmethod
    def unpack(cls, message: bytes) -> Self:
        at = 0
        while (field := at) < len(message):
            tag, at = _varint(message, at)
            if tag & 7 not in (_VARINT, _WITH_LENGTH):
                raise ValueError(f"a tile has a field of wire type {tag & 7}")
            value, start = _varint(message, at)
            at = start + value * (tag & 7 == _WITH_LENGTH)
            if tag == _DATA_TAG:
                header = PullResponse.FromString(message[:field] + message[at:])
                return cls(header, memoryview(message)[start:at])
        return cls(PullResponse.FromString(message), memoryview(b""))


def _varint(message: bytes, at: int) -> tuple[int, int]:
    """Its value, and where it ends."""
    end = next(end for end in range(at, at + 10) if message[end] < 0x80) + 1
    return sum((byte & 0x7F) << 7 * i for i, byte in enumerate(message[at:end])), end
