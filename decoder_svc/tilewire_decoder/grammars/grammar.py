"""A form as an llguidance grammar, and the tokens that it allows next in one answer."""

import json
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from llguidance import LLMatcher
from numpy.typing import NDArray

from tilewire.errors import Reason, RequestError
from tilewire.v1.inference_pb2 import StructuredOutputs
from tilewire_decoder.grammars.mending import UnsoundError, mend_schema, regex_literal
from tilewire_decoder.grammars.trial import problem_in

# Forcing would need the real tokenizer, to spell a fixed string the way that the model learned it.
_ROOT = {"lark_grammar": '%llguidance {"no_forcing": true}\nstart: @form'}
# With free whitespace, a model can write nothing else until max_tokens.
_JSON_LAYOUT: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def grammar_text(form: StructuredOutputs) -> str:
    try:
        if form.HasField("choice"):
            options = map(_string_literal, form.choice.options)
            inner = {"lark_grammar": f"start: CHOICE\nCHOICE: {' | '.join(options)}"}
        elif form.HasField("regex"):
            inner = {"lark_grammar": f"start: {regex_literal(form.regex)}"}
        else:
            schema = '{"type": "object"}' if form.json_object else form.json_schema
            text = LLMatcher.grammar_from_json_schema(schema, defaults=_JSON_LAYOUT)
            inner = json.loads(text)["grammars"][0]
            mend_schema(inner["json_schema"])
    except UnsoundError as error:
        raise unusable(str(error)) from None
    except ValueError as error:
        raise unusable(problem_in(str(error))) from None
    return json.dumps({"grammars": [_ROOT, inner | {"name": "form"}]})


def _string_literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")  # Lark refuses a raw DEL


def unusable(problem: str) -> RequestError:
    return RequestError(
        Reason.INVALID_REQUEST,
        f"the structured output's form cannot be used: {problem}; correct or simplify it",
        "structured_outputs",
    )


class Grammar:
    """The matcher's own end token lies past the vocabulary. The stop tokens stand in for it."""

    def __init__(self, matcher: LLMatcher, vocabulary: int, stop_ids: Collection[int]) -> None:
        self._matcher = matcher
        self._vocabulary = vocabulary
        self._stop_ids = list(stop_ids)
        self._followed = 0

    def allowed_after(self, answer: Sequence[int]) -> NDArray[np.uint8]:
        """A bit for each token, lowest first. `answer` may only grow from call to call."""
        self._matcher.consume_tokens(list(answer[self._followed :]))
        self._followed = len(answer)
        packed = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        if self._matcher.is_error():
            raise unusable(problem_in(self._matcher.get_error()))
        allowed = np.unpackbits(packed, count=self._vocabulary + 1, bitorder="little")
        allowed[self._stop_ids] = allowed[-1]
        if not allowed[:-1].any():
            raise unusable("it needs a token that is among stop_token_ids, or that does not exist")
        return np.packbits(allowed[:-1], bitorder="little")
