"""Runs all tiers on this machine."""

import asyncio
import json
import tempfile
import time
from asyncio.subprocess import Process
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

from tilewire.cli.children import fail_when_it_ends, spawn, stop, until_one_ends
from tilewire.cli.flags import command_line, flag_names
from tilewire.cli.placement import count_gpus, place
from tilewire.errors import StartupError
from tilewire.model.opening import open_model
from tilewire.progress import START_SECONDS
from tilewire.settings import DecoderSettings, EncoderSettings, GatewaySettings

_SETTINGS = {"encoder": EncoderSettings, "decoder": DecoderSettings, "gateway": GatewaySettings}


async def supervise(
    model: str, values: dict[str, Any], use: Callable[[str], Awaitable[None]]
) -> None:
    """Keeps the tiers up while `use` runs with the gateway's gRPC address. `values` are flags."""
    places = place(
        await asyncio.to_thread(count_gpus, values["device"]),
        values["encoders"],
        values["decoders"],
        values["tensor_parallel_size"],
        values.get("encoder_devices"),
        values.get("decoder_devices"),
    )
    # Here, so that there is one download, and one message if the checkpoint is unfit.
    opened = await asyncio.to_thread(open_model, model, values["load_format"], values["lora"])
    children: dict[Process, str] = {}

    async def start(tier: str, **own: Any) -> Process:
        flags = command_line(values | own, [*flag_names(_SETTINGS[tier]), "log_level"])
        flags += ["--report-addresses"] * (tier == "gateway")
        child = await spawn(tier, str(opened.folder.absolute()), *flags, reports=tier == "gateway")
        children[child] = tier
        return child

    async def start_all(sockets: str) -> None:
        paths = [Path(sockets, f"{each.tier}-{index}") for index, each in enumerate(places)]
        addresses: dict[str, tuple[str, ...]] = {"encoder": (), "decoder": ()}
        for each, path in zip(places, paths, strict=True):
            for earlier in each.after:
                await until_one_ends(_listening(paths[earlier]), *watches())
            share = values["gpu_memory_utilization"] * each.memory_share
            own = {"grpc_socket": path, "device_ids": each.device_ids}
            await start(each.tier, **own, **addresses, gpu_memory_utilization=share)
            addresses[each.tier] += (f"unix:{path}",)
        name = values.get("served_model_name") or model
        gateway = await start("gateway", served_model_name=name, **addresses)
        await until_one_ends(_when_ready(gateway, use), *watches())

    def watches() -> list[Awaitable[None]]:
        return [fail_when_it_ends(child, f"the {tier}") for child, tier in children.items()]

    # Workers listen on sockets in a private folder: no port to clash, none for others to reach.
    with tempfile.TemporaryDirectory(prefix="tilewire-") as sockets:
        try:
            await start_all(sockets)
        finally:
            # The gateway first, or it would report the others as lost.
            await stop(child for child, tier in children.items() if tier == "gateway")
            await stop(children)


async def _listening(socket: Path) -> None:
    """A worker opens its socket once it has loaded and warmed up."""
    deadline = time.monotonic() + START_SECONDS
    while not await asyncio.to_thread(socket.exists):
        if time.monotonic() > deadline:
            raise StartupError(f"{socket.name} did not start within {START_SECONDS} s")
        await asyncio.sleep(0.1)


async def _when_ready(gateway: Process, use: Callable[[str], Awaitable[None]]) -> None:
    assert gateway.stdout is not None
    if not (line := await gateway.stdout.readline()):
        await fail_when_it_ends(gateway, "the gateway")
    await use(json.loads(line)["grpc"])
