"""What only rank 0 does on its model thread: announce each step to the others, and sample.

A step has three parts: `forward` and `sample` queue work on the device, and `collect` waits for it.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from tilewire.errors import RequestError, StartupError, non_finite
from tilewire.sampling import Sampling
from tilewire_decoder.cores import SharedCores
from tilewire_decoder.plan import Plan
from tilewire_decoder.rank import Rank
from tilewire_decoder.sampler import Row, Sample, sample
from tilewire_decoder.scheduling.request import Request
from tilewire_decoder.scheduling.step import Chunk, Step

# For each chunk: its token or its failure, or None if it does not sample.
Outcomes = list[Sample | RequestError | None]

_DISCARDED = Row(Sampling(max_tokens=1, temperature=0), position=0)


class Runner:
    def __init__(self, rank: Rank, shared_cores: SharedCores | None = None) -> None:
        self.overlaps = rank.kernels.queues  # since the host need not wait for the device
        self.shared_cores = shared_cores
        self.encoder_is_busy = False
        self._rank = rank
        self._steps = 0
        self._sampled_rows: dict[Request, int] = {}
        self._sampled_tokens: Tensor | None = None

    def self_test(self) -> None:
        """One pass through every rank, in a block that no request holds yet."""
        request = Request([0], Sampling(max_tokens=1))
        (outcome,) = self.run([Chunk(request, 0, 1, [0], [], samples=True)])
        if isinstance(outcome, RequestError):
            raise StartupError(f"the self-test failed: {outcome}")

    def run(self, step: Step) -> Outcomes:
        return self.sample(step, self.forward(step))()

    def forward(self, step: Step) -> Tensor:
        """Logits, [chunks that sample, vocabulary]. An empty step is a heartbeat.

        It may follow the last step's `sample` before that step's tokens have reached the host.
        """
        self._steps += 1
        if self.shared_cores:
            self.shared_cores.take_share(self.encoder_is_busy)
        plan, inlays = Plan.of(self._steps, step, self._sampled_rows)
        group = self._rank.group
        with self._rank.guard(plan.number):
            if group.size > 1:
                group.share(plan.pack())
            return self._rank.compute(plan, inlays, self._sampled_tokens)

    @torch.inference_mode()
    def sample(self, step: Step, logits: Tensor) -> Callable[[], Outcomes]:
        """Needs the last step committed. Returns `collect`, which waits for this one."""
        outcomes: Outcomes = [None] * len(step)
        rows: dict[int, Row] = {}
        for index, chunk in enumerate(step):
            if chunk.samples:
                try:
                    rows[index] = _row(chunk)
                except RequestError as error:
                    rows[index], outcomes[index] = _DISCARDED, error

        kernels, number = self._rank.kernels, self._steps
        with self._rank.guard(number):
            samples = sample(logits, list(rows.values()), kernels) if rows else None
            # With nothing to fetch it still waits, so that the host is never far ahead.
            wait = samples.wait if samples else kernels.transfers.download(logits.new_empty(0))
        self._sampled_rows = {step[index].request: row for row, index in enumerate(rows)}
        self._sampled_tokens = samples.tokens if samples else None

        def collect() -> Outcomes:
            with self._rank.guard(number):
                for index, found in zip(rows, wait(), strict=True):
                    failure = None if found else non_finite("decoder", kernels.dtype_name)
                    outcomes[index] = outcomes[index] or failure or found
            return outcomes

        return collect


def _row(chunk: Chunk) -> Row:
    request = chunk.request
    if request.has_left:  # its last token may never have been filled in
        return _DISCARDED
    start, allowed = request.prompt_length, None
    if request.grammar is not None:
        allowed = request.grammar.allowed_after(request.tokens[start : chunk.end])
    if adjustments := request.adjustments:
        adjustments.follow(chunk.end)
    return Row(request.sampling, chunk.end - start, request.vocabulary, allowed, adjustments)
