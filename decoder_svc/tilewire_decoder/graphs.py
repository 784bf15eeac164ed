"""CUDA graphs for steps that only decode, where launching kernels would take longer than they do.

A graph replays fixed addresses and sizes. So there is one for each of some batch sizes, a step is
padded up to the next of them, and its inputs are copied into buffers that all of them share.
"""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from tilewire_kernels.paging import PagedBatch, Run
from tilewire_kernels.transfers import Transfers

_LARGEST = 512


def batch_sizes(most: int) -> list[int]:
    most = min(most, _LARGEST)
    return [size for size in (1, 2, 4, *range(8, 64, 8), *range(64, most, 16)) if size < most] + [
        most
    ]


class DecodeGraphs:
    def __init__(
        self,
        forward: Callable[[Tensor, PagedBatch], Tensor],
        most_sequences: int,
        most_blocks: int,
        spare_block: int,
        transfers: Transfers,
    ) -> None:
        """`forward` takes tokens to hidden states. Padding rows write to `spare_block`."""
        self.sizes = batch_sizes(most_sequences)
        self._transfers = transfers
        self._padding: Run = (0, 1, [spare_block])
        self._tokens = transfers.upload([0] * self.sizes[-1])
        self._batch = PagedBatch.of(
            [(0, 1, [spare_block] * most_blocks)] * self.sizes[-1], transfers
        )
        # Largest first, so that the others fit in the memory that it leaves.
        passes = {
            size: partial(forward, self._tokens[:size], self._first(size)) for size in self.sizes
        }
        self._replays = _capture(dict(reversed(passes.items())), transfers.device)

    def fits(self, tokens: int, runs: int) -> bool:
        return tokens == runs <= self.sizes[-1]

    def replay(self, tokens: Tensor, runs: Sequence[Run]) -> Tensor:
        """The hidden states, valid until the next replay."""
        size = self.sizes[bisect_left(self.sizes, len(runs))]
        batch = PagedBatch.of([*runs, *[self._padding] * (size - len(runs))], self._transfers)
        self._tokens[: len(runs)] = tokens  # any token will do for the padding
        self._batch.positions[:size] = batch.positions
        self._batch.slots[:size] = batch.slots
        self._batch.context_lengths[:size] = batch.context_lengths
        self._batch.block_tables[:size, : batch.block_tables.shape[1]] = batch.block_tables
        return self._replays[size]()[: len(runs)]

    def _first(self, size: int) -> PagedBatch:
        whole = self._batch
        return replace(
            whole,
            positions=whole.positions[:size],
            slots=whole.slots[:size],
            query_starts=whole.query_starts[: size + 1],
            context_lengths=whole.context_lengths[:size],
            block_tables=whole.block_tables[:size],
            runs=whole.runs[:size],
            decodes=size,
        )


def _capture(
    passes: dict[int, Callable[[], Tensor]], device: torch.device
) -> dict[int, Callable[[], Tensor]]:
    if device.type != "cuda":  # Triton's interpreter runs the same passes on the same buffers
        return passes
    pool, stream, replays = torch.cuda.graph_pool_handle(), torch.cuda.Stream(device), {}
    stream.wait_stream(torch.cuda.current_stream(device))
    for size, run in passes.items():
        with torch.cuda.stream(stream):
            run()  # cuBLAS and NCCL set themselves up on first use, which a capture forbids
        graph = torch.cuda.CUDAGraph()
        # thread_local: NCCL's own thread polls events meanwhile.
        with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
            hidden = run()
        replays[size] = partial(_replay, graph, hidden)
    torch.cuda.synchronize(device)
    return dict(replays)


def _replay(graph: torch.cuda.CUDAGraph, hidden: Tensor) -> Tensor:
    graph.replay()
    return hidden
