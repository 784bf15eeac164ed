"""`tilewire check`: is this checkpoint whole and usable?"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tilewire.cli.tiers import keep_torch_out
from tilewire.errors import StartupError
from tilewire.model.catalog import describe
from tilewire.model.checkpoint import Checkpoint
from tilewire.model.files import locate
from tilewire.model.verify import changed_files, damaged_tensors, hub_hashes


def check(model: str, lora: Path | None) -> bool:
    """Prints every problem that it finds, or else what the model is. True if there is none."""
    keep_torch_out()
    from tilewire_gateway.prompt import PromptBuilder

    problems: list[str] = []

    @contextmanager
    def noting_failure() -> Iterator[None]:
        try:
            yield
        except StartupError as error:
            problems.extend(error.problems)

    with noting_failure():
        description = describe(locate(model, weights=False))
        folder = locate(model, weights=True)
        with noting_failure():
            PromptBuilder(folder, description)
        with noting_failure():
            checkpoint = Checkpoint(description, folder, lora)
            problems += damaged_tensors(checkpoint)
        hashes = hub_hashes(folder)
        problems += changed_files(hashes)

    if problems:
        print(*problems, f"problems found: {len(problems)}", sep="\n")
        return False
    fingerprints = checkpoint.fingerprints()
    print(
        f"{model} is whole and usable",
        f"tensors: {len(checkpoint.tensors):,}, all expected and finite",
        f"hashes: {len(hashes)} files match the hub" if hashes else "hashes: none are known",
        f"fingerprints: vision {fingerprints.vision}, language {fingerprints.language}",
        sep="\n",
    )
    return True
