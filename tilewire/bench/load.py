"""When requests are sent: by a fixed number of clients, or at random at a fixed mean rate."""

import asyncio
import random
import time
from collections.abc import Callable, Sequence
from itertools import accumulate

from tilewire.bench.trace import BenchError, Door, Send, Trace
from tilewire.bench.workload import Question

OnEnd = Callable[[Trace], None] | None  # called as each request ends


async def closed_loop(
    door: Door, questions: Sequence[Question], clients: int, on_end: OnEnd = None
) -> list[Trace]:
    """Each client asks its next question when its last is answered."""
    waiting = iter([(door.prepare(question), question) for question in questions])
    traces = []

    async def client() -> None:
        for send, question in waiting:
            traces.append(await _timed(send, question, time.perf_counter(), on_end))

    await asyncio.gather(*(client() for _ in range(clients)))
    return sorted(traces, key=lambda trace: trace.start)


async def poisson(
    door: Door,
    questions: Sequence[Question],
    rate: float,
    chance: random.Random,
    on_end: OnEnd = None,
) -> list[Trace]:
    """A request's clock starts when it is due, so a client that falls behind hides no delay."""
    sends = [door.prepare(question) for question in questions]
    pauses = [chance.expovariate(rate) for _ in questions[1:]]
    dues = accumulate(pauses, initial=time.perf_counter())
    async with asyncio.TaskGroup() as group:
        tasks = []
        for send, question, due in zip(sends, questions, dues, strict=True):
            await asyncio.sleep(due - time.perf_counter())
            tasks.append(group.create_task(_timed(send, question, due, on_end)))
    return [task.result() for task in tasks]


async def _timed(send: Send, question: Question, start: float, on_end: OnEnd) -> Trace:
    trace = Trace(start, question.image_size, repeats_image=question.repeats_image)
    try:
        await send(trace)
    except BenchError as error:
        trace.error = str(error)
    trace.end = time.perf_counter()
    if on_end:
        on_end(trace)
    return trace
