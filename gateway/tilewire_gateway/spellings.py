"""Each token's bytes, for the decoder's grammars and for logprobs."""

from collections.abc import Iterable, Sequence

from tilewire.hashing import digest
from tilewire.internal.v1.decoder_pb2 import Spellings
from tilewire.v1.inference_pb2 import TokenLogprobs
from tilewire_gateway.tokenizer import Tokenizer


class Speller:
    """Making one walks the whole vocabulary, so not on an event loop."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokens = tokenizer.spell()
        self._names = {id_: text.encode() for text, id_ in tokenizer.special.items()}
        self.message = Spellings(tokens=self._tokens)
        self.key = digest(self.message.SerializeToString())

    def decode(self, ids: Sequence[int]) -> str:
        return b"".join(self._tokens[id_] for id_ in ids).decode(errors="replace")

    def label(self, positions: Iterable[TokenLogprobs]) -> None:
        """A special token adds no text, so it goes by its name."""
        for position in positions:
            for entry in (position.chosen, *position.top):
                entry.token = self._names.get(entry.token_id) or self._tokens[entry.token_id]
