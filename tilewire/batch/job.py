"""One run of a job: list the inputs, take up the output, and keep the server full."""

import asyncio
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tilewire.batch.asking import Asker, is_passing
from tilewire.batch.folder import read_folder
from tilewire.batch.inputs import Input, Notes
from tilewire.batch.lines import write_line
from tilewire.batch.manifest import read_manifest
from tilewire.batch.output import Output, files_of
from tilewire.batch.report import Report, say
from tilewire.batch.resume import EarlierRun
from tilewire.batch.window import Window
from tilewire.batch.worklist import WorkList
from tilewire.client import Answer, AsyncClient, Error, ModelInfo, Options, Request
from tilewire.client.requests import request_message
from tilewire.errors import StartupError

_CONNECT_SECONDS = 30
_TICK_SECONDS = 1


class Job:
    """Making one does every check that needs no model, so a mistake shows before one loads."""

    def __init__(
        self, source: Path, output: Path, prompt: str, options: Options, model_name: str | None
    ) -> None:
        self.has_failures = False
        self._options = options
        self._identity = {"prompt": prompt, **options}
        notes = Notes()
        with _as_startup_errors():
            request_message(Request(prompt, **options))
            self._work = _list_inputs(source, output, prompt, notes)
            self._output = Output(output)
            self._earlier = EarlierRun(self._output, self._work, notes)
        known = self._identity | {"model": model_name}
        # Left open, these two are the server's to say.
        for name in ("model", "max_dynamic_patch"):
            if known[name] is None:
                del known[name]
        self._earlier.check(known)
        for line in notes.lines():
            say(line)
        say(f"{self._work.size:,} inputs, {self._earlier.answered:,} of them already answered")

    async def run(self, client: AsyncClient, concurrency: int, server_timeout: float) -> None:
        with _as_startup_errors():
            async with client:
                info = await client.model_info(timeout=_CONNECT_SECONDS)
                await self._try_options(client, info)
                budget = self._options.get("max_dynamic_patch") or info.max_dynamic_patch
                model = {"model": info.model, "fingerprint": info.fingerprint}
                self._earlier.take_over(model | self._identity | {"max_dynamic_patch": budget})

                window = Window(concurrency)
                asker = Asker(client, info, self._options, window, server_timeout)
                report = Report(self._work.size, self._earlier.answered, self._earlier.failed)
                try:
                    await self._ask_all(asker, window, report)
                finally:
                    report.finish()
                    self._output.sync()
                self.has_failures = bool(report.failed)

    async def _try_options(self, client: AsyncClient, info: ModelInfo) -> None:
        """Options that would fail every input fail once, here."""
        if (self._options.get("max_tokens") or 0) >= info.max_model_len:
            raise StartupError(
                f"--max-tokens leaves no room for a prompt in {info.max_model_len:,} tokens; "
                "lower it"
            )
        try:
            await client.generate("Hi", **self._options | Options(max_tokens=1))
        except Error as error:
            if not is_passing(error):
                raise

    async def _ask_all(self, asker: Asker, window: Window, report: Report) -> None:
        running: dict[asyncio.Task[Answer | Error], tuple[Input, int | None]] = {}
        pending, folder, held = self._work.pending(), self._work.folder, 0
        try:
            while True:
                while window.has_room(len(running), held) and (one := next(pending, None)):
                    size = one.file_bytes(folder)
                    running[asyncio.create_task(asker.ask(one, folder))] = one, size
                    held += _weight(one, size)
                if not running:
                    return
                ended, _ = await asyncio.wait(
                    running, timeout=_TICK_SECONDS, return_when=asyncio.FIRST_COMPLETED
                )
                # Results first, so that a task that stops the job loses none of them.
                for task in sorted(ended, key=lambda task: task.exception() is not None):
                    one, size = running.pop(task)
                    held -= _weight(one, size)
                    self._output.append(write_line(one, size, task.result()))
                    report.count(one.id, task.result())
                report.show()
        finally:
            for task in running:
                task.cancel()
            await asyncio.gather(*running, return_exceptions=True)


def _weight(one: Input, file_bytes: int | None) -> int:
    return (file_bytes or 0) + sum(map(len, (one.prompt, *one.images)))


def _list_inputs(source: Path, output: Path, prompt: str, notes: Notes) -> WorkList:
    if source.is_dir():
        work, inputs = (
            WorkList(source.absolute()),
            read_folder(source, prompt, files_of(output), notes),
        )
    else:
        work, inputs = WorkList(source.absolute().parent), read_manifest(source, prompt, notes)
    usable = False
    problems: list[str] = []
    for one in inputs:
        work.add(one)
        usable |= not one.problem
        if one.problem and not problems:
            problems.append(one.problem[1])
    if not usable:
        found = "; ".join([*problems, *notes.lines()]) or "it is empty"
        raise StartupError(f"{source} has no image or row to ask about: {found}")
    return work


@contextmanager
def _as_startup_errors() -> Iterator[None]:
    try:
        yield
    except (Error, OSError) as error:
        lacks_key = isinstance(error, Error) and error.reason == "UNAUTHENTICATED"
        raise StartupError(f"{error}{', which --api-key does' * lacks_key}") from error
    except sqlite3.OperationalError as error:
        raise StartupError(
            f"cannot keep the list of inputs in a temporary file ({error}); "
            "set TMPDIR to a folder with room, and run the same command"
        ) from error
