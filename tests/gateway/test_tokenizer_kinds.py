"""Spellings and streamed text against each kind of tokenizer's own decoding."""

import json
import random
import shutil

import pytest
from transformers import LlamaTokenizer

from tests.support.chats import SHARED_DATA
from tests.support.internvl import SPECIAL, edit_json
from tests.support.tiny import train_sentencepiece
from tilewire.model.catalog import describe
from tilewire_gateway.spellings import Speller
from tilewire_gateway.text import Detokenizer
from tilewire_gateway.tokenizer import Tokenizer

TEXT = ' {"a cat":  "é猫🚀\\u0000"}\n\t<ref>cup</ref> ▁ Ġ<0x41>'


def with_sentencepiece(folder, size, tokenizer_class):
    added = ["<unk>", "<s>", "</s>", *SPECIAL]
    ids = [0, 1, 2, *range(size, size + len(SPECIAL))]
    decoder = {i: {"content": text, "special": True} for i, text in zip(ids, added, strict=True)}
    config = {"tokenizer_class": tokenizer_class, "added_tokens_decoder": decoder}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    edit_json(folder / "config.json", lambda c: c["llm_config"].update(vocab_size=ids[-1] + 1))


@pytest.fixture(params=["byte-level", "dummy", "sentencepiece", "metaspace", "internlm2"])
def tokenizer(request, internvl, tmp_path):
    shutil.copy(internvl.original / "config.json", tmp_path)
    if request.param == "byte-level":
        return Tokenizer(internvl.original, describe(internvl.original))
    if request.param == "internlm2":
        if not SHARED_DATA.exists():
            pytest.skip("no shared test data")
        shutil.copy(SHARED_DATA / "internlm2-tokenizer.model", tmp_path / "tokenizer.model")
        with_sentencepiece(tmp_path, 92_544, "InternLM2Tokenizer")
    elif request.param != "dummy":
        train_sentencepiece(tmp_path)
        with_sentencepiece(tmp_path, 290, "LlamaTokenizer")
    if request.param == "metaspace":
        config = (tmp_path / "config.json").rename(tmp_path / "aside")
        converted = LlamaTokenizer.from_pretrained(tmp_path)
        converted.backend_tokenizer.save(str(tmp_path / "tokenizer.json"))
        config.rename(tmp_path / "config.json")
        (tmp_path / "tokenizer.model").unlink()
    return Tokenizer(tmp_path, describe(tmp_path), dummy=True)


def test_spellings_add_up_to_what_the_tokenizer_decodes(tokenizer):
    speller = Speller(tokenizer)
    spellings, before = speller.message.tokens, tokenizer.encode("a")
    assert len(spellings) == tokenizer.size
    assert {spellings[id_] for id_ in tokenizer.special.values()} == {b""}

    # Whole characters only: tokenizers differ in how they show bytes that are not UTF-8.
    whole = [i for i, text in enumerate(spellings) if text.decode(errors="ignore").encode() == text]
    random.Random(0).shuffle(whole)
    for ids in whole, tokenizer.encode(tokenizer.escape(TEXT), first=False):
        assert "a" + speller.decode(ids) == tokenizer.decode([*before, *ids])
    assert speller.decode(tokenizer.encode(" cat", first=False)).endswith(" cat")


def streamed(tokenizer, ids):
    """Its pieces, and the most tokens that were decoded at once."""
    sizes = []
    detokenizer = Detokenizer(lambda window: sizes.append(len(window)) or tokenizer.decode(window))
    return [*map(detokenizer.push, ids), detokenizer.flush()], max(sizes)


def odd_tokens(tokenizer):
    """Those that add no text, only a space, or part of a character."""
    parts = {b"", b" ", *(bytes([byte]) for byte in "é猫🚀\N{REPLACEMENT CHARACTER}".encode())}
    return [id_ for id_, text in enumerate(tokenizer.spell()) if text in parts]


def test_a_token_repeated_for_ever_neither_stalls_the_text_nor_costs_more_each_time(tokenizer):
    for token in odd_tokens(tokenizer):
        ids = [*tokenizer.encode("a"), *[token] * 100, *tokenizer.encode(" cat", first=False)]
        pieces, most_decoded = streamed(tokenizer, ids)
        assert "".join(pieces) == tokenizer.decode(ids)
        assert len("".join(pieces[:100])) > len(tokenizer.decode(ids[:100])) - 12
        assert most_decoded < 20


def test_broken_characters_cost_none_of_the_text_around_them(tokenizer, request):
    chance, odd = random.Random(0), odd_tokens(tokenizer)
    words = tokenizer.encode("A cat and a cup.", first=False)
    # That decoder replaces a whole run of bytes if any is wrong, also those already shown.
    is_exact = request.node.callspec.id != "metaspace"
    for _ in range(200):
        garbage = [t for t in chance.choices(odd, k=12) for _ in range(chance.choice([1, 1, 9]))]
        ids = [*garbage, *words, *garbage]
        text = "".join(streamed(tokenizer, ids)[0])
        assert "A cat and a cup." in text
        assert text == tokenizer.decode(ids) or not is_exact
