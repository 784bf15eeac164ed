"""Speaks to an encoder as a gateway and a decoder would."""

import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import grpc

from tilewire.images import open_image
from tilewire.internal.v1.encoder_pb2 import Grid, PullRequest, StageRequest
from tilewire.internal.v1.encoder_pb2_grpc import EncoderServiceStub
from tilewire.internal.v1.replica_pb2 import DescribeRequest
from tilewire.internal.v1.replica_pb2_grpc import ReplicaServiceStub
from tilewire.tiles import Tiling


@asynccontextmanager
async def staged(
    channel: grpc.aio.Channel, data: bytes, tiling: Tiling
) -> AsyncIterator[PullRequest]:
    """Gives the request for all the image's tiles, under a key that no cache has."""
    info = await ReplicaServiceStub(channel).Describe(DescribeRequest(), timeout=60)
    with open_image(data) as image:
        plan = tiling.plan(image.upright_size, tiling.max_dynamic_patch)
    request = StageRequest(
        image_key=secrets.token_bytes(32),
        data=data,
        max_dynamic_patch=tiling.max_dynamic_patch,
        grid=Grid(time=1, width=plan.grid[0], height=plan.grid[1]),
        vision_fingerprint=info.fingerprints.vision,
    )
    call = EncoderServiceStub(channel).Stage(request, timeout=3600)
    try:
        await call.read()
        yield PullRequest(image_key=request.image_key, tile_count=plan.tiles)
    finally:
        call.cancel()
