"""Reads the language model's part of a config."""

from typing import Any

from tilewire.errors import StartupError
from tilewire.model.description import Language

# A saved config may leave out what equals transformers' defaults.
_LLAMA_DEFAULTS: dict[str, Any] = {
    "hidden_act": "silu",
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "max_position_embeddings": 2048,
    "num_attention_heads": 32,
    "num_hidden_layers": 32,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000.0,
    "vocab_size": 32000,
}


def require(setting: str, found: object, served: object) -> None:
    """Refuses at start what would otherwise give wrong answers quietly."""
    if found != served:
        raise StartupError(f"this model's {setting} is {found!r}; Tilewire serves only {served!r}")


def describe_language(config: dict[str, Any], body: str, head: str | None) -> Language:
    config = _LLAMA_DEFAULTS | config
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    require("backbone", config.get("model_type", "llama"), "llama")
    require("rope type", rope.get("rope_type", rope.get("type", "default")), "default")
    require("hidden_act", config["hidden_act"], "silu")
    heads = config["num_attention_heads"]
    return Language(
        body=body,
        head=head,
        layers=config["num_hidden_layers"],
        width=config["hidden_size"],
        heads=heads,
        kv_heads=config.get("num_key_value_heads") or heads,
        head_dim=config.get("head_dim") or config["hidden_size"] // heads,
        mlp_width=config["intermediate_size"],
        vocabulary=config["vocab_size"],
        max_positions=config["max_position_embeddings"],
        norm_epsilon=config["rms_norm_eps"],
        rope_theta=float(rope.get("rope_theta", config["rope_theta"])),
    )
