"""Reads the images that requests name by a file URL or an absolute path."""

import asyncio
import os
import stat
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from urllib.parse import unquote

from tilewire.errors import Reason, RequestError, quoted

_MAX_URL_LENGTH = 16_384  # room for the longest path with every byte escaped
_JPEG_IN_BASE64 = "/9j/"  # how it begins, which would pass for a path


class LocalFiles:
    def __init__(self, root: Path | None) -> None:
        self._root = root
        # Its own, so that a mount that hangs leaves other requests their threads.
        self._threads = ThreadPoolExecutor(thread_name_prefix="files")

    async def read(self, url: str, spend: Callable[[int], None], seconds: float) -> bytes:
        url = _path_in(url)
        if self._root is None:
            raise RequestError(
                Reason.UNSUPPORTED,
                "the server reads no local files; send the file itself "
                "or start it with --allowed-local-media-path",
            )
        run = partial(asyncio.get_running_loop().run_in_executor, self._threads)
        try:
            async with asyncio.timeout(seconds):
                path, size = await run(_find_file, url, self._root)
                spend(size)
                data: bytes = await run(_read_file, path, size)
                return data
        except TimeoutError:
            raise RequestError(
                Reason.FETCH_FAILED,
                f"{quoted(url)} could not be read within {seconds:g} s; check its disk or mount, "
                "or raise --media-fetch-timeout",
            ) from None
        except (OSError, ValueError):
            # One message for every cause, so that it tells nothing about files elsewhere.
            raise RequestError(
                Reason.INVALID_IMAGE,
                f"{quoted(url)} is not a readable file below --allowed-local-media-path; "
                "check the path",
            ) from None


def _path_in(url: str) -> str:
    is_file_url = url[:7].lower() == "file://"
    path = url[7:].removeprefix("localhost") if is_file_url else url
    if not path.startswith("/") or url.startswith(_JPEG_IN_BASE64):
        raise RequestError(
            Reason.UNSUPPORTED,
            "its URL must begin with http://, https://, file:/// or data:image/jpeg;base64,",
        )
    if len(url) > _MAX_URL_LENGTH:
        raise RequestError(
            Reason.INVALID_IMAGE,
            f"its path is over {_MAX_URL_LENGTH:,} characters; check it, or send the file itself",
        )
    return unquote(path) if is_file_url else path


def _find_file(name: str, root: Path) -> tuple[Path, int]:
    path = Path(os.path.realpath(name, strict=True))
    if not (path.is_relative_to(root.resolve()) and stat.S_ISREG((found := path.stat()).st_mode)):
        raise FileNotFoundError
    return path, found.st_size


def _read_file(path: Path, size: int) -> bytes:
    # Should the file be swapped meanwhile, a link is not followed and a pipe cannot block.
    with os.fdopen(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
        return file.read(size)
