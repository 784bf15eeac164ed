"""Tilewire beside transformers on the same cores, in interleaved rounds. Run with `make bench`."""

import asyncio
import statistics
import sys
from collections import defaultdict

import click
import torch

from benchmarks.costs import prefill_flops, tower_flops
from benchmarks.limits import matmul_rate
from benchmarks.tilewire_server import serve
from benchmarks.transformers_peer import Transformers
from benchmarks.workload import MODEL
from tilewire.model.catalog import describe
from tilewire.model.files import locate


async def measure(rounds: int) -> None:
    peers = [Transformers(torch.float32), Transformers(torch.bfloat16)]
    model = describe(locate(MODEL, weights=False))
    ours: dict[str, list[float]] = defaultdict(list)
    theirs: dict[str, list[float]] = defaultdict(list)
    shares, rates = [], []
    async with serve() as server:
        context = (await server.photo()).prompt_tokens
        flops = tower_flops(model, 13) + prefill_flops(model.language, context)
        # Each row gets transformers' faster dtype. These runs also warm it up.
        one_tile = {"do_image_splitting": False}
        fastest = {
            "first": min(peers, key=lambda p: min(p.first_token_seconds(**one_tile) for _ in "12")),
            "one": max(peers, key=lambda peer: peer.one_stream_rate(context)),
            "many": max(peers, key=lambda peer: peer.many_streams_rate()),
        }
        for number in range(rounds):
            print(f"round {number + 1} of {rounds}", file=sys.stderr)
            theirs["first"].append(fastest["first"].first_token_seconds())
            before, photo, after = matmul_rate(), await server.photo(), matmul_rate()
            rates.append((before + after) / 2)
            shares.append(flops / photo.first_token_seconds / rates[-1])
            ours["first"].append(photo.first_token_seconds)
            ours["one"].append(photo.decode_rate)
            theirs["one"].append(fastest["one"].one_stream_rate(context))
            ours["many"].append(await server.many_streams_rate())
            theirs["many"].append(fastest["many"].many_streams_rate())
        await server.fill_the_kv_cache()
        peak = server.peak_bytes()

    print("| Case | Tilewire | transformers | Gain |\n| --- | --- | --- | --- |")
    for row, title in (
        ("first", "First token, 13-tile photo (s)"),
        ("one", "One stream after that photo (tokens/s)"),
        ("many", "16 streams, short prompts (tokens/s)"),
    ):
        gain = statistics.median(ours[row]) / statistics.median(theirs[row])
        dtype = str(fastest[row].dtype).removeprefix("torch.")
        cells = title, spread(ours[row]), f"{spread(theirs[row])}, {dtype}"
        print(f"| {' | '.join(cells)} | {1 / gain if row == 'first' else gain:.2f}x |")
    print(f"\nBest matmul rate (GFLOP/s): {spread([rate / 1e9 for rate in rates])}")
    print(f"First token as a share of that rate (%): {spread([100 * share for share in shares])}")
    print(f"Peak memory of all processes (GiB): {peak / 2**30:.2f}")


def spread(values: list[float]) -> str:
    return f"{statistics.median(values):.1f} ({min(values):.1f} to {max(values):.1f})"


@click.command()
@click.option("--rounds", default=5, show_default=True)
def main(rounds: int) -> None:
    asyncio.run(measure(rounds))


if __name__ == "__main__":
    main()
