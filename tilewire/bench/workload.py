"""The questions that a benchmark asks, all built before its clock starts."""

import io
import random
from collections.abc import Sequence
from dataclasses import dataclass

from PIL import Image

from tilewire.tiles import Size

_TINT = 0.04  # enough to survive JPEG in every tile, and too little to change what a photo shows
_JPEG_QUALITY = 90


@dataclass(frozen=True)
class Question:
    text: str
    image: bytes | None  # a JPEG
    max_tokens: int
    image_size: Size | None = None
    repeats_image: bool = False


@dataclass(frozen=True)
class Workload:
    prompt: str
    max_tokens: int
    sizes: Sequence[tuple[Size | None, float]]  # each with its weight; None is no image
    photos: Sequence[Image.Image] = ()  # RGB; without any, images are coloured noise
    repeat_share: float = 0

    def questions(self, count: int, chance: random.Random, mix_seed: int = 0) -> list[Question]:
        """Each text starts differently, so only an image that is repeated can hit a cache.

        `mix_seed` alone decides the sizes and the repeats, so that loads can be compared.
        """
        mix = random.Random(mix_seed)
        mix.shuffle(sizes := self.sizes_among(count))
        can_repeat = [i for i, size in enumerate(sizes) if size and sizes.index(size) < i]
        wanted = round(self.repeat_share * (count - sizes.count(None)))
        repeats = set(mix.sample(can_repeat, min(wanted, len(can_repeat))))
        shown: dict[Size, list[bytes]] = {}
        questions = []
        for index, size in enumerate(sizes):
            image = None
            if size and index in repeats:
                image = mix.choice(shown[size])
            elif size:
                image = self._fresh_image(size, chance)
                shown.setdefault(size, []).append(image)
            text = f"{chance.randrange(10**6):06}. {self.prompt}"
            questions.append(Question(text, image, self.max_tokens, size, index in repeats))
        return questions

    def sizes_among(self, count: int) -> list[Size | None]:
        """As near to their weights as whole numbers allow; draws could miss one in a small load."""
        total = sum(weight for _, weight in self.sizes)
        shares = [(size, count * weight / total) for size, weight in self.sizes]
        sizes = [size for size, share in shares for _ in range(int(share))]
        by_remainder = sorted(shares, key=lambda pair: -(pair[1] % 1))
        return sizes + [size for size, _ in by_remainder[: count - len(sizes)]]

    def _fresh_image(self, size: Size, chance: random.Random) -> bytes:
        """New pixels, since some servers key their caches by those and not by the file."""
        coarse = -(-size[0] // 16), -(-size[1] // 16)
        noise = Image.frombytes("RGB", coarse, chance.randbytes(3 * coarse[0] * coarse[1]))
        image = noise.resize(size, Image.Resampling.BILINEAR)
        if self.photos:
            image = Image.blend(chance.choice(self.photos).resize(size), image, _TINT)
        file = io.BytesIO()
        image.save(file, "JPEG", quality=_JPEG_QUALITY)
        return file.getvalue()
