"""The work that every engine is given."""

import random
from pathlib import Path

import skimage.data
from PIL import Image

from tilewire.bench.workload import Question, Workload
from tilewire.tiles import Size

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
PHOTOS = Path(skimage.data.data_dir)
ANSWER_TOKENS = 64
PHOTO: Size = (640, 480)  # 13 tiles
# 5 tiles, the fewest that every engine cuts without being told: some take no tile budget.
PANORAMA: Size = (1024, 256)


def questions(count: int, size: Size | None, tokens: int = ANSWER_TOKENS) -> list[Question]:
    """Never the same twice, and of equal length in tokens, so a padded batch wastes nothing."""
    prompt = "What is in this picture?" if size else "Write a story about the sea."
    photos = [Image.open(PHOTOS / "rocket.jpg")]
    return Workload(prompt, tokens, [(size, 1)], photos).questions(count, random.Random())
