"""Runs all tiers on this machine as child processes, which live and end together."""

import asyncio
import json
import os
import signal
import sys
import tempfile
from asyncio.subprocess import PIPE, Process
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

from tilewire.cli.flags import command_line, flag_names
from tilewire.errors import StartupError
from tilewire.model.catalog import describe
from tilewire.model.files import locate
from tilewire.settings import DecoderSettings, EncoderSettings, GatewaySettings

_SETTINGS = {"encoder": EncoderSettings, "decoder": DecoderSettings, "gateway": GatewaySettings}
_STOP_SECONDS = 5.0


async def supervise(
    model: str, values: dict[str, Any], use: Callable[[str], Awaitable[None]]
) -> None:
    """Keeps the tiers up while `use` runs with the gateway's gRPC address. `values` are flags."""
    # The config first, so that a model that is not served costs no download of weights.
    describe(await asyncio.to_thread(locate, model, weights=False))
    folder = await asyncio.to_thread(locate, model, weights=True)
    children: dict[Process, str] = {}

    async def start(tier: str, **own: Any) -> Process:
        names = [*flag_names(_SETTINGS[tier]), "log_level"]
        child = await _spawn(tier, str(folder.absolute()), *command_line(values | own, names))
        children[child] = tier
        return child

    # Workers listen on sockets in a private folder: no port to clash, none for others to reach.
    with tempfile.TemporaryDirectory(prefix="tilewire-") as sockets:
        try:
            for tier in ("encoder", "decoder"):
                paths = [f"{sockets}/{tier}-{index}" for index in range(values[f"{tier}s"])]
                for path in paths:
                    await start(tier, grpc_socket=path)
                values = values | {tier: tuple(f"unix:{path}" for path in paths)}
            gateway = await start(
                "gateway", served_model_name=values.get("served_model_name") or model
            )
            await _until_one_ends(children, _when_ready(gateway, use))
        finally:
            await _stop(children)


async def _spawn(tier: str, *arguments: str) -> Process:
    return await asyncio.create_subprocess_exec(
        # -P: a file in the user's folder must not stand in for a module.
        *(sys.executable, "-P", "-m", "tilewire", tier, "--supervised", *arguments),
        stdin=PIPE,
        stdout=PIPE if tier == "gateway" else sys.stderr,
        # Flags are passed on already resolved, and Ctrl-C reaches the tiers only through us.
        env={name: value for name, value in os.environ.items() if not name.startswith("TILEWIRE_")},
        start_new_session=True,
    )


async def _when_ready(gateway: Process, use: Callable[[str], Awaitable[None]]) -> None:
    assert gateway.stdout is not None
    if not (line := await gateway.stdout.readline()):
        raise _ended("gateway", await gateway.wait())
    await use(json.loads(line)["grpc"])


async def _until_one_ends(children: dict[Process, str], work: Awaitable[None]) -> None:
    async def watch(child: Process, tier: str) -> None:
        raise _ended(tier, await child.wait())

    tasks = [
        asyncio.ensure_future(work),
        *(asyncio.create_task(watch(*c)) for c in children.items()),
    ]
    try:
        await next(asyncio.as_completed(tasks))
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


def _ended(tier: str, status: int) -> StartupError:
    if status < 0:
        return StartupError(f"the {tier} was ended by {signal.Signals(-status).name}")
    return StartupError(f"the {tier} exited with status {status}; its own message is above")


async def _stop(children: dict[Process, str]) -> None:
    async def stop(child: Process) -> None:
        with suppress(ProcessLookupError):
            child.terminate()
            try:
                await asyncio.wait_for(child.wait(), _STOP_SECONDS)
            except TimeoutError:
                child.kill()
                await child.wait()

    # The gateway first, or it would report the others as lost.
    await asyncio.gather(*(stop(child) for child, tier in children.items() if tier == "gateway"))
    await asyncio.gather(*(stop(child) for child, tier in children.items() if tier != "gateway"))
