"""Random-weight InternVL checkpoints: transformers' own, and the same in the original layout."""

import json
import re

import torch
from safetensors.torch import save_file
from transformers import (
    AutoTokenizer,
    GotOcr2ImageProcessorPil,
    InternVLConfig,
    InternVLForConditionalGeneration,
)

from tests.support.reference import Reference, images_of, turns_of
from tests.support.tiny import byte_level_tokenizer, randomize

GROUNDING = ["<quad>", "</quad>", "<ref>", "</ref>", "<box>", "</box>"]
SPECIAL = ["<|im_start|>", "<|im_end|>", "<img>", "</img>", "<IMG_CONTEXT>", *GROUNDING]
PHI3_ROLES = ["<|system|>", "<|user|>", "<|assistant|>", "<|end|>"]
TEMPLATE = (
    "{% for turn in messages %}<|im_start|>{{ turn.role + '\\n' }}"
    "{% if turn.content is string %}{{ turn.content }}{% else %}{% for part in turn.content %}"
    "{{ '<IMG_CONTEXT>\\n' if part.type == 'image' else part.text }}{% endfor %}{% endif %}"
    "{{ '<|im_end|>\\n' }}{% endfor %}{{ '<|im_start|>assistant\\n' }}"
)
IMAGENET = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
TOWERS = {
    "300M": {"norm_type": "layer_norm", "use_qk_norm": False, "attention_bias": True},
    "6B": {"norm_type": "rms_norm", "use_qk_norm": True, "attention_bias": False},
}
_ARCHITECTURES = {
    "internlm2": "InternLM2",
    "llama": "Llama",
    "phi3": "Phi3",
    "qwen2": "Qwen2",
    "qwen3": "Qwen3",
}
_ORIGINAL_NAMES = {
    r"^model\.vision_tower": "vision_model",
    r"encoder\.layer\.": "encoder.layers.",
    "cls_token": "class_embedding",
    "position_embeddings": "position_embedding",
    r"patch_embeddings\.projection": "patch_embedding",
    "lambda_": "ls",
    r"attention\.projection_layer": "attn.proj",
    r"\.attention\.": ".attn.",
    "layernorm_before": "norm1",
    "layernorm_after": "norm2",
    r"^model\.multi_modal_projector\.layer_norm": "mlp1.0",
    r"^model\.multi_modal_projector\.linear_1": "mlp1.1",
    r"^model\.multi_modal_projector\.linear_2": "mlp1.3",
    r"^model\.language_model": "language_model.model",
    "^lm_head": "language_model.lm_head",
}
_INTERNLM2_NAMES = {
    "embed_tokens": "tok_embeddings",
    r"self_attn\.o_proj": "attention.wo",
    r"mlp\.gate_proj": "feed_forward.w1",
    r"mlp\.down_proj": "feed_forward.w2",
    r"mlp\.up_proj": "feed_forward.w3",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
    "lm_head": "output",
}


def renamed(tensors, names):
    for pattern, replacement in names.items():
        tensors = {re.sub(pattern, replacement, name): t for name, t in tensors.items()}
    return tensors


def _fuse_qkv(tensors, old, new, groups):
    for name in [name for name in tensors if f".{old}.q_proj." in name]:
        parts = [tensors.pop(name.replace("q_proj", f"{role}_proj")) for role in "qkv"]
        fused = torch.cat([part.unflatten(0, (groups, -1)) for part in parts], dim=1)
        tensors[name.replace(f"{old}.q_proj", new)] = fused.flatten(0, 1)


