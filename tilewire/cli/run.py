"""`tilewire run`: starts the tiers, prints one greedy answer, and stops them."""

import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from tilewire.cli.supervisor import supervise
from tilewire.client import AsyncClient, Error, Request
from tilewire.errors import RequestError, StartupError
from tilewire.images import open_image
from tilewire.serving.rpc import MAX_REQUEST_BYTES


async def run(
    model: str, prompt: str, image: Sequence[Path], max_tokens: int | None, **values: Any
) -> None:
    images = [*map(_read_image, image)]
    size = len(prompt.encode()) + sum(map(len, images))
    if size > MAX_REQUEST_BYTES:
        raise StartupError(
            f"the request is {size:,} bytes, over the limit of "
            f"{MAX_REQUEST_BYTES:,}; save the images smaller"
        )
    request = Request(prompt, images, temperature=0, max_tokens=max_tokens)
    values |= {"encoders": 1 if image else 0, "decoders": 1, "port": 0, "grpc_port": 0}
    try:
        await supervise(model, values, partial(_print_answer, request))
    except Error as error:
        raise StartupError(error.message) from error


def _read_image(path: Path) -> bytes:
    """Checks the header here, so that a wrong file is named before any model loads."""
    try:
        data = path.read_bytes()
        with open_image(data):
            return data
    except (OSError, RequestError) as error:
        raise StartupError(f"{path}: {error}") from error


async def _print_answer(request: Request, address: str) -> None:
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    started = False
    async with (
        AsyncClient(address) as client,
        client.stream(request.prompt, request.images, **request.options) as pieces,
    ):
        async for piece in pieces:
            text = piece.text if started else piece.text.lstrip()
            started = started or bool(text)
            _print(text)
    _print("\n")
    if piece.usage and piece.choice.finish_reason == "length":
        print(f"(cut off at {piece.usage.completion_tokens:,} tokens)", file=sys.stderr)


def _print(text: str) -> None:
    try:
        print(text, end="", flush=True)
    except BrokenPipeError:
        raise  # as under `head`, which needs no message
    except OSError as error:
        raise StartupError(
            f"cannot write to stdout ({error.strerror}); send it elsewhere"
        ) from error
