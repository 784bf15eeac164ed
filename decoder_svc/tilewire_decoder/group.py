"""The ranks of one replica, and everything that passes between them."""

from collections.abc import Sequence
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

from tilewire.errors import StartupError
from tilewire.hashing import digest
from tilewire.progress import START_SECONDS
from tilewire_kernels.choice import collective_backend


class Group:
    """Its own timeouts cover only the start. The watchdog times the steps, from outside."""

    def __init__(
        self, device: torch.device, rank: int = 0, size: int = 1, store: dist.Store | None = None
    ) -> None:
        self.rank = rank
        self.size = size
        self.device = device
        self._store = store
        self._earlier_drains = self._count_drains(0)  # torchrun keeps its store over restarts
        if size > 1:
            timeout = timedelta(seconds=START_SECONDS)
            backend = collective_backend(device)
            dist.init_process_group(backend, None, timeout, size, rank, store)
            # Plans travel on the CPU, where waiting for one keeps no device busy.
            self._control = (
                None if backend == "gloo" else dist.new_group(timeout=timeout, backend="gloo")
            )

    def agree(self, settings: str) -> None:
        """Waits for all ranks, and refuses if any has other `settings`."""
        if self.size > 1:
            own = torch.tensor(list(digest(settings)), dtype=torch.uint8)
            everyone = [torch.empty_like(own) for _ in range(self.size)]
            try:
                dist.all_gather(everyone, own, group=self._control)
            except RuntimeError as error:
                raise StartupError(
                    f"rank {self.rank} lost another rank while starting; see that one's log"
                ) from error
            if others := [rank for rank, theirs in enumerate(everyone) if not theirs.equal(own)]:
                raise StartupError(
                    f"rank {self.rank} has {settings}, but ranks {others} differ; "
                    "start every node with the same checkpoint and flags"
                )

    def ask_for_drain(self) -> None:
        """From any thread, as is `is_asked_to_drain`: neither takes part in a step."""
        self._count_drains(1)

    def is_asked_to_drain(self) -> bool:
        return self._count_drains(0) > self._earlier_drains

    def _count_drains(self, more: int) -> int:
        try:
            return self._store.add("drains", more) if self._store else 0
        except dist.DistError:  # machine 0 has gone, which the next step shows
            return 0

    def share(self, numbers: Sequence[int] = ()) -> Sequence[int]:
        """Returns rank 0's numbers on every rank."""
        if self.size == 1:
            return numbers
        length = torch.tensor([len(numbers)])
        dist.broadcast(length, 0, group=self._control)
        shared = (
            torch.tensor(numbers) if self.rank == 0 else torch.empty(int(length), dtype=torch.int64)
        )
        dist.broadcast(shared, 0, group=self._control)
        return shared.tolist()

    def least(self, number: int) -> int:
        shared = torch.tensor([number])
        if self.size > 1:
            dist.all_reduce(shared, dist.ReduceOp.MIN, group=self._control)
        return int(shared)

    def spread(self, x: Tensor) -> None:
        """Overwrites `x`, which is on the device, with rank 0's."""
        if self.size > 1:
            dist.broadcast(x, 0)

    def sum(self, x: Tensor) -> Tensor:
        if self.size == 1:
            return x
        # gloo's order of additions depends on the batch. In float32, those of a few 16-bit values
        # are all but exact, and the order no longer shows. Two values have only one order.
        wide = x.float() if self.size > 2 and x.is_cpu else x
        dist.all_reduce(wide)
        return x if wide is x else x.copy_(wide)

    def join_columns(self, x: Tensor, widths: Sequence[int]) -> Tensor:
        """Every rank's columns side by side, on rank 0. The others get their own back."""
        if self.size == 1:
            return x
        padded = torch.nn.functional.pad(x, (0, max(widths) - x.shape[1])).contiguous()
        if self.rank:
            dist.gather(padded, dst=0)
            return x
        parts = [torch.empty_like(padded) for _ in widths]
        dist.gather(padded, parts, dst=0)
        return torch.cat(
            [part[:, :width] for part, width in zip(parts, widths, strict=True)], dim=1
        )
