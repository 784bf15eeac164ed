"""The work that every engine is given."""

from pathlib import Path

import skimage.data

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
PHOTO = (Path(skimage.data.data_dir) / "rocket.jpg").read_bytes()  # 640 x 427: 13 tiles
QUESTION = "What is in this picture?"
ANSWER_TOKENS = 64
# Of equal length in tokens, so that a padded batch wastes nothing.
PROMPTS = [f"Write story number {number} about the sea." for number in range(10, 26)]
