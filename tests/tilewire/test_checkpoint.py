"""Damaged and unserved checkpoints are named, by `tilewire check` and at start alike."""

import hashlib
import json
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.chats import CAT, CHATS, PHOTOS, ask
from tests.support.internvl import edit_json
from tests.support.pipeline import Pipeline
from tests.support.processes import FREE_PORTS, serve, tilewire, tokens
from tests.support.ranks import load_rank
from tilewire.errors import Reason, RequestError, StartupError
from tilewire.model.catalog import describe
from tilewire.model.opening import open_model
from tilewire_encoder.runner import Runner
from tilewire_kernels.reference import Kernels

NORM, BIAS = "language_model.model.norm.weight", "mlp1.3.bias"
TABLE = "language_model.model.embed_tokens.weight"
CLASS = "vision_model.embeddings.class_embedding"


@pytest.fixture
def copy(internvl, tmp_path):
    return shutil.copytree(internvl.original, tmp_path / "model")


def rewrite(folder, change):
    path = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    change(tensors)
    save_file(tensors, path)


def in_tensors(change):
    return lambda folder: rewrite(folder, change)


def in_config(change, name="config.json"):
    return lambda folder: edit_json(folder / name, change)


def in_llm_config(**changes):
    return in_config(lambda config: config["llm_config"].update(changes))


def writing(name, content):
    return lambda folder: (folder / name).write_bytes(content)


def truncate(folder):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-1])


def write_index(folder, *shards):
    weight_map = {str(number): shard for number, shard in enumerate(shards)}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))


def sharded(*listed, keep=False):
    def damage(folder):
        (shutil.copy if keep else shutil.move)(
            folder / "model.safetensors", folder / "model-1.safetensors"
        )
        if listed:
            write_index(folder, *listed)

    return damage


def without_stop_tokens(folder):
    for name in "tokenizer.json", "tokenizer_config.json":
        text = (folder / name).read_text()
        (folder / name).write_text(text.replace("im_end", "other").replace("endoftext", "another"))
    edit_json(folder / "tokenizer_config.json", lambda config: config.update(eos_token=None))


POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"
DAMAGE = {
    "missing shard": (
        sharded("model-1.safetensors", "model-2.safetensors"),
        r"model-2\.safetensors is missing",
    ),
    "missing index": (sharded(), r"index\.json is missing"),
    "two sets of weights": (
        sharded("model-1.safetensors", keep=True),
        "has both model.safetensors and",
    ),
    "truncated shard": (truncate, r"model\.safetensors is truncated"),
    "LFS weights": (
        writing("model.safetensors", POINTER),
        r"model\.safetensors is a Git LFS pointer",
    ),
    "LFS tokenizer": (writing("tokenizer.json", POINTER), r"tokenizer\.json is a Git LFS pointer"),
    "missing tensor": (in_tensors(lambda t: t.pop(NORM)), f"{NORM} is missing"),
    "missing head": (
        in_tensors(lambda t: t.pop("language_model.lm_head.weight")),
        "lm_head.weight is missing",
    ),
    "unexpected tensor": (
        in_tensors(lambda t: t.update(extra=torch.ones(1))),
        "extra in .* is unexpected",
    ),
    "misshapen tensor": (
        in_tensors(lambda t: t.update({BIAS: torch.zeros(3)})),
        rf"{BIAS} .* \(3,\), but config.json implies \(128,\)",
    ),
    "non-finite tensor": (
        in_tensors(lambda t: t[TABLE][200, 7].fill_(torch.nan)),
        f"{TABLE} in model.safetensors has (1 )?non-finite",
    ),
    "small table": (in_llm_config(vocab_size=280), "280"),
    "no stop token": (without_stop_tokens, "has no stop token"),
    "AWQ": (in_llm_config(quantization_config={"quant_method": "awq"}), "quantized with AWQ"),
    "MoE": (in_llm_config(architectures=["Qwen3MoeForCausalLM"]), r"Qwen3MoeForCausalLM .*\(MoE\)"),
}
ONLY_AT_START = {
    "other model": (in_config(lambda config: config.update(model_type="bert")), "type 'bert'"),
    "other backbone": (in_llm_config(architectures=["GemmaForCausalLM"]), "backbone is 'gemma'"),
    "other rope": (in_llm_config(rope_scaling={"type": "new"}), "rope type is 'new'"),
    "other template": (in_config(lambda config: config.update(template="x")), "template is 'x'"),
    "unmerged": (in_config(lambda config: config.update(use_llm_lora=16)), "unmerged LoRA"),
    "wrong type": (
        in_llm_config(num_attention_heads="14"),
        "llm_config.num_attention_heads is '14'",
    ),
    "broken template": (writing("chat_template.jinja", b"image {% if"), "chat template"),
    "failing template": (writing("chat_template.jinja", b"{{ 'image' + 1 }}"), "chat template"),
    "template for parts": (
        writing(
            "chat_template.jinja",
            b"image {% for p in messages[0].content %}{{ p.text }}{% endfor %}",
        ),
        "leaves out a message's text",
    ),
    "LFS config": (writing("config.json", POINTER), r"config\.json is a Git LFS pointer"),
    "broken link": (
        lambda folder: (folder / "chat_template.json").symlink_to("../../blobs/0"),
        "chat_template.json is a link that leads nowhere",
    ),
    "adapter inside": (writing("adapter_config.json", b"{}"), "as --lora too"),
    "no tiles": (in_config(lambda c: c.update(max_dynamic_patch=0)), "max_dynamic_patch is 0"),
    "odd tiles": (in_config(lambda c: c.update(force_image_size=100)), "100 pixels .* of 28"),
    "system list": (in_config(lambda c: c.update(system_message=["a"])), "is no text"),
    "bitsandbytes": (in_llm_config(quantization_config={"load_in_4bit": True}), "BITSANDBYTES"),
}


