"""All replicas of another tier: finds them, polls them, and forgets those that have gone."""

import asyncio
import logging
from collections.abc import Sequence

from tilewire.internal.v1.replica_pb2 import Fingerprints
from tilewire.serving.discovery import Discovery
from tilewire.serving.replicas import Replica, State
from tilewire.serving.rpc import tier_channel
from tilewire.serving.tls import Identity
from tilewire.settings import TierSettings

logger = logging.getLogger(__name__)

_DISCOVERY_SECONDS = 2.0
_POLL_SECONDS, _POLL_SECONDS_WHILE_DOWN = 0.5, 0.1


class Fleet:
    def __init__(
        self, tier: str, sources: Sequence[str], expected: Fingerprints, settings: TierSettings
    ) -> None:
        self.tier = tier
        self.sources = sources
        self.listed: list[Replica] = []
        self._known: dict[str, Replica] = {}  # with those that are no longer listed but still run
        self._discovery = Discovery(sources)
        self._expected = expected
        self._identity = Identity.between_tiers(settings)
        self._stall_seconds = settings.stall_timeout

    @property
    def ready(self) -> list[Replica]:
        """Each once, even if it has two addresses."""
        return list({r.id: r for r in self.listed if r.state is State.READY}.values())

    def find(self, replica_id: str) -> Replica | None:
        """Also one that drains or is no longer listed, as it may still hold an image."""
        answering = (r for r in self._known.values() if r.state is not State.DOWN)
        return next((replica for replica in answering if replica.id == replica_id), None)

    async def watch(self) -> None:
        async with asyncio.TaskGroup() as polls:
            while True:
                addresses = await self._discovery.addresses()
                for address in addresses:
                    if address not in self._known:
                        polls.create_task(self._poll(self._meet(address)))
                self.listed = [self._known[address] for address in addresses]
                await asyncio.sleep(_DISCOVERY_SECONDS)

    def _meet(self, address: str) -> Replica:
        channel = tier_channel(address, self.tier, self._identity)
        replica = Replica(address, self.tier, channel, self._expected, self._stall_seconds)
        self._known[address] = replica
        return replica

    async def _poll(self, replica: Replica) -> None:
        while replica in self.listed or replica.state is not State.DOWN:
            await replica.refresh()
            # With nowhere else to go, a step that is only slow had better finish.
            if replica.state is State.STALLED and self.ready:
                replica.abandon_calls()
            is_down = replica.state is State.DOWN
            await asyncio.sleep(_POLL_SECONDS_WHILE_DOWN if is_down else _POLL_SECONDS)
        logger.info("the %s at %s has left", self.tier, replica.address)
        del self._known[replica.address]
        replica.abandon_calls()
        await replica.channel.close()
