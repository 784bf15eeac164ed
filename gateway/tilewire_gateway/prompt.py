"""From chat messages to token ids and spans, with every placeholder accounted for."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tilewire.errors import Reason, RequestError
from tilewire.images import BYTES_PER_PIXEL, MAX_PIXELS, open_image
from tilewire.internal.v1.decoder_pb2 import MODALITY_IMAGE, Span
from tilewire.internal.v1.encoder_pb2 import Grid
from tilewire.model.description import Description
from tilewire.tiles import Size, TilePlan
from tilewire.v1.inference_pb2 import Message
from tilewire_gateway.template import Template
from tilewire_gateway.tokenizer import Tokenizer


@dataclass(frozen=True)
class PlannedImage:
    data: bytes
    size: Size
    max_dynamic_patch: int
    plan: TilePlan

    @property
    def grid(self) -> Grid:
        return Grid(time=1, width=self.plan.grid[0], height=self.plan.grid[1])


@dataclass(frozen=True)
class Prompt:
    token_ids: list[int]
    images: list[PlannedImage]
    spans: list[Span]  # still without their images' keys


class PromptBuilder:
    def __init__(
        self,
        folder: Path,
        description: Description,
        dummy: bool = False,
        max_image_pixels: int = MAX_PIXELS,
        max_decoded_bytes: float = math.inf,
    ) -> None:
        self._max_image_pixels = max_image_pixels
        self._max_decoded_bytes = max_decoded_bytes
        self.tokenizer = Tokenizer(folder, description, dummy)
        self._template = Template(folder, description.chat, self.tokenizer)
        self._tiling = description.tiling
        self._max_positions = description.language.max_positions
        self._image_mark = description.chat.image_mark
        self._placeholder = self.tokenizer.special[self._tiling.placeholder]

    def build(self, messages: Sequence[Message], max_dynamic_patch: int, limit: int) -> Prompt:
        """Refuses a prompt that leaves no room for an answer within `limit` tokens."""
        files = [part.image for m in messages for part in m.parts if part.HasField("image")]
        # Cheap lower bounds first, so that an absurd request costs no time.
        characters = sum(len(part.text) for message in messages for part in message.parts)
        least = characters // self.tokenizer.longest_token + len(messages)
        if (least := least + len(files) * self._tiling.rows_per_tile) > 2 * limit:
            raise RequestError(
                Reason.CONTEXT_LENGTH_EXCEEDED,
                f"the prompt needs at least {least:,} tokens but the limit is {limit:,}; "
                "shorten it or send fewer images",
                "messages",
            )
        images = [
            self._plan(index, file.data, file.max_dynamic_patch or max_dynamic_patch)
            for index, file in enumerate(files)
        ]
        self._check_decoded_bytes(images)
        prompt = self._assemble(self._template.render(messages), images)
        self.check_placeholders(prompt)
        if len(prompt.token_ids) >= limit:
            raise self._too_long(prompt, limit)
        return prompt

    def _plan(self, index: int, data: bytes, budget: int) -> PlannedImage:
        try:
            with open_image(data, self._max_image_pixels) as image:
                size = image.upright_size
        except RequestError as error:
            raise error.about_image(index) from error
        return PlannedImage(data, size, budget, self._tiling.plan(size, budget))

    def _check_decoded_bytes(self, images: list[PlannedImage]) -> None:
        needed = sum(math.prod(image.size) for image in images) * BYTES_PER_PIXEL
        if needed > self._max_decoded_bytes:
            raise RequestError(
                Reason.REQUEST_TOO_LARGE,
                f"the images would decode to {needed:,} bytes, over the limit of "
                f"{self._max_decoded_bytes:,}; scale them down or raise --max-decoded-bytes",
                "messages",
            )

    def _assemble(self, rendered: str, images: list[PlannedImage]) -> Prompt:
        markup, *after_images = rendered.split(self._image_mark)
        if len(after_images) != len(images):
            raise RequestError(
                Reason.INVALID_REQUEST,
                f"the model's chat template placed {len(after_images)} of {len(images)} images; "
                "put images in user messages",
                "messages",
            )
        ids: list[int] = []
        spans = []
        for index, (image, after) in enumerate(zip(images, after_images, strict=True)):
            for piece in self._tiling.layout(image.plan):
                if isinstance(piece, str):
                    markup += piece
                    continue
                ids += self.tokenizer.encode(markup, first=not ids)
                markup, rows = "", len(piece) * self._tiling.rows_per_tile
                spans.append(
                    Span(
                        offset=len(ids),
                        rows=rows,
                        modality=MODALITY_IMAGE,
                        grid=image.grid,
                        image=index,
                        first_tile=piece.start,
                        tile_count=len(piece),
                    )
                )
                ids += [self._placeholder] * rows
            markup += after
        return Prompt(ids + self.tokenizer.encode(markup, first=not ids), images, spans)

    def check_placeholders(self, prompt: Prompt) -> None:
        """Plan, prompt and spans must agree: a template could slip in a placeholder of its own."""
        planned = sum(image.plan.tiles for image in prompt.images) * self._tiling.rows_per_tile
        found = prompt.token_ids.count(self._placeholder)
        spanned = sum(
            prompt.token_ids[span.offset : span.offset + span.rows].count(self._placeholder)
            for span in prompt.spans
        )
        if not planned == found == spanned:
            raise RequestError(
                Reason.MISMATCH,
                f"the prompt has {found:,} placeholders, {spanned:,} of them in spans, but its "
                f"tiles give {planned:,} rows; check the model's chat template",
            )

    def or_raise(self, limit: int) -> str:
        """The other remedy for too many tokens, where the model allows it."""
        return " or raise --max-model-len" if limit < self._max_positions else ""

    def _too_long(self, prompt: Prompt, limit: int) -> RequestError:
        needed, images = len(prompt.token_ids), len(prompt.images)
        share, remedy = "", "shorten it"
        if images:
            rows = sum(span.rows for span in prompt.spans)
            share = f" ({rows:,} for {images} image{'s' * (images > 1)})"
            remedy = self._budget_that_fits(prompt, limit - 1 - (needed - rows))
        return RequestError(
            Reason.CONTEXT_LENGTH_EXCEEDED,
            f"the prompt needs {needed:,} tokens{share} and the answer at least 1, but the limit "
            f"is {limit:,}; {remedy}{self.or_raise(limit)}",
            "messages",
        )

    def _budget_that_fits(self, prompt: Prompt, rows: int) -> str:
        for budget in range(max(image.plan.tiles for image in prompt.images) - 1, 0, -1):
            tiles = sum(self._tiling.plan(image.size, budget).tiles for image in prompt.images)
            if tiles * self._tiling.rows_per_tile <= rows:
                return f"lower max_dynamic_patch to {budget}"
        return "shorten it or send fewer images"
