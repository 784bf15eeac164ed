"""Decides each step: `step = next_step()`, run it, `commit(step, tokens)`.

The next step may be asked for before this one is committed, but no more than that one.

A request is queued, holding no blocks, or running, holding blocks for all its known tokens.
Each gets its turn on arrival, and keeps it. Nothing can deadlock, because the request with the
first turn may take blocks and buffer room from any other that only waits, and whatever does not
wait makes progress.
"""

from array import array
from bisect import insort
from collections.abc import Iterator, Sequence
from itertools import count
from operator import attrgetter

from tilewire.turns import turn_of
from tilewire.v1.inference_pb2 import FINISH_REASON_LENGTH, FINISH_REASON_STOP, FinishReason
from tilewire_decoder.scheduling.blocks import BlockPool
from tilewire_decoder.scheduling.buffer import EmbeddingBuffer
from tilewire_decoder.scheduling.request import PENDING, Request
from tilewire_decoder.scheduling.step import Chunk, Step, inlays_of

_TURN = attrgetter("turn")
_SOLO_STEPS = 4  # in a row, before the other requests get one
_FULL_BATCH = 16  # decodes; with fewer, a CPU spends most of their step on reading the weights
_PATIENT_TOKENS = 256  # of an answer, so that waiting cannot use up a long one's deadline
_PACED_TOKENS = 4  # a CPU computes about so many more while a decode waits for the weights
_PACED_TILES = 2  # of lag; an encoder's two passes deliver as many at once

Endings = dict[Request, FinishReason.ValueType]


