"""`tilewire decoder`: starts this machine's ranks, and times their steps from outside.

A frozen process cannot time itself, and a collective's own timeout cannot be relied on. When a
rank dies or a step stalls, all ranks here are killed. Other machines' watchdogs then see the same.
"""

import asyncio
import logging
import os
import socket
import time
from asyncio.subprocess import Process
from itertools import count
from pathlib import Path
from typing import Any

from tilewire.cli.children import drain, how_it_ended, spawn, stop
from tilewire.cli.flags import LOG_FLAGS, command_line, flag_names
from tilewire.cli.surroundings import private_folder
from tilewire.errors import StartupError
from tilewire.model.opening import open_model
from tilewire.progress import START_SECONDS, Progress
from tilewire.serving.lifetime import until_one_ends, until_sigterm
from tilewire.serving.rpc import host_and_port
from tilewire.settings import DecoderSettings
from tilewire.sharding import plan_shards

logger = logging.getLogger(__name__)

_POLL_SECONDS, _REPORT_SECONDS = 0.1, 30
_LONGEST_POLL_SECONDS = 0.5
TORCHRUN_RANKS = {"RANK", "LOCAL_RANK", "WORLD_SIZE"}


async def watch_group(settings: DecoderSettings, logging_flags: dict[str, Any]) -> None:
    opened = await asyncio.to_thread(
        open_model, settings.model, settings.load_format, settings.lora
    )
    size, places = _places(settings)
    plan_shards(opened.description.language, size)  # refuses a size that cannot work
    flags = command_line(
        vars(settings) | logging_flags | {"tensor_parallel_size": size},
        [*flag_names(DecoderSettings), *LOG_FLAGS],
    )

    ranks: dict[int, Process] = {}
    with private_folder() as folder:
        environment, meeting = dict(os.environ), "env://"
        if size > 1:
            environment.setdefault("OMP_NUM_THREADS", str(max(1, _cores() // len(places))))
        if len(places) == size:  # all here: they meet through a file, and listen only on loopback
            meeting = Path(folder, "meeting").as_uri()
            environment["GLOO_SOCKET_IFNAME"] = socket.if_indextoname(1)
            environment.setdefault("NCCL_SOCKET_IFNAME", socket.if_indextoname(1))
        else:
            environment |= {
                "MASTER_ADDR": settings.master_addr,
                "MASTER_PORT": str(settings.master_port),
            }

        progress = {rank: Progress(Path(folder, str(rank))) for rank in places}
        try:
            for rank, local_rank in places.items():
                own = [
                    "--as-rank",
                    str(rank),
                    str(local_rank),
                    meeting,
                    str(Path(folder, str(rank))),
                ]
                ranks[rank] = await spawn(
                    "decoder", str(opened.folder.absolute()), *flags, *own, environment=environment
                )
            deaths = (_death(rank, child, progress[rank]) for rank, child in ranks.items())
            stall = asyncio.create_task(_stall(progress, settings.step_timeout))
            stops = until_sigterm(), _until_a_rank_wants_a_drain(progress)
            slow_start = _report_slow_start(progress, settings, len(places) == size)
            await until_one_ends(*stops, slow_start, asyncio.shield(stall), *deaths)
            if _are_all_starting(progress):
                logger.info("stopped while starting, with nothing to drain")
                return
            if 0 not in ranks:
                logger.info("the group drains, and ends when rank 0 has finished its calls")
            await until_one_ends(stall, drain([*ranks.values()], settings.drain_timeout))
        finally:
            await stop(ranks.values(), gently=False)  # a frozen rank heeds nothing gentler


def _places(settings: DecoderSettings) -> tuple[int, dict[int, int]]:
    """The group's size, and the local rank of each rank that runs here."""
    size, nodes = settings.tensor_parallel_size, settings.nnodes
    if os.environ.keys() >= TORCHRUN_RANKS:  # which starts this command once for each rank
        world = int(os.environ["WORLD_SIZE"])
        if size not in (1, world):
            raise StartupError(
                f"--tensor-parallel-size is {size}, but torchrun started {world} ranks"
            )
        return world, {int(os.environ["RANK"]): int(os.environ["LOCAL_RANK"])}
    if size % nodes or settings.node_rank >= nodes:
        raise StartupError(
            f"--nnodes {nodes} must divide --tensor-parallel-size {size}, and be more than "
            f"--node-rank {settings.node_rank}"
        )
    each = size // nodes
    return size, {settings.node_rank * each + local: local for local in range(each)}


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


async def _death(rank: int, child: Process, progress: Progress) -> None:
    ending = how_it_ended(await child.wait())
    when = f"in step {progress.step}" if progress.step else "while starting"
    raise StartupError(f"rank {rank} {ending} {when}")


def _are_all_starting(progress: dict[int, Progress]) -> bool:
    return not any(each.step for each in progress.values())


async def _until_a_rank_wants_a_drain(progress: dict[int, Progress]) -> None:
    while not any(each.wants_drain for each in progress.values()):  # noqa: ASYNC110
        await asyncio.sleep(_POLL_SECONDS)


async def _report_slow_start(
    progress: dict[int, Progress], settings: DecoderSettings, are_all_here: bool
) -> None:
    address = host_and_port(settings.master_addr, settings.master_port)
    what = "load" if are_all_here else f"meet at {address} (--master-addr) and load"
    for seconds in count(_REPORT_SECONDS, _REPORT_SECONDS):
        await asyncio.sleep(_REPORT_SECONDS)
        if _are_all_starting(progress):
            logger.info(
                "still waiting for all ranks to %s (%d of %d s)", what, seconds, START_SECONDS
            )


async def _stall(progress: dict[int, Progress], step_seconds: float) -> None:
    now, seen = 0.0, dict.fromkeys(progress, (0, 0.0))
    while True:
        before = time.monotonic()
        await asyncio.sleep(_POLL_SECONDS)
        # A pause that stops the watchdog too, as of a whole container, is no fault of a step.
        now += min(time.monotonic() - before, _LONGEST_POLL_SECONDS)
        steps = {rank: each.step for rank, each in progress.items()}
        for rank, step in steps.items():
            if step != seen[rank][0]:
                seen[rank] = step, now
            elif not step and now - seen[rank][1] > START_SECONDS:
                raise StartupError(f"rank {rank} did not start within {START_SECONDS} s")
            elif step and now - seen[rank][1] > step_seconds:
                latest = max(steps.values())
                behind = [rank for rank, step in steps.items() if step < latest]
                raise StartupError(
                    f"step {latest} did not end within {step_seconds:g} s"
                    f"{f' (ranks {behind} never began it)' if behind else ''}, so the group stops; "
                    "if steps are only slow, raise --step-timeout or lower --max-num-batched-tokens"
                )
