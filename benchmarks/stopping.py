"""Keeps a benchmark's servers and files from outliving it."""

import signal
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def stopping(stop: Callable[[], None]) -> Iterator[None]:
    """Calls `stop` when the block ends, or before SIGTERM ends this process."""

    # It does not raise, since an exception is lost if the signal lands in a finalizer.
    def on_sigterm(_number: int, _frame: object) -> None:
        stop()
        signal.signal(signal.SIGTERM, outer)
        signal.raise_signal(signal.SIGTERM)

    outer = signal.signal(signal.SIGTERM, on_sigterm)
    try:
        yield
    finally:
        stop()
        signal.signal(signal.SIGTERM, outer)


@contextmanager
def scratch_folder(parent: Path | None = None) -> Iterator[Path]:
    folder = tempfile.TemporaryDirectory(dir=parent, ignore_cleanup_errors=True)
    with stopping(folder.cleanup):
        yield Path(folder.name)
