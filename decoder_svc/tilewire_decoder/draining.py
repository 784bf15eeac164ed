"""SIGTERM on any machine of a group drains all of it, and rank 0 says when that is over."""

import asyncio
import logging

from tilewire.errors import ReplicaLostError
from tilewire.progress import HEARTBEAT_SECONDS, Progress
from tilewire.serving.lifetime import until_sigterm
from tilewire.serving.worker import ModelThread
from tilewire.settings import RankPlace
from tilewire_decoder.group import Group
from tilewire_decoder.rank import Rank

logger = logging.getLogger(__name__)


async def follow_until_drained(rank: Rank, thread: ModelThread) -> None:
    """The other ranks go on until rank 0 has left, which fails their step."""
    sigterm = asyncio.create_task(until_sigterm())
    sigterm.add_done_callback(
        lambda _: asyncio.get_running_loop().run_in_executor(None, rank.group.ask_for_drain)
    )
    try:
        await thread.run(rank.follow)
    except ReplicaLostError:
        if not sigterm.done():
            raise


async def relay_drain(group: Group, place: RankPlace, progress: Progress) -> None:
    """On rank 0. It goes through the watchdog, which must expect its ranks to end."""
    if place.meeting == "env://":  # otherwise all ranks have one watchdog
        while not await asyncio.to_thread(group.is_asked_to_drain):  # noqa: ASYNC110
            await asyncio.sleep(HEARTBEAT_SECONDS)
        logger.info("another rank got SIGTERM, so the group drains")
        progress.ask_for_drain()
    await asyncio.Future()
