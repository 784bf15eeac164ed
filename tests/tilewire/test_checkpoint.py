import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.chats import CHATS
from tests.support.pipeline import Pipeline, decoder_settings
from tilewire.errors import StartupError
from tilewire.model.catalog import describe
from tilewire.model.checkpoint import Checkpoint
from tilewire_decoder import runner as decoder
from tilewire_encoder import runner as encoder

NORM, BIAS = "model.text_model.norm.weight", "model.vision_model.post_layernorm.bias"


@pytest.fixture
def copy(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


def rewrite(folder, change):
    path = folder / "model.safetensors"
    save_file(change({name: t.clone() for name, t in load_file(path).items()}), path)


def fingerprints(folder):
    return Checkpoint(folder).fingerprints(describe(folder))


def test_each_tier_loads_without_the_other_tiers_weights(copy, tiny):
    description = describe(copy)
    vision = description.tower.prefixes
    rewrite(copy, lambda tensors: {n: t for n, t in tensors.items() if n.startswith(vision)})
    tower = encoder.Runner(description, Checkpoint(copy), "float32")
    shutil.copy(tiny / "model.safetensors", copy)
    rewrite(copy, lambda tensors: {n: t for n, t in tensors.items() if not n.startswith(vision)})
    language = decoder.Runner(description, Checkpoint(copy), decoder_settings(copy))
    whole = fingerprints(tiny)
    assert (tower.fingerprints.vision, language.fingerprints.language) == (
        whole.vision,
        whole.language,
    )


@pytest.mark.parametrize(("name", "same"), [(NORM, (True, False)), (BIAS, (False, True))])
def test_a_fine_tune_changes_the_fingerprint_of_its_part(copy, tiny, name, same):
    rewrite(copy, lambda tensors: tensors | {name: tensors[name] * 1.01})
    ours, theirs = fingerprints(tiny), fingerprints(copy)
    assert (ours.vision == theirs.vision, ours.language == theirs.language) == same


def test_a_sharded_copy_is_the_same_model(copy, tiny, reference):
    (copy / "model.safetensors").unlink()
    type(reference.model).from_pretrained(tiny).save_pretrained(copy, max_shard_size="100KB")
    assert len(list(copy.glob("*.safetensors"))) > 2
    assert fingerprints(copy) == fingerprints(tiny)
    expected, pipeline = reference.answer(CHATS["one image"]), Pipeline(copy)
    logits = pipeline.forced_logits(pipeline.prepare(CHATS["one image"]), expected.tokens)
    assert logits.argmax(1).tolist() == expected.tokens


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: {n: v for n, v in t.items() if n != NORM}, f"lacks the tensor {NORM}"),
        (
            lambda t: t | {BIAS: torch.zeros(3)},
            rf"{BIAS} .* \(3,\), but config.json implies \(64,\)",
        ),
        (lambda t: t | {f"{NORM}2": torch.zeros(3)}, f"no place for, such as {NORM}2"),
    ],
)
def test_every_tensor_is_accounted_for(copy, change, message):
    rewrite(copy, change)
    with pytest.raises(StartupError, match=message):
        Pipeline(copy)


def test_a_truncated_file_is_named(copy):
    path = copy / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(StartupError, match=r"cannot read .*model\.safetensors"):
        Checkpoint(copy)


def test_another_kind_of_model_is_refused_by_name(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "bert"}))
    with pytest.raises(StartupError, match="type 'bert'"):
        describe(tmp_path)
