"""One `tilewire bench`: a warm-up, and then each load in turn."""

import asyncio
import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

from tilewire.bench.grpc_door import open_grpc
from tilewire.bench.http_door import open_http
from tilewire.bench.load import OnEnd, closed_loop, poisson
from tilewire.bench.progress import counter, tell
from tilewire.bench.summary import Goal, Summary
from tilewire.bench.trace import BenchError, Door, Target, Trace
from tilewire.bench.workload import Question, Workload

_TRIALS = 3


@dataclass(frozen=True)
class Run:
    summary: Summary
    traces: list[Trace]  # in the order in which they were sent
    warnings: list[str]


@dataclass
class Session:
    """However `run` ends, `runs` has every request that ended before."""

    target: Target
    workload: Workload
    goal: Goal
    seed: int
    model: str = ""
    runs: list[Run] = field(default_factory=list)

    async def run(
        self, clients: Sequence[int], rates: Sequence[float], requests: int, warmups: int
    ) -> None:
        """Each load gets new questions, so none finds the last one's in a cache."""
        chance = random.Random(self.seed)
        arrivals = partial(random.Random, f"arrivals {self.seed}")  # alike, so that rates compare
        loads = [
            *((f"{n} client{'s' * (n > 1)}", partial(closed_loop, clients=n)) for n in clients),
            *((f"{r:g} requests/s", partial(poisson, rate=r, chance=arrivals())) for r in rates),
        ]
        door: Door
        async with (open_http if self.target.is_http else open_grpc)(self.target) as door:
            self.model = door.model
            if warmups:
                await _warm_up(door, await self._questions(warmups, chance))
            for load, send in loads:
                if self.runs and self.runs[-1].summary.errors:
                    trials = await self._questions(_TRIALS, random.Random())
                    await _check_that_it_answers(door, trials)
                questions = await self._questions(requests, chance)
                with self._recording(load, requests, is_open=send.func is poisson) as on_end:
                    await send(door, questions, on_end=on_end)

    async def _questions(self, count: int, chance: random.Random) -> list[Question]:
        """On a thread, so that Ctrl-C need not wait for many large images."""
        return await asyncio.to_thread(self.workload.questions, count, chance, self.seed)

    @contextmanager
    def _recording(self, load: str, requests: int, is_open: bool) -> Iterator[OnEnd]:
        traces: list[Trace] = []
        try:
            with counter(load, requests, traces) as on_end:
                yield on_end
        finally:
            if not traces:
                tell(f"{load}: stopped before any request ended")
            else:
                traces.sort(key=lambda trace: trace.start)
                name = load if len(traces) == requests else f"{load}, cut short"
                summary = Summary.of(name, traces, self.goal, is_open)
                self.runs.append(Run(summary, traces, self._warnings(traces, requests)))
                _announce(self.runs[-1])

    def _warnings(self, traces: Sequence[Trace], requests: int) -> list[str]:
        """Whatever would make the figures mislead."""
        answers = [trace for trace in traces if trace.error is None]
        asked = self.workload.max_tokens
        least = asked if self.target.ignore_eos else 0
        oddities = {
            "had no usage, so a piece counts as one token": [
                trace.output_tokens is None for trace in answers
            ],
            f"had fewer than {asked} tokens, despite ignore_eos": [
                trace.output_tokens is not None and trace.output_tokens < least for trace in answers
            ],
            "had no text, so the end counts as the first token": [
                not trace.pieces for trace in answers
            ],
        }
        warnings = [
            f"{sum(found)} of {len(answers)} answers {what}"
            for what, found in oddities.items()
            if any(found)
        ]
        if len(traces) < requests:
            warnings.append(
                f"only {len(traces)} of {requests} requests ended, so the slowest may be missing"
            )
        elif self.workload.repeat_share and not any(trace.repeats_image for trace in traces):
            warnings.append("no image was repeated; raise --num-prompts or --repeat-share")
        return warnings


def _announce(run: Run) -> None:
    lines = [f"{run.summary.answered} answered in {run.summary.seconds:.1f} s"]
    lines += [f"{count} failed: {message}" for message, count in run.summary.errors.items()]
    for line in [*lines, *(f"warning: {warning}" for warning in run.warnings)]:
        tell(f"{run.summary.load}: {line}")


async def _warm_up(door: Door, questions: Sequence[Question]) -> None:
    with counter("warm-up", len(questions), []) as on_end:
        traces = await closed_loop(door, questions, 1, on_end)
    if error := next((trace.error for trace in traces if trace.error), None):
        raise BenchError(f"the warm-up failed: {error}")


async def _check_that_it_answers(door: Door, trials: Sequence[Question]) -> None:
    for question in trials:
        (trace,) = await closed_loop(door, [question], 1)
        if not trace.error:
            return
    raise BenchError(f"lone requests fail too, so later loads are skipped: {trace.error}")
