"""The one path that a request takes, whichever door it came through.

Build the prompt, stage its images on encoders, send ids and spans to a decoder, and turn the
tokens that come back into text. Embeddings never pass through here.
"""

import asyncio
import logging
import math
import secrets
import time
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, contextmanager

from tilewire.errors import Reason, RequestError, quoted
from tilewire.internal.v1.decoder_pb2 import Start
from tilewire.internal.v1.encoder_pb2 import StageRequest
from tilewire.internal.v1.replica_pb2 import DescribeResponse
from tilewire.model.description import Description
from tilewire.sampling import Sampling
from tilewire.settings import GatewaySettings
from tilewire.tiles import digest, image_key
from tilewire.v1.inference_pb2 import (
    GenerateRequest,
    GenerateResponse,
    GenerateStreamResponse,
    GetModelInfoResponse,
    Usage,
)
from tilewire_gateway.answer import Answer
from tilewire_gateway.decoding import decode
from tilewire_gateway.prompt import PromptBuilder
from tilewire_gateway.routing import Router
from tilewire_gateway.staging import StagedImages

logger = logging.getLogger(__name__)

_MAX_STOP_STRINGS, _MAX_STOP_LENGTH = 32, 256
_MAX_DYNAMIC_PATCH = 256
_CLOCK_SLACK_SECONDS = 0.05


class Gateway:
    def __init__(
        self,
        settings: GatewaySettings,
        description: Description,
        prompts: PromptBuilder,
        router: Router,
    ) -> None:
        self.model_name = settings.served_model_name or settings.model
        self.router = router
        self._timeout = settings.request_timeout
        self._max_dynamic_patch = settings.max_dynamic_patch or description.tiling.max_dynamic_patch
        self._description = description
        self._tokenizer = prompts.tokenizer
        self._prompts = prompts

    def model_info(self) -> GetModelInfoResponse:
        return GetModelInfoResponse(
            model=self.model_name,
            max_model_len=self.router.choose_decoder().info.decoder.max_model_len,
            tile_size=self._description.tiling.tile_size,
            tokens_per_tile=self._description.tiling.rows_per_tile,
            max_dynamic_patch=self._max_dynamic_patch,
        )

    async def generate(self, request: GenerateRequest) -> GenerateResponse:
        response = GenerateResponse()
        choice = response.choices.add()
        async with aclosing(self.stream(request)) as stream:
            pieces = [piece async for piece in stream]
        choice.text = "".join(piece.choice.text for piece in pieces)
        choice.token_ids.extend(token for piece in pieces for token in piece.choice.token_ids)
        choice.finish_reason = pieces[-1].choice.finish_reason
        response.id = pieces[0].id
        response.prompt_token_ids.extend(pieces[0].prompt_token_ids)
        response.usage.CopyFrom(pieces[-1].usage)
        return response

    async def stream(
        self, request: GenerateRequest
    ) -> AsyncGenerator[GenerateStreamResponse, None]:
        """Closing the generator cancels the work in every tier."""
        self._check(request)
        with self._time_limit() as deadline, self.router.using_decoder() as decoder:
            start, images = await asyncio.to_thread(self._prepare, request, decoder.info)
            answer = Answer(
                self._tokenizer.decode, request.sampling.stop, start.sampling.min_tokens
            )
            staged = StagedImages(images, self.router, deadline)
            async with aclosing(decode(decoder, start, staged, deadline)) as stream:
                async for tokens in stream:
                    first = not answer.length
                    piece = GenerateStreamResponse(
                        id=start.request_id, choice=answer.extend(tokens)
                    )
                    if not request.return_token_ids:
                        piece.choice.ClearField("token_ids")
                    elif first:
                        piece.prompt_token_ids.extend(start.prompt_token_ids)
                    if piece.choice.finish_reason:
                        break
                    yield piece
        # After the decoder is let go, so that a slow client holds nothing there.
        usage = Usage(
            prompt_tokens=len(start.prompt_token_ids),
            completion_tokens=answer.length,
            cached_tokens=tokens.cached_tokens,
        )
        piece.usage.CopyFrom(usage)
        logger.debug("%r took %d + %d tokens", piece.id, usage.prompt_tokens, answer.length)
        yield piece

    @contextmanager
    def _time_limit(self) -> Iterator[float]:
        """Yields the deadline. Whichever call it cuts off is not the one to blame."""
        deadline = time.monotonic() + self._timeout
        try:
            yield deadline
        except RequestError as error:
            if time.monotonic() < deadline - _CLOCK_SLACK_SECONDS:
                raise
            raise RequestError(
                Reason.TIMEOUT,
                f"the request took more than {self._timeout:g} s; ask for fewer tiles or tokens, "
                "or raise --request-timeout",
            ) from error

    def _check(self, request: GenerateRequest) -> None:
        if request.model and request.model != self.model_name:
            raise RequestError(
                Reason.MODEL_NOT_FOUND,
                f"the model {quoted(request.model)} is not served here; use {self.model_name!r}",
            )
        stops = request.sampling.stop
        if len(stops) > _MAX_STOP_STRINGS or not all(0 < len(s) <= _MAX_STOP_LENGTH for s in stops):
            raise RequestError(
                Reason.INVALID_REQUEST,
                f"stop takes up to {_MAX_STOP_STRINGS} strings, "
                f"each of 1 to {_MAX_STOP_LENGTH} characters",
            )
        budget = request.max_dynamic_patch
        if request.HasField("max_dynamic_patch") and not 1 <= budget <= _MAX_DYNAMIC_PATCH:
            raise RequestError(
                Reason.INVALID_REQUEST,
                f"max_dynamic_patch is {budget}; it must be from 1 to {_MAX_DYNAMIC_PATCH}",
            )

    def _prepare(
        self, request: GenerateRequest, decoder: DescribeResponse
    ) -> tuple[Start, list[StageRequest]]:
        """All the checking, tokenizing and hashing, before any other tier is troubled."""
        limit = decoder.decoder.max_model_len
        budget = request.max_dynamic_patch or self._max_dynamic_patch
        prompt = self._prompts.build(request.messages, budget, limit)
        room = limit - len(prompt.token_ids)
        sampling = Sampling.from_proto(
            request.sampling,
            self._tokenizer.size,
            max_tokens=room,
            seed=secrets.randbits(63),
            stop_token_ids=() if request.sampling.ignore_eos else self._tokenizer.stop_token_ids,
        )
        if sampling.max_tokens > room:
            raise RequestError(
                Reason.CONTEXT_LENGTH_EXCEEDED,
                f"the prompt needs {len(prompt.token_ids):,} tokens and max_tokens is "
                f"{sampling.max_tokens:,}, but the limit is {limit:,}; lower max_tokens to {room}"
                + self._prompts.or_raise(limit),
            )

        salt, vision = digest(request.cache_salt), decoder.fingerprints.vision
        images = [
            StageRequest(
                image_key=image_key(image.data, image.plan, vision, salt),
                data=image.data,
                max_dynamic_patch=image.max_dynamic_patch,
                grid=image.grid,
                pixels=math.prod(image.size),
                vision_fingerprint=vision,
            )
            for image in prompt.images
        ]
        for span in prompt.spans:
            span.image_key = images[span.image].image_key
        start = Start(
            request_id=f"chatcmpl-{secrets.token_hex(12)}",
            prompt_token_ids=prompt.token_ids,
            spans=prompt.spans,
            sampling=sampling.to_proto(),
            cache_salt=salt,
            fingerprints=decoder.fingerprints,
            vocabulary=self._tokenizer.size,
        )
        return start, images
