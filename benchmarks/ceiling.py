"""How many tokens the gateway and the wire can stream, if the model itself takes little time."""

import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.engines import started, tilewire_command
from benchmarks.figures import Limited
from benchmarks.in_process import CPU
from benchmarks.workload import questions
from tests.support.ranks import load_rank
from tests.support.tiny import write_smolvlm
from tilewire.bench.summary import Goal, Summary
from tilewire.model.opening import open_model
from tilewire.sampling import Sampling
from tilewire_decoder.rank import Rank
from tilewire_decoder.runner import Runner
from tilewire_decoder.sampler import Sample
from tilewire_decoder.scheduling.blocks import BlockPool
from tilewire_decoder.scheduling.buffer import EmbeddingBuffer
from tilewire_decoder.scheduling.request import Request
from tilewire_decoder.scheduling.scheduler import Scheduler
from tilewire_kernels.choice import choose_kernels
from tilewire_kernels.paging import BLOCK_SIZE

_STREAMS = _TOKENS = 256


def streaming_ceiling(rounds: int, scratch: Path) -> Iterator[Limited]:
    folder = write_smolvlm(scratch / "tiny")
    kernels = choose_kernels("auto", CPU)
    rank = load_rank(open_model(str(folder)), kernels=kernels, max_num_seqs=_STREAMS)
    served, alone = [], []
    with started("tiny", tilewire_command(folder, f"--max-num-seqs={_STREAMS}"), scratch) as engine:
        for _ in range(rounds):
            # Among so many prompts, a few share their first block by chance.
            traces = engine.ask(questions(_STREAMS, None, _TOKENS), _STREAMS, fresh=False)
            served.append(Summary.of("", traces, Goal()).tokens_per_second)
            alone.append(_rate_in_process(rank, traces[0].prompt_tokens or 0))
    title = f"{_STREAMS} streams from a tiny model"
    yield Limited(title, "tokens/s", served, alone, "its steps alone")


def _rate_in_process(rank: Rank, prompt_tokens: int) -> float:
    runner, pool = Runner(rank), BlockPool(rank.blocks, BLOCK_SIZE)
    scheduler = Scheduler(pool, EmbeddingBuffer(0), rank.capacity.step_tokens, _STREAMS)
    start = time.perf_counter()
    for index in range(_STREAMS):
        scheduler.add(Request([index] * prompt_tokens, Sampling(_TOKENS, temperature=0)))
    while step := scheduler.next_step():
        samples = runner.run(step)
        scheduler.commit(step, [s.token if isinstance(s, Sample) else None for s in samples])
    return _STREAMS * _TOKENS / (time.perf_counter() - start)
