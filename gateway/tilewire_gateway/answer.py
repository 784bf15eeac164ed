"""Follows one answer's tokens, and decides its text and where it ends."""

from collections.abc import Callable, Sequence

from tilewire.internal.v1.decoder_pb2 import Tokens
from tilewire.v1.inference_pb2 import FINISH_REASON_STOP, Choice
from tilewire_gateway.text import Detokenizer, StopStrings


class Answer:
    def __init__(
        self, decode: Callable[[Sequence[int]], str], stops: Sequence[str], min_tokens: int
    ) -> None:
        self.length = 0
        self._detokenizer = Detokenizer(decode)
        self._stops = StopStrings(stops)
        self._min_tokens = min_tokens

    def extend(self, tokens: Tokens) -> Choice:
        choice = Choice(finish_reason=tokens.finish_reason)
        for count, token in enumerate(tokens.token_ids, 1):
            self.length += 1
            choice.token_ids.append(token)
            choice.logprobs.extend(tokens.logprobs[count - 1 : count])
            last = tokens.finish_reason and count == len(tokens.token_ids)
            is_stop_token = last and tokens.finish_reason == FINISH_REASON_STOP
            piece = "" if is_stop_token else self._detokenizer.push(token)
            if is_stop_token:
                choice.stop_token_id = token
            if last:
                piece += self._detokenizer.flush()
            choice.text += self._stops.push(piece, may_stop=self.length > self._min_tokens)
            if self._stops.found:
                choice.finish_reason, choice.stop_string = FINISH_REASON_STOP, self._stops.found
                break
        if choice.finish_reason:
            choice.text += self._stops.flush()
        return choice
