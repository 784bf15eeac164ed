"""What a launch needs to know of the GPU."""

from dataclasses import dataclass

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@dataclass(frozen=True)
class Chip:
    processors: int
    shared_bytes: int  # the most that one program may have
    chains: bool = False  # whether a kernel can start before the last one ends, as from Hopper on

    @property
    def chaining(self) -> dict[str, bool]:
        """Launch options for a kernel that calls `await_inputs`."""
        return {"CHAINED": self.chains, "launch_pdl": self.chains}


@triton.jit
def await_inputs(CHAINED: tl.constexpr) -> None:
    """Until here the last kernel may still run, so only weights may be read and nothing written."""
    if CHAINED:
        gdc_wait()
        gdc_launch_dependents()
