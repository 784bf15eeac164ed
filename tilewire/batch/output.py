"""The output file: locked by one run, appended to, and otherwise only ever replaced whole."""

import fcntl
import os
import shutil
import stat
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from tilewire.errors import StartupError

_SYNC_SECONDS = 5


def files_of(output: Path) -> tuple[Path, Path, Path]:
    """The output, its job file, and the draft from which either is replaced."""
    path = Path(os.path.realpath(output))
    return path, path.with_name(f"{path.name}.job"), path.with_name(f".{path.name}.tilewire-draft")


class Output:
    def __init__(self, path: Path) -> None:
        self.path, self.job_path, self._draft = files_of(path)
        self._synced = time.monotonic()
        try:
            if path.exists() and not stat.S_ISREG(path.stat().st_mode):
                raise OSError(0, "it is not a regular file")
            self._file = self._locked(self.path)
        except OSError as error:
            raise StartupError(
                f"cannot open {path} ({error.strerror}); choose another --output"
            ) from error

    def lines(self) -> Iterator[bytes]:
        with self.path.open("rb") as file:
            yield from file

    def append(self, line: bytes) -> None:
        """After a failure nothing more may be appended, or a torn line would not be the last."""
        with self._writing():
            _write_all(self._file, line)
        if time.monotonic() - self._synced > _SYNC_SECONDS:
            self.sync()

    def sync(self) -> None:
        with self._writing():
            os.fsync(self._file.fileno())
        self._synced = time.monotonic()

    def cut(self, size: int) -> None:
        with self._writing():
            self._file.truncate(size)

    def replace_lines(self, lines: Iterable[bytes]) -> None:
        replaced, self._file = self._file, self._replace(self.path, lines)
        replaced.close()

    def replace_job(self, content: bytes) -> None:
        self._replace(self.job_path, [content]).close()

    def _replace(self, target: Path, lines: Iterable[bytes]) -> BinaryIO:
        with self._writing():
            self._draft.unlink(missing_ok=True)
            try:
                file = self._locked(self._draft)  # so that the output is at no moment unlocked
                shutil.copymode(self.path, self._draft)
                with self._draft.open("ab") as buffered:
                    buffered.writelines(lines)
                os.fsync(file.fileno())
                self._draft.replace(target)
            finally:
                self._draft.unlink(missing_ok=True)
        return file

    def _locked(self, path: Path) -> BinaryIO:
        file = path.open("ab", buffering=0)
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # The run that held the lock may have replaced the file since we opened it.
            if os.path.samestat(os.fstat(file.fileno()), path.stat()):
                return file
        except BlockingIOError:
            pass
        file.close()
        raise StartupError(
            f"another run is writing {self.path}; wait for it, or choose another --output"
        )

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise StartupError(
                f"cannot write {self.path} ({error.strerror}); make room or mend that, "
                "and run the same command to resume"
            ) from error


def _write_all(file: BinaryIO, data: bytes) -> None:
    while data:
        data = data[file.write(data) :]
