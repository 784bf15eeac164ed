"""What a benchmark says on stderr. A terminal that has gone must not end a long run."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import click

from tilewire.bench.trace import Trace


def tell(text: str) -> None:
    with suppress(OSError):
        print(text, file=sys.stderr)


@contextmanager
def counter(label: str, requests: int, ended: list[Trace]) -> Iterator[Callable[[Trace], None]]:
    """The function counts a request, and adds it to `ended`."""
    bar = click.progressbar(length=requests, label=label, show_pos=True, file=sys.stderr)

    def on_end(trace: Trace) -> None:
        ended.append(trace)
        with suppress(OSError):
            bar.update(1)

    with suppress(OSError):
        bar.render_progress()
    try:
        yield on_end
    finally:
        with suppress(OSError):
            bar.render_finish()
