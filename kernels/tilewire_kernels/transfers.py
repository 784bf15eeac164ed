"""Copies between host and device that never make the host wait for queued kernels."""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import ArrayLike, DTypeLike
from torch import Tensor


class Transfers:
    """For a device without streams, such as the CPU, where each copy is done when it returns."""

    overlaps = False  # whether the host runs ahead of the device

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def upload(self, values: ArrayLike, dtype: DTypeLike = np.int64) -> Tensor:
        """For a step's small inputs, in order with its kernels."""
        return torch.from_numpy(np.asarray(values, dtype)).to(self.device)

    def upload_aside(self, tensor: Tensor) -> Tensor:
        """For pixels and embeddings, beside whatever is being computed. From any thread."""
        return tensor.to(self.device)

    def download(self, tensor: Tensor) -> Callable[[], Tensor]:
        """Starts the copy. The function waits for it, on any thread, and for no later work."""
        return tensor.cpu

    def is_lost(self) -> bool:
        """Whether an error has left the device unable to run anything more for this process."""
        return False


class CudaTransfers(Transfers):
    """torch's allocator of pinned memory reuses a buffer only once its copy is done."""

    overlaps = True

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._compute = torch.cuda.current_stream(device)
        # Two, or a download that waits for a long pass would hold up the next pass's upload.
        self._uploads, self._downloads = torch.cuda.Stream(device), torch.cuda.Stream(device)

    def upload(self, values: ArrayLike, dtype: DTypeLike = np.int64) -> Tensor:
        pinned = torch.from_numpy(np.asarray(values, dtype)).pin_memory()
        return pinned.to(self.device, non_blocking=True)

    def upload_aside(self, tensor: Tensor) -> Tensor:
        torch.cuda.set_device(self.device)  # or a new thread would open a context on GPU 0
        with torch.cuda.stream(self._uploads):
            uploaded = tensor.pin_memory().to(self.device, non_blocking=True)
        self._uploads.synchronize()
        uploaded.record_stream(self._compute)
        return uploaded

    def download(self, tensor: Tensor) -> Callable[[], Tensor]:
        pinned = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
        done = torch.cuda.Event(blocking=True)  # sleeps, where the default spins on a core
        self._downloads.wait_stream(self._compute)
        with torch.cuda.stream(self._downloads):
            pinned.copy_(tensor, non_blocking=True)
            done.record()
        tensor.record_stream(self._downloads)

        def wait() -> Tensor:
            done.synchronize()
            return pinned

        return wait

    def is_lost(self) -> bool:
        try:
            torch.cuda.synchronize(self.device)
        except RuntimeError:  # a fatal error is reported again by every later call
            return True
        return False


def transfers_for(device: torch.device) -> Transfers:
    return CudaTransfers(device) if device.type == "cuda" else Transfers(device)
