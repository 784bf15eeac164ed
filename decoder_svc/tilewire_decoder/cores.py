"""How many threads a step takes, where an encoder runs on the same cores."""

import os
from dataclasses import dataclass

import torch

from tilewire.settings import DecoderSettings


@dataclass(frozen=True)
class SharedCores:
    count: int

    def take_share(self, encoder_is_busy: bool) -> None:
        """Beside a busy encoder, half of the threads are quicker than all: fewer lack a core."""
        share = self.count // 2 if encoder_is_busy else self.count
        if share != torch.get_num_threads():
            torch.set_num_threads(share)


def shared_cores(settings: DecoderSettings, device: torch.device) -> SharedCores | None:
    """A lone rank's, if its encoders are on this machine and cannot have as many of their own."""
    count = torch.get_num_threads()
    is_alone = device.type == "cpu" and settings.tensor_parallel_size == 1
    is_near = all(address.startswith("unix:") for address in settings.encoder)
    # Not by affinity, which cannot tell whether the encoder is pinned to other cores.
    is_crowded = count > max(1, (os.cpu_count() or 0) // 2)
    return SharedCores(count) if is_alone and is_near and is_crowded else None
