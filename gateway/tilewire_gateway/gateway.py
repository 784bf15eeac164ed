"""The one path that a request takes, whichever door it came through.

Get the images' bytes, build the prompt, stage the images on encoders, send ids and spans to a
decoder once for each answer, and turn the tokens that come back into text. Embeddings never pass
through here.
"""

import asyncio
import logging
import math
import secrets
import threading
import time
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, contextmanager
from dataclasses import dataclass

from tilewire.errors import Reason, RequestError, quoted
from tilewire.internal.v1.decoder_pb2 import Start
from tilewire.internal.v1.encoder_pb2 import StageRequest
from tilewire.internal.v1.replica_pb2 import DescribeResponse
from tilewire.model.description import Description
from tilewire.sampling import Sampling
from tilewire.serving.replicas import Replica
from tilewire.settings import GatewaySettings
from tilewire.tiles import digest, image_key
from tilewire.v1.inference_pb2 import (
    Choice,
    GenerateRequest,
    GenerateResponse,
    GenerateStreamResponse,
    GetModelInfoResponse,
    Usage,
)
from tilewire_gateway.answer import Answer
from tilewire_gateway.checks import check_request
from tilewire_gateway.decoding import decode
from tilewire_gateway.interleaving import interleave
from tilewire_gateway.media import Media
from tilewire_gateway.prompt import PromptBuilder
from tilewire_gateway.routing import Router
from tilewire_gateway.spellings import Speller
from tilewire_gateway.staging import StagedImages

logger = logging.getLogger(__name__)

_CLOCK_SLACK_SECONDS = 0.05


@dataclass(frozen=True)
class _Prepared:
    start: Start  # the first answer's, still without its spans' encoders
    images: list[StageRequest]
    speller: Speller | None  # if there are logprobs or a form


class Gateway:
    def __init__(
        self,
        settings: GatewaySettings,
        description: Description,
        prompts: PromptBuilder,
        router: Router,
        media: Media,
    ) -> None:
        self.model_name = settings.served_model_name or settings.model
        self.router = router
        self._timeout = settings.request_timeout
        self._max_dynamic_patch = settings.max_dynamic_patch or description.tiling.max_dynamic_patch
        self._description = description
        self._tokenizer = prompts.tokenizer
        self._prompts = prompts
        self._media = media
        self._speller: Speller | None = None
        self._speller_lock = threading.Lock()

    def model_info(self) -> GetModelInfoResponse:
        decoder = self.router.choose_decoder().info
        parts = decoder.fingerprints
        return GetModelInfoResponse(
            model=self.model_name,
            max_model_len=decoder.decoder.max_model_len,
            tile_size=self._description.tiling.tile_size,
            tokens_per_tile=self._description.tiling.rows_per_tile,
            max_dynamic_patch=self._max_dynamic_patch,
            fingerprint=digest(parts.description, parts.vision, parts.language).hex()[:32],
        )

    async def generate(self, request: GenerateRequest) -> GenerateResponse:
        response = GenerateResponse()
        texts: list[list[str]] = []
        async with aclosing(self.stream(request)) as pieces:
            async for piece in pieces:
                while len(texts) <= piece.choice.index:
                    response.choices.add()
                    texts.append([])
                texts[piece.choice.index].append(piece.choice.text)
                response.choices[piece.choice.index].MergeFrom(piece.choice)  # lists add up
                response.prompt_token_ids.extend(piece.prompt_token_ids)
        for choice, text in zip(response.choices, texts, strict=True):
            choice.text = "".join(text)
        response.id = piece.id
        response.usage.CopyFrom(piece.usage)
        return response

    async def stream(
        self, request: GenerateRequest
    ) -> AsyncGenerator[GenerateStreamResponse, None]:
        """Closing the generator cancels the work in every tier."""
        self._check_model(request)
        check_request(request)
        unfinished = count = request.sampling.n or 1
        with self._time_limit() as deadline:
            await self._media.load(request, deadline)
            with self.router.using_decoder(count) as decoder:
                prepared = await asyncio.to_thread(self._prepare, request, decoder.info)
                start = prepared.start
                usage = Usage(prompt_tokens=len(start.prompt_token_ids))
                async with aclosing(self._answers(request, prepared, decoder, deadline)) as choices:
                    async for choice, cached_tokens in choices:
                        piece = GenerateStreamResponse(id=start.request_id, choice=choice)
                        if not usage.completion_tokens:
                            usage.cached_tokens = cached_tokens
                            if request.return_token_ids:
                                piece.prompt_token_ids.extend(start.prompt_token_ids)
                        usage.completion_tokens += len(choice.token_ids)
                        if not request.return_token_ids:
                            piece.choice.ClearField("token_ids")
                        unfinished -= bool(choice.finish_reason)
                        if not unfinished:
                            break
                        yield piece
        # After the decoder is let go, so that a slow client holds nothing there.
        piece.usage.CopyFrom(usage)
        logger.debug(
            "%r took %d + %d tokens", piece.id, usage.prompt_tokens, usage.completion_tokens
        )
        yield piece

    async def _answers(
        self, request: GenerateRequest, prepared: _Prepared, decoder: Replica, deadline: float
    ) -> AsyncGenerator[tuple[Choice, int], None]:
        """Pieces of all the answers, each with the number of prompt tokens that were cached."""
        count, speller = request.sampling.n or 1, prepared.speller
        staged = StagedImages(prepared.images, self.router, deadline, count)
        # A form is matched against the spellings, while a tokenizer may drop a leading space.
        has_form = request.sampling.HasField("structured_outputs")
        to_text = speller.decode if speller and has_form else self._tokenizer.decode

        async def one(index: int) -> AsyncGenerator[tuple[Choice, int], None]:
            start = Start()
            start.CopyFrom(prepared.start)
            start.sampling.seed = (start.sampling.seed + index + 2**63) % 2**64 - 2**63
            answer = Answer(to_text, request.sampling.stop, start.sampling.min_tokens)
            async with aclosing(decode(decoder, start, index, staged, speller, deadline)) as stream:
                async for tokens in stream:
                    if speller:
                        speller.label(tokens.logprobs)
                    choice = answer.extend(tokens)
                    choice.index = index
                    if choice.finish_reason:
                        break
                    yield choice, tokens.cached_tokens
            yield choice, tokens.cached_tokens

        try:
            encoders = await staged.stage_all()
            for span in prepared.start.spans:
                span.encoder = encoders[span.image]
            # The others start after the first one's prefill, and find it in the prefix cache.
            async with aclosing(interleave(*map(one, range(count)))) as pieces:
                async for piece in pieces:
                    yield piece
        finally:
            staged.release()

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

    def _check_model(self, request: GenerateRequest) -> None:
        if request.model and request.model != self.model_name:
            raise RequestError(
                Reason.MODEL_NOT_FOUND,
                f"the model {quoted(request.model)} is not served here; use {self.model_name!r}",
                "model",
            )

    def _prepare(self, request: GenerateRequest, decoder: DescribeResponse) -> _Prepared:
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
                "max_tokens",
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
        speller = None
        if request.sampling.HasField("structured_outputs"):
            speller = self._spellings()
            start.spellings_key = speller.key
        elif request.sampling.HasField("logprobs"):
            speller = self._spellings()
        return _Prepared(start, images, speller)

    def _spellings(self) -> Speller:
        with self._speller_lock:
            self._speller = self._speller or Speller(self._tokenizer)
            return self._speller