def write_original(folder, config, tensors, backbone, rope=None):
    """From transformers' config and state dict."""
    text, vision = config.text_config.to_dict(), config.vision_config.to_dict()
    tensors = renamed(tensors, _ORIGINAL_NAMES)
    _fuse_qkv(tensors, "attn", "attn.qkv", 1)
    if backbone == "internlm2":
        _fuse_qkv(tensors, "self_attn", "attention.wqkv", text["num_key_value_heads"])
        tensors = renamed(tensors, _INTERNLM2_NAMES)
        text["bias"] = text.pop("attention_bias")
    text["architectures"] = [f"{_ARCHITECTURES[backbone]}ForCausalLM"]
    text |= {"rope_theta": text.pop("rope_parameters")["rope_theta"], "rope_scaling": rope}
    vision |= {
        "image_size": vision["image_size"][0],
        "patch_size": vision["patch_size"][0],
        "qk_normalization": vision.pop("use_qk_norm"),
        "qkv_bias": vision.pop("attention_bias"),
    }
    original = {
        "model_type": "internvl_chat",
        "auto_map": {"AutoConfig": "never_run.Config"},
        "llm_config": text,
        "vision_config": vision,
        "template": "internvl2_5",
        "system_message": None,
        "ps_version": "v2",
        "select_layer": config.vision_feature_layer,
        "dynamic_image_size": True,
        "use_thumbnail": True,
        "max_dynamic_patch": 12,
    }
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(original))
    (folder / "never_run.py").write_text("raise SystemExit('checkpoint code was run')")
    save_file(
        {name: t.bfloat16().contiguous() for name, t in tensors.items()},
        folder / "model.safetensors",
    )


def edit_json(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


class InternVlReference(Reference):
    """By parts, since transformers' InternVL processor needs torchvision."""

    def __init__(self, folder):
        self.tokenizer = AutoTokenizer.from_pretrained(folder)
        self.images = GotOcr2ImageProcessorPil.from_pretrained(folder)
        self.model = InternVLForConditionalGeneration.from_pretrained(folder, dtype=torch.float32)
        self._answers = {}

    def inputs(self, chat, **image_options):
        text = self.tokenizer.apply_chat_template(
            turns_of(chat), tokenize=False, add_generation_prompt=True
        )
        text, *after_images = text.split("<IMG_CONTEXT>")
        options = {"crop_to_patches": True, "return_tensors": "pt"} | image_options
        pixels = [self.images(image, **options)["pixel_values"] for image in images_of(chat)]
        for tiles, after in zip(pixels, after_images, strict=True):
            rows = len(tiles) * self.model.config.image_seq_length
            text += f"<img>{'<IMG_CONTEXT>' * rows}</img>{after}"
        inputs = dict(self.tokenizer(text, return_tensors="pt"))
        return inputs | ({"pixel_values": torch.cat(pixels)} if pixels else {})


class InternVl(InternVlReference):
    """Tiles of 56 pixels give 4 rows. The vocabulary divides by no size that we test."""

    def __init__(
        self,
        folder,
        backbone="qwen2",
        tower="300M",
        heads=(4, 2),
        rope=None,
        layer=-1,
        seed=0,
        **text,
    ):
        self.hf, self.original = folder / "hf", folder / "original"
        tokenizer = byte_level_tokenizer([*SPECIAL, *PHI3_ROLES], "<|endoftext|>", size=285)
        tokenizer.chat_template = TEMPLATE
        kind = {"su": "longrope"}.get((rope or {}).get("type"), (rope or {}).get("type", "default"))
        shapes = {
            "model_type": "llama" if backbone == "internlm2" else backbone,
            "hidden_size": 128,
            "intermediate_size": 149,
            "num_attention_heads": heads[0],
            "num_key_value_heads": heads[1],
            "head_dim": 32,
            "num_hidden_layers": 2,
            "max_position_embeddings": 1024,
            "vocab_size": len(tokenizer),
            "pad_token_id": None,
            "eos_token_id": 2,
            "rope_parameters": (rope or {})
            | {"type": kind, "rope_type": kind, "rope_theta": 5000.0},
        }
        vision = {"hidden_size": 96, "intermediate_size": 100, "num_attention_heads": 3}
        config = InternVLConfig(
            text_config=shapes | text,
            vision_config=vision | {"num_hidden_layers": 3, "image_size": 56} | TOWERS[tower],
            image_token_id=tokenizer.convert_tokens_to_ids("<IMG_CONTEXT>"),
            image_seq_length=4,
            vision_feature_layer=layer,
            tie_word_embeddings=text.get("tie_word_embeddings", False),
        )
        model = InternVLForConditionalGeneration(config)
        randomize(model, seed)
        model.bfloat16().save_pretrained(self.hf)
        GotOcr2ImageProcessorPil(size={"height": 56, "width": 56}, **IMAGENET).save_pretrained(
            self.hf
        )
        write_original(
            self.original,
            config,
            {n: t.clone() for n, t in model.state_dict().items()},
            backbone,
            rope,
        )
        for layout in self.hf, self.original:
            tokenizer.save_pretrained(layout)
        super().__init__(self.hf)
