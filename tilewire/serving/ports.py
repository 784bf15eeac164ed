"""Finds a taken port at once. A server opens its own only after a load, which may take minutes."""

import asyncio
import errno

from tilewire.errors import StartupError


async def refuse_taken(host: str, **ports: int | None) -> None:
    """`ports` are by their flags' names. Any other trouble is left for the server to explain."""
    flags: dict[int, str] = {}
    for name, port in ports.items():
        flag = f"--{name.replace('_', '-')}"
        if port and (other := flags.setdefault(port, flag)) != flag:
            raise StartupError(f"{other} and {flag} are both {port}; choose another {flag}")

    listen = asyncio.get_running_loop().create_server
    for port, flag in flags.items():
        try:
            (await listen(asyncio.Protocol, host, port, start_serving=False)).close()
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                raise StartupError(
                    f"cannot listen on port {port}, which is taken; "
                    f"stop what uses it, or choose another {flag}"
                ) from None
