"""Runs all tiers on this machine, and restarts those that end."""

import asyncio
import json
import logging
import os
import time
from asyncio.subprocess import Process
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

from tilewire.cli.children import drain, fail_when_it_ends, how_it_ended, spawn, stop
from tilewire.cli.flags import LOG_FLAGS, command_line, flag_names
from tilewire.cli.placement import count_gpus, place
from tilewire.cli.surroundings import private_folder
from tilewire.cli.watchdog import TORCHRUN_RANKS
from tilewire.errors import StartupError
from tilewire.model.opening import open_model
from tilewire.progress import START_SECONDS
from tilewire.serving.lifetime import until_one_ends, until_sigterm
from tilewire.serving.ports import refuse_taken
from tilewire.settings import DecoderSettings, EncoderSettings, GatewaySettings

logger = logging.getLogger(__name__)

_SETTINGS = {"encoder": EncoderSettings, "decoder": DecoderSettings, "gateway": GatewaySettings}
_RESTARTS, _RESTART_SECONDS = 3, 1.0


class _Child:
    """One replica's place, and whichever process fills it now."""

    process: Process

    def __init__(self, tier: str, model: Path, values: dict[str, Any]) -> None:
        self.tier = tier
        self.values = values
        self.grpc_address = ""
        self._model = model

    async def start(self, **variables: str) -> None:
        names = [n for n in (*flag_names(_SETTINGS[self.tier]), *LOG_FLAGS) if n != "api_key"]
        flags, is_gateway = command_line(self.values, names), self.tier == "gateway"
        if not is_gateway:
            self.values["grpc_socket"].unlink(missing_ok=True)
        # This may run inside another program's torchrun job, whose ranks are not ours.
        inherited = {n: v for n, v in os.environ.items() if n not in TORCHRUN_RANKS}
        self.process = await spawn(
            self.tier,
            str(self._model),
            *flags,
            *["--report-addresses"] * is_gateway,
            environment=inherited | variables,
            reports=is_gateway,
            api_keys=self.values.get("api_key", ()) if is_gateway else (),
        )

    async def ready(self) -> None:
        await (self._reported() if self.tier == "gateway" else self._listening())

    async def ended(self) -> None:
        await fail_when_it_ends(self.process, f"the {self.tier}")

    async def keep_alive(self) -> None:
        while True:
            ending = how_it_ended(await self.process.wait())
            logger.warning("the %s %s, and is restarted", self.tier, ending)
            await self._restart()

    async def _restart(self) -> None:
        for tries_left in reversed(range(_RESTARTS)):
            await asyncio.sleep(_RESTART_SECONDS)
            await self.start(TQDM_DISABLE="1")  # a bar would wait for a paused terminal
            try:
                return await until_one_ends(self.ready(), self.ended())
            except StartupError as error:
                if not tries_left:
                    raise StartupError(
                        f"{_RESTARTS} restarts failed; at the last {error}"
                    ) from None
                await stop([self.process])
        return None

    async def _listening(self) -> None:
        """A worker opens its socket once it has loaded and warmed up."""
        deadline = time.monotonic() + START_SECONDS
        while not self.values["grpc_socket"].exists():
            if time.monotonic() > deadline:
                raise self._too_slow()
            await asyncio.sleep(0.05)

    async def _reported(self) -> None:
        assert self.process.stdout is not None
        try:
            line = await asyncio.wait_for(self.process.stdout.readline(), START_SECONDS)
        except TimeoutError:
            raise self._too_slow() from None
        if not line:
            await self.ended()
        addresses = json.loads(line)
        self.grpc_address = addresses["grpc"]
        # Its successor must be found where it was.
        for name, door in ("port", "http"), ("grpc_port", "grpc"):
            self.values[name] = int(addresses[door].rpartition(":")[2])

    def _too_slow(self) -> StartupError:
        return StartupError(f"the {self.tier} did not start within {START_SECONDS} s; see its log")


async def supervise(
    model: str, values: dict[str, Any], use: Callable[[str], Awaitable[None]], serves: bool = False
) -> None:
    """Keeps the tiers up while `use` runs with the gateway's gRPC address. `values` are flags.

    With `serves` the clients are other programs: requests are logged, and SIGTERM lets them finish.
    """
    ports = {name: values.get(name) for name in ("port", "grpc_port", "metrics_port")}
    await refuse_taken(values.get("host", ""), **ports)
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
    children: list[_Child] = []

    async def start(tier: str, **own: Any) -> _Child:
        child = _Child(tier, opened.folder.absolute(), values | own)
        await child.start()
        children.append(child)
        return child

    async def unless_one_ends(work: Awaitable[object]) -> None:
        await until_one_ends(work, *(child.ended() for child in children))

    async def start_all(sockets: str) -> _Child:
        addresses: dict[str, tuple[str, ...]] = {"encoder": (), "decoder": ()}
        for each in places:
            for earlier in each.after:
                await unless_one_ends(children[earlier].ready())
            path = Path(sockets, f"{each.tier}-{len(addresses[each.tier])}")
            share = values["gpu_memory_utilization"] * each.memory_share
            own = {"grpc_socket": path, "device_ids": each.device_ids, "metrics_port": None}
            worker = await start(each.tier, **own, **addresses, gpu_memory_utilization=share)
            # At a restart, all the GPU's other tenants are there already.
            worker.values["gpu_memory_utilization"] = values["gpu_memory_utilization"]
            addresses[each.tier] += (f"unix:{path}",)
        name = values.get("served_model_name") or model
        quiet = not serves or values["disable_log_requests"]
        return await start(
            "gateway", served_model_name=name, disable_log_requests=quiet, **addresses
        )

    # Workers listen on sockets in a private folder: no port to clash, none for others to reach.
    with private_folder() as sockets:
        try:
            gateway = await start_all(sockets)
            for child in children:
                await unless_one_ends(child.ready())
            await until_one_ends(
                use(gateway.grpc_address),
                *(child.keep_alive() for child in children if child is not gateway),
                _serve_until_drained(gateway) if serves else gateway.keep_alive(),
            )
        finally:
            # The gateway first, or it would report the others as lost.
            await stop(child.process for child in children if child.tier == "gateway")
            await stop(child.process for child in children)


async def _serve_until_drained(gateway: _Child) -> None:
    await until_one_ends(until_sigterm(), gateway.keep_alive())
    await drain([gateway.process], gateway.values["drain_timeout"])
