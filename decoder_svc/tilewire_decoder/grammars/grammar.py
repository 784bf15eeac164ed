"""A form as an llguidance grammar, and the tokens that it allows next in one answer."""

import json
import re
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from llguidance import LLMatcher
from numpy.typing import NDArray

from tilewire.errors import Reason, RequestError, quoted
from tilewire.v1.inference_pb2 import StructuredOutputs
from tilewire_decoder.grammars.trial import problem_in

# Forcing would need the real tokenizer, to spell a fixed string the way that the model learned it.
_ROOT = {"lark_grammar": '%llguidance {"no_forcing": true}\nstart: @form'}
# With free whitespace, a model can write nothing else until max_tokens.
_JSON_LAYOUT: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_VERBOSE_FLAG = re.compile(r"\(\?[a-zA-Z]*x")


def grammar_text(form: StructuredOutputs) -> str:
    try:
        if form.HasField("choice"):
            options = map(_string_literal, form.choice.options)
            inner = {"lark_grammar": f"start: CHOICE\nCHOICE: {' | '.join(options)}"}
        elif form.HasField("regex"):
            inner = {"lark_grammar": f"start: {_regex_literal(form.regex)}"}
        else:
            schema = '{"type": "object"}' if form.json_object else form.json_schema
            text = LLMatcher.grammar_from_json_schema(schema, defaults=_JSON_LAYOUT)
            inner = json.loads(text, object_hook=_with_sound_patterns)["grammars"][0]
    except ValueError as error:
        raise unusable(problem_in(str(error))) from None
    return json.dumps({"grammars": [_ROOT, inner | {"name": "form"}]})


def _string_literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")  # Lark refuses a raw DEL


def _regex_literal(regex: str) -> str:
    """llguidance's own drops a last backslash, and escapes the line breaks that (?x) skips."""

    def escaped(found: re.Match[str]) -> str:
        if found[0] == "\\" or (found[0] == "\\\n" and is_verbose):  # it may end a comment
            raise unusable("a line of the regex ends in a lone backslash")
        return {"/": r"\/", "\\\n": r"\n"}.get(found[0], found[0])

    is_verbose = _VERBOSE_FLAG.search(regex)
    return "/" + re.sub(r"(?s)\\.?|/", escaped, regex) + "/"


def _with_sound_patterns(node: dict[str, Any]) -> dict[str, Any]:
    """In a schema, that escaping cannot be avoided, and it would change what fits."""
    by_name = node.get("patternProperties")
    for regex in node.get("pattern"), *(by_name if isinstance(by_name, dict) else ()):
        if isinstance(regex, str) and _VERBOSE_FLAG.search(regex) and set(regex) & set("\n\r\t"):
            raise unusable(f"the (?x) pattern {quoted(regex)} must be on one line, without tabs")
    return node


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
