"""How a decoder makes room for an encoder that runs on the same cores."""

import os
from dataclasses import dataclass

import torch

from tilewire.progress import HEARTBEAT_SECONDS
from tilewire.settings import DecoderSettings

_PATIENCE = 2 * HEARTBEAT_SECONDS  # a multiple, since it is heartbeats that wake an idle engine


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
    is_alone = settings.tensor_parallel_size == 1
    # Not by affinity, which cannot tell whether the encoder is pinned to other cores.
    is_crowded = count > max(1, (os.cpu_count() or 0) // 2)
    return SharedCores(count) if is_alone and is_crowded and _is_near(settings, device) else None


def patience(settings: DecoderSettings, device: torch.device) -> float:
    """Seconds that decodes may wait for tiles. It pays only if an encoder gets the cores."""
    is_wanted = settings.performance_mode == "throughput"
    return _PATIENCE if is_wanted and _is_near(settings, device) else 0


def _is_near(settings: DecoderSettings, device: torch.device) -> bool:
    """Whether it runs on the CPU of the machine that has all of its encoders."""
    return device.type == "cpu" and all(each.startswith("unix:") for each in settings.encoder)
