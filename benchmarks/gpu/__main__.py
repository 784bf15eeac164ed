"""InternVL3-8B and InternViT-6B shapes, beside transformers and the card's measured limits.

Each figure goes to stderr when it is known, and the table to stdout at the end.
"""

import gc
import sys
import tempfile
import time
from pathlib import Path

import click
import torch

from benchmarks.gpu.in_process import Decoder, Tower
from benchmarks.gpu.peer import Peer
from benchmarks.gpu.served import measure_served
from benchmarks.gpu.work import TILES, Work
from tests.support.real_shapes import write_config
from tilewire.model.catalog import describe
from tilewire.planning.costs import decode_bytes, prefill_flops, tower_flops

_SMALL = {"num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 64}
_REHEARSAL = Work(
    torch.device("cpu"),
    "float32",
    context=128,
    answer=4,
    clients=2,
    requests=2,
    peer_batches=(2,),
    probe_size=256,
    repeats=1,
    text=_SMALL | {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32},
    vision=_SMALL | {"num_attention_heads": 2, "image_size": 56},
)


class _Figures(dict[str, float]):
    def __init__(self) -> None:
        self._start = time.monotonic()

    def __setitem__(self, name: str, value: float) -> None:
        print(f"[{time.monotonic() - self._start:4.0f} s] {name}: {value:.5g}", file=sys.stderr)
        super().__setitem__(name, value)


def _release() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def _measure(whole: Path, large_tower: Path, work: Work) -> _Figures:
    figures, served = _Figures(), measure_served(whole, work)
    figures["served first token"] = served.first_token_seconds
    figures["requests"] = served.requests_per_second
    figures["matmul rate"], figures["bandwidth"] = work.matmul_rate(), work.bandwidth()
    figures["6B tower"] = Tower(large_tower, work).seconds()
    _release()
    tower, decoder = Tower(whole, work), Decoder(whole, work)
    figures["300M tower"], figures["prefill"] = tower.seconds(), decoder.prefill_seconds()
    figures["unsplit first token"] = decoder.first_token_seconds(tower, served.prompt_tokens)
    for batch in 1, work.clients:
        figures[f"decode {batch}"] = decoder.decode_seconds(batch)
    del tower, decoder
    _release()

    figures["peer 6B tower"] = Peer(large_tower, work).tower_seconds()
    peer = Peer(whole, work)
    figures["peer 300M tower"], figures["peer prefill"] = (
        peer.tower_seconds(),
        peer.prefill_seconds(),
    )
    for batch in 1, work.clients:
        figures[f"peer decode {batch}"] = peer.decode_seconds(batch)
    for batch in work.peer_batches:
        _release()
        figures[f"peer requests {batch}"] = peer.requests_per_second(batch, served.prompt_tokens)
    return figures


def _report(figures: _Figures, whole: Path, large_tower: Path, work: Work) -> None:
    def row(*cells: str, met: bool) -> None:
        print(f"| {' | '.join(cells)} | {'met' if met else 'missed'} |")

    def against_limit(title: str, name: str, amount: float, limit: str, target: float) -> None:
        share = amount / figures[name] / figures[limit]
        times = (f"{1000 * figures[key]:.2f} ms" for key in (name, f"peer {name}"))
        row(title, *times, f"{share:.0%} of {limit}", f"{target:.0%}", met=share >= target)

    model, itemsize = describe(whole), getattr(torch, work.dtype).itemsize
    card = torch.cuda.get_device_name() if work.device.type == "cuda" else "A rehearsal on the CPU"
    print(
        f"{card}, torch {torch.__version__}: {figures['matmul rate'] / 1e12:.3g} TFLOP/s,", end=" "
    )
    print(f"{figures['bandwidth'] / 1e12:.3g} TB/s\n")
    print("| Case | Tilewire | transformers | Result | Target | |\n" + "| --- " * 6 + "|")
    for batch in 1, work.clients:
        moved = decode_bytes(model.language, batch, work.context, itemsize)
        against_limit(f"Decode step, batch {batch}", f"decode {batch}", moved, "bandwidth", 0.8)
    for size, description in ("6B", describe(large_tower)), ("300M", model):
        flops = tower_flops(description, TILES)
        against_limit(
            f"InternViT-{size}, {TILES} tiles", f"{size} tower", flops, "matmul rate", 0.65
        )
    flops = prefill_flops(model.language, work.context)
    against_limit(f"Prefill, {work.context:,} tokens", "prefill", flops, "matmul rate", 0.65)

    ours, (theirs, batch) = (
        figures["requests"],
        max((figures[f"peer requests {batch}"], batch) for batch in work.peer_batches),
    )
    rates = f"{ours:.2f}", f"{theirs:.2f} at batch {batch}", f"{ours / theirs:.2f}x"
    row(f"Requests per second, {work.clients} clients", *rates, "3x", met=ours >= 3 * theirs)
    served, unsplit = figures["served first token"], figures["unsplit first token"]
    cost, times = (
        1 - unsplit / served,
        f"{1000 * served:.0f} ms served, {1000 * unsplit:.0f} unsplit",
    )
    row(
        "Cost of the split",
        times,
        "",
        f"{cost:.0%} of the first token",
        "under 10%",
        met=cost < 0.1,
    )


@click.command()
@click.option("--rehearse", is_flag=True, help="Run every part on the CPU, at toy sizes.")
@torch.inference_mode()
def main(rehearse: bool) -> None:
    if not rehearse and not torch.cuda.is_available():
        raise click.ClickException("torch finds no GPU; --rehearse tries the benchmark without one")
    work = _REHEARSAL if rehearse else Work(torch.device("cuda", 0))
    with tempfile.TemporaryDirectory() as folder:
        whole = write_config(Path(folder, "whole"), "InternVL3-8B", work.text, work.vision)
        # The language model here only sets the projector's width.
        stub = work.text | {"num_hidden_layers": 1, "vocab_size": 512}
        large_tower = write_config(Path(folder, "tower"), "InternVL3-38B", stub, work.vision)
        _report(_measure(whole, large_tower, work), whole, large_tower, work)


if __name__ == "__main__":
    main()
