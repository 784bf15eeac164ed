"""What only rank 0 does on its model thread: announce each step to the others, and sample."""

import torch
from torch import Tensor

from tilewire.errors import RequestError, StartupError, non_finite
from tilewire.sampling import Sampling
from tilewire_decoder.plan import Plan
from tilewire_decoder.rank import Rank
from tilewire_decoder.sampler import sample
from tilewire_decoder.scheduling.request import Request
from tilewire_decoder.scheduling.step import Chunk, Step


class Runner:
    def __init__(self, rank: Rank) -> None:
        self._rank = rank
        self._steps = 0

    def self_test(self) -> None:
        """One pass through every rank, in a block that no request holds yet."""
        request = Request([0], Sampling(max_tokens=1))
        (outcome,) = self.run([Chunk(request, 0, 1, [0], [], samples=True)])
        if isinstance(outcome, RequestError):
            raise StartupError(f"the self-test failed: {outcome}")

    @torch.inference_mode()
    def run(self, step: Step) -> list[int | RequestError | None]:
        """For each chunk: its token or its failure, or None if it does not sample."""
        outcomes: list[int | RequestError | None] = [None] * len(step)
        logits = self.logits(step)
        finite = logits.sum(1).isfinite().tolist()
        sampling = (index for index, chunk in enumerate(step) if chunk.samples)
        for index, row, is_finite in zip(sampling, logits, finite, strict=True):
            request = step[index].request
            outcomes[index] = (
                sample(
                    row[: request.vocabulary],
                    request.sampling,
                    request.tokens,
                    request.prompt_length,
                )
                if is_finite
                else non_finite("decoder", self._rank.dtype_name)
            )
        return outcomes

    def logits(self, step: Step) -> Tensor:
        """float32 [chunks that sample, vocabulary]. An empty step is a heartbeat."""
        self._steps += 1
        plan, group = Plan.of(self._steps, step), self._rank.group
        row, inlays = 0, []
        for chunk in step:
            inlays += [
                (row + i.offset, i.embeddings[i.first : i.first + i.rows]) for i in chunk.inlays
            ]
            row += chunk.end - chunk.start
        with group.in_step(plan.number):
            if group.size > 1:
                group.share(plan.pack())
            return self._rank.compute(plan, inlays).to("cpu", torch.float32)