@pytest.mark.parametrize("name", DAMAGE | ONLY_AT_START)
def test_at_start(copy, name):
    damage, message = (DAMAGE | ONLY_AT_START)[name]
    damage(copy)
    with pytest.raises(StartupError, match=message):
        Pipeline(copy)


@pytest.mark.parametrize(
    "names",
    [
        ["missing tensor", "unexpected tensor", "misshapen tensor", "no stop token"],
        ["non-finite tensor", "LFS tokenizer"],
        ["AWQ"],
    ],
    ids=", ".join,
)
def test_check_lists_every_problem(copy, names):
    for name in names:
        DAMAGE[name][0](copy)
    result = tilewire("check", copy)
    assert result.returncode == 1
    assert [name for name in names if not re.search(DAMAGE[name][1], result.stdout)] == []


@pytest.mark.parametrize("rows", [280, 9000])
def test_a_tokenizer_that_does_not_fit_the_table(copy, rows):
    in_llm_config(vocab_size=rows)(copy)
    with pytest.raises(StartupError, match=f"does not fit the embedding table's {rows:,} rows"):
        Pipeline(copy, load_format="dummy")


def test_check_finds_a_flipped_bit_by_the_hubs_hash(copy):
    path, notes = copy / "model.safetensors", copy / ".cache/huggingface/download"
    notes.mkdir(parents=True)
    known = hashlib.sha256(content := path.read_bytes()).hexdigest()
    (notes / "model.safetensors.metadata").write_text(f"{'0' * 40}\n{known}\n1.0\n")
    result = tilewire("check", copy)
    assert (result.returncode, "1 files match the hub" in result.stdout) == (0, True)
    path.write_bytes(content[:-2] + bytes([content[-2] ^ 1]) + content[-1:])
    result = tilewire("check", copy)
    assert (result.returncode, f"but the hub's is {known}" in result.stdout) == (1, True)


def test_check_finds_a_download_that_was_only_given_its_room(copy):
    rewrite(copy, lambda tensors: [tensors[name].zero_() for name in (TABLE, BIAS, CLASS)])
    result = tilewire("check", copy)
    assert (result.returncode, re.findall(r"(\S+) in .* all zeros", result.stdout)) == (1, [TABLE])


def test_a_folder_of_the_wrong_kind_is_named(copy, tiny, tmp_path):
    with pytest.raises(StartupError, match=f"own folder, such as {copy}"):
        describe(copy.parent)
    with pytest.raises(StartupError, match="serve a merged model without it"):
        open_model(str(copy), lora=copy)
    shutil.copy(tiny / "config.json", tmp_path)
    with pytest.raises(StartupError, match="save the processor there too"):
        describe(tmp_path)


def test_a_processors_tile_count_is_checked_as_a_configs_is(internvl, tmp_path):
    shutil.copy(internvl.hf / "config.json", tmp_path)
    (path := tmp_path / "preprocessor_config.json").write_text(
        '{"max_patches": 6.0, "min_patches": 0, "size": {"longest_edge": null}}'
    )
    (tmp_path / "trainer_state.json").symlink_to("gone")
    assert repr(describe(tmp_path).tiling.max_dynamic_patch) == "6"
    path.write_text('{"max_patches": "6"}')
    with pytest.raises(StartupError, match=r"preprocessor_config\.json: max_patches is '6'"):
        describe(tmp_path)


def test_a_model_that_was_saved_compiled_is_the_same_model(copy, internvl):
    rewrite(copy, lambda t: t.update({f"_orig_mod.{name}": t.pop(name) for name in [*t]}))
    ours, theirs = (open_model(str(f)).checkpoint.fingerprints() for f in (internvl.original, copy))
    assert ours == theirs


