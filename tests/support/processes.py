"""Real tilewire processes, and a client of their public API."""

import os
import re
import secrets
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import grpc
import psutil

from tests.support.chats import CHATS, messages
from tests.support.reference import ANSWER_LENGTH
from tilewire.internal.v1.replica_pb2 import DescribeRequest
from tilewire.internal.v1.replica_pb2_grpc import ReplicaServiceStub
from tilewire.serving.rpc import CHANNEL_OPTIONS
from tilewire.serving.status import error_from
from tilewire.v1 import inference_pb2 as api
from tilewire.v1.inference_pb2_grpc import InferenceServiceStub

DEADLINE = 240
TILEWIRE = [sys.executable, "-m", "tilewire"]
FREE_PORTS = ["--port=0", "--grpc-port=0"]
_WITH_FAULTS = [str(Path(__file__).with_name("faults")), os.environ.get("PYTHONPATH", "")]
FAULTY = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, _WITH_FAULTS))}


def wait_until(condition, what):
    deadline = time.monotonic() + 90
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.02)
    return result


def tilewire(*arguments, **options):
    command = [*TILEWIRE, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=DEADLINE, **options)


class Process:
    def __init__(self, arguments, log, program=TILEWIRE, **options):
        self.log = log
        with log.open("w") as file:
            self.popen = subprocess.Popen([*program, *map(str, arguments)], stderr=file, **options)

    def logged(self, pattern):
        def find():
            match = re.search(pattern, self.log.read_text())
            assert match or self.popen.poll() is None, self.log.read_text()
            return match

        return wait_until(find, f"{pattern!r} in the log")

    def descendants(self):
        return psutil.Process(self.popen.pid).children(recursive=True)


@contextmanager
def started(*arguments, quiet=False, **options):
    with tempfile.TemporaryDirectory() as folder:
        process = Process(arguments, Path(folder, "log"), **options)
        try:
            yield process
        finally:
            process.popen.send_signal(signal.SIGINT)
            try:
                process.popen.wait(30)
            finally:
                has_hung = process.popen.poll() is None
                process.popen.kill()
                process.popen.wait(30)
                if has_hung or not quiet or "Traceback" in process.log.read_text():
                    print(process.log.read_text())


def describe(address):
    with grpc.insecure_channel(address) as channel:
        stub = ReplicaServiceStub(channel)
        return stub.Describe(DescribeRequest(), timeout=DEADLINE, wait_for_ready=True)


def request(chat, *, salt=None, max_dynamic_patch=None, **sampling):
    """Greedy, of a fixed length, and sharing no cache unless a salt is given."""
    defaults = {"temperature": 0, "max_tokens": ANSWER_LENGTH, "ignore_eos": True}
    return api.GenerateRequest(
        messages=messages(chat),
        sampling=api.SamplingParams(**defaults | sampling),
        cache_salt=salt or secrets.token_hex(),
        max_dynamic_patch=max_dynamic_patch,
        return_token_ids=True,
    )


def tokens(response):
    return list(response.choices[0].token_ids)


def text_and_tokens(pieces):
    choices = [piece.choice for piece in pieces]
    return "".join(c.text for c in choices), [token for c in choices for token in c.token_ids]


def ranks_of(process):
    """By rank."""
    commands = {child: child.cmdline() for child in process.descendants()}
    return {
        int(command[command.index("--as-rank") + 1]): child
        for child, command in commands.items()
        if "--as-rank" in command
    }


def assert_all_end(processes):
    def ended(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    assert processes
    wait_until(lambda: all(map(ended, processes)), "the processes to end")


@contextmanager
def status_as_errors():
    try:
        yield
    except grpc.RpcError as failure:
        raise error_from(failure, "gateway") from None


class Service:
    """A running gateway, and the workers behind it."""

    def __init__(self, process, workers=None):
        self.process = process
        self.url, self.address = process.logged(r"HTTP on (\S+), gRPC on (\S+)").groups()
        self.channel = grpc.insecure_channel(self.address, options=CHANNEL_OPTIONS)
        self.stub = InferenceServiceStub(self.channel)
        self.workers = workers or [
            f"unix:{argument.removeprefix('--grpc-socket=')}"
            for child in process.descendants()
            for argument in child.cmdline()
            if argument.startswith("--grpc-socket=") and child.ppid() == process.popen.pid
        ]

    def generate(self, chat, **options):
        with status_as_errors():
            return self.stub.Generate(request(chat, **options), timeout=DEADLINE)

    def generate_together(self, chats, **options):
        with ThreadPoolExecutor(len(chats)) as pool:
            return list(pool.map(lambda chat: self.generate(chat, **options), chats))

    def stream(self, chat, **options):
        wrapped = api.GenerateStreamRequest(request=request(chat, **options))
        return self.stub.GenerateStream(wrapped, timeout=DEADLINE)

    def state(self, tier):
        return next(getattr(r, tier) for r in map(describe, self.workers) if r.HasField(tier))

    def wait_until_nothing_is_held(self):
        def held(replica):
            encoder, decoder = replica.encoder, replica.decoder
            in_decoder = decoder.requests + decoder.used_blocks + decoder.reserved_rows
            return in_decoder + encoder.staged_bytes + encoder.pending_tiles

        wait_until(lambda: not any(map(held, map(describe, self.workers))), "all to be freed")


@contextmanager
def serve(model, *flags, dtype="float32", **options):
    with started("serve", model, *FREE_PORTS, f"--dtype={dtype}", *flags, **options) as process:
        service = Service(process)
        with service.channel:
            yield service


@contextmanager
def separate_tiers(model, encoders, *decoder_flags, gateway_flags=()):
    """A gateway and a decoder, started one by one, that use encoders at the given addresses."""
    flags = [f"--encoder={address}" for address in encoders]
    with ExitStack() as stack:
        decoder = f"unix:{stack.enter_context(tempfile.TemporaryDirectory())}/decoder"
        own = [f"--grpc-socket={decoder.removeprefix('unix:')}", "--dtype=float32"]
        process = stack.enter_context(started("decoder", model, *own, *flags, *decoder_flags))
        gateway = started(
            "gateway", model, *FREE_PORTS, f"--decoder={decoder}", *flags, *gateway_flags
        )
        service = Service(stack.enter_context(gateway), [decoder, *encoders])
        service.decoder = process
        with service.channel:
            yield service


@contextmanager
def gateway_to(model, decoder):
    with started("gateway", model, *FREE_PORTS, f"--decoder={decoder}") as gateway:
        yield Service(gateway, [decoder])


def assert_decoder_answers(internvl, address):
    with gateway_to(internvl.original, address) as service:
        response = service.generate(CHATS["no image"])
    assert tokens(response) == internvl.answer(CHATS["no image"]).tokens


@contextmanager
def encoder(model):
    with started("encoder", model, "--grpc-port=0", "--dtype=float32") as process:
        process.address = process.logged(r"ready on (\S+)")[1]
        yield process
