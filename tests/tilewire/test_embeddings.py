"""The hand-laid form of a tile, against protobuf's own reader and writer."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tilewire.embeddings import Embeddings
from tilewire.internal.v1.encoder_pb2 import Dtype, PullResponse

NUMBERS = st.integers(0, 2**32 - 1)
HEADERS = st.fixed_dictionaries(
    {
        "rows": NUMBERS,
        "width": NUMBERS,
        "dtype": st.sampled_from(Dtype.values()[1:]),
        "vision_fingerprint": st.text(max_size=200),
    }
)
DATA = st.binary(max_size=300) | st.sampled_from([1 << 14, 1 << 21]).map(bytes)


@given(HEADERS, NUMBERS, DATA)
def test_protobuf_reads_what_is_packed(header, tile, data):
    packed = Embeddings(PullResponse(**header), memoryview(data)).pack(tile)
    assert PullResponse.FromString(packed) == PullResponse(**header, tile=tile, data=data)


@given(HEADERS, NUMBERS, DATA | st.none())
def test_what_protobuf_writes_is_unpacked(header, tile, data):
    found = Embeddings.unpack(PullResponse(**header, tile=tile, data=data).SerializeToString())
    assert (found.header, found.data) == (PullResponse(**header, tile=tile), data or b"")


@given(HEADERS, NUMBERS)
def test_unpacked_numbers_are_aligned_and_not_copied(header, tile):
    packed = Embeddings(PullResponse(**header), memoryview(bytes(64))).pack(tile)
    data = Embeddings.unpack(packed).data
    assert data.obj is packed
    assert np.frombuffer(data, np.float32).flags.aligned
