"""A model's stored tensors, held against its description before any of them is read."""

from pathlib import Path
from typing import Literal

from tilewire.errors import StartupError
from tilewire.floats import EXPONENTS
from tilewire.hashing import digest
from tilewire.internal.v1.replica_pb2 import Fingerprints
from tilewire.model.adapter import Adapter, LowRank
from tilewire.model.description import Description
from tilewire.model.files import read_optional_json
from tilewire.model.stored import StoredTensor, list_tensors, refuse_pickles
from tilewire.model.tensors import Sources, language_sources, vision_sources

Part = Literal["vision", "language"]

_DERIVED = ("rotary_emb.inv_freq", ".position_ids")  # buffers that older code saved


class Checkpoint:
    """Without a folder it stores nothing, and its weights are random."""

    def __init__(
        self, description: Description, folder: Path | None, lora: Path | None = None
    ) -> None:
        self._description = description
        self.is_dummy = folder is None
        if folder and not lora and (folder / "adapter_config.json").exists():
            raise StartupError(
                f"{folder} holds an adapter beside the model's weights; give the folder as --lora "
                "too, or remove adapter_config.json if it is merged already"
            )
        stored = _list_shards(folder) if folder else []
        self.tensors = {self._usual(tensor.name): tensor for tensor in stored}
        self.sources: dict[Part, Sources] = {
            "vision": vision_sources(description),
            "language": language_sources(description.language, self.tensors),
        }
        self._shapes = {s.name: s.shape for part in self.sources.values() for s in part.values()}
        self.updates: dict[str, LowRank] = {}
        if lora:
            adapter = Adapter(lora, self._find)
            self.tensors |= adapter.replacements
            self.updates = adapter.updates
        if folder:
            StartupError.raise_any(self._problems())

    def fingerprints(self) -> Fingerprints:
        return Fingerprints(
            description=self._description.fingerprint,
            vision=self._fingerprint("vision"),
            language=self._fingerprint("language"),
        )

    def _usual(self, name: str) -> str:
        name = name.replace("_orig_mod.", "")  # which torch.compile adds
        for alias, usual in self._description.aliases.items():
            if name.startswith(alias):
                return usual + name.removeprefix(alias)
        return name

    def _find(self, name: str) -> str | None:
        # The second is for an adapter that was trained on the language model alone.
        return next(
            (n for n in (self._usual(name), f"language_model.{name}") if n in self._shapes), None
        )

    def _problems(self) -> list[str]:
        problems = []
        same_model = "check that both come from the same model"
        for name, shape in self._shapes.items():
            tensor, update = self.tensors.get(name), self.updates.get(name)
            if tensor is None:
                problems.append(f"the tensor {name} is missing; download the weights again")
            elif tensor.shape != shape:
                problems.append(
                    f"{tensor} has the shape {tensor.shape}, but config.json implies {shape}; "
                    f"{same_model}"
                )
            elif tensor.dtype not in EXPONENTS:
                problems.append(f"{tensor} is stored as {tensor.dtype}; use unquantized weights")
            elif update and update.shape != shape:
                problems.append(
                    f"the adapter gives {name} the shape {update.shape}, but it has {shape}; "
                    f"{same_model}"
                )
        return problems + [
            f"{tensor} is unexpected, as config.json has no place for it; {same_model}"
            for name, tensor in self.tensors.items()
            if name not in self._shapes and not name.endswith(_DERIVED)
        ]

    def _fingerprint(self, part: Part) -> str:
        hashes = [digest(part, self._description.fingerprint)] if self.is_dummy else []
        for name in sorted({source.name for source in self.sources[part].values()}):
            if tensor := self.tensors.get(name):
                hashes.append(digest(name, tensor.sample()))
            if update := self.updates.get(name):
                hashes.append(digest(update.down.sample(), update.up.sample(), repr(update.scale)))
        return digest(*hashes).hex()[:16]


def _find_shards(folder: Path) -> list[Path]:
    refuse_pickles(folder, "*model*")
    single, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    names = set(read_optional_json(index).get("weight_map", {}).values())
    shards = [folder / name for name in sorted(names)]
    if single.exists() and single.name not in names:
        if any(shard.exists() for shard in shards):
            raise StartupError(
                f"{folder} has both {single.name} and the shards of {index.name}, which may be "
                "different models; remove the stale one"
            )
        return [single]
    if not names and any(folder.glob("model-*.safetensors")):
        raise StartupError(f"{index} is missing; download it again")
    return shards or [single]


def _list_shards(folder: Path) -> list[StoredTensor]:
    tensors, problems = [], []
    for shard in _find_shards(folder):
        try:
            tensors += list_tensors(shard)
        except StartupError as error:
            problems.append(str(error))
    StartupError.raise_any(problems)
    return tensors
