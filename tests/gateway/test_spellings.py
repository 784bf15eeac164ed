"""Spellings against each kind of tokenizer's own decoding."""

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
