"""Reads the language model's part of a config."""

from typing import Any, Literal

from tilewire.errors import StartupError
from tilewire.model.description import Language

# A saved config may leave out what equals its class's defaults.
_DEFAULTS: dict[str, Any] = {
    "hidden_act": "silu",
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "max_position_embeddings": 2048,
    "num_attention_heads": 32,
    "num_hidden_layers": 32,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000.0,
}
_QWEN = {"intermediate_size": 22016, "max_position_embeddings": 32768, "vocab_size": 151936}
_BACKBONES: dict[str, dict[str, Any]] = {
    "llama": {"vocab_size": 32000},
    "internlm2": {"vocab_size": 103168, "bias": True},
    "qwen2": _QWEN,
    "qwen3": _QWEN | {"head_dim": 128},
    "phi3": {
        "hidden_size": 3072,
        "intermediate_size": 8192,
        "max_position_embeddings": 4096,
        "original_max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
        "vocab_size": 32064,
    },
}
_NAMINGS: dict[str, Literal["internlm2", "phi3"]] = {"internlm2": "internlm2", "phi3": "phi3"}
_ROPE_NEEDS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "yarn": ("factor",),
    "longrope": ("short_factor", "long_factor"),
}


def require(setting: str, found: object, *served: object) -> None:
    """Refuses at start what would otherwise give wrong answers quietly."""
    if found not in served:
        raise StartupError(
            f"this model's {setting} is {found!r}; Tilewire serves only "
            f"{', '.join(map(repr, served))}"
        )


def refuse_quantized(config: dict[str, Any]) -> None:
    if quantization := config.get("quantization_config"):
        method = quantization.get("quant_method") or "bitsandbytes"  # which once gave no name
        raise StartupError(
            f"this checkpoint is quantized with {str(method).upper()}, "
            "which is not served yet; use the model's unquantized version"
        )


def backbone_of(config: dict[str, Any]) -> str:
    """By architecture, never by name: InternVL's configs keep stale names and model types."""
    architecture = (config.get("architectures") or [""])[0]
    kind: str = architecture.removesuffix("ForCausalLM").lower()
    if kind in ("", "vllama3"):  # the second is SmolVLM's name for a plain Llama
        kind = config.get("model_type", "llama")
    if "moe" in kind or kind in ("gptoss", "gpt_oss"):
        raise StartupError(
            f"{architecture or kind} is a mixture of experts (MoE), which is not served yet; "
            "use a dense model"
        )
    require("backbone", kind, *_BACKBONES)
    return kind


def describe_language(config: dict[str, Any], body: str, head: str, tied: bool) -> Language:
    refuse_quantized(config)
    kind = backbone_of(config)
    config = _DEFAULTS | _BACKBONES[kind] | config
    require("hidden_act", config["hidden_act"], "silu")
    heads = config["num_attention_heads"]
    kv_heads = config.get("num_key_value_heads") or heads
    require("num_attention_heads modulo num_key_value_heads", heads % kv_heads, 0)

    rope, positions = _rope(config, kind), config["max_position_embeddings"]
    windowed = config.get("use_sliding_window", kind == "phi3")
    if windowed and config.get("sliding_window"):  # within its window, attention is plain
        positions = min(positions, config["sliding_window"])
    # Long rope's long factors change every answer, so they wait for --max-model-len to ask.
    usual = rope["original_max_position_embeddings"] if "long_factor" in rope else positions
    bias = bool(config.get("bias" if kind == "internlm2" else "attention_bias"))
    return Language(
        naming=_NAMINGS.get(kind, "llama"),
        body=body,
        head=head,
        may_tie=tied or bool(config.get("tie_word_embeddings")),
        layers=config["num_hidden_layers"],
        width=config["hidden_size"],
        heads=heads,
        kv_heads=kv_heads,
        head_dim=config.get("head_dim") or config["hidden_size"] // heads,
        mlp_width=config["intermediate_size"],
        vocabulary=config["vocab_size"],
        max_positions=positions,
        default_positions=min(usual, positions),
        norm_epsilon=config["rms_norm_eps"],
        rope=rope,
        qkv_bias=bias or kind == "qwen2",
        out_bias=bias and kind != "qwen2",
        qk_norm=kind == "qwen3",
    )


def _rope(config: dict[str, Any], backbone: str) -> dict[str, Any]:
    given = config.get("rope_parameters") or config.get("rope_scaling") or {}
    rope = {name: value for name, value in given.items() if value is not None}
    kind = rope.pop("type", "default")
    kind = rope.get("rope_type", kind)
    if kind == "dynamic":  # changes nothing up to max_position_embeddings, and we stop there
        kind = "default"
    elif backbone == "phi3" and kind == "su":
        kind = "longrope"
    require("rope type", kind, "dynamic", *_ROPE_NEEDS)
    partial = rope.get("partial_rotary_factor", config.get("partial_rotary_factor", 1))
    require("partial_rotary_factor", partial, 1)
    require("rope mscale", rope.get("mscale"), None)
    if missing := [name for name in _ROPE_NEEDS[kind] if name not in rope]:
        raise KeyError(f"rope_scaling.{missing[0]}")

    positions = config["max_position_embeddings"]
    original = config.get("original_max_position_embeddings", positions)
    defaults = {"rope_theta": config["rope_theta"], "original_max_position_embeddings": original}
    rope = defaults | rope | {"rope_type": kind}
    rope.setdefault("factor", positions / rope["original_max_position_embeddings"])
    return dict(sorted(rope.items()))
