"""Where each parameter of a model is stored. Families differ here, not in the forward passes."""

from collections.abc import Container
from dataclasses import dataclass

from tilewire.model.description import Description, Language


@dataclass(frozen=True)
class Source:
    name: str
    shape: tuple[int, ...]
    rows: tuple[range, ...] | None = None  # of a tensor that packs several parameters


Sources = dict[str, Source]  # by the parameter's name in our models


def _layer(
    sources: Sources, role: str, name: str, shape: tuple[int, ...], bias: bool = False
) -> None:
    sources[role] = Source(f"{name}.weight", shape)
    if bias:
        sources[f"{role}.bias"] = Source(f"{name}.bias", shape[:1])


def _packed(
    sources: Sources, parts: dict[str, int], name: str, depth: int, bias: bool, groups: int = 1
) -> None:
    """The tensor is `groups` runs of rows, each with its share of every part in turn."""
    total, start = sum(parts.values()), 0
    for role, count in parts.items():
        share = count // groups
        rows = tuple(range(at, at + share) for at in range(start, total, total // groups))
        sources[role] = Source(f"{name}.weight", (total, depth), rows)
        if bias:
            sources[f"{role}.bias"] = Source(f"{name}.bias", (total,), rows)
        start += share


_LLAMA_NAMES = {
    "embed": "embed_tokens",
    "attention_norm": "input_layernorm",
    "out": "self_attn.o_proj",
    "mlp_norm": "post_attention_layernorm",
    "gate": "mlp.gate_proj",
    "up": "mlp.up_proj",
    "down": "mlp.down_proj",
}
_INTERNLM2_NAMES = {
    "embed": "tok_embeddings",
    "attention_norm": "attention_norm",
    "out": "attention.wo",
    "mlp_norm": "ffn_norm",
    "gate": "feed_forward.w1",
    "up": "feed_forward.w3",
    "down": "feed_forward.w2",
}


def language_sources(spec: Language, stored: Container[str]) -> Sources:
    names = _INTERNLM2_NAMES if spec.naming == "internlm2" else _LLAMA_NAMES
    width, table = spec.width, (spec.vocabulary, spec.width)
    queries, keys = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
    sources: Sources = {}
    _layer(sources, "embed", spec.body + names["embed"], table)
    _layer(sources, "norm", f"{spec.body}norm", (width,))
    tied = spec.may_tie and spec.head not in stored
    sources["head"] = sources["embed"] if tied else Source(spec.head, table)

    for i in range(spec.layers):
        at = f"{spec.body}layers.{i}."
        for role in ("attention_norm", "mlp_norm"):
            _layer(sources, f"{i}.{role}", at + names[role], (width,))
        _layer(sources, f"{i}.out", at + names["out"], (width, queries), spec.out_bias)
        _layer(sources, f"{i}.down", at + names["down"], (width, spec.mlp_width))

        qkv = {f"{i}.q": queries, f"{i}.k": keys, f"{i}.v": keys}
        if spec.naming == "internlm2":
            _packed(sources, qkv, f"{at}attention.wqkv", width, spec.qkv_bias, spec.kv_heads)
        elif spec.naming == "phi3":
            _packed(sources, qkv, f"{at}self_attn.qkv_proj", width, spec.qkv_bias)
        else:
            for role, rows in qkv.items():
                _layer(
                    sources, role, f"{at}self_attn.{role[-1]}_proj", (rows, width), spec.qkv_bias
                )
        for role in ("q_norm", "k_norm") if spec.qk_norm else ():
            _layer(sources, f"{i}.{role}", f"{at}self_attn.{role}", (spec.head_dim,))

        if spec.naming == "phi3":
            halves = {f"{i}.gate": spec.mlp_width, f"{i}.up": spec.mlp_width}
            _packed(sources, halves, f"{at}mlp.gate_up_proj", width, bias=False)
        else:
            for role in ("gate", "up"):
                _layer(sources, f"{i}.{role}", at + names[role], (spec.mlp_width, width))
    return sources


_TOWER_NAMES = {
    "smolvlm": {
        "patches": "model.vision_model.embeddings.patch_embedding",
        "positions": "model.vision_model.embeddings.position_embedding.weight",
        "layers": "model.vision_model.encoder.layers",
        "attention": "self_attn",
        "attention_norm": "layer_norm1",
        "out": "self_attn.out_proj",
        "mlp_norm": "layer_norm2",
        "norm": "model.vision_model.post_layernorm",
        "project": "model.connector.modality_projection.proj",
    },
    "internvl": {
        "patches": "vision_model.embeddings.patch_embedding",
        "positions": "vision_model.embeddings.position_embedding",
        "class": "vision_model.embeddings.class_embedding",
        "layers": "vision_model.encoder.layers",
        "attention": "attn",
        "qkv": "attn.qkv",
        "attention_norm": "norm1",
        "out": "attn.proj",
        "out.scale": "ls1",
        "mlp_norm": "norm2",
        "down.scale": "ls2",
        "merged_norm": "mlp1.0",
        "project": "mlp1.1",
        "project_again": "mlp1.3",
    },
    "internvl-hf": {
        "patches": "vision_tower.embeddings.patch_embeddings.projection",
        "positions": "vision_tower.embeddings.position_embeddings",
        "class": "vision_tower.embeddings.cls_token",
        "layers": "vision_tower.encoder.layer",
        "attention": "attention",
        "attention_norm": "layernorm_before",
        "out": "attention.projection_layer",
        "out.scale": "lambda_1",
        "mlp_norm": "layernorm_after",
        "down.scale": "lambda_2",
        "merged_norm": "multi_modal_projector.layer_norm",
        "project": "multi_modal_projector.linear_1",
        "project_again": "multi_modal_projector.linear_2",
    },
}


def vision_sources(description: Description) -> Sources:
    tower, out_width = description.tower, description.language.width
    names, width = _TOWER_NAMES[tower.naming], tower.width
    patches, merged = (tower.trained_size // tower.patch_size) ** 2, width * tower.merge**2
    sources: Sources = {}
    _layer(sources, "patches", names["patches"], (width, 3, *[tower.patch_size] * 2), bias=True)
    if tower.naming == "smolvlm":
        sources["positions"] = Source(names["positions"], (patches, width))
        _layer(sources, "norm", names["norm"], (width,), bias=True)
        _layer(sources, "project", names["project"], (out_width, merged))
    else:
        sources["positions"] = Source(names["positions"], (1, 1 + patches, width))
        sources["class"] = Source(names["class"], (1, 1, width))
        _layer(sources, "merged_norm", names["merged_norm"], (merged,), bias=True)
        _layer(sources, "project", names["project"], (out_width, merged), bias=True)
        _layer(sources, "project_again", names["project_again"], (out_width, out_width), bias=True)

    for i in range(tower.layers):
        at = f"{names['layers']}.{i}."
        attention = f"{at}{names['attention']}."
        for role in ("attention_norm", "mlp_norm"):
            _layer(sources, f"{i}.{role}", at + names[role], (width,), bias=not tower.rms_norm)
        qkv = {f"{i}.{role}": width for role in "qkv"}
        if "qkv" in names:
            _packed(sources, qkv, at + names["qkv"], width, tower.qkv_bias)
        else:
            for role in qkv:
                _layer(sources, role, f"{attention}{role[-1]}_proj", (width, width), tower.qkv_bias)
        for role in ("q_norm", "k_norm") if tower.qk_norm else ():
            _layer(sources, f"{i}.{role}", attention + role, (width,))
        _layer(sources, f"{i}.out", at + names["out"], (width, width), bias=True)
        _layer(sources, f"{i}.up", f"{at}mlp.fc1", (tower.mlp_width, width), bias=True)
        _layer(sources, f"{i}.down", f"{at}mlp.fc2", (width, tower.mlp_width), bias=True)
        for role in names.keys() & {"out.scale", "down.scale"}:
            sources[f"{i}.{role}"] = Source(at + names[role], (width,))
    return sources
