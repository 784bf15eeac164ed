"""InternVL in both layouts against transformers, and in literal cases for what it lacks."""

import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.nn import functional

from tests.support.chats import CAT, CHATS, QUESTION, ROCKET, ask, opened, saved
from tests.support.internvl import InternVl, edit_json
from tests.support.pipeline import Pipeline
from tilewire.model.opening import open_model
from tilewire.model.weights import read_weights
from tilewire_encoder.pixels import cut_tiles

FACTORS = {
    "short_factor": [1 + i / 20 for i in range(16)],
    "long_factor": [2.0 + i for i in range(16)],
}
SHORT_TRAINING = {"original_max_position_embeddings": 64}
MODELS = {
    "qwen2, dynamic rope": {"rope": {"type": "dynamic", "factor": 2.0}},
    "qwen2, yarn, 6B": {"tower": "6B", "rope": {"type": "yarn", "factor": 16.0} | SHORT_TRAINING},
    "qwen3, an earlier layer": {"backbone": "qwen3", "layer": -2},
    "qwen3, tied": {"backbone": "qwen3", "tie_word_embeddings": True},
    "llama3 rope, 6B": {
        "backbone": "llama",
        "seed": 2,
        "tower": "6B",
        "rope": {"type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
        | SHORT_TRAINING,
    },
    "internlm2, 6B": {"backbone": "internlm2", "tower": "6B", "heads": (8, 2)},
    "internlm2, biases, linear rope": {
        "backbone": "internlm2",
        "attention_bias": True,
        "rope": {"type": "linear", "factor": 3.0},
    },
    "phi3, short factors": {
        "backbone": "phi3",
        "rope": {"type": "su"} | FACTORS,
        "original_max_position_embeddings": 512,
    },
}


def assert_same_as_transformers(pipeline, reference, chat):
    expected, prepared = reference.answer(chat), pipeline.prepare(chat)
    assert prepared[0] == expected.prompt
    with torch.no_grad():
        features = reference.model.get_image_features(reference.inputs(chat)["pixel_values"])
    embeddings = torch.cat([*features.pooler_output]).flatten(0, -2)
    torch.testing.assert_close(torch.cat(prepared[2]), embeddings, atol=1e-4, rtol=1e-4)
    logits = pipeline.forced_logits(prepared, expected.tokens, budget=23)
    torch.testing.assert_close(logits, expected.logits, atol=2e-4, rtol=1e-5)


@pytest.mark.parametrize("name", MODELS)
def test_ids_embeddings_and_logits_in_both_layouts(tmp_path, name):
    model = InternVl(tmp_path, **MODELS[name])
    for layout in model.hf, model.original:
        pipeline = Pipeline(layout)
        for chat in CHATS["two images"], CHATS["second turn"]:
            assert_same_as_transformers(pipeline, model, chat)


def test_the_fixture_answers_another_image_differently(internvl):
    answers = [internvl.answer(ask(image, QUESTION)).tokens for image in (ROCKET, CAT)]
    assert answers[0] != answers[1]


def test_long_rope_takes_its_long_factors_from_max_model_len(tmp_path):
    model = InternVl(tmp_path, "phi3", rope={"type": "su"} | FACTORS, **SHORT_TRAINING)
    assert len(model.answer(CHATS["two images"]).prompt) > 64
    assert_same_as_transformers(
        Pipeline(model.original, max_model_len=1024), model, CHATS["two images"]
    )


def test_the_names_that_transformers_has_in_memory_load_too(internvl, tmp_path):
    folder = shutil.copytree(internvl.hf, tmp_path / "model")
    save_file(internvl.model.state_dict(), folder / "model.safetensors")
    assert_same_as_transformers(Pipeline(folder), internvl, CHATS["one image"])


@pytest.mark.parametrize("size", [(640, 427), (56, 56), (125, 125), (1, 1), (3000, 20), (90, 200)])
@pytest.mark.parametrize("budget", [1, 6, 12, 24])
def test_pixel_values(internvl, size, budget):
    description, data = (
        open_model(str(internvl.original)).description,
        saved(opened(CAT).resize(size)),
    )
    tiling, tower = description.tiling, description.tower
    tiles = torch.tensor(np.stack(cut_tiles(data, tiling, budget, tiling.plan(size, budget).grid)))
    ours = (tiles / 255 - torch.tensor(tower.mean)) / torch.tensor(tower.deviation)
    theirs = internvl.inputs(ask(data), max_patches=budget)["pixel_values"]
    torch.testing.assert_close(ours.permute(0, 3, 1, 2), theirs, atol=1e-5, rtol=0)


def test_internlm2_packs_each_kv_heads_queries_then_its_key_then_its_value(tmp_path):
    model = InternVl(tmp_path, "internlm2", heads=(4, 2), head_dim=2)
    path = model.original / "model.safetensors"
    numbered = torch.arange(16.0)[:, None].repeat(1, 128)
    save_file(
        load_file(path) | {"language_model.model.layers.0.attention.wqkv.weight": numbered},
        tmp_path / "new",
    )
    (tmp_path / "new").replace(path)
    with read_weights(open_model(str(model.original)).checkpoint, "language") as weights:
        assert weights("0.q")[:, 0].tolist() == [0, 1, 2, 3, 8, 9, 10, 11]
        assert weights("0.k")[:, 0].tolist() == [4, 5, 12, 13]
        assert weights("0.v")[:, 0].tolist() == [6, 7, 14, 15]
        assert weights("0.q", range(2, 6))[:, 0].tolist() == [2, 3, 8, 9]


@pytest.mark.parametrize(
    ("version", "squares"),
    [
        ("v1", [[0, 1, 4, 5], [8, 9, 12, 13], [2, 3, 6, 7], [10, 11, 14, 15]]),
        ("v2", [[0, 1, 4, 5], [2, 3, 6, 7], [8, 9, 12, 13], [10, 11, 14, 15]]),
    ],
)
def test_pixel_shuffle_order_on_a_four_by_four_tile(internvl, tmp_path, version, squares):
    # With no layers and no pixel weights, a patch's features are just its position's.
    folder = shutil.copytree(internvl.original, tmp_path / "model")
    edit_json(folder / "config.json", lambda c: c.update(ps_version=version, select_layer=0))
    stored = {n: t.float() for n, t in load_file(internvl.original / "model.safetensors").items()}
    for part in "weight", "bias":
        stored[f"vision_model.embeddings.patch_embedding.{part}"].zero_()
    save_file(stored, folder / "model.safetensors")

    def mlp1(index):
        return stored[f"mlp1.{index}.weight"], stored[f"mlp1.{index}.bias"]

    x = stored["vision_model.embeddings.position_embedding"][0, 1:][torch.tensor(squares)].flatten(
        1
    )
    x = functional.linear(functional.layer_norm(x, x.shape[1:], *mlp1(0)), *mlp1(1))
    expected = functional.linear(functional.gelu(x), *mlp1(3))
    (found,) = Pipeline(folder).prepare(ask(CAT), 1)[2]
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


def test_positions_are_resized_for_another_tile_size(internvl, tmp_path):
    folder = shutil.copytree(internvl.original, tmp_path / "model")
    edit_json(folder / "config.json", lambda config: config.update(force_image_size=84))
    pixels = internvl.images(opened(CAT), size={"height": 84, "width": 84}, return_tensors="pt")
    with torch.no_grad():
        expected = internvl.model.get_image_features(pixels["pixel_values"]).pooler_output[0]
    torch.testing.assert_close(
        Pipeline(folder).prepare(ask(CAT), 1)[2][0], expected, atol=1e-4, rtol=0
    )
