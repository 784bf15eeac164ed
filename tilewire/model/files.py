"""From MODEL, a hub name or a folder, to files on this machine."""

import json
from pathlib import Path
from typing import Any

from tilewire.errors import StartupError

_LFS_POINTER = b"version https://git-lfs"
_SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model"]
_OPTIONAL_FILES = ["*config.json", "chat_template.*", "*token*"]


def locate(model: str, *, weights: bool) -> Path:
    """The model's folder. A hub's NAME or NAME@REVISION is downloaded first."""
    folder = Path(model).expanduser()
    if folder.is_dir():
        return folder
    if folder.exists() or model.startswith((".", "/", "~")):
        raise StartupError(f"{model} is not a folder; give a model's folder or its hub name")

    from huggingface_hub import snapshot_download  # slow to import, and needless for a folder

    patterns = [*_SMALL_FILES, "*.safetensors"] if weights else _SMALL_FILES
    name, _, revision = model.partition("@")
    try:
        return Path(
            snapshot_download(
                name, revision=revision or None, allow_patterns=patterns, ignore_patterns="*/*"
            )
        )
    except Exception as error:  # the hub's errors share no base class with its HTTP client's
        raise StartupError(
            f"{model} is not a folder, and could not be downloaded from the hub; check the name "
            f"and the network, and set HF_TOKEN for a gated model. The hub's client says:\n{error}"
        ) from error


def refuse_lfs_pointer(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise StartupError(
                f"{path} is a Git LFS pointer, not the file itself; run `git lfs pull`"
            )


def refuse_broken_links(folder: Path) -> None:
    """Or an optional config would count as absent."""
    for path in (path for pattern in _OPTIONAL_FILES for path in sorted(folder.glob(pattern))):
        if not path.exists():
            raise StartupError(
                f"{path} is a link that leads nowhere; copy the model again, with `cp -L`"
            )


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise StartupError(f"cannot read {path} as UTF-8 ({error}); copy it again") from error


def read_json(path: Path) -> dict[str, Any]:
    try:
        refuse_lfs_pointer(path)
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise StartupError(f"cannot read {path} as JSON ({error}); copy it again") from error
    if not isinstance(content, dict):
        raise StartupError(f"{path} is not a JSON object; copy it again")
    return content


def read_optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}
