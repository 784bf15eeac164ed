"""One `tilewire bench`: a warm-up, and then each load in turn."""

import asyncio
import random
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

import click

from tilewire.bench.grpc_door import open_grpc
from tilewire.bench.http_door import open_http
from tilewire.bench.load import OnEnd, closed_loop, poisson
from tilewire.bench.summary import Goal, Summary
from tilewire.bench.trace import BenchError, Door, Target, Trace
from tilewire.bench.workload import Question, Workload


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
        loads = [
            *((f"{n} client{'s' * (n > 1)}", partial(closed_loop, clients=n)) for n in clients),
            *((f"{r:g} requests/s", partial(poisson, rate=r, chance=chance)) for r in rates),
        ]
        door: Door
        async with (open_http if self.target.is_http else open_grpc)(self.target) as door:
            self.model = door.model
            if warmups:
                await _try(door, await self._questions(warmups, chance), "warm-up")
            for load, send in loads:
                if self.runs and self.runs[-1].summary.errors:  # the server may be gone
                    lone = await self._questions(1, random.Random())
                    await _try(door, lone, "trial before the next load")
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
            with _counter(load, requests, traces) as on_end:
                yield on_end
        finally:
            if not traces:
                print(f"{load}: stopped before any request ended", file=sys.stderr)
            else:
                traces.sort(key=lambda trace: trace.start)
                name = load if len(traces) == requests else f"{load}, cut short"
                summary = Summary.of(name, traces, self.goal, is_open)
                self.runs.append(Run(summary, traces, self._warnings(traces, requests)))
                _announce(self.runs[-1])

    def _warnings(self, traces: Sequence[Trace], requests: int) -> list[str]:
        """Whatever would make the figures mislead."""
        counts = [trace.output_tokens for trace in traces if trace.error is None]
        asked, warnings = self.workload.max_tokens, []
        if len(traces) < requests:
            warnings.append(
                f"only {len(traces)} of {requests} requests ended, so the slowest may be missing"
            )
        if uncounted := counts.count(None):
            warnings.append(
                f"{uncounted} answers came without usage, so each piece of text counts as one token"
            )
        if self.target.ignore_eos and (short := sum(n is not None and n < asked for n in counts)):
            warnings.append(
                f"{short} answers have fewer than {asked} tokens; the server may lack ignore_eos"
            )
        return warnings


def _announce(run: Run) -> None:
    lines = [f"{run.summary.answered} answered in {run.summary.seconds:.1f} s"]
    lines += [f"{count} failed: {message}" for message, count in run.summary.errors.items()]
    for line in [*lines, *(f"warning: {warning}" for warning in run.warnings)]:
        print(f"{run.summary.load}: {line}", file=sys.stderr)


async def _try(door: Door, questions: Sequence[Question], name: str) -> None:
    with _counter(name, len(questions), []) as on_end:
        traces = await closed_loop(door, questions, 1, on_end)
    if error := next((trace.error for trace in traces if trace.error), None):
        raise BenchError(f"the {name} failed: {error}")


@contextmanager
def _counter(load: str, requests: int, ended: list[Trace]) -> Iterator[Callable[[Trace], None]]:
    with click.progressbar(length=requests, label=load, show_pos=True, file=sys.stderr) as bar:

        def on_end(trace: Trace) -> None:
            ended.append(trace)
            bar.update(1)

        yield on_end
