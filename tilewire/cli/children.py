"""Child tilewire processes that live and end together."""

import asyncio
import os
import signal
import sys
from asyncio.subprocess import PIPE, Process
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress

from tilewire.errors import StartupError
from tilewire.serving.lifetime import until_one_ends

_STOP_SECONDS = 5.0


async def spawn(
    tier: str,
    *arguments: str,
    environment: Mapping[str, str] = os.environ,
    reports: bool = False,
    api_keys: Sequence[str] = (),
) -> Process:
    """With `reports`, its stdout is a pipe. Otherwise it joins stderr, to keep ours clean."""
    # Flags are passed on already resolved. Keys go where `ps` does not show them.
    own = {name: value for name, value in environment.items() if not name.startswith("TILEWIRE_")}
    if api_keys:
        own["TILEWIRE_API_KEY"] = " ".join(api_keys)
    return await asyncio.create_subprocess_exec(
        # -P: a file in the user's folder must not stand in for a module.
        *(sys.executable, "-P", "-m", "tilewire", tier, "--supervised", *arguments),
        stdin=PIPE,
        stdout=PIPE if reports else sys.stderr,
        env=own,
        start_new_session=True,  # Ctrl-C reaches children only through us
    )


def how_it_ended(status: int) -> str:
    if status < 0:
        return f"was ended by {signal.Signals(-status).name}"
    return f"exited with status {status}"


async def fail_when_it_ends(child: Process, name: str) -> None:
    raise StartupError(f"{name} {how_it_ended(await child.wait())}")


async def drain(children: Sequence[Process], seconds: float) -> None:
    """Returns when the first of them has ended, or when they have had their time."""
    for child in children:
        with suppress(ProcessLookupError):
            child.terminate()
    await until_one_ends(asyncio.sleep(seconds + _STOP_SECONDS), *(c.wait() for c in children))


async def stop(children: Iterable[Process], gently: bool = True) -> None:
    async def stop_one(child: Process) -> None:
        with suppress(ProcessLookupError, TimeoutError):
            if gently:
                child.send_signal(signal.SIGINT)
                await asyncio.wait_for(child.wait(), _STOP_SECONDS)
        with suppress(ProcessLookupError):
            child.kill()
        await child.wait()

    await asyncio.gather(*map(stop_one, children))