def test_configs_may_have_a_byte_order_mark_crlf_and_whole_floats(copy, internvl):
    in_llm_config(num_hidden_layers=2.0)(copy)
    path = copy / "config.json"
    path.write_text(path.read_text().replace(",", ",\r\n"), encoding="utf-8-sig")
    assert repr(describe(copy)) == repr(describe(internvl.original))


@pytest.mark.parametrize(("poisoned", "spared"), [(NORM, "encoder"), (BIAS, "decoder")])
def test_each_tier_reads_only_its_own_weights(copy, poisoned, spared):
    rewrite(copy, lambda tensors: tensors[poisoned].fill_(torch.inf))
    loaders = {"encoder": lambda model: Runner(model, Kernels(torch.float32)), "decoder": load_rank}
    loaders.pop(spared)(model := open_model(str(copy)))
    with pytest.raises(StartupError, match=poisoned):
        loaders.popitem()[1](model)


@pytest.mark.parametrize(("name", "same"), [(NORM, (True, False)), (BIAS, (False, True))])
def test_a_fine_tune_changes_the_fingerprint_of_its_part(copy, internvl, name, same):
    rewrite(copy, lambda tensors: tensors[name].mul_(1.01))
    ours, theirs = (open_model(str(f)).checkpoint.fingerprints() for f in (internvl.original, copy))
    assert (ours.vision == theirs.vision, ours.language == theirs.language) == same


def test_a_fine_tune_of_only_the_added_tokens_is_told_apart(copy, internvl):
    rewrite(copy, lambda tensors: tensors[TABLE][-12].mul_(2))
    ours, theirs = (open_model(str(f)).checkpoint.fingerprints() for f in (internvl.original, copy))
    assert ours.language != theirs.language


def test_an_index_left_over_from_the_base_model_is_passed_over(copy, internvl):
    write_index(copy, "gone.safetensors")
    ours, theirs = (open_model(str(f)).checkpoint.fingerprints() for f in (internvl.original, copy))
    assert ours == theirs


def test_a_replica_that_fails_its_self_test_never_serves(copy):
    rewrite(copy, lambda tensors: tensors[NORM].mul_(1e6))
    result = tilewire("serve", copy, *FREE_PORTS, "--dtype=float16")
    assert result.returncode == 1
    assert re.search("self-test failed: the decoder .* --dtype bfloat16", result.stderr)
    assert "HTTP on" not in result.stderr


def test_overflow_in_float16_names_the_tier_and_suggests_bfloat16(copy, internvl):
    def amplify(tensors):
        tensors[TABLE][internvl.tokenizer.encode("~")] *= 1e5
        # Grey, which the self-test shows, gives nothing through this filter; an edge does.
        filters = tensors["vision_model.embeddings.patch_embedding.weight"]
        filters[0, 0, 0, 0], filters[0, 0, -1, -1] = 6e4, -6e4

    rewrite(copy, amplify)
    with serve(copy, "--tp=2", dtype="float16") as service:
        for chat, tier in (ask("~"), "decoder"), (ask(CAT), "encoder"):
            with pytest.raises(
                RequestError, match=f"the {tier} .*float16.* --dtype bfloat16"
            ) as caught:
                service.generate(chat)
            assert caught.value.reason is Reason.NON_FINITE
        assert len(tokens(service.generate(CHATS["no image"]))) == 32
    pipeline = Pipeline(copy, "bfloat16")
    assert pipeline.forced_logits(pipeline.prepare(ask(CAT, "~")), [0]).isfinite().all()


def test_rows_that_pad_the_table_are_never_sampled(copy, internvl):
    def pad(tensors):
        for name in TABLE, "language_model.lm_head.weight":
            tensors[name] = torch.cat([tensors[name], 50 * tensors[name][:40]])

    rewrite(copy, pad)
    in_llm_config(vocab_size=len(internvl.tokenizer) + 40)(copy)
    with serve(copy, "--encoders=0") as service:
        assert (
            tokens(service.generate(CHATS["no image"])) == internvl.answer(CHATS["no image"]).tokens
        )


def test_dummy_weights_need_only_a_config_and_are_the_same_at_any_size(internvl, tmp_path):
    shutil.copy(internvl.original / "config.json", tmp_path)
    flags = [
        "--load-format=dummy",
        "--image",
        PHOTOS / "rocket.jpg",
        "--max-tokens=8",
        "--dtype=float32",
    ]
    one, two = (tilewire("run", tmp_path, "Hi", *flags, "--tp", size) for size in (1, 2))
    assert (one.returncode, two.stdout) == (0, one.stdout)
    assert "cut off at 8 tokens" in one.stderr
