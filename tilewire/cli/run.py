"""`tilewire run`: starts the tiers, prints one greedy answer, and stops them."""

import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import grpc

from tilewire.cli.supervisor import supervise
from tilewire.errors import RequestError, StartupError
from tilewire.images import open_image
from tilewire.serving.rpc import CHANNEL_OPTIONS, MAX_REQUEST_BYTES
from tilewire.serving.status import status_as_errors
from tilewire.v1 import inference_pb2 as api
from tilewire.v1.inference_pb2_grpc import InferenceServiceStub


async def run(
    model: str, prompt: str, image: Sequence[Path], max_tokens: int | None, **values: Any
) -> None:
    try:
        text = api.Part(text=prompt)
    except UnicodeError:
        raise StartupError("PROMPT is not valid text; set the terminal to UTF-8") from None
    request = api.GenerateRequest(
        messages=[api.Message(role=api.ROLE_USER, parts=[*map(_read_image, image), text])],
        sampling=api.SamplingParams(temperature=0, max_tokens=max_tokens),
    )
    if request.ByteSize() > MAX_REQUEST_BYTES:
        raise StartupError(
            f"the request is {request.ByteSize():,} bytes, over the limit of "
            f"{MAX_REQUEST_BYTES:,}; save the images smaller"
        )
    values |= {"encoders": 1 if image else 0, "decoders": 1, "port": 0, "grpc_port": 0}
    await supervise(model, values, partial(_print_answer, request))


def _read_image(path: Path) -> api.Part:
    """Checks the header here, so that a wrong file is named before any model loads."""
    try:
        data = path.read_bytes()
        with open_image(data):
            return api.Part(image=api.Image(data=data))
    except (OSError, RequestError) as error:
        raise StartupError(f"{path}: {error}") from error


async def _print_answer(request: api.GenerateRequest, address: str) -> None:
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    started = False
    async with grpc.aio.insecure_channel(address, options=CHANNEL_OPTIONS) as channel:
        pieces = InferenceServiceStub(channel).GenerateStream(
            api.GenerateStreamRequest(request=request)
        )
        with status_as_errors("gateway"):
            async for piece in pieces:
                text = piece.choice.text if started else piece.choice.text.lstrip()
                started = started or bool(text)
                print(text, end="", flush=True)
    print(flush=True)
    if piece.choice.finish_reason == api.FINISH_REASON_LENGTH:
        print(f"(cut off at {piece.usage.completion_tokens:,} tokens)", file=sys.stderr)
