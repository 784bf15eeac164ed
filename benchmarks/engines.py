"""A server under test: started from a command and frozen between its turns, or found at a URL."""

import asyncio
import json
import os
import shlex
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from benchmarks.stopping import stopping
from benchmarks.workload import MODEL, questions
from tilewire.bench.http_door import open_http
from tilewire.bench.load import closed_loop
from tilewire.bench.trace import BenchError, Target, Trace
from tilewire.bench.workload import Question

PAST_PROXIES = urllib.request.build_opener(urllib.request.ProxyHandler({}))
_START_SECONDS, _STOP_SECONDS = 600, 10
_SETTLE_SECONDS = 1  # frozen in the step that follows its last answer, vLLM times out and ends
_LOG_TAIL = 2000  # characters
_CACHED_TOKENS = 16  # the chat template's start, and chance digits of the number after it


def tilewire_command(model: str | Path = MODEL, *flags: str) -> str:
    words = [sys.executable, "-m", "tilewire", "serve", str(model), "--grpc-port=0", *flags]
    return shlex.join(words) + " --port={port}"


class Engine:
    def __init__(self, name: str, url: str, process: subprocess.Popen[bytes] | None = None) -> None:
        self.name, self.url, self.process = name, url, process
        self._seen: list[psutil.Process] = []

    def ask(
        self, asked: Sequence[Question], clients: int = 1, fresh: bool = True, **fields: float
    ) -> list[Trace]:
        """`fields` go into each request's body."""
        return asyncio.run(self.answers(asked, clients, fresh, **fields))

    async def answers(
        self, asked: Sequence[Question], clients: int = 1, fresh: bool = True, **fields: float
    ) -> list[Trace]:
        """Refuses answers that did less than the work asked of them."""
        async with open_http(Target(self.url, extra_body=fields)) as door:
            traces = await closed_loop(door, asked, clients)
        for trace in traces:
            if trace.error:
                raise BenchError(trace.error)
            if trace.tokens != asked[0].max_tokens:
                raise BenchError(
                    f"an answer has {trace.tokens} tokens, not {asked[0].max_tokens}; the server "
                    "must honour max_tokens and ignore_eos, and report its usage"
                )
            if fresh and (trace.cached_tokens or 0) > _CACHED_TOKENS:
                raise BenchError(f"{trace.cached_tokens} tokens of a new prompt came from a cache")
        return traces

    def wait_for_an_answer(self, is_tilewire: bool = False) -> None:
        deadline, asked = time.monotonic() + _START_SECONDS, questions(1, None, 1)
        while True:
            try:
                if is_tilewire:
                    self._check_encoders()
                self.ask(asked)
                return
            except BenchError:
                if not self.process or time.monotonic() > deadline:
                    raise
                self._check_alive()
                time.sleep(0.1)

    def _check_alive(self) -> None:
        if self.process and (status := self.process.poll()) is not None:
            raise BenchError(f"it ended with status {status}")

    def _check_encoders(self) -> None:
        """Tilewire answers text while its encoders still load, which would count in any timing."""
        try:
            with PAST_PROXIES.open(f"{self.url}/status", timeout=60) as response:
                replicas = json.load(response)["replicas"]
        except OSError as error:
            raise BenchError(f"{self.url} is not ready ({error})") from error
        encoders = sum(replica["tier"] == "encoder" for replica in replicas)
        for replica in replicas:
            reached = replica["load"].get("reachable_encoders", encoders)
            if replica["state"] != "ready" or reached < encoders:
                raise BenchError(f"its {replica['tier']} is not ready for images")

    def processes(self) -> list[psutil.Process]:
        """With those that have outlived their parent since the last call."""
        if self.process and self.process.poll() is None:
            root = psutil.Process(self.process.pid)
            self._seen += [p for p in (root, *root.children(recursive=True)) if p not in self._seen]
        return [process for process in self._seen if process.is_running()]

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Wakes it if it is frozen, and leaves it so again."""
        self._check_alive()
        frozen = [p for p in self.processes() if p.status() == psutil.STATUS_STOPPED]
        _send(frozen, signal.SIGCONT)
        try:
            yield
        finally:
            if frozen:
                self.freeze()

    def freeze(self) -> None:
        """Some servers poll while idle, which would slow whichever has the turn."""
        time.sleep(_SETTLE_SECONDS)
        _send(self.processes(), signal.SIGSTOP)

    def stop(self) -> None:
        if self.process:
            family = self.processes()
            _send(family, signal.SIGCONT)
            self.process.terminate()
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(_STOP_SECONDS)
            _send(family, signal.SIGKILL)


def _send(processes: Sequence[psutil.Process], number: int) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)


@contextmanager
def started(name: str, how: str, logs: Path, **variables: str) -> Iterator[Engine]:
    """`how` is a URL, or a command with {port} in it. The engine has given one answer."""
    if Target(how).is_http:
        engine = Engine(name, how)
        engine.wait_for_an_answer()
        yield engine
        return
    with socket.socket() as probe:  # not held: a peer without SO_REUSEADDR could not take it
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    log_path = logs / f"{name.replace('/', '-')}.log"
    command = shlex.split(how.replace("{port}", str(port)))

    @contextmanager
    def start() -> Iterator[Engine]:
        with log_path.open("w") as log:
            process = subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | variables)
        with process:
            yield Engine(name, f"http://127.0.0.1:{port}", process)

    with stopping(start, Engine.stop) as engine:
        try:
            engine.wait_for_an_answer(any(Path(word).name == "tilewire" for word in command))
        except BenchError as error:
            # A log in a scratch folder is gone before anybody can read it.
            print(log_path.read_text(errors="replace")[-_LOG_TAIL:], file=sys.stderr)
            raise BenchError(f"{error}; see {log_path}") from error
        yield engine
