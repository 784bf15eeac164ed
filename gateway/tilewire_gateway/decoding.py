"""The gateway's side of a decoder's stream."""

import asyncio
import time
from collections.abc import AsyncGenerator
from contextlib import suppress

import grpc

from tilewire.errors import Reason, RequestError
from tilewire.internal.v1.decoder_pb2 import (
    GenerateRequest,
    GenerateResponse,
    Reassign,
    Start,
    Tokens,
)
from tilewire.internal.v1.decoder_pb2_grpc import DecoderServiceStub
from tilewire.serving.replicas import Replica
from tilewire.serving.status import status_as_errors
from tilewire_gateway.spellings import Speller
from tilewire_gateway.staging import StagedImages

_Call = grpc.aio.StreamStreamCall[GenerateRequest, GenerateResponse]


async def decode(
    decoder: Replica,
    start: Start,
    answer: int,
    images: StagedImages,
    speller: Speller | None,
    deadline: float,
) -> AsyncGenerator[Tokens, None]:
    """Yields until the caller leaves, which it does at a finish reason if not before."""
    call = DecoderServiceStub(decoder.channel).Generate(timeout=deadline - time.monotonic())
    try:
        with status_as_errors("decoder"):
            await _send(call, GenerateRequest(start=start))
            while isinstance(message := await call.read(), GenerateResponse):
                if message.HasField("tokens"):
                    images.prefilled(answer)
                    yield message.tokens
                elif message.HasField("need_spellings"):
                    assert speller is not None  # only a request with a form is asked
                    await _send(call, GenerateRequest(spellings=speller.message))
                else:
                    need = message.need_tiles
                    encoder = await images.stage_again(answer, need.image, need.unreachable_encoder)
                    reassign = Reassign(image=need.image, encoder=encoder)
                    await _send(call, GenerateRequest(reassign=reassign))
        raise RequestError(Reason.UNAVAILABLE, "the decoder stopped in mid-answer; try again")
    finally:
        call.cancel()


async def _send(call: _Call, message: GenerateRequest) -> None:
    with suppress(asyncio.InvalidStateError):  # the call is over, and the next read says why
        await call.write(message)
