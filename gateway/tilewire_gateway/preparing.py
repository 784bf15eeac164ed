"""All the tokenizing and hashing for a request, before any other tier is troubled."""

import math
import secrets
import threading
from dataclasses import dataclass
from functools import cached_property

from tilewire.errors import Reason, RequestError
from tilewire.hashing import digest
from tilewire.internal.v1.decoder_pb2 import Start
from tilewire.internal.v1.encoder_pb2 import StageRequest
from tilewire.internal.v1.replica_pb2 import Fingerprints
from tilewire.sampling import Sampling
from tilewire.tiles import image_key
from tilewire.v1.inference_pb2 import ROLE_USER, GenerateRequest
from tilewire_gateway.prompt import PromptBuilder
from tilewire_gateway.spellings import Speller
from tilewire_gateway.staging import Image


@dataclass(frozen=True)
class Prepared:
    start: Start  # the first answer's, still without its assignments
    images: list[Image]
    speller: Speller | None  # if there are logprobs or a form
    conversation: bytes  # the same in every turn

    @cached_property
    def identity(self) -> bytes:
        """What the model is given, whatever the salt, the seed and the length."""
        given = Start(prompt_token_ids=self.start.prompt_token_ids, sampling=self.start.sampling)
        given.sampling.seed = given.sampling.max_tokens = 0
        images = (image.identity for image in self.images)
        return digest(given.SerializeToString(deterministic=True), *images)


class Preparer:
    def __init__(
        self, prompts: PromptBuilder, max_dynamic_patch: int, fingerprints: Fingerprints
    ) -> None:
        self._prompts = prompts
        self._tokenizer = prompts.tokenizer
        self._max_dynamic_patch = max_dynamic_patch
        self._fingerprints = fingerprints
        self._speller: Speller | None = None
        self._speller_lock = threading.Lock()

    def prepare(self, request: GenerateRequest, tenant: bytes, limit: int) -> Prepared:
        budget = request.max_dynamic_patch or self._max_dynamic_patch
        prompt = self._prompts.build(request.messages, budget, limit)
        sampling = self._sampling(request, len(prompt.token_ids), limit)
        salt, vision = digest(tenant, request.cache_salt), self._fingerprints.vision
        images = [
            Image(
                StageRequest(
                    image_key=image_key(image.data, image.plan, vision, salt),
                    data=image.data,
                    max_dynamic_patch=image.max_dynamic_patch,
                    grid=image.grid,
                    pixels=math.prod(image.size),
                    vision_fingerprint=vision,
                ),
                image.plan.tiles,
            )
            for image in prompt.images
        ]
        for span in prompt.spans:
            span.image_key = images[span.image].message.image_key
        start = Start(
            prompt_token_ids=prompt.token_ids,
            spans=prompt.spans,
            sampling=sampling.to_proto(),
            cache_salt=salt,
            fingerprints=self._fingerprints,
            vocabulary=self._tokenizer.size,
        )
        speller = None
        if request.sampling.HasField("structured_outputs"):
            speller = self._spellings()
            start.spellings_key = speller.key
        elif request.sampling.HasField("logprobs"):
            speller = self._spellings()
        return Prepared(start, images, speller, digest(salt, _opening(request, images)))

    def _sampling(self, request: GenerateRequest, prompt_tokens: int, limit: int) -> Sampling:
        room = limit - prompt_tokens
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
                f"the prompt needs {prompt_tokens:,} tokens and max_tokens is "
                f"{sampling.max_tokens:,}, but the limit is {limit:,}; lower max_tokens to {room}"
                + self._prompts.or_raise(limit),
                "max_tokens",
            )
        return sampling

    def _spellings(self) -> Speller:
        with self._speller_lock:
            self._speller = self._speller or Speller(self._tokenizer)
            return self._speller


def _opening(request: GenerateRequest, images: list[Image]) -> bytes:
    """The first user message's first image, so that all questions about it meet, or its text."""
    texts = []
    for message in request.messages:
        if any(part.HasField("image") for part in message.parts):
            return images[0].message.image_key
        texts += [part.text for part in message.parts]
        if message.role == ROLE_USER:
            break
    return digest(*texts)
