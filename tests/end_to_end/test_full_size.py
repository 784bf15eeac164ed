"""InternVL3-1B: at its real size with random weights, and itself where it can be downloaded."""

import re
from pathlib import Path

import pytest
import torch
from transformers import InternVLConfig, InternVLForConditionalGeneration

from benchmarks.limits import weight_bytes
from tests.support.chats import CAT, QUESTION, ROCKET, ask
from tests.support.internvl import SPECIAL, TOWERS, InternVlReference, write_original
from tests.support.processes import ranks_of, serve, tokens
from tests.support.tiny import byte_level_tokenizer
from tilewire.errors import StartupError
from tilewire.model.files import locate
from tilewire_kernels.choice import choose_kernels

VOCABULARY = 151_674
TEXT = {
    "model_type": "qwen2",
    "hidden_size": 896,
    "intermediate_size": 4864,
    "num_attention_heads": 14,
    "num_key_value_heads": 2,
    "num_hidden_layers": 24,
    "vocab_size": VOCABULARY,
}


def write_1b(folder):
    """Returns the language model's bytes once loaded, which may squeeze all but its embeddings."""
    config = InternVLConfig(
        text_config=TEXT, vision_config=TOWERS["300M"], tie_word_embeddings=False
    )
    with torch.device("meta"):
        shapes = InternVLForConditionalGeneration(config).state_dict()
    torch.manual_seed(0)
    noise = (0.03 * torch.randn(VOCABULARY * 896 + len(shapes))).bfloat16()
    tensors = {
        name: noise[index : index + like.numel()].view(like.shape)
        + ("norm" in name and "weight" in name)
        for index, (name, like) in enumerate(shapes.items())
    }
    write_original(folder, config, tensors, "qwen2", {"type": "dynamic", "factor": 2.0})
    tokenizer = byte_level_tokenizer(SPECIAL, "<|endoftext|>", filler=151_350)
    tokenizer.save_pretrained(folder)
    linear = weight_bytes(choose_kernels("auto"))
    return sum(
        tensor.numel() * (2 if "embed_tokens" in name else linear)
        for name, tensor in tensors.items()
        if "language" in name or "lm_head" in name
    )


def peaks(service):
    statuses = (
        Path(f"/proc/{rank.pid}/status").read_text() for rank in ranks_of(service.process).values()
    )
    return [1024 * int(re.search(r"VmHWM:\s+(\d+)", status)[1]) for status in statuses]


@pytest.mark.skipif(not Path("/proc").exists(), reason="reads peak memory from /proc")
def test_a_full_size_checkpoint_answers_and_each_rank_loads_only_its_share(internvl, tmp_path):
    share = write_1b(tmp_path) / 2
    try:
        with serve(internvl.original, "--tp=2", "--encoders=0", dtype="auto") as small:
            runtime = max(peaks(small))
        with serve(tmp_path, "--tp=2", dtype="auto") as service:
            loaded = [(peak - runtime) / share for peak in peaks(service)]
            cat, rocket = (
                service.generate(
                    ask(image, QUESTION), max_dynamic_patch=1, max_tokens=4, temperature=1, seed=0
                )
                for image in (CAT, ROCKET)
            )
    finally:
        (tmp_path / "model.safetensors").unlink()
    print(f"peak memory over share of the weights: {loaded}")
    assert all(0.9 < ratio < 1.3 for ratio in loaded)
    assert (cat.usage.completion_tokens, cat.usage.prompt_tokens > 256) == (4, True)
    assert tokens(cat) != tokens(rocket)


@pytest.mark.internvl_weights
@pytest.mark.timeout(1800)
def test_real_weights_give_the_tokens_of_transformers():
    try:
        converted, original = (
            locate(f"OpenGVLab/InternVL3-1B{end}", weights=True) for end in ("-hf", "")
        )
    except StartupError:
        pytest.skip("InternVL3-1B cannot be downloaded here")
    # With a system message of our own, since only the original layout has a default one.
    chat = [("system", "You are a helpful assistant."), ("user", CAT, QUESTION)]
    expected = InternVlReference(converted).answer(chat, max_patches=2)
    for folder in converted, original:
        with serve(folder) as service:
            response = service.generate(chat, max_dynamic_patch=2)
        assert (list(response.prompt_token_ids), tokens(response)) == (
            expected.prompt,
            expected.tokens,
        )
