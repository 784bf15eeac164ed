"""Child tilewire processes that live and end together."""

import asyncio
import os
import signal
import sys
from asyncio.subprocess import PIPE, Process
from collections.abc import Awaitable, Iterable, Mapping
from contextlib import suppress

from tilewire.errors import StartupError

_STOP_SECONDS = 5.0


async def spawn(
    tier: str, *arguments: str, environment: Mapping[str, str] = os.environ, reports: bool = False
) -> Process:
    """With `reports`, its stdout is a pipe. Otherwise it joins stderr, to keep ours clean."""
    return await asyncio.create_subprocess_exec(
        # -P: a file in the user's folder must not stand in for a module.
        *(sys.executable, "-P", "-m", "tilewire", tier, "--supervised", *arguments),
        stdin=PIPE,
        stdout=PIPE if reports else sys.stderr,
        # Flags are passed on already resolved, and Ctrl-C reaches children only through us.
        env={
            name: value for name, value in environment.items() if not name.startswith("TILEWIRE_")
        },
        start_new_session=True,
    )


def how_it_ended(status: int) -> str:
    if status < 0:
        return f"was ended by {signal.Signals(-status).name}"
    return f"exited with status {status}"


async def fail_when_it_ends(child: Process, name: str) -> None:
    raise StartupError(f"{name} {how_it_ended(await child.wait())}")


async def until_one_ends(*work: Awaitable[None]) -> None:
    tasks = [asyncio.ensure_future(each) for each in work]
    try:
        await next(asyncio.as_completed(tasks))
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


async def stop(children: Iterable[Process], gently: bool = True) -> None:
    async def stop_one(child: Process) -> None:
        with suppress(ProcessLookupError, TimeoutError):
            if gently:
                child.terminate()
                await asyncio.wait_for(child.wait(), _STOP_SECONDS)
        with suppress(ProcessLookupError):
            child.kill()
        await child.wait()

    await asyncio.gather(*map(stop_one, children))
