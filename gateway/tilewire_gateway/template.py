"""From chat messages to the prompt's text, with a mark where each image goes."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from transformers.utils.chat_template_utils import render_jinja_template

from tilewire.errors import Reason, RequestError, StartupError
from tilewire.model.description import Chat
from tilewire.model.files import read_optional_json, read_text
from tilewire.v1.inference_pb2 import ROLE_ASSISTANT, ROLE_SYSTEM, ROLE_USER, Message, Part
from tilewire_gateway.tokenizer import Tokenizer, any_of

_ROLES = {ROLE_SYSTEM: "system", ROLE_USER: "user", ROLE_ASSISTANT: "assistant"}
_PROBE = "What does the probe show?"


class Template:
    def __init__(self, folder: Path, chat: Chat, tokenizer: Tokenizer) -> None:
        self._chat = chat
        self._tokenizer = tokenizer
        self._typed_marks = re.compile(any_of(chat.typed_marks))
        # One that never mentions images is the backbone's, left over from before it learned to see.
        source = next((text for text in _shipped(folder) if "image" in text), chat.template)
        if source is None:
            raise StartupError(f"{folder} has no chat template for images; use an instruct model")
        self._source = source
        try:
            prompt = self.render([Message(role=ROLE_USER, parts=[Part(text=_PROBE)])])
        except RequestError as error:
            raise StartupError(f"{error}; download the files in {folder} again") from error
        if _PROBE not in prompt:
            form = "a list of parts" if chat.takes_parts else "a string"
            raise StartupError(
                f"the chat template in {folder} leaves out a message's text; "
                f"make it take a content that is {form}"
            )

    def render(self, messages: Sequence[Message]) -> str:
        _check(messages)
        if self._chat.system_message is not None and messages[0].role != ROLE_SYSTEM:
            messages = [
                Message(role=ROLE_SYSTEM, parts=[Part(text=self._chat.system_message)]),
                *messages,
            ]
        content = self._as_parts if self._chat.takes_parts else self._as_string
        turns: Any = [{"role": _ROLES[m.role], "content": content(m.parts)} for m in messages]
        variables: dict[str, Any] = self._tokenizer.named_tokens
        try:
            rendered: Any = render_jinja_template(
                [turns], chat_template=self._source, add_generation_prompt=True, **variables
            )
        except Exception as error:  # a template may raise whatever Python can
            raise RequestError(
                Reason.INVALID_REQUEST,
                f"the model's chat template refuses the messages ({error})",
                "messages",
            ) from error
        return str(rendered[0][0])

    def _as_parts(self, parts: Sequence[Part]) -> list[dict[str, str]]:
        return [
            {"type": "image"}
            if part.HasField("image")
            else {"type": "text", "text": self._tokenizer.escape(part.text)}
            for part in parts
        ]

    def _as_string(self, parts: Sequence[Part]) -> str:
        """Typed marks place the images if there is one for each. Otherwise they are just text."""
        escape, mark = self._tokenizer.escape, self._chat.image_mark
        between = self._typed_marks.split("".join(part.text for part in parts))
        if len(between) - 1 == sum(part.HasField("image") for part in parts):
            return mark.join(map(escape, between))
        return "".join(
            f"{mark}\n" if part.HasField("image") else escape(part.text) for part in parts
        )


def _shipped(folder: Path) -> list[str]:
    """In the order that transformers' processors prefer."""
    jinja = folder / "chat_template.jinja"
    configs = (
        read_optional_json(folder / name)
        for name in ("chat_template.json", "tokenizer_config.json")
    )
    found = [
        read_text(jinja) if jinja.exists() else None,
        *(c.get("chat_template") for c in configs),
    ]
    return [text for text in found if isinstance(text, str)]


def _check(messages: Sequence[Message]) -> None:
    if not messages:
        raise RequestError(
            Reason.INVALID_REQUEST, "messages is empty; send at least one", "messages"
        )
    for index, message in enumerate(messages):
        if message.role not in _ROLES:
            raise RequestError(
                Reason.INVALID_REQUEST,
                f"messages[{index}] needs a role: system, user or assistant",
                "messages",
            )
        if not message.parts or not all(part.WhichOneof("content") for part in message.parts):
            raise RequestError(
                Reason.INVALID_REQUEST,
                f"messages[{index}] is empty or has an empty part; give text or an image",
                "messages",
            )
