"""Each form that a tokenizer ships in, behind one small interface."""

import re
import secrets
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import tokenizers
import transformers

from tilewire.errors import StartupError
from tilewire.model.description import Chat
from tilewire.model.files import read_optional_json, refuse_lfs_pointer

TOKENIZER_FILES = ("tokenizer.json", "vocab.json", "tokenizer.model")

_BYTE_PIECE = re.compile(r"<0x([0-9A-Fa-f]{2})>")
# Byte-level BPE writes a visible byte as itself, and the others as the characters from U+0100 on.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _VISIBLE} | {
    chr(0x100 + at): byte for at, byte in enumerate(sorted({*range(256)} - {*_VISIBLE}))
}


@dataclass(frozen=True)
class AddedToken:
    id: int
    special: bool
    lstrip: bool = False
    rstrip: bool = False


class Vocabulary(Protocol):
    added: dict[str, AddedToken]
    plain_size: int  # ids below this can come from plain text
    longest_token: int
    bos: list[int]  # what every prompt starts with

    def encode(self, text: str, first: bool) -> list[int]:
        """Plain text: it never gives a special token. `first` says that nothing precedes it."""

    def decode(self, ids: Sequence[int]) -> str: ...

    def spell(self, size: int) -> list[bytes]:
        """What each id below `size` adds when it follows other text."""


def load_vocabulary(folder: Path, config: dict[str, Any], chat: Chat) -> Vocabulary:
    """`config` is tokenizer_config.json. The chat's structure is special, whatever that says."""
    present = [name for name in TOKENIZER_FILES if (folder / name).exists()]
    if not present:
        raise StartupError(f"{folder} has none of {', '.join(TOKENIZER_FILES)}; download it again")
    for name in present:
        refuse_lfs_pointer(folder / name)
    own_class = str(config.get("tokenizer_class")).startswith("InternLM")  # checkpoint code
    prefers_model = own_class or chat.prefers_sentencepiece or present == ["tokenizer.model"]
    try:
        if prefers_model and "tokenizer.model" in present:
            return _SentencePiece(folder, config, chat.structure, prefix_every_text=own_class)
        return _Transformers(folder, config, chat.structure)
    except Exception as error:  # the libraries raise many types for damaged files
        raise StartupError(
            f"cannot load the tokenizer in {folder} ({error}); download it again"
        ) from error


class _Transformers:
    """From tokenizer.json, or from vocab.json and merges.txt."""

    def __init__(self, folder: Path, config: dict[str, Any], structure: Collection[str]) -> None:
        name = str(config.get("tokenizer_class")).removesuffix("Fast")
        known = (
            name.endswith("Tokenizer")
            and name != "PreTrainedTokenizer"
            and hasattr(transformers, name)
        )
        source = getattr(
            transformers, name if known else "PreTrainedTokenizerFast"
        ).from_pretrained(folder)
        backend: tokenizers.Tokenizer = source.backend_tokenizer
        backend.no_truncation()
        backend.no_padding()
        self.plain_size: int = backend.get_vocab_size(with_added_tokens=False)
        self.longest_token = max(map(len, backend.get_vocab()))
        self.bos: list[int] = [id_ for id_ in backend.encode("").ids if id_ == source.bos_token_id]
        self.added = {
            token.content: AddedToken(id_, token.special, token.lstrip, token.rstrip)
            for id_, token in backend.get_added_tokens_decoder().items()
        }
        backend.add_special_tokens([token for token in structure if token in self.added])
        backend.encode_special_tokens = True
        # Some tokenizers mark the start of the input; text after this token is not at the start.
        self._not_first = secrets.token_hex()
        backend.add_tokens([tokenizers.AddedToken(self._not_first, normalized=False)])
        self._backend = backend

    def encode(self, text: str, first: bool) -> list[int]:
        text = text if first else self._not_first + text
        # The batch form lets go of the GIL.
        ids: list[int] = self._backend.encode_batch_fast([text], add_special_tokens=False)[0].ids
        return ids if first else ids[1:]

    def decode(self, ids: Sequence[int]) -> str:
        text: str = self._backend.decode(ids, skip_special_tokens=False)
        return text

    def spell(self, size: int) -> list[bytes]:
        pieces = [self._backend.id_to_token(id_) or "" for id_ in range(size)]
        pieces = ["" if piece == self._not_first else piece for piece in pieces]
        steps = repr(self._backend.decoder)
        if "ByteLevel" in steps:
            return [
                bytes(_BYTE_OF[c] for c in piece) if {*piece} <= _BYTE_OF.keys() else piece.encode()
                for piece in pieces
            ]
        before = self.encode("a", first=True)
        skip = len(self.decode(before))

        def spelling(id_: int, piece: str) -> bytes:
            if "ByteFallback" in steps and (byte := _BYTE_PIECE.fullmatch(piece)):
                return bytes.fromhex(byte[1])
            return self.decode([*before, id_])[skip:].encode() if piece else b""

        return [spelling(id_, piece) for id_, piece in enumerate(pieces)]


