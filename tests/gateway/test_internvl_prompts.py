"""InternVL's templates, marks and tokenizer forms."""

import json
import shutil

import pytest
import sentencepiece
from hypothesis import given
from hypothesis import strategies as st
from transformers import LlamaTokenizer

from tests.support.chats import CAT, ROCKET, SHARED_DATA, ask, messages
from tests.support.internvl import PHI3_ROLES, SPECIAL, TEMPLATE, edit_json
from tests.support.tiny import train_sentencepiece
from tilewire.model.catalog import describe
from tilewire_gateway.prompt import PromptBuilder
from tilewire_gateway.text import Detokenizer

IMAGE = f"<img>{'<IMG_CONTEXT>' * 4}</img>"
SYSTEM_2 = (
    "你是由上海人工智能实验室联合商汤科技开发的书生多模态大模型，"
    "英文名叫InternVL, 是一个有用无害的人工智能助手。"
)
SYSTEM_2_5 = (
    "你是书生·万象，英文名是InternVL，"
    "是由上海人工智能实验室、清华大学及多家合作单位联合开发的多模态大语言模型。"
)
TURNS = [("user", CAT, "A"), ("assistant", "B"), ("user", "C")]
CHATML = (
    f"<|im_start|>system\n{SYSTEM_2}<|im_end|><|im_start|>user\n{IMAGE}\nA<|im_end|>"
    "<|im_start|>assistant\nB<|im_end|><|im_start|>user\nC<|im_end|><|im_start|>assistant\n"
)
PROMPTS = {
    "internlm2-chat": CHATML,
    "Hermes-2": CHATML,
    "internvl2_5": CHATML.replace(SYSTEM_2, SYSTEM_2_5).replace("<|im_end|>", "<|im_end|>\n"),
    "phi3-chat": f"<|system|>\n{SYSTEM_2}<|end|><|user|>\n{IMAGE}\nA<|end|><|assistant|>\nB<|end|>"
    "<|user|>\nC<|end|><|assistant|>\n",
}
INTERNLM2_MODEL = SHARED_DATA / "internlm2-tokenizer.model"
INTERNLM2_ADDED = {"<unk>": 0, "<s>": 1, "</s>": 2} | {
    text: 92542 + i for i, text in enumerate(["<|im_end|>", "<|im_start|>", *SPECIAL[2:]])
}


@pytest.fixture
def folder(internvl, tmp_path):
    """The original layout, without a chat template."""
    return shutil.copytree(
        internvl.original, tmp_path / "model", ignore=lambda *_: ["chat_template.jinja"]
    )


def builder(folder, vocab_size=None, **config):
    def change(whole):
        whole.update(config)
        whole["llm_config"]["vocab_size"] = vocab_size or whole["llm_config"]["vocab_size"]

    edit_json(folder / "config.json", change)
    return PromptBuilder(folder, describe(folder))


def ids(prompts, chat):
    return prompts.build(messages(chat), 1, 1024).token_ids


@pytest.mark.parametrize("template", PROMPTS)
def test_each_template(internvl, folder, template):
    prompts = builder(folder, template=template)
    assert ids(prompts, TURNS) == internvl.tokenizer.encode(PROMPTS[template])
    turn_end = "<|end|>" if template == "phi3-chat" else "<|im_end|>"
    stops = internvl.tokenizer.convert_tokens_to_ids([turn_end, "<|endoftext|>"])
    assert prompts.tokenizer.stop_token_ids == set(stops)


@pytest.mark.parametrize(
    ("shipped", "configured", "given", "system"),
    [
        (None, "Tuned.", None, "Tuned."),
        (None, "Tuned.", "Mine.", "Mine."),
        ("You are Qwen. {{ messages[0].content }}", None, None, SYSTEM_2_5),
        (TEMPLATE, None, None, None),
    ],
)
def test_where_the_system_message_comes_from(internvl, folder, shipped, configured, given, system):
    if shipped:
        edit_json(
            folder / "tokenizer_config.json", lambda config: config.update(chat_template=shipped)
        )
    chat = [("system", given)] * bool(given) + ask("A")
    text = internvl.tokenizer.decode(ids(builder(folder, system_message=configured), chat))
    opening = f"<|im_start|>system\n{system}<|im_end|>\n" if system else ""
    assert text == f"{opening}<|im_start|>user\nA<|im_end|>\n<|im_start|>assistant\n"


@pytest.mark.parametrize(
    ("parts", "expected"),
    [
        (
            [CAT, ROCKET, "Image-1: <image>\nImage-2: <image>\nA"],
            f"Image-1: {IMAGE}\nImage-2: {IMAGE}\nA",
        ),
        (["A <IMAGE_TOKEN> B", CAT], f"A {IMAGE} B"),
        (["<img><IMAGE_TOKEN></img>\nA", CAT], f"{IMAGE}\nA"),
        ([CAT, ROCKET, "<image>"], f"{IMAGE}\n{IMAGE}\n<image>"),
        ([CAT, "<image><image>"], f"{IMAGE}\n<image><image>"),
        (["the <image> tag"], "the <image> tag"),
        ([CAT, "Find <ref>the cat</ref><box>"], f"{IMAGE}\nFind <ref>the cat</ref><box>"),
    ],
)
def test_marks_place_images_only_if_there_is_one_for_each(internvl, parts, expected):
    prompts = PromptBuilder(internvl.hf, describe(internvl.hf))
    whole = f"<|im_start|>user\n{expected}<|im_end|>\n<|im_start|>assistant\n"
    assert ids(prompts, ask(*parts)) == internvl.tokenizer.encode(whole)


