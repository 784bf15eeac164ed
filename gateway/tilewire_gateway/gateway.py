"""The one path that a request takes, whichever door it came through.

Get the images' bytes, build the prompt, stage the images on encoders, send ids and spans to a
decoder once for each answer, and turn the tokens that come back into text. Embeddings never pass
through here.
"""

import asyncio
import time
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, contextmanager

from tilewire.errors import Reason, RequestError, quoted
from tilewire.hashing import digest
from tilewire.model.description import Description
from tilewire.serving import tracing
from tilewire.settings import GatewaySettings
from tilewire.v1.inference_pb2 import (
    Choice,
    GenerateRequest,
    GenerateResponse,
    GenerateStreamResponse,
    GetModelInfoResponse,
)
from tilewire_gateway import metrics
from tilewire_gateway.answer import Answer
from tilewire_gateway.checks import check_request
from tilewire_gateway.decoding import Decoding
from tilewire_gateway.entrance import Visit
from tilewire_gateway.interleaving import interleave
from tilewire_gateway.media import Media, count_images
from tilewire_gateway.preparing import Prepared, Preparer
from tilewire_gateway.prompt import PromptBuilder
from tilewire_gateway.quarantine import Quarantine
from tilewire_gateway.routing import Router
from tilewire_gateway.staging import StagedImages

_CLOCK_SLACK_SECONDS = 0.05


def further_calls(request: GenerateRequest) -> int:
    """Each answer and each image is a call to a worker. This counts all but the first of each."""
    return max(0, request.sampling.n - 1) + max(0, count_images(request) - 1)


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
        self._preparer = Preparer(prompts, self._max_dynamic_patch, router.fingerprints)
        self._media = media
        self._quarantine = Quarantine()

    def model_info(self) -> GetModelInfoResponse:
        parts = self.router.fingerprints
        return GetModelInfoResponse(
            model=self.model_name,
            max_model_len=self.router.max_model_len(),
            tile_size=self._description.tiling.tile_size,
            tokens_per_tile=self._description.tiling.rows_per_tile,
            max_dynamic_patch=self._max_dynamic_patch,
            fingerprint=digest(parts.description, parts.vision, parts.language).hex()[:32],
        )

    async def generate(self, request: GenerateRequest, visit: Visit) -> GenerateResponse:
        response = GenerateResponse()
        texts: list[list[str]] = []
        async with aclosing(self.stream(request, visit)) as pieces:
            async for piece in pieces:
                while len(texts) <= piece.choice.index:
                    response.choices.add()
                    texts.append([])
                texts[piece.choice.index].append(piece.choice.text)
                response.choices[piece.choice.index].MergeFrom(piece.choice)  # lists add up
                response.prompt_token_ids.extend(piece.prompt_token_ids)
                if positions := piece.choice.logprobs:
                    visit.keep_logprobs(sum(1 + len(each.top) for each in positions))
        for choice, text in zip(response.choices, texts, strict=True):
            choice.text = "".join(text)
        response.id = piece.id
        response.usage.CopyFrom(piece.usage)
        return response

    async def stream(
        self, request: GenerateRequest, visit: Visit
    ) -> AsyncGenerator[GenerateStreamResponse, None]:
        """Closing the generator cancels the work in every tier."""
        self._check_model(request)
        check_request(request)
        unfinished, usage, own_id = request.sampling.n or 1, visit.usage, tracing.request_id.get()
        visit.expect(further_calls(request))
        with self._time_limit() as deadline:
            prepared = await self._prepare(request, visit, deadline)
            prompt = prepared.start.prompt_token_ids
            answers = self._answers(request, prepared, deadline, waits=visit.in_batch)
            async with aclosing(answers) as choices:
                async for choice, cached_tokens in choices:
                    piece = GenerateStreamResponse(id=own_id, choice=choice)
                    if not usage.completion_tokens:
                        visit.first_token(len(prompt), cached_tokens)
                        if request.return_token_ids:
                            piece.prompt_token_ids.extend(prompt)
                    usage.completion_tokens += len(choice.token_ids)
                    if not request.return_token_ids:
                        piece.choice.ClearField("token_ids")
                    unfinished -= bool(choice.finish_reason)
                    if not unfinished:
                        break
                    yield piece
        # After the decoder is let go, so that a slow client holds nothing there.
        piece.usage.CopyFrom(usage)
        yield piece

    async def _prepare(self, request: GenerateRequest, visit: Visit, deadline: float) -> Prepared:
        if not visit.in_batch:
            self.router.check_room(count_images(request) > 0)
        with tracing.stage("load_images"):
            await self._media.load(request, visit.hold, deadline)
        limit = await self.router.patiently(self.router.max_model_len, False, deadline)
        with tracing.stage("prepare"):
            return await asyncio.to_thread(self._preparer.prepare, request, visit.tenant, limit)

    async def _answers(
        self, request: GenerateRequest, prepared: Prepared, deadline: float, waits: bool
    ) -> AsyncGenerator[tuple[Choice, int], None]:
        """Pieces of all the answers, each with the number of prompt tokens that were cached."""
        count, speller = request.sampling.n or 1, prepared.speller
        staged = StagedImages(prepared.images, self.router, self._quarantine, deadline, count)
        # A form is matched against the spellings, while a tokenizer may drop a leading space.
        has_form = request.sampling.HasField("structured_outputs")
        to_text = speller.decode if speller and has_form else self._tokenizer.decode

        async def one(index: int) -> AsyncGenerator[tuple[Choice, int], None]:
            answer = Answer(to_text, request.sampling.stop, prepared.start.sampling.min_tokens)
            decoding = Decoding(prepared, index, staged, self.router, self._quarantine, deadline)
            last_at = 0.0
            async with aclosing(decoding.tokens(waits)) as stream:
                async for tokens in stream:
                    last_at = metrics.count_tokens(len(tokens.token_ids), last_at)
                    if speller:
                        speller.label(tokens.logprobs)
                    choice = answer.extend(tokens)
                    choice.index = index
                    if choice.finish_reason:
                        break
                    yield choice, tokens.cached_tokens
            yield choice, tokens.cached_tokens

        try:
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
