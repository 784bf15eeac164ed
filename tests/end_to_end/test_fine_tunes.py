"""Adapters and merged checkpoints, made by PEFT."""

import copy
import shutil

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file

from tests.support.chats import CHATS
from tests.support.internvl import edit_json, renamed
from tests.support.pipeline import Pipeline
from tests.support.processes import serve, tokens
from tests.support.reference import greedy
from tilewire.errors import StartupError
from tilewire.model.opening import open_model

CHAT = CHATS["one image"]
ADAPTERS = {
    "every linear layer": {"target_modules": "all-linear"},
    "embeddings, patches and whole modules": {
        "target_modules": ["embed_tokens", "projection", "down_proj", "q_proj"],
        "modules_to_save": ["linear_2"],
        "rank_pattern": {"down_proj": 2},
        "alpha_pattern": {"q_proj": 3},
        "use_rslora": True,
    },
}


def train(internvl, folder, **options):
    """Saves an adapter, and returns the model that PEFT runs with it."""
    torch.manual_seed(0)
    tuned = get_peft_model(copy.deepcopy(internvl.model), LoraConfig(r=4, lora_alpha=8, **options))
    with torch.no_grad():
        for parameter in (p for p in tuned.parameters() if p.requires_grad):
            parameter.add_(0.03 * torch.randn_like(parameter))
    tuned.save_pretrained(folder)
    return tuned


def logits(pipeline, expected):
    return pipeline.forced_logits(pipeline.prepare(CHAT), expected.tokens)


@pytest.mark.parametrize("name", ADAPTERS)
def test_an_adapter_merged_at_load_gives_the_logits_of_peft(internvl, tmp_path, name):
    expected = greedy(train(internvl, tmp_path, **ADAPTERS[name]), internvl.inputs(CHAT))
    assert expected.tokens != internvl.answer(CHAT).tokens
    found = logits(Pipeline(internvl.hf, lora=tmp_path), expected)
    torch.testing.assert_close(found, expected.logits, atol=2e-4, rtol=0)


def test_a_language_adapter_serves_on_the_original_layout_under_tensor_parallelism(
    internvl, tmp_path
):
    tuned = train(internvl, tmp_path, target_modules=r".*language_model.*_proj")
    path = tmp_path / "adapter_model.safetensors"
    factors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    save_file(renamed(factors, {r"model\.language_model": "language_model.model"}), path)
    base, merged = (
        open_model(str(internvl.original), lora=lora).checkpoint for lora in (None, tmp_path)
    )
    assert base.fingerprints().vision == merged.fingerprints().vision
    assert base.fingerprints().language != merged.fingerprints().language
    with serve(internvl.original, f"--lora={tmp_path}", "--tp=3", "--trust-remote-code") as service:
        assert tokens(service.generate(CHAT)) == greedy(tuned, internvl.inputs(CHAT)).tokens


def test_a_merged_and_sharded_fine_tune_is_served_and_told_apart(internvl, tmp_path):
    tuned = train(internvl, tmp_path / "adapter", target_modules="all-linear")
    expected = greedy(tuned, internvl.inputs(CHAT))
    folder = shutil.copytree(
        internvl.hf, tmp_path / "merged", ignore=lambda *_: ["model.safetensors"]
    )
    tuned.merge_and_unload().save_pretrained(folder, max_shard_size="300KB")
    (folder / "args.json").write_text('{"train_type": "lora"}')  # ms-swift adds this
    torch.testing.assert_close(
        logits(Pipeline(folder), expected), expected.logits, atol=2e-4, rtol=0
    )
    ours, base = (open_model(str(f)).checkpoint.fingerprints() for f in (folder, internvl.hf))
    assert (ours.description == base.description, ours.language == base.language) == (True, False)


def test_an_adapter_that_cannot_be_merged_is_refused_by_name(internvl, tiny, tmp_path):
    train(internvl, tmp_path, target_modules=["gate_proj"])
    with pytest.raises(StartupError, match=r"gate_proj\.lora_A.* fits no tensor"):
        open_model(str(tiny), lora=tmp_path)
    with pytest.raises(StartupError, match="is an adapter; give its base model"):
        open_model(str(tmp_path))
    edit_json(
        tmp_path / "adapter_config.json",
        lambda config: config.update(use_dora=True, init_lora_weights="pissa"),
    )
    with pytest.raises(StartupError, match="uses use_dora, init_lora_weights=pissa"):
        open_model(str(internvl.hf), lora=tmp_path)
