"""How much work waits on a decoder, and how much more it takes."""

from collections.abc import Sequence
from dataclasses import dataclass

from tilewire.errors import Reason, RequestError
from tilewire.turns import bound_for, weight_of
from tilewire_decoder.scheduling.request import Request
from tilewire_decoder.scheduling.scheduler import Scheduler


def queued_tokens(prompts: Sequence[Request]) -> int:
    return sum(request.uncomputed for request in prompts)


def tokens_waiting_for_tiles(prompts: Sequence[Request]) -> float:
    """The part of the backlog that more encoders would clear, and more decoders would not."""
    reserved = [request.reserved - request.consumed for request in prompts]
    awaited = [request.awaited_tiles for request in prompts]
    # A request without room in the buffer waits for whatever those that have the room wait for.
    share = sum(awaited) / max(1, sum(reserved))
    return sum(
        (request.uncomputed - request.runnable) * (1 if tiles else share)
        for request, tiles in zip(prompts, awaited, strict=True)
    )


@dataclass(frozen=True)
class Bounds:
    tokens: int
    requests: int

    def admit(self, scheduler: Scheduler, request: Request, admitted: bool) -> None:
        """Adds the request, unless what the prefix cache lacks of it is more than may wait."""
        if len(scheduler) >= bound_for(self.requests, admitted):
            raise RequestError(
                Reason.OVERLOADED,
                f"the decoder already has {len(scheduler):,} requests; "
                "try again, add decoders or raise --max-queued-requests",
            )
        waiting = sum(weight_of(other.uncomputed, self.tokens) for other in scheduler.prompts)
        scheduler.add(request)
        own = weight_of(request.uncomputed, self.tokens)
        if waiting + own > bound_for(self.tokens, admitted):
            scheduler.remove(request)
            raise RequestError(
                Reason.OVERLOADED,
                f"{waiting:,} prompt tokens wait on the decoder, and {own:,} more would pass its "
                f"limit of {self.tokens:,}; try again, add replicas or raise --max-queued-tokens",
            )
