"""transformers' `generate`, in this process."""

import io
import time
from typing import Any

import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

from benchmarks.workload import ANSWER_TOKENS, MODEL, PHOTO, PROMPTS, QUESTION


class _Clock:
    """A streamer that notes when the prompt and each token pass."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, _tokens: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


class Transformers:
    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self._processor = AutoProcessor.from_pretrained(MODEL)
        self._model = AutoModelForImageTextToText.from_pretrained(MODEL, dtype=dtype)

    def first_token_seconds(self, **image_options: Any) -> float:
        """From the file's bytes, as for Tilewire."""
        start = time.perf_counter()
        text = self._template({"type": "image"}, {"type": "text", "text": QUESTION})
        image = Image.open(io.BytesIO(PHOTO))
        inputs = self._processor(text=text, images=[image], return_tensors="pt", **image_options)
        return self._generate(inputs.to(self.dtype), 1)[-1] - start

    def one_stream_rate(self, context: int) -> float:
        """After as many tokens as the photo takes; what they are does not change the work."""
        ids = torch.randint(100, 40_000, (1, context))
        times = self._generate({"input_ids": ids, "attention_mask": torch.ones_like(ids)})
        return (len(times) - 1) / (times[-1] - times[0])

    def many_streams_rate(self) -> float:
        start = time.perf_counter()
        texts = [self._template({"type": "text", "text": prompt}) for prompt in PROMPTS]
        times = self._generate(self._processor(text=texts, return_tensors="pt"))
        return len(texts) * len(times) / (times[-1] - start)

    def _template(self, *content: dict[str, str]) -> str:
        turns = [{"role": "user", "content": list(content)}]
        return self._processor.apply_chat_template(turns, add_generation_prompt=True)

    def _generate(self, inputs: Any, tokens: int = ANSWER_TOKENS) -> list[float]:
        clock = _Clock()
        self._model.generate(
            **inputs, max_new_tokens=tokens, do_sample=False, eos_token_id=None, streamer=clock
        )
        return clock.times[1:]
