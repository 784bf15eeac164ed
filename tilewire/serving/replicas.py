"""The replicas of another tier, as seen from this one."""

import asyncio
import logging
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

import grpc

from tilewire.internal.v1.replica_pb2 import DescribeRequest, DescribeResponse
from tilewire.internal.v1.replica_pb2_grpc import ReplicaServiceStub
from tilewire.serving.rpc import CHANNEL_OPTIONS

logger = logging.getLogger(__name__)

PROTOCOL_VERSION = 1
_DESCRIBE_SECONDS, _RECONNECT_SECONDS = 10.0, 2.0
_POLL_SECONDS, _POLL_SECONDS_WHILE_DOWN = 1.0, 0.1


class Replica:
    def __init__(self, address: str, tier: str, description_fingerprint: str) -> None:
        self.address = address
        self.channel = grpc.aio.insecure_channel(address, options=CHANNEL_OPTIONS)
        self.info = DescribeResponse()
        self.problem: str | None = "has not answered yet"
        self._tier = tier
        self._description_fingerprint = description_fingerprint

    async def refresh(self, patient: bool = False) -> None:
        """`patient` waits out the pause between attempts to connect."""
        timeout = _RECONNECT_SECONDS if patient else _DESCRIBE_SECONDS
        try:
            stub = ReplicaServiceStub(self.channel)
            self.info = await stub.Describe(
                DescribeRequest(), timeout=timeout, wait_for_ready=patient
            )
        except grpc.RpcError:
            problem = "does not answer" if self.info.replica_id else self.problem
        else:
            problem = self._misfit()
        if problem and problem != self.problem:
            logger.warning("the %s at %s %s", self._tier, self.address, problem)
        self.problem = problem

    async def watch(self) -> None:
        while True:
            await self.refresh()
            await asyncio.sleep(_POLL_SECONDS_WHILE_DOWN if self.problem else _POLL_SECONDS)

    def _misfit(self) -> str | None:
        if self.info.protocol_version != PROTOCOL_VERSION:
            return f"speaks protocol {self.info.protocol_version}, not {PROTOCOL_VERSION}"
        if (tier := self.info.WhichOneof("state")) != self._tier:
            return f"is of the {tier} tier"
        if (theirs := self.info.fingerprints.description) != self._description_fingerprint:
            return f"serves another model ({theirs}, not {self._description_fingerprint})"
        return None


@asynccontextmanager
async def watch_replicas(
    addresses: Sequence[str], tier: str, description_fingerprint: str
) -> AsyncIterator[list[Replica]]:
    """Keeps each replica's `info` and `problem` current within the block."""
    replicas = [Replica(address, tier, description_fingerprint) for address in addresses]
    watches = [asyncio.create_task(replica.watch()) for replica in replicas]
    try:
        yield replicas
    finally:
        for watch, replica in zip(watches, replicas, strict=True):
            watch.cancel()
            await replica.channel.close()
