"""Runs all tiers on this machine."""

import asyncio
import json
import tempfile
from asyncio.subprocess import Process
from collections.abc import Awaitable, Callable
from typing import Any

from tilewire.cli.children import fail_when_it_ends, spawn, stop, until_one_ends
from tilewire.cli.flags import command_line, flag_names
from tilewire.model.opening import open_model
from tilewire.settings import DecoderSettings, EncoderSettings, GatewaySettings

_SETTINGS = {"encoder": EncoderSettings, "decoder": DecoderSettings, "gateway": GatewaySettings}


async def supervise(
    model: str, values: dict[str, Any], use: Callable[[str], Awaitable[None]]
) -> None:
    """Keeps the tiers up while `use` runs with the gateway's gRPC address. `values` are flags."""
    # Here, so that there is one download, and one message if the checkpoint is unfit.
    opened = await asyncio.to_thread(open_model, model, values["load_format"], values["lora"])
    children: dict[Process, str] = {}

    async def start(tier: str, **own: Any) -> Process:
        flags = command_line(values | own, [*flag_names(_SETTINGS[tier]), "log_level"])
        flags += ["--report-addresses"] * (tier == "gateway")
        child = await spawn(tier, str(opened.folder.absolute()), *flags, reports=tier == "gateway")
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
            watches = (fail_when_it_ends(child, f"the {tier}") for child, tier in children.items())
            await until_one_ends(_when_ready(gateway, use), *watches)
        finally:
            # The gateway first, or it would report the others as lost.
            await stop(child for child, tier in children.items() if tier == "gateway")
            await stop(children)


async def _when_ready(gateway: Process, use: Callable[[str], Awaitable[None]]) -> None:
    assert gateway.stdout is not None
    if not (line := await gateway.stdout.readline()):
        await fail_when_it_ends(gateway, "the gateway")
    await use(json.loads(line)["grpc"])
