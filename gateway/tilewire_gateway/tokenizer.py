"""The model's tokenizer and chat template, and the line between their markup and users' text."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2
import tokenizers
from transformers import AutoTokenizer

from tilewire.errors import Reason, RequestError, StartupError
from tilewire.model.files import read_optional_json

_FIRST_SURROGATE = 0xD800


class Tokenizer:
    """Text that went through `escape` can never become a special token.

    Escaping swaps each character that could open one for a lone surrogate, which no valid string
    holds. `encode` cuts at the special tokens that remain and then swaps back, so text and the
    markup around it are tokenized together, just as transformers does it.
    """

    def __init__(self, folder: Path) -> None:
        try:
            self._source: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        except Exception as error:  # transformers raises many types for damaged files
            raise StartupError(f"cannot load the tokenizer in {folder}: {error}") from error
        self._backend: tokenizers.Tokenizer = self._source.backend_tokenizer
        self._backend.encode_special_tokens = True
        self._backend.no_truncation()
        self._backend.no_padding()

        added = self._backend.get_added_tokens_decoder()
        self.special = {token.content: index for index, token in added.items() if token.special}
        longest_first = sorted(self.special, key=len, reverse=True)
        self._special_pattern = re.compile(f"({'|'.join(map(re.escape, longest_first))})")
        openers = sorted({ord(token[0]) for token in self.special})
        self._escapes = {opener: _FIRST_SURROGATE + i for i, opener in enumerate(openers)}
        self._unescapes = {escape: opener for opener, escape in self._escapes.items()}

        self.longest_token = max(map(len, self._backend.get_vocab()))
        self.stop_token_ids = self._stop_token_ids(folder)
        # The processor's template is the one that knows about images.
        template = read_optional_json(folder / "chat_template.json").get("chat_template")
        self._template = template or self._source.chat_template
        if not self._template:
            raise StartupError(f"{folder} has no chat template; use the model's instruct version")

    def escape(self, text: str) -> str:
        return text.translate(self._escapes)

    def render(self, messages: Sequence[dict[str, Any]]) -> str:
        try:
            rendered: str = self._source.apply_chat_template(
                messages, chat_template=self._template, tokenize=False, add_generation_prompt=True
            )
        except jinja2.TemplateError as error:
            raise RequestError(
                Reason.INVALID_REQUEST, f"the model's chat template refuses these messages: {error}"
            ) from error
        return rendered

    def encode(self, markup: str) -> list[int]:
        pieces = self._special_pattern.split(markup)  # text, special, text, ..., text
        texts = [text.translate(self._unescapes) for text in pieces[::2]]
        encodings = self._backend.encode_batch_fast(texts, add_special_tokens=False)
        ids: list[int] = encodings[0].ids
        for special, encoding in zip(pieces[1::2], encodings[1:], strict=True):
            ids += [self.special[special], *encoding.ids]
        return ids

    def decode(self, ids: Sequence[int]) -> str:
        text: str = self._backend.decode(ids, skip_special_tokens=True)
        return text

    def _stop_token_ids(self, folder: Path) -> frozenset[int]:
        listed = read_optional_json(folder / "generation_config.json").get("eos_token_id")
        candidates = [
            self._source.eos_token_id,
            *(listed if isinstance(listed, list) else [listed]),
        ]
        if stop_ids := frozenset(token for token in candidates if token is not None):
            return stop_ids
        raise StartupError(f"{folder} names no stop token; set eos_token in tokenizer_config.json")
