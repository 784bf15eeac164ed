"""Keeps a benchmark's servers and files from outliving it."""

import shutil
import signal
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")


@contextmanager
def stopping(
    start: Callable[[], AbstractContextManager[T]], stop: Callable[[T], None]
) -> Iterator[T]:
    """Stops what it started when the block ends, or before SIGTERM ends this process."""

    # It does not raise, since an exception is lost if the signal lands in a finalizer.
    def on_sigterm(_number: int, _frame: object) -> None:
        stop(started)
        signal.signal(signal.SIGTERM, outer)
        signal.raise_signal(signal.SIGTERM)

    during_start: list[int] = []
    outer = signal.signal(signal.SIGTERM, lambda number, _frame: during_start.append(number))
    with ExitStack() as stack:
        stack.callback(signal.signal, signal.SIGTERM, outer)
        started = stack.enter_context(start())
        stack.callback(stop, started)
        signal.signal(signal.SIGTERM, on_sigterm)
        if during_start:
            signal.raise_signal(signal.SIGTERM)
        yield started


@contextmanager
def scratch_folder(parent: Path | None = None) -> Iterator[Path]:
    make = partial(tempfile.TemporaryDirectory, dir=parent, ignore_cleanup_errors=True)
    with stopping(make, partial(shutil.rmtree, ignore_errors=True)) as name:
        yield Path(name)
