"""What transformers makes of a conversation, in float32."""

from dataclasses import dataclass

import torch
from transformers import AutoModelForImageTextToText, AutoProcessor

from tests.support.chats import opened

ANSWER_LENGTH = 32
# Sums in another order move a float32 logit by about 1e-5.
_STEADY_MARGIN = 1e-3


@dataclass
class Expected:
    prompt: list[int]
    tokens: list[int]
    logits: torch.Tensor  # [tokens, vocabulary]


def greedy(model, inputs):
    output = model.generate(
        **inputs,
        max_new_tokens=ANSWER_LENGTH,
        do_sample=False,
        eos_token_id=None,
        output_logits=True,
        return_dict_in_generate=True,
    )
    logits = torch.cat(output.logits)
    best = logits.topk(2).values
    margin = (best[:, 0] - best[:, 1]).min()
    assert margin > _STEADY_MARGIN, f"a near tie ({margin}) makes this fixture unsteady"
    prompt = inputs["input_ids"][0].tolist()
    return Expected(prompt, output.sequences[0, len(prompt) :].tolist(), logits)


def turns_of(chat):
    def content(part):
        return {"type": "text", "text": part} if isinstance(part, str) else {"type": "image"}

    return [{"role": role, "content": [*map(content, parts)]} for role, *parts in chat]


def images_of(chat):
    return [opened(part) for turn in chat for part in turn if isinstance(part, bytes)]


class Reference:
    def __init__(self, model):
        self.processor = AutoProcessor.from_pretrained(model)
        self.model = AutoModelForImageTextToText.from_pretrained(model, dtype=torch.float32)
        self._answers = {}

    def inputs(self, chat, **image_options):
        turns, images = turns_of(chat), images_of(chat)
        text = self.processor.apply_chat_template(turns, add_generation_prompt=True)
        return self.processor(
            text=text, images=images or None, return_tensors="pt", **image_options
        )

    def answer(self, chat, **image_options):
        key = (tuple(chat), repr(image_options))
        if key not in self._answers:
            self._answers[key] = greedy(self.model, self.inputs(chat, **image_options))
        return self._answers[key]
