"""Real photos, and conversations about them as lists of (role, part, ...)."""

import io
from pathlib import Path

import skimage.data
from PIL import Image

from tilewire.v1 import inference_pb2 as api

PHOTOS = Path(skimage.data.data_dir)
ROCKET, CAT, COFFEE, ASTRONAUT = (
    (PHOTOS / name).read_bytes()
    for name in ("rocket.jpg", "chelsea.png", "coffee.png", "astronaut.png")
)
SHARED_DATA = Path(__file__).parents[3] / "shared" / "data"
QUESTION = "What is in this picture?"


def ask(*parts):
    return [("user", *parts)]


CHATS = {
    "no image": ask("Tell me a story about the sea."),
    "one image": ask(ROCKET, QUESTION),
    "two images": ask(CAT, COFFEE, "Describe both pictures in detail."),
    "second turn": [
        ("user", ROCKET, QUESTION),
        ("assistant", "A rocket."),
        ("user", "Describe the sky and the towers in detail."),
    ],
}


def saved(image, file_format="PNG", **options):
    file = io.BytesIO()
    image.save(file, file_format, **options)
    return file.getvalue()


def opened(data):
    return Image.open(io.BytesIO(data))


def messages(chat):
    return [
        api.Message(
            role=api.Role.Value(f"ROLE_{role.upper()}"),
            parts=[
                api.Part(text=part) if isinstance(part, str) else api.Part(image={"data": part})
                for part in parts
            ],
        )
        for role, *parts in chat
    ]
