"""The model's tokenizer, and the line between a prompt's markup and users' text."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from tilewire.errors import StartupError
from tilewire.model.description import Description
from tilewire.model.files import read_optional_json
from tilewire_gateway.vocabularies import TOKENIZER_FILES, Bytes, Vocabulary, load_vocabulary

_FIRST_SURROGATE = 0xD800
_MAX_SPARE_ROWS = 4096  # tables are padded by some hundred rows; far more means another tokenizer


class Tokenizer:
    """Text that went through `escape` can never become a role or an image token.

    Escaping swaps each character that could open one for a lone surrogate, which no valid string
    holds. `encode` cuts at the added tokens that remain and then swaps back, so text and the
    markup around it are tokenized together, just as transformers does it.
    """

    def __init__(self, folder: Path, description: Description, dummy: bool = False) -> None:
        chat, rows = description.chat, description.language.vocabulary
        config = read_optional_json(folder / "tokenizer_config.json")
        self._vocabulary: Vocabulary
        if dummy and not any((folder / name).exists() for name in TOKENIZER_FILES):
            self._vocabulary = Bytes(chat.structure, rows)
        else:
            self._vocabulary = load_vocabulary(folder, config, chat)
        self._added = added = self._vocabulary.added
        self.longest_token = self._vocabulary.longest_token
        self.special = {
            text: token.id
            for text, token in added.items()
            if text in chat.structure or (token.special and text not in chat.content)
        }
        self._hidden = frozenset(self.special.values())
        # What chat templates may refer to: bos_token, eos_token and the like.
        self.named_tokens: dict[str, str] = {
            name: token if isinstance(token, str) else token["content"]
            for name, token in (
                read_optional_json(folder / "special_tokens_map.json") | config
            ).items()
            if name.endswith("_token") and isinstance(token, str | dict)
        }
        self.size = min(
            rows, max(self._vocabulary.plain_size, *(t.id + 1 for t in added.values()), 0)
        )
        self.stop_token_ids = self._stop_token_ids(folder, chat.stop)
        StartupError.raise_any(self._problems(folder, description))

        self._pattern = re.compile(f"({any_of(added)})")
        openers = sorted({ord(text[0]) for text in self.special})
        self._escapes = {opener: _FIRST_SURROGATE + i for i, opener in enumerate(openers)}
        self._unescapes = {escape: opener for opener, escape in self._escapes.items()}
        typable = [text.translate(self._escapes) for text in added if text not in self.special]
        self._typable = re.compile(any_of(typable))

    def escape(self, text: str) -> str:
        escaped = text.translate(self._escapes)
        return self._typable.sub(lambda match: match[0].translate(self._unescapes), escaped)

    def encode(self, markup: str, first: bool = True) -> list[int]:
        """`first` says that this is the start of a prompt."""
        pieces = self._pattern.split(markup)  # text, added token, text, ..., text
        tokens = [self._added[text] for text in pieces[1::2]]
        ids: list[int] = []
        for text, before, after in zip(pieces[::2], [None, *tokens], [*tokens, None], strict=True):
            text = text.lstrip() if before and before.rstrip else text
            text = text.rstrip() if after and after.lstrip else text
            if text:
                ids += self._vocabulary.encode(
                    text.translate(self._unescapes), first and not before
                )
            ids += [after.id] if after else []
        bos = self._vocabulary.bos if first else []
        return ids if ids[: len(bos)] == bos else bos + ids

    def decode(self, ids: Sequence[int]) -> str:
        return self._vocabulary.decode([id_ for id_ in ids if id_ not in self._hidden])

    def spell(self) -> list[bytes]:
        """What each id adds when it follows other text. It takes a while."""
        spellings = self._vocabulary.spell(self.size)
        return [b"" if id_ in self._hidden else text for id_, text in enumerate(spellings)]

    def _stop_token_ids(self, folder: Path, stops: Sequence[str]) -> frozenset[int]:
        listed = read_optional_json(folder / "generation_config.json").get("eos_token_id")
        named = [
            self.special.get(text) for text in (*stops, self.named_tokens.get("eos_token", ""))
        ]
        candidates = [*named, *(listed if isinstance(listed, list) else [listed])]
        # Only special ones: some configs keep another vocabulary's id, which is plain text here.
        return frozenset(id_ for id_ in candidates if id_ in self._hidden and id_ < self.size)

    def _problems(self, folder: Path, description: Description) -> list[str]:
        rows, structure = description.language.vocabulary, description.chat.structure
        remedy = "use the tokenizer files that came with the weights"
        problems = []
        if not self.stop_token_ids:
            problems.append(
                f"{folder} has no stop token, so no answer could end; "
                "set eos_token in tokenizer_config.json"
            )
        if missing := [text for text in structure if text not in self._added]:
            problems.append(f"the tokenizer in {folder} lacks {', '.join(missing)}; {remedy}")
        # A special token that no prompt uses may lie past the table, as <video> does in some.
        used = [
            t.id + 1
            for text, t in self._added.items()
            if text in structure or text not in self.special
        ]
        needed = max([self._vocabulary.plain_size, *used])
        if needed > rows or rows - self.size > _MAX_SPARE_ROWS:
            problems.append(
                f"the tokenizer in {folder} has {needed:,} tokens, which does not fit the "
                f"embedding table's {rows:,} rows; {remedy}"
            )
        return problems


def any_of(texts: Iterable[str]) -> str:
    """A pattern that prefers the longest, and matches nothing if there are none."""
    return "|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)"
