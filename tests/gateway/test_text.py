import pytest
from hypothesis import given
from hypothesis import strategies as st

from tilewire.internal.v1.decoder_pb2 import Tokens
from tilewire.model.catalog import describe
from tilewire.v1.inference_pb2 import FINISH_REASON_LENGTH, FINISH_REASON_STOP
from tilewire_gateway.answer import Answer
from tilewire_gateway.text import Detokenizer, StopStrings
from tilewire_gateway.tokenizer import Tokenizer


@pytest.fixture(scope="module")
def tokenizer(tiny):
    return Tokenizer(tiny, describe(tiny))


def pieces(tokenizer, ids):
    detokenizer = Detokenizer(tokenizer.decode)
    return [*map(detokenizer.push, ids), detokenizer.flush()]


def test_a_character_is_sent_once_its_last_byte_is_there(tokenizer):
    assert pieces(tokenizer, tokenizer.encode("é猫🚀")) == [
        "",
        "é",
        "",
        "",
        "猫",
        "",
        "",
        "",
        "🚀",
        "",
    ]


@given(ids=st.lists(st.integers(0, 320), max_size=40))
def test_pieces_add_up_to_the_whole_text_for_any_tokens(tokenizer, reference, ids):
    whole = reference.processor.tokenizer.decode(ids, skip_special_tokens=True)
    assert "".join(pieces(tokenizer, ids)) == whole


@given(text=st.text("aé猫🚀\ufffd", min_size=30, max_size=60), size=st.integers(1, 7))
def test_tokens_that_each_end_inside_a_character_still_give_whole_ones(text, size):
    data = b"\x80" + text.encode()
    spellings = [data[at : at + size] for at in range(0, len(data), size)]
    detokenizer = Detokenizer(
        lambda ids: b"".join(spellings[id_] for id_ in ids).decode(errors="replace")
    )
    shown = "".join(map(detokenizer.push, range(len(spellings))))
    assert shown + detokenizer.flush() == "\ufffd" + text


@given(
    st.lists(st.text("abc", max_size=4), max_size=8),
    st.lists(st.text("abc", min_size=1, max_size=4), max_size=3),
)
def test_text_ends_before_the_first_stop_string_however_it_is_split(parts, stops):
    whole = expected = "".join(parts)
    for end in range(len(whole), 0, -1):
        if ending := [stop for stop in stops if whole[:end].endswith(stop)]:
            expected = whole[: end - max(map(len, ending))]
    matcher, shown = StopStrings(stops), ""
    for part in parts:
        shown += "" if matcher.found else matcher.push(part)
    assert shown + matcher.flush() == expected


@pytest.mark.parametrize(
    ("stops", "min_tokens", "reason", "expected"),
    [
        (["yz"], 0, 0, ("x", 3, FINISH_REASON_STOP)),
        (["yz"], 2, 0, ("x", 3, FINISH_REASON_STOP)),
        (["yz"], 3, 0, ("xyzq", 6, FINISH_REASON_STOP)),
        (["zz"], 0, FINISH_REASON_LENGTH, ("xyzqyz", 6, FINISH_REASON_LENGTH)),
        ([], 0, FINISH_REASON_STOP, ("xyzqy", 6, FINISH_REASON_STOP)),
    ],
)
def test_where_an_answer_ends(tokenizer, stops, min_tokens, reason, expected):
    answer = Answer(tokenizer.decode, stops, min_tokens)
    choice = answer.extend(Tokens(token_ids=tokenizer.encode("xyzqyz"), finish_reason=reason))
    assert (choice.text, answer.length, choice.finish_reason) == expected
