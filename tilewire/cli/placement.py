"""Which of this machine's GPUs each encoder and each decoder's ranks get."""

import subprocess
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import version
from itertools import cycle, islice

from tilewire.errors import StartupError

_COUNT_SECONDS = 120


@dataclass(frozen=True)
class Place:
    tier: str
    device_ids: tuple[int, ...] | None = None
    # A decoder takes what memory is left, so it starts once the earlier tenants are ready.
    after: tuple[int, ...] = ()  # indices of places
    memory_share: float = 1  # of --gpu-memory-utilization, counting those tenants


def count_gpus(device: str) -> int:
    """Asks torch in a process of its own, so that this one never loads it."""
    if device == "cpu" or sys.platform == "darwin" or version("torch").endswith("+cpu"):
        return 0
    program = "import torch; print(torch.accelerator.device_count())"
    try:
        output = subprocess.check_output([sys.executable, "-Pc", program], timeout=_COUNT_SECONDS)
    except subprocess.SubprocessError as error:
        raise StartupError(f"cannot count the GPUs ({error}); check the driver") from error
    return int(output.split()[-1])


def place(
    gpus: int,
    encoders: int,
    decoders: int,
    ranks: int,
    encoder_devices: Sequence[int] | None = None,
    decoder_devices: Sequence[int] | None = None,
) -> list[Place]:
    """Encoders first. By default decoders take the first GPUs, and encoders any that are left."""
    for flag, ids in ("--encoder-devices", encoder_devices), ("--decoder-devices", decoder_devices):
        if ids and max(ids) >= gpus:
            raise StartupError(
                f"{flag} names GPU {max(ids)}, but {gpus} are visible; they count from 0, "
                "within CUDA_VISIBLE_DEVICES"
            )
    if not gpus:
        return [*[Place("encoder")] * encoders, *[Place("decoder")] * decoders]

    unclaimed = [gpu for gpu in range(gpus) if gpu not in (encoder_devices or ())]
    pool = decoder_devices or (unclaimed if len(unclaimed) >= ranks else range(gpus))
    turns = cycle(pool)
    groups = [tuple(islice(turns, ranks)) for _ in range(decoders)]
    if any(len(set(group)) < ranks for group in groups):
        raise StartupError(
            f"--tensor-parallel-size {ranks} needs a GPU for each rank, but decoders have "
            f"{len(set(pool))}; lower it, or give them more GPUs"
        )
    tenants = Counter(gpu for group in groups for gpu in group)
    spare = [gpu for gpu in range(gpus) if gpu not in tenants]
    # With none to spare, from the last: rank 0 also needs memory to sample.
    turns = cycle(encoder_devices or spare or range(gpus - 1, -1, -1))
    places = [Place("encoder", (next(turns),)) for _ in range(encoders)]

    arrived: Counter[int] = Counter()
    for group in groups:
        arrived.update(group)
        after = [i for i, other in enumerate(places) if {*group} & {*(other.device_ids or ())}]
        share = min(arrived[gpu] / tenants[gpu] for gpu in group)
        places.append(Place("decoder", group, tuple(after), share))
    return places