class Scheduler:
    """Each request must fit the pool, and each tile the buffer, on its own.

    If it `paces`, a prompt that still awaits tiles is spread thinly over the steps of decodes.
    """

    def __init__(
        self,
        pool: BlockPool,
        buffer: EmbeddingBuffer,
        max_tokens: int,
        max_sequences: int,
        paces: bool = False,
    ) -> None:
        self.pool = pool
        self.buffer = buffer
        self.preemptions = 0
        self._max_tokens = max_tokens
        self._max_sequences = max_sequences
        self._paces = paces
        self._arrivals = count()
        self._tokens_done = self._solo_steps = 0
        # All three are in the order of their turns.
        self._requests: list[Request] = []
        self._queued: list[Request] = []
        self._running: list[Request] = []

    def __len__(self) -> int:
        return len(self._requests)

    @property
    def prompts(self) -> list[Request]:
        """The requests that have more to compute than their next token."""
        return [request for request in self._requests if request.uncomputed > 1]

    @property
    def awaits_tiles(self) -> bool:
        return self.buffer.reserved_rows > 0 and any(r.awaited_tiles for r in self._requests)

    def add(self, request: Request) -> None:
        self._find_prefix(request)
        request.turn = turn_of(self._tokens_done, request.uncomputed), next(self._arrivals)
        insort(self._requests, request, key=_TURN)
        insort(self._queued, request, key=_TURN)

    def remove(self, request: Request) -> None:
        """Frees all that it holds. Safe during a step, since only later steps reuse its blocks."""
        if not request.has_left:
            self._requests.remove(request)
            request.has_left = True
            (self._running if request.blocks else self._queued).remove(request)
            self._release(request)

    def next_step(self, is_patient: bool = False) -> Step:
        """Empty when every request waits for tiles.

        If it `is_patient`, a few decodes wait with them, to share a step with their prefill.
        """
        self._grow_running()
        decodes, prompts = self._runnable()
        self._admit(len(decodes), prompts)
        while self._reserve_room():
            self._admit(len(decodes), prompts)

        suspect = next((r for r in self._running if r.probation and r.runnable), None)
        if suspect and (self._solo_steps < _SOLO_STEPS or not (decodes or prompts)):
            decodes, prompts, self._solo_steps = [], [suspect], self._solo_steps + 1
        else:
            self._solo_steps = 0
        if is_patient and not (prompts or suspect) and self._should_wait(decodes):
            return []

        # Decodes go first, so that a long prompt never stalls answers under way.
        most = min(self._max_sequences, self._max_tokens)
        chunks = [self._advance(request, 1) for request in decodes[:most]]
        budget = self._max_tokens - len(chunks)
        is_paced = self._paces and decodes and prompts and not (is_patient or self._keeps_one_out)
        for request in prompts[: self._max_sequences - len(chunks)]:
            if tokens := min(_paced(request) if is_paced else request.runnable, budget):
                chunks.append(self._advance(request, tokens))
                budget -= tokens
        self._tokens_done += self._max_tokens - budget
        return chunks

    def commit(self, step: Step, tokens: Sequence[int | None]) -> Endings:
        """`tokens` has each chunk's token, if it samples. Returns the requests that have ended."""
        endings, size = {}, self.pool.block_size
        for chunk, token in zip(step, tokens, strict=True):
            request, end = chunk.request, chunk.end
            if request.has_left:
                continue
            # With other blocks, it has been preempted since.
            if chunk.start // size < end // size and chunk.blocks is request.blocks:
                self._publish(chunk)
            if token is None:
                continue
            if end + 1 < request.final_length:
                request.tokens[end] = token
            else:
                request.tokens.append(token)
                endings[request] = FINISH_REASON_LENGTH
            if token in request.stop_token_ids:
                endings[request] = FINISH_REASON_STOP
            if request.probation:
                request.probation -= 1
        for request in endings:
            self.remove(request)
        return endings

    def _runnable(self) -> tuple[list[Request], list[Request]]:
        """Running requests that can share a step: those with one token to do, and the rest."""
        decodes, prompts = [], []
        for request in self._running:
            if request.probation:
                continue
            uncomputed = len(request.tokens) - request.computed  # quicker than the property
            if uncomputed == 1 and request.consumed == len(request.tiles):
                decodes.append(request)
            elif request.runnable:
                prompts.append(request)
        return decodes, prompts

    @property
    def _keeps_one_out(self) -> bool:
        """A queued request is ready. Only the running ones' progress can make room for it."""
        return any(request.can_start for request in self._queued)

    def _should_wait(self, decodes: Sequence[Request]) -> bool:
        return (
            len(decodes) < _FULL_BATCH
            and all(request.generated < _PATIENT_TOKENS for request in decodes)
            and not self._keeps_one_out
            and self.awaits_tiles
        )

    def _advance(self, request: Request, tokens: int) -> Chunk:
        start = request.computed
        end = request.computed = start + tokens
        inlays = inlays_of(request, start, end) if request.consumed < request.reserved else ()
        if inlays:
            self.buffer.follow(request)
        samples = end == len(request.tokens)
        if samples and end + 1 < request.final_length:
            request.tokens.append(PENDING)
        return Chunk(request, start, end, request.blocks, inlays, samples)

    def _grow_running(self) -> None:
        size = self.pool.block_size
        for request in [r for r in self._running if len(r.tokens) > len(r.blocks) * size]:
            while request.blocks and len(request.blocks) < self._blocks_for(request):
                if self.pool.available:
                    request.blocks.append(self.pool.take())
                else:
                    self._preempt(next(self._idlers(request), self._running[-1]), request)

    def _admit(self, decodes: int, prompts: list[Request]) -> None:
        """Starts queued requests in turn, while the step has budget and the pool blocks."""
        room = self._max_sequences - decodes
        if len(prompts) >= room:
            return
        # Prompts under way use up budget only for those whose turn comes after theirs.
        budget, under_way = self._max_tokens - decodes, prompts[::-1]
        for request in [request for request in self._queued if request.can_start]:
            while under_way and under_way[-1].turn < request.turn:
                budget -= under_way.pop().runnable
            if budget <= 0 or len(prompts) >= room:
                return
            if self._make_way(request):
                self._start(request)
                if not request.probation:
                    insort(prompts, request, key=_TURN)
                    budget -= request.runnable
            elif request.can_start:  # so it lacks blocks, and nobody may overtake it
                return

    def _make_way(self, request: Request) -> bool:
        prefix = self._find_prefix(request)
        if not request.can_start:  # part of its prefix was evicted, and it needs earlier tiles
            return False
        while shortfall := self.pool.shortfall(prefix, self._blocks_for(request)):
            idlers = list(self._idlers(request))
            if sum(len(idler.blocks) for idler in idlers) < shortfall:
                return False
            self._preempt(idlers[0], request)
        return True

    def _start(self, request: Request) -> None:
        blocks = self._find_prefix(request)
        self.pool.share(blocks)
        blocks += [self.pool.take() for _ in range(self._blocks_for(request) - len(blocks))]
        request.blocks = array("q", blocks)
        if request.cached_tokens is None:
            request.cached_tokens = min(request.computed, request.prompt_length)
        self._queued.remove(request)
        insort(self._running, request, key=_TURN)

    def _reserve_room(self) -> bool:
        """Strictly in turn: half-delivered requests must not fill the buffer together.

        Stops with True at a request that the prefix cache has made ready to start.
        """
        for request in self._requests:
            if request.reserved == len(request.tiles):
                continue
            if not request.blocks and not request.can_start:
                self._find_prefix(request)  # tiles inside a cached prefix are never pulled
                if request.can_start:
                    return True
            while not self.buffer.reserve(request):
                holders = (r for r in reversed(self._queued) if r.reserved > r.consumed)
                holder = next(holders, request)
                if holder.turn <= request.turn:
                    return False
                self.buffer.abandon(holder)
        return False

    def _idlers(self, claimant: Request) -> Iterator[Request]:
        """Running requests that only wait for tiles and must give way, last turn first."""
        for request in reversed(self._running):
            waits = not request.runnable and request.computed < len(request.tokens)
            if waits and (request.turn > claimant.turn or not request.has_yielded):
                yield request

    def _preempt(self, victim: Request, claimant: Request) -> None:
        self.preemptions += 1
        victim.has_yielded |= victim.turn < claimant.turn
        self._running.remove(victim)
        self._release(victim)
        insort(self._queued, victim, key=_TURN)
        self._find_prefix(victim)

    def _find_prefix(self, request: Request) -> list[int]:
        """Moves a queued request to the end of what is cached now, short of its last token."""
        size = self.pool.block_size
        blocks = self.pool.cached_prefix(
            request.block_keys(0, (len(request.tokens) - 1) // size, size)
        )
        request.computed = len(blocks) * size
        self.buffer.follow(request)
        return blocks

    def _publish(self, chunk: Chunk) -> None:
        size = self.pool.block_size
        first = chunk.start // size
        keys = chunk.request.block_keys(first, chunk.end // size, size)
        for index, key in enumerate(keys, first):
            self.pool.publish(chunk.blocks[index], key)

    def _release(self, request: Request) -> None:
        self.pool.release(request.blocks)
        request.blocks = array("q")
        self.buffer.abandon(request)

    def _blocks_for(self, request: Request) -> int:
        return -(-len(request.tokens) // self.pool.block_size)


def _paced(request: Request) -> int:
    """Its tokens for a step beside decodes. While its last tile is to come, haste gains nothing."""
    if not request.awaited_tiles:
        return request.runnable
    lag = _PACED_TILES * request.tiles[-1].rows
    return min(request.runnable, max(_PACED_TOKENS, request.runnable - lag))
