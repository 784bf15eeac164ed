"""One `tilewire bench`: a warm-up, each load in turn, and the reports."""

import json
import random
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import click

from tilewire.bench.grpc_door import open_grpc
from tilewire.bench.http_door import open_http
from tilewire.bench.load import closed_loop, poisson
from tilewire.bench.summary import Goal, Summary
from tilewire.bench.trace import BenchError, Door, Target, Trace
from tilewire.bench.workload import Question, Workload


@dataclass
class Session:
    target: Target
    workload: Workload
    goal: Goal
    seed: int
    model: str = ""
    runs: list[tuple[Summary, list[Trace]]] = field(default_factory=list)

    async def run(
        self, clients: Sequence[int], rates: Sequence[float], requests: int, warmups: int
    ) -> None:
        """Each load gets new questions, so none finds the last one's in a cache."""
        chance = random.Random(self.seed)
        door: Door
        async with (open_http if self.target.is_http else open_grpc)(self.target) as door:
            self.model = door.model
            questions = partial(self.workload.questions, chance=chance, mix_seed=self.seed)
            if warmups:
                await _warm_up(door, questions(warmups))
            for number in clients:
                with _counter(load := f"{number} client{'s' * (number > 1)}", requests) as count:
                    traces = await closed_loop(door, questions(requests), number, count)
                self._record(load, traces)
            for rate in rates:
                with _counter(load := f"{rate:g} requests/s", requests) as count:
                    traces = await poisson(door, questions(requests), rate, chance, count)
                self._record(load, traces, is_open=True)

    def _record(self, load: str, traces: list[Trace], is_open: bool = False) -> None:
        summary = Summary.of(load, traces, self.goal, is_open)
        self.runs.append((summary, traces))
        print(f"{load}: {summary.answered} answered in {summary.seconds:.1f} s", file=sys.stderr)
        for message, count in summary.errors.items():
            print(f"{load}: {count} failed: {message}", file=sys.stderr)

    def write_json(self, path: Path, flags: Mapping[str, Any]) -> None:
        report = {
            "server": self.target.server,
            "model": self.model,
            "seed": self.seed,
            "flags": flags,
            "goal": asdict(self.goal),
            "loads": [
                asdict(summary) | {"requests": [_request(t, traces[0].start) for t in traces]}
                for summary, traces in self.runs
            ],
        }
        path.write_text(json.dumps(report, indent=1, default=str) + "\n")


async def _warm_up(door: Door, questions: Sequence[Question]) -> None:
    with _counter("warm-up", len(questions)) as count:
        traces = await closed_loop(door, questions, 1, count)
    if error := next((trace.error for trace in traces if trace.error), None):
        raise BenchError(f"the warm-up failed: {error}")


@contextmanager
def _counter(load: str, requests: int) -> Iterator[Callable[[], None]]:
    with click.progressbar(length=requests, label=load, show_pos=True, file=sys.stderr) as bar:
        yield partial(bar.update, 1)


def _request(trace: Trace, origin: float) -> dict[str, Any]:
    """With its times in seconds since the load began."""
    pieces = [round(time - origin, 6) for time in trace.pieces]
    return asdict(trace) | {
        "start": trace.start - origin,
        "end": trace.end - origin,
        "pieces": pieces,
    }