class _SentencePiece:
    def __init__(
        self,
        folder: Path,
        config: dict[str, Any],
        structure: Collection[str],
        prefix_every_text: bool,
    ) -> None:
        from sentencepiece import SentencePieceProcessor, sentencepiece_model_pb2, set_min_log_level

        set_min_log_level(2)  # it warns about a harmless piece of InternLM2's
        schema: Any = sentencepiece_model_pb2
        model = schema.ModelProto.FromString((folder / "tokenizer.model").read_bytes())
        pieces, kinds = model.pieces, model.SentencePiece
        self.plain_size = len(pieces)
        self.added = {
            piece.piece: AddedToken(id_, True)
            for id_, piece in enumerate(pieces)
            if piece.type in (kinds.CONTROL, kinds.UNKNOWN) or piece.piece in structure
        }
        for text, id_ in read_optional_json(folder / "added_tokens.json").items():
            self.added[text] = AddedToken(id_, True)
        for id_, token in config.get("added_tokens_decoder", {}).items():
            flags = (token.get(flag, False) for flag in ("special", "lstrip", "rstrip"))
            self.added[token["content"]] = AddedToken(int(id_), *flags)

        # An added token takes over its id, so that typing the piece it replaces cannot give it.
        while len(pieces) <= max(token.id for token in self.added.values()):
            pieces.add(piece=f"<unassigned {len(pieces)}>", type=kinds.CONTROL)
        for token in self.added.values():
            if pieces[token.id].type != kinds.UNKNOWN:
                pieces[token.id].type = kinds.CONTROL
        self._texts: dict[int, str] = {token.id: text for text, token in self.added.items()}
        self.longest_token = max(len(text) for text in [*self.added, *(p.piece for p in pieces)])

        def processor(prefix: bool) -> Any:
            model.normalizer_spec.add_dummy_prefix = prefix
            return SentencePieceProcessor(model_proto=model.SerializeToString())

        prefix = (
            model.normalizer_spec.add_dummy_prefix and config.get("add_prefix_space") is not False
        )
        self._first, self._bare = processor(prefix), processor(False)
        self._later = self._first if prefix_every_text or config.get("legacy", True) else self._bare
        bos = config.get("bos_token")
        bos_id = (
            self.added[bos].id
            if isinstance(bos, str) and bos in self.added
            else self._first.bos_id()
        )
        self.bos = [bos_id] if config.get("add_bos_token", True) else []

    def encode(self, text: str, first: bool) -> list[int]:
        ids: list[int] = (self._first if first else self._later).encode(text)
        return ids

    def decode(self, ids: Sequence[int]) -> str:
        text, start = "", 0
        for end in [*(at for at, id_ in enumerate(ids) if id_ in self._texts), len(ids)]:
            text += (self._bare if start else self._first).decode(list(ids[start:end])) or ""
            text += self._texts[ids[end]] if end < len(ids) else ""
            start = end + 1
        return text

    def spell(self, size: int) -> list[bytes]:
        before = self._bare.encode("a")
        skip = len(self._bare.decode(before))

        def spelling(id_: int) -> bytes:
            if id_ in self._texts:
                return self._texts[id_].encode()
            if self._bare.is_byte(id_):
                return bytes.fromhex(self._bare.id_to_piece(id_)[3:5])
            text: str = self._bare.decode([*before, id_])
            return text[skip:].encode()

        return [spelling(id_) for id_ in range(size)]


class Bytes:
    """Stands in beside random weights, for a config that comes with no tokenizer."""

    def __init__(self, structure: Collection[str], size: int) -> None:
        first = size - len(structure)
        self.added = {token: AddedToken(first + i, True) for i, token in enumerate(structure)}
        self.plain_size = first
        self.longest_token = 1
        self.bos: list[int] = []

    def encode(self, text: str, first: bool) -> list[int]:  # noqa: ARG002
        return list(text.encode())

    def decode(self, ids: Sequence[int]) -> str:
        return bytes(id_ % 128 for id_ in ids).decode()

    def spell(self, size: int) -> list[bytes]:
        return [bytes([id_ % 128]) for id_ in range(size)]
