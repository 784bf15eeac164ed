"""Seeded random-weight checkpoints in the real layouts, written by transformers."""

import hashlib
import json
import shutil

import sentencepiece
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import GPT2Tokenizer, Idefics3Config, Idefics3ForConditionalGeneration

TILE_SIZE, ROWS_PER_TILE, WIDTH = 64, 16, 96
END = "<end_of_utterance>"

_CORPUS = ["User: What is in this picture?\n\nAssistant: The picture shows a cat and a cup."] * 4
_TEMPLATE = (
    "<|im_start|>{% for turn in messages %}{{ turn.role | capitalize }}: "
    "{% for part in turn.content %}{{ part.text if part.type == 'text' else '<image>' }}"
    "{% endfor %}" + END + "\n{% endfor %}{% if add_generation_prompt %}Assistant:{% endif %}"
)


def byte_level_tokenizer(special, eos, size=290, filler=0):
    """Small enough that most characters beyond ASCII take several tokens."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    backend.train_from_iterator(
        _CORPUS,
        trainers.BpeTrainer(vocab_size=size, initial_alphabet=alphabet, show_progress=False),
    )
    learned = json.loads(backend.to_str())["model"]
    merges = [tuple(pair) for pair in learned["merges"]]
    vocab = learned["vocab"] | {f"word{i}": len(learned["vocab"]) + i for i in range(filler)}
    tokenizer = GPT2Tokenizer(vocab=vocab, merges=merges, eos_token=eos)
    tokenizer.add_tokens(special, special_tokens=True)
    return tokenizer


def randomize(model, seed):
    """Norms and biases too: at their usual ones and zeros, bugs in them would hide."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            noise = torch.randn(parameter.shape, generator=generator)
            if parameter.ndim == 1:
                parameter.copy_(0.2 * noise + (not name.endswith("bias")))
            elif "embed_tokens" in name:
                parameter.copy_(noise)
            else:
                parameter.copy_(1.3 * noise / parameter[0].numel() ** 0.5)


def write_smolvlm(folder, seed=0, width=WIDTH, tile_size=TILE_SIZE, stored=torch.bfloat16):
    cells = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    special = ["<|im_start|>", "<global-img>", *cells, "<fake_token_around_image>", "<image>"]
    tokenizer = byte_level_tokenizer(special, END)
    tokenizer.chat_template = _TEMPLATE
    tokenizer.save_pretrained(folder)

    config = Idefics3Config(
        scale_factor=2,
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        pad_token_id=None,
        vision_config={
            "hidden_size": 64,
            "intermediate_size": 100,
            "num_attention_heads": 2,
            "num_hidden_layers": 2,
            "image_size": tile_size,
            "patch_size": 8,
        },
        text_config={
            "model_type": "llama",
            "hidden_size": width,
            "intermediate_size": 150,
            "num_attention_heads": 6,
            "num_key_value_heads": 2,
            "head_dim": 32,
            "num_hidden_layers": 2,
            "max_position_embeddings": 2048,
            "vocab_size": len(tokenizer),
            "eos_token_id": tokenizer.eos_token_id,
        },
    )
    model = Idefics3ForConditionalGeneration(config)
    randomize(model, seed)
    model.to(stored).save_pretrained(folder)
    preprocessor = {
        "image_processor_type": "Idefics3ImageProcessor",
        "image_mean": [0.5, 0.4, 0.3],
        "image_std": [0.2, 0.3, 0.25],
        "max_image_size": {"longest_edge": tile_size},
        "size": {"longest_edge": 4 * tile_size},
        "resample": 1,
    }
    (folder / "preprocessor_config.json").write_text(json.dumps(preprocessor))
    processor = {"processor_class": "Idefics3Processor", "image_seq_len": (tile_size // 16) ** 2}
    (folder / "processor_config.json").write_text(json.dumps(processor))
    return folder


def with_fixed_weights(source, folder):
    """A copy whose bytes are the same on every CPU and with every torch, unlike random ones."""
    shutil.copytree(source, folder)
    for path in folder.glob("*.safetensors"):
        tensors = {}
        for name, old in load_file(path).items():
            data = bytearray(hashlib.shake_128(name.encode()).digest(old.numel()))
            tensors[name] = torch.frombuffer(data, dtype=torch.int8).to(old).view_as(old) / 256
        save_file(tensors, path, {"format": "pt"})
    return folder


def train_sentencepiece(folder):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["A cat and a cup. B and C are letters."] * 9),
        model_prefix=folder / "tokenizer",
        vocab_size=290,
        model_type="bpe",
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
