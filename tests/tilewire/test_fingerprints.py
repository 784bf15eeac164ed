"""A batch job resumes only under the fingerprint that it stored, so no release may change one."""

import json

import torch
from safetensors.torch import save_file

from tests.support.real_shapes import MODELS, write_config
from tests.support.tiny import with_fixed_weights
from tilewire.model.catalog import describe
from tilewire.model.opening import open_model

DESCRIPTIONS = {
    "InternVL3-1B": "a881270ab32719ed",
    "InternVL2-4B": "349d59c01f08582b",
    "InternVL3-8B": "a6037920846221d7",
    "InternVL3.5-8B": "e0e60636f4cba4f9",
    "InternVL2-26B": "d34c6aeb5f325749",
    "InternVL3-38B": "6bd33009ae91afa7",
    "InternVL3-78B": "d2129e5eedfed355",
}
CHECKPOINTS = {
    "SmolVLM": "7adef20c7d30d346 0e184f0b2e3995cd 4fc9d1de75694a16",
    "InternVL": "c36d3587d85050da 1e2b9934f73cb1f0 45a5e0f8bbca0a08",
    "InternVL, HF": "37f598b37c1b9a79 dc00e5c8cfb6ca18 45a5e0f8bbca0a08",
    "InternVL with an adapter": "c36d3587d85050da 1e2b9934f73cb1f0 225427e84510d468",
}


def fingerprints(folder, lora=None):
    found = open_model(str(folder), lora=lora).checkpoint.fingerprints()
    return f"{found.description} {found.vision} {found.language}"


def test_real_configs_keep_their_fingerprints(tmp_path):
    found = {name: describe(write_config(tmp_path / name, name)).fingerprint for name in MODELS}
    assert found == DESCRIPTIONS


def test_checkpoints_keep_their_fingerprints(tiny, internvl, tmp_path):
    sources = {"SmolVLM": tiny, "InternVL": internvl.original, "InternVL, HF": internvl.hf}
    folders = {name: with_fixed_weights(each, tmp_path / name) for name, each in sources.items()}
    found = {name: fingerprints(folder) for name, folder in folders.items()}

    (lora := tmp_path / "lora").mkdir()
    config = {"peft_type": "LORA", "r": 4, "lora_alpha": 6}
    (lora / "adapter_config.json").write_text(json.dumps(config))
    layer = "base_model.model.model.layers.0.mlp.down_proj"
    shapes = {f"{layer}.lora_A.weight": (4, 149), f"{layer}.lora_B.weight": (128, 4)}
    save_file({k: torch.ones(v) for k, v in shapes.items()}, lora / "adapter_model.safetensors")
    found["InternVL with an adapter"] = fingerprints(folders["InternVL"], lora)
    assert found == CHECKPOINTS
