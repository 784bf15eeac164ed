"""Tilewire beside its peers, and beside this machine's limits. Run with `make bench`."""

import shlex
import sys
import traceback
from collections import Counter
from contextlib import ExitStack, redirect_stdout
from pathlib import Path

import click

from benchmarks import against_peers, in_process
from benchmarks.ceiling import streaming_ceiling
from benchmarks.engines import started, tilewire_command
from benchmarks.isolation import isolation
from benchmarks.split import cost_of_the_split
from benchmarks.start import warm_start
from benchmarks.stopping import scratch_folder
from benchmarks.wire import embedding_stream
from benchmarks.workload import MODEL
from tilewire.bench.table import markdown
from tilewire.bench.trace import BenchError, Target
from tilewire_kernels.choice import choose_kernels

LIMITED_ROWS = {
    "tower": in_process.towers,
    "decode": in_process.decode,
    "embeddings": embedding_stream,
    "split": cost_of_the_split,
    "isolation": isolation,
    "scheduler": in_process.scheduler,
    "start": warm_start,
    "ceiling": streaming_ceiling,
}
ALL_ROWS = [*against_peers.ROWS, *LIMITED_ROWS]


def _named(text: str) -> tuple[str, str]:
    name, _, how = text.partition("=")
    if Target(how).is_http:
        return name, how
    if "{port}" not in how:
        raise ValueError(f"{text!r} is neither NAME=URL nor NAME=COMMAND with {{port}} in it")
    try:
        shlex.split(how)
    except ValueError as error:
        raise ValueError(f"{name}'s command is not one for a shell ({error})") from None
    return name, how


def _transformers() -> tuple[str, str]:
    dtype = choose_kernels("auto", in_process.CPU).dtype_name
    words = [sys.executable, "-m", "benchmarks.generate_server", MODEL, f"--dtype={dtype}"]
    return "transformers", shlex.join(words) + " --port={port}"


def _against_peers(
    rows: list[str], field: list[tuple[str, str]], rounds: int, best_peers: int | None, logs: Path
) -> list[str]:
    """Prints the table, and returns the problems. Tilewire is the first of the `field`."""
    engines = []
    contest = against_peers.Contest(engines, rows)
    with ExitStack() as stack:
        for name, how in field:
            print(f"starting {name}", file=sys.stderr)
            try:
                with ExitStack() as own:
                    engine = own.enter_context(started(name, how, logs))
                    contest.warm_up(engine)
                    stack.push(own.pop_all())
            except (BenchError, OSError) as error:
                if not engines:
                    raise click.ClickException(f"Tilewire did not start: {error}") from error
                contest.problems[name] = f"it did not start: {error}"
                print(f"{name} did not start: {error}", file=sys.stderr)
                continue
            if engines:  # ours sleeps when idle, and its watchdog would take a freeze for a stall
                engine.freeze()
            engines.append(engine)
        try:
            for number in range(rounds):
                print(f"round {number + 1} of {rounds}", file=sys.stderr)
                contest.play_round(best_peers if number else None)
        finally:  # after Ctrl-C, with what there is
            print(contest.table(), end="\n\n", flush=True)
    return [f"{name}, {problem}" for name, problem in contest.problems.items()]


def _against_limits(rows: list[str], rounds: int, logs: Path) -> list[str]:
    lines, problems = [["Case", "Tilewire", "Limit", "Share (%)", "Target", "Met"]], []
    try:
        for row in rows:
            print(f"measuring {row}", file=sys.stderr)
            try:
                with scratch_folder(logs) as own, redirect_stdout(sys.stderr):
                    lines += [found.cells() for found in LIMITED_ROWS[row](rounds, own)]
            except Exception as error:  # one row must not cost a long run all the others
                traceback.print_exc()
                problems.append(f"{row}: {error!r}")
    finally:
        print(markdown(lines), end="\n\n", flush=True)
    return problems


@click.command(help=__doc__)
@click.option("--row", "rows", type=click.Choice(ALL_ROWS), multiple=True, help="By default, all.")
@click.option("--rounds", type=click.IntRange(1), default=3, show_default=True)
@click.option(
    "--peer",
    "peers",
    type=_named,
    multiple=True,
    metavar="NAME=URL|NAME=COMMAND",
    help="An OpenAI-compatible server. A command must have {port}. By default, transformers.",
)
@click.option(
    "--best-peers",
    type=click.IntRange(0),
    help="After the first round, run each row with only this many of its best peers.",
)
@click.option(
    "--performance-mode",
    "mode",
    type=click.Choice(["balanced", "throughput"]),
    default="throughput",
    show_default=True,
    help="Tilewire's, beside its peers. It matters only for images/s.",
)
@click.option("--logs", type=Path, default="build/bench", show_default=True, help="For the peers'.")
def main(
    rows: tuple[str, ...],
    rounds: int,
    peers: tuple[tuple[str, str], ...],
    best_peers: int | None,
    mode: str,
    logs: Path,
) -> None:
    if twice := [name for name, count in Counter(name for name, _ in peers).items() if count > 1]:
        raise click.UsageError(f"two peers are called {twice[0]!r}; give each a name of its own")
    try:
        logs.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise click.BadParameter(f"{error}; choose another folder", param_hint="--logs") from None
    chosen, problems = rows or ALL_ROWS, []
    if own := [row for row in against_peers.ROWS if row in chosen]:
        ours = f"Tilewire, {mode} mode", tilewire_command(MODEL, f"--performance-mode={mode}")
        field = [ours, *(peers or [_transformers()])]
        problems += _against_peers(own, field, rounds, best_peers, logs)
    if own := [row for row in LIMITED_ROWS if row in chosen]:
        problems += _against_limits(own, rounds, logs)
    for problem in problems:
        print(f"- Not measured: {problem}")
    sys.exit(bool(problems))


if __name__ == "__main__":
    main()
