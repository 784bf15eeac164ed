"""Downloads images, from the hosts and addresses that the operator allows."""

import asyncio
import re
import socket
import urllib.request
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import aiohttp
from aiohttp.abc import AbstractResolver, ResolveResult
from yarl import URL

from tilewire.errors import Reason, RequestError, quoted
from tilewire.serving.rpc import file_limit
from tilewire.serving.status import as_shortage
from tilewire_gateway.addresses import Network, may_connect

_MAX_REDIRECTS = 5
_MAX_URL_LENGTH = 16_384
_MAX_CONNECTIONS, _MAX_LOOKUPS = 512, 32
_CHUNK_BYTES = 1 << 16
_REDIRECTS = (301, 302, 303, 307, 308)
_PASSING = (408, 425, 429)  # and every 5xx
_HEADERS = {"User-Agent": "tilewire", "Accept": "image/*, */*;q=0.5", "Accept-Encoding": "identity"}


class _ForbiddenAddressError(OSError):
    """An OSError, so that the host's other addresses are still tried."""


class _Resolver(AbstractResolver):
    """Has threads of its own, so that slow name servers cannot hold up the building of prompts."""

    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(_MAX_LOOKUPS, thread_name_prefix="resolver")

    async def resolve(
        self, host: str, port: int = 0, family: socket.AddressFamily = socket.AF_INET
    ) -> list[ResolveResult]:
        look_up = partial(socket.getaddrinfo, host, port, family, socket.SOCK_STREAM)
        found = await asyncio.get_running_loop().run_in_executor(self._threads, look_up)
        return [
            ResolveResult(
                hostname=host,
                host=str(address[0]),
                port=port,
                family=its_family,
                proto=proto,
                flags=socket.AI_NUMERICHOST,
            )
            for its_family, _, proto, _, address in found
        ]

    async def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)


class Fetcher:
    def __init__(self, domains: Collection[str], networks: Sequence[Network]) -> None:
        self._domains = domains
        self._networks = networks
        self._resolver = _Resolver()
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(
                limit=min(_MAX_CONNECTIONS, file_limit() // 16),
                resolver=self._resolver,
                socket_factory=self._socket,
            ),
            headers=_HEADERS,
            cookie_jar=aiohttp.DummyCookieJar(),  # or cookies would pass between users
            timeout=aiohttp.ClientTimeout(),  # `fetch` has one for all of its hops together
            trust_env=False,  # a proxy would connect to addresses that were never checked
        )

    async def aclose(self) -> None:
        await self._session.close()
        await self._resolver.close()

    def _socket(self, address_info: tuple[Any, ...]) -> socket.socket:
        """Every connection starts here, after any redirect and any name lookup."""
        family, kind, proto, _, address = address_info
        if not may_connect(address[0], self._networks):
            raise _ForbiddenAddressError
        return socket.socket(family, kind, proto)

    async def fetch(self, text: str, spend: Callable[[int], None], seconds: float) -> bytes:
        """`spend` is told of bytes before they are kept, and raises if they are too many."""
        url = self._checked(text)
        try:
            async with asyncio.timeout(seconds):
                for _ in range(_MAX_REDIRECTS + 1):
                    async with self._session.get(url, allow_redirects=False) as response:
                        if response.status not in _REDIRECTS or "Location" not in response.headers:
                            return await _read(response, url, spend)
                        url = self._checked(response.headers["Location"], url)
        except TimeoutError:
            raise RequestError(
                Reason.FETCH_FAILED,
                f"{_shown(url)} did not arrive within {seconds:g} s; try again "
                f"or raise --media-fetch-timeout{_unused_proxy(url)}",
            ) from None
        except (aiohttp.ClientError, ValueError) as error:
            raise _explained(error, url) from None
        raise _bad(f"{_shown(url)} still redirects after {_MAX_REDIRECTS} hops; give the final URL")

    def _checked(self, text: str, base: URL | None = None) -> URL:
        which = "its URL" if base is None else f"the redirect from {_shown(base)}"
        if len(text) > _MAX_URL_LENGTH:
            raise _bad(f"{which} is over {_MAX_URL_LENGTH:,} characters; send the file itself")
        try:
            # One that needs no quoting stays as it is, since a signature may cover its spelling.
            url = URL(text, encoded=bool(re.fullmatch(r"[!-~]+", text)))
            url = url if base is None else base.join(url)
            host = url.raw_host if url.scheme in ("http", "https") and url.port else None
        except ValueError:
            host = None
        if not host:
            raise _bad(f"{which} is not a valid http or https URL; correct it")
        if self._domains and host.lower().rstrip(".") not in self._domains:
            raise _bad(
                f"the host {quoted(host)} is not among --allowed-media-domains; "
                "send the file itself or add the host"
            )
        return url


async def _read(response: aiohttp.ClientResponse, url: URL, spend: Callable[[int], None]) -> bytes:
    if (status := response.status) != 200:
        passing = status >= 500 or status in _PASSING
        raise RequestError(
            Reason.FETCH_FAILED if passing else Reason.INVALID_IMAGE,
            f"{_shown(url)} answered HTTP {status}; {'try again' if passing else 'check the URL'}",
        )
    spend(paid := response.content_length or 0)
    data = bytearray()
    async for chunk in response.content.iter_chunked(_CHUNK_BYTES):
        if (more := len(data) + len(chunk) - paid) > 0:  # of unstated length, or compressed
            spend(more)
            paid += more
        data += chunk
    return bytes(data)


def _explained(error: Exception, url: URL) -> RequestError:
    """Never in the library's words, which can hold the whole URL."""
    if isinstance(error, aiohttp.ClientSSLError):
        return _bad(f"{_shown(url)} has no TLS certificate that can be trusted; check the URL")
    if isinstance(error, ValueError):
        return _bad(f"{_shown(url)} is not a valid URL; correct it")
    cause = error.os_error if isinstance(error, aiohttp.ClientConnectorError) else error
    if isinstance(cause, _ForbiddenAddressError):
        return _bad(
            f"{_shown(url)} is not at a public address; send the file itself "
            "or open its network with --allowed-media-networks"
        )
    if refusal := as_shortage(cause, "gateway"):
        return refusal
    why = (
        "its host was not found" if isinstance(cause, socket.gaierror) else "the connection failed"
    )
    return RequestError(
        Reason.FETCH_FAILED,
        f"{_shown(url)} could not be fetched, as {why} ({type(cause).__name__}); "
        f"check the URL or try again{_unused_proxy(url)}",
    )


def _unused_proxy(url: URL) -> str:
    """Where a proxy is the only way out, no retry can help."""
    if url.scheme not in urllib.request.getproxies():
        return ""
    return f". The gateway ignores {url.scheme}_proxy; if the host needs it, send the file itself"


def _bad(message: str) -> RequestError:
    return RequestError(Reason.INVALID_IMAGE, message)


def _shown(url: URL) -> str:
    """Without the user, the password and the query, where credentials go."""
    return quoted(f"{url.scheme}://{url.raw_authority.rpartition('@')[2]}{url.raw_path}")
