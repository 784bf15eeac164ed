import asyncio
import socket

import pytest

from tilewire.errors import PeerLostError
from tilewire.internal.v1.decoder_pb2 import GenerateRequest
from tilewire.internal.v1.decoder_pb2_grpc import DecoderServiceStub
from tilewire.internal.v1.replica_pb2 import Fingerprints
from tilewire.serving.replicas import Replica, send
from tilewire.serving.rpc import tier_channel

WAITS = {
    "write": lambda call: send(call, GenerateRequest()),
    "headers": lambda call: call.initial_metadata(),
    "read": lambda call: call.read(),
}


@pytest.mark.parametrize("wait", WAITS)
@pytest.mark.parametrize("loop_turns", [0, 1, 2, 20])
def test_a_call_abandoned_before_it_connects_ends_as_a_lost_peer(wait, loop_turns):
    async def use(replica):
        call = DecoderServiceStub(replica.channel).Generate()
        with replica.calling(call):
            await WAITS[wait](call)
            await call.read()

    async def abandon(address):
        async with tier_channel(address, "decoder", None) as channel, asyncio.timeout(10):
            replica = Replica(address, "decoder", channel, Fingerprints(), 1)
            using = asyncio.create_task(use(replica))
            for _ in range(1 + loop_turns):
                await asyncio.sleep(0)
            replica.abandon_calls()
            await using

    with socket.create_server(("127.0.0.1", 0)) as silent, pytest.raises(PeerLostError):
        asyncio.run(abandon(f"127.0.0.1:{silent.getsockname()[1]}"))
