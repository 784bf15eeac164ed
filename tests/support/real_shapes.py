"""The sizes of real chips and of real InternVL checkpoints, as configs for random weights."""

import json

# The most that a program may have, by compute capability: an A100, an L40S and an H100.
SHARED_BYTES = {80: 163 << 10, 89: 99 << 10, 90: 227 << 10}
TOWERS = {
    "300M": {
        "num_hidden_layers": 24,
        "hidden_size": 1024,
        "num_attention_heads": 16,
        "intermediate_size": 4096,
        "norm_type": "layer_norm",
        "qk_normalization": False,
        "qkv_bias": True,
    },
    "6B": {
        "num_hidden_layers": 45,
        "hidden_size": 3200,
        "num_attention_heads": 25,
        "intermediate_size": 12800,
        "norm_type": "rms_norm",
        "qk_normalization": True,
        "qkv_bias": False,
    },
}
# tower, backbone, layers, width, heads, KV heads, head_dim, MLP width, vocabulary
MODELS = {
    "InternVL3-1B": ("300M", "Qwen2", 24, 896, 14, 2, 64, 4864, 151_674),
    "InternVL2-4B": ("300M", "Phi3", 32, 3072, 32, 32, 96, 8192, 32_020),
    "InternVL3-8B": ("300M", "Qwen2", 28, 3584, 28, 4, 128, 18944, 151_674),
    "InternVL3.5-8B": ("300M", "Qwen3", 36, 4096, 32, 8, 128, 12288, 151_936),
    "InternVL2-26B": ("6B", "InternLM2", 48, 6144, 48, 8, 128, 16384, 92_553),
    "InternVL3-38B": ("6B", "Qwen2", 64, 5120, 40, 8, 128, 27648, 151_674),
    "InternVL3-78B": ("6B", "Qwen2", 80, 8192, 64, 8, 128, 29568, 151_674),
}


def write_config(folder, name, text=(), vision=()):
    """`text` and `vision` change the two parts' configs."""
    tower, backbone, *sizes = MODELS[name]
    keys = "num_hidden_layers hidden_size num_attention_heads num_key_value_heads head_dim"
    language = dict(zip([*keys.split(), "intermediate_size", "vocab_size"], sizes, strict=True))
    language |= {
        "architectures": [f"{backbone}ForCausalLM"],
        "model_type": backbone.lower(),
        "max_position_embeddings": 32768,
        "rms_norm_eps": 1e-6,
        "rope_theta": 1e6,
        "hidden_act": "silu",
    }
    tiles = {"image_size": 448, "patch_size": 14, "hidden_act": "gelu", "layer_norm_eps": 1e-6}
    config = {
        "model_type": "internvl_chat",
        "llm_config": language | dict(text),
        "vision_config": TOWERS[tower] | tiles | dict(vision),
        "template": "internvl2_5",
        "ps_version": "v2",
        "select_layer": -1,
        "downsample_ratio": 0.5,
        "dynamic_image_size": True,
        "use_thumbnail": True,
        "max_dynamic_patch": 12,
    }
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    return folder
