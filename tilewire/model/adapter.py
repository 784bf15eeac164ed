"""A PEFT LoRA adapter, as changes to a checkpoint's tensors."""

import math
import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tilewire.errors import StartupError
from tilewire.model.files import read_json
from tilewire.model.stored import StoredTensor, list_tensors, refuse_pickles

_FACTOR = re.compile(r"(?P<module>.+)\.lora_(?P<embedding>embedding_)?(?P<factor>[AB])(\.weight)?")
_UNSERVED = (
    "use_dora",
    "lora_bias",
    "fan_in_fan_out",
    "alora_invocation_tokens",
    "layer_replication",
    "trainable_token_indices",
)
# PiSSA, OLoRA and the like also change the base weights, and the adapter does not hold that change.
_PLAIN_STARTS = (None, True, False, "gaussian", "eva", "orthogonal")


@dataclass(frozen=True)
class LowRank:
    """Adds scale * up @ down to a weight, or that product's transpose to an embedding table."""

    down: StoredTensor
    up: StoredTensor
    scale: float
    transposed: bool

    @property
    def shape(self) -> tuple[int, ...]:
        shape = (self.up.shape[0], *self.down.shape[1:])
        return shape[::-1] if self.transposed else shape


class Adapter:
    """Both dicts are keyed by the name of the checkpoint's tensor, which `find` knows."""

    def __init__(self, folder: Path, find: Callable[[str], str | None]) -> None:
        if not (path := folder / "adapter_config.json").exists():
            raise StartupError(
                f"{folder} has no {path.name}; give --lora a PEFT adapter's own folder, "
                "and serve a merged model without it"
            )
        config = read_json(path)
        unserved = [name for name in _UNSERVED if config.get(name)]
        if (start := config.get("init_lora_weights")) not in _PLAIN_STARTS:
            unserved.append(f"init_lora_weights={start}")
        if config.get("peft_type", "LORA") != "LORA" or unserved:
            raise StartupError(
                f"the adapter in {folder} uses {', '.join(unserved) or config['peft_type']}, and "
                "only plain LoRA is merged here; merge it with PEFT and serve the result"
            )

        def target(name: str, tensor: StoredTensor) -> str:
            if found := find(name):
                return found
            raise StartupError(
                f"the adapter's {tensor} fits no tensor of this model; serve the model that it was "
                "trained on, in the same layout (original or -hf)"
            )

        self.replacements: dict[str, StoredTensor] = {}  # PEFT's modules_to_save, and biases
        factors: dict[str, dict[str, StoredTensor]] = defaultdict(dict)
        refuse_pickles(folder, "adapter_model*")
        for tensor in list_tensors(folder / "adapter_model.safetensors"):
            name = tensor.name.removeprefix("base_model.model.").replace(".base_layer.", ".")
            if match := _FACTOR.fullmatch(name):
                factors[match["module"]][match["factor"]] = tensor
            else:
                self.replacements[target(name, tensor)] = tensor

        self.updates: dict[str, LowRank] = {}
        for module, pair in factors.items():
            if len(pair) < 2 or pair["A"].shape[0] != pair["B"].shape[1]:
                raise StartupError(
                    f"the adapter's lora_A and lora_B for {module} are no pair; save it again"
                )
            scale = _scale(config, module, rank=pair["A"].shape[0])
            update = LowRank(pair["A"], pair["B"], scale, "lora_embedding" in pair["A"].name)
            self.updates[target(f"{module}.weight", pair["A"])] = update


def _scale(config: dict[str, Any], module: str, rank: int) -> float:
    patterns = (config.get("alpha_pattern") or {}).items()
    alphas = (alpha for pattern, alpha in patterns if re.fullmatch(rf"(.*\.)?({pattern})", module))
    alpha = float(next(alphas, config.get("lora_alpha", 8)))
    return alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)
