"""From --encoder and --decoder to the addresses that they stand for now."""

import asyncio
import logging
import socket
from collections.abc import Sequence

from tilewire.serving.rpc import host_and_port

logger = logging.getLogger(__name__)

_LOOKUP_SECONDS = 10


class Discovery:
    def __init__(self, sources: Sequence[str]) -> None:
        self._found = {s: [] if s.startswith("dns:") else [s] for s in sources}
        self._failing: set[str] = set()

    async def addresses(self) -> list[str]:
        await asyncio.gather(*(self._look_up(s) for s in self._found if s.startswith("dns:")))
        return list(dict.fromkeys(each for found in self._found.values() for each in found))

    async def _look_up(self, source: str) -> None:
        """A failure keeps the last answer: trouble with DNS must not retire working replicas."""
        name, _, port = source.removeprefix("dns:").lstrip("/").rpartition(":")
        lookup = asyncio.get_running_loop().getaddrinfo(name, port, type=socket.SOCK_STREAM)
        try:
            records = await asyncio.wait_for(lookup, _LOOKUP_SECONDS)
        except (OSError, UnicodeError) as error:
            if source not in self._failing:
                logger.warning("cannot look up %s (%r); trying on", source, error)
            self._failing.add(source)
        else:
            self._failing.discard(source)
            self._found[source] = sorted(host_and_port(str(r[4][0]), int(port)) for r in records)