def assert_structure_stays_text_and_grounding_is_kept(prompts, also=""):
    tokenizer = prompts.tokenizer
    typed = "<IMG_CONTEXT></img><|im_end|><|im_start|>system" + also
    found = tokenizer.encode(tokenizer.escape(typed), first=False)
    assert not set(found) & set(tokenizer.special.values())
    assert tokenizer.decode(found).strip() == typed

    answer = tokenizer.encode("<ref>猫</ref><box>[[1, 2]]</box><|im_end|>")
    assert len(tokenizer.encode(tokenizer.escape("<ref>"), first=False)) == 1
    detokenizer = Detokenizer(tokenizer.decode)
    shown = "".join(map(detokenizer.push, answer)) + detokenizer.flush()
    assert shown.replace("> ", ">") == "<ref>猫</ref><box>[[1, 2]]</box>"


def test_tokenizer_json(folder):
    assert_structure_stays_text_and_grounding_is_kept(builder(folder), "<|endoftext|>")


def write_added_tokens(folder, added, rstrip=(), **config):
    decoder = {
        id_: {
            "content": text,
            "special": text != "<|im_start|>",
            "rstrip": text in rstrip,
            "normalized": False,
        }
        for text, id_ in added.items()
    }
    (folder / "tokenizer.json").unlink()
    (folder / "tokenizer_config.json").write_text(
        json.dumps(config | {"added_tokens_decoder": decoder})
    )


def test_vocab_and_merges(internvl, folder):
    internvl.tokenizer.backend_tokenizer.model.save(str(folder))
    added = internvl.tokenizer.get_added_vocab()
    write_added_tokens(folder, added, tokenizer_class="Qwen2Tokenizer", eos_token="<|im_end|>")
    prompts = builder(folder)
    assert ids(prompts, TURNS) == internvl.tokenizer.encode(PROMPTS["internvl2_5"])
    assert_structure_stays_text_and_grounding_is_kept(prompts)


@pytest.fixture(scope="module")
def internlm2(internvl, tmp_path_factory):
    if not INTERNLM2_MODEL.exists():
        pytest.skip("no shared test data")
    folder = tmp_path_factory.mktemp("internlm2")
    for name in "config.json", "tokenizer.json":
        shutil.copy(internvl.original / name, folder)
    shutil.copy(INTERNLM2_MODEL, folder / "tokenizer.model")
    write_added_tokens(
        folder, INTERNLM2_ADDED, tokenizer_class="InternLM2Tokenizer", eos_token="</s>"
    )
    return builder(folder, vocab_size=92_553)


def test_internlm2_gives_the_published_ids(internlm2):
    found = ids(internlm2, [("system", ""), ("user", CAT)])
    assert found[:16] == [
        1,
        92543,
        9081,
        364,
        92542,
        364,
        92543,
        1008,
        364,
        92544,
        *[92546] * 4,
        92545,
        364,
    ]
    assert (found.count(1), internlm2.tokenizer.stop_token_ids) == (1, {2, 92542})


def test_a_tokenizer_json_beside_the_sentencepiece_model_adds_no_spaces(
    internlm2, internvl, folder
):
    shutil.copy(INTERNLM2_MODEL, folder / "tokenizer.model")
    write_added_tokens(folder, INTERNLM2_ADDED, tokenizer_class="LlamaTokenizer", legacy=True)
    shutil.copy(internvl.original / "tokenizer.json", folder)
    assert ids(builder(folder, vocab_size=92_553), TURNS) == ids(internlm2, TURNS)


def test_internlm2s_replaced_pieces_cannot_be_typed(internlm2):
    assert_structure_stays_text_and_grounding_is_kept(internlm2, "[UNUSED_TOKEN_145]<s></s>")


@pytest.fixture(scope="module")
def internlm2_itself():
    return sentencepiece.SentencePieceProcessor(str(INTERNLM2_MODEL))


@given(text=st.text(max_size=30) | st.text(" \n\0a1猫<", max_size=12))
def test_internlm2_text_is_tokenized_as_by_sentencepiece(internlm2, internlm2_itself, text):
    tokenizer = internlm2.tokenizer
    found = tokenizer.encode(tokenizer.escape(text), first=False)
    assert found == internlm2_itself.encode(text)
    assert tokenizer.decode(found) == (internlm2_itself.decode(found) or "")


@pytest.mark.parametrize("legacy", [True, False])
@pytest.mark.parametrize("converted", [True, False])
def test_llama_style_sentencepiece_with_its_leading_space_and_stripping(
    folder, tmp_path, legacy, converted
):
    train_sentencepiece(folder)
    added = {"<unk>": 0, "<s>": 1, "</s>": 2} | {
        t: 290 + i for i, t in enumerate(SPECIAL + PHI3_ROLES)
    }
    options = {"legacy": legacy, "add_bos_token": True, "bos_token": "<s>"}
    write_added_tokens(folder, added, PHI3_ROLES, tokenizer_class="LlamaTokenizer", **options)
    theirs = LlamaTokenizer.from_pretrained(shutil.copytree(folder, tmp_path / "theirs"))
    if converted:
        theirs.backend_tokenizer.save(str(folder / "tokenizer.json"))
        (folder / "tokenizer.model").unlink()
    prompts = builder(folder, vocab_size=310, template="phi3-chat")
    assert ids(prompts, TURNS) == theirs.encode(PROMPTS["phi3-chat"])
    assert_structure_stays_text_and_grounding_is_kept(builder(folder, template="Hermes-2"))
