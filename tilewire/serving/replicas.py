"""One replica of another tier, as seen from this one."""

import asyncio
import enum
import logging
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import grpc

from tilewire.errors import PeerLostError, Reason, RequestError
from tilewire.internal.v1.replica_pb2 import DescribeRequest, DescribeResponse, Fingerprints
from tilewire.internal.v1.replica_pb2_grpc import ReplicaServiceStub
from tilewire.serving.lifetime import until_one_ends
from tilewire.serving.status import error_from

logger = logging.getLogger(__name__)

Message = TypeVar("Message")

PROTOCOL_VERSION = 2
ANSWER_LOAD = 128  # a running answer burdens a decoder like so many queued prompt tokens
_FULL_SECONDS = 0.1
_PARTS = {"encoder": ("description", "vision"), "decoder": ("description", "vision", "language")}

# How gRPC words a connection that was made, and then failed in its handshake.
_HANDSHAKE = re.compile(r"last error: .*(Tls handshake|SSL|verification check|Socket closed)")
_TLS_REMEDY = (
    "; if any tier uses TLS, give each a --tier-certfile for the name tilewire, signed by the "
    "same --tier-ca-certs"
)


class State(enum.Enum):
    READY = "ready"
    DRAINING = "draining"
    STALLED = "stalled"
    DOWN = "down"
    MISMATCHED = "mismatched"


class Replica:
    def __init__(
        self,
        address: str,
        tier: str,
        channel: grpc.aio.Channel,
        expected: Fingerprints,
        stall_seconds: float,
    ) -> None:
        """Parts of `expected` that are empty fit any replica, until somebody fills them in."""
        self.address = address
        self.tier = tier
        self.channel = channel
        self.info = DescribeResponse()
        self.state, self.problem = State.DOWN, "has not been asked yet"
        self.was_asked = False
        self._own_load = self._others_load = 0
        self._was_reported = False
        self._expected = expected
        self._stall_seconds = stall_seconds
        self._calls: set[grpc.aio.Call] = set()
        self._refusals = dict.fromkeys((False, True), (0.0, ""))  # to new work, and to admitted

    @property
    def id(self) -> str:
        return self.info.replica_id

    @property
    def load(self) -> int:
        """Tiles or tokens. Our own share is current, the rest as old as the last report."""
        return self._others_load + self._own_load

    def refusal(self, admitted: bool) -> RequestError | None:
        """If it was full a moment ago. Asking again so soon would only add to its work."""
        until, message = self._refusals[admitted]
        return RequestError(Reason.OVERLOADED, message) if time.monotonic() < until else None

    async def refresh(self) -> None:
        stub, own_load = ReplicaServiceStub(self.channel), self._own_load
        try:
            self.info = await stub.Describe(DescribeRequest(), timeout=self._stall_seconds)
        except grpc.RpcError as error:
            self._become(State.DOWN, f"does not answer ({_cause(error)})")
            self.abandon_calls()
        else:
            decoder = self.info.decoder
            load = decoder.queued_tokens + ANSWER_LOAD * decoder.requests
            self._others_load = max(0, load + self.info.encoder.staged_tiles - own_load)
            self.judge()
        self.was_asked = True

    def judge(self) -> None:
        """By its last report."""
        if misfit := self._misfit():
            self._become(State.MISMATCHED, misfit)
        elif self.info.stalled:
            self._become(State.STALLED, "has been in one step for longer than its --stall-timeout")
        elif self.info.draining:
            self._become(State.DRAINING, "is draining")
        else:
            self._become(State.READY, "")

    @contextmanager
    def calling(self, call: grpc.aio.Call, admitted: bool = False) -> Iterator[None]:
        """Ends the call with the block. Its failures become RequestErrors, and are remembered."""
        self._calls.add(call)
        try:
            yield
        except grpc.RpcError as failure:
            error = error_from(failure, self.tier)
            if isinstance(error, PeerLostError):
                self._become(State.DOWN, f"does not answer ({_cause(failure)})")
            elif error.reason is Reason.OVERLOADED:
                refusal = time.monotonic() + _FULL_SECONDS, str(error)
                self._refusals[False] = self._refusals[admitted] = refusal
            elif error.reason is Reason.UNAVAILABLE and self.state is State.READY:
                # It has begun to drain, most likely. Its next report decides.
                self.state, self.problem = State.DRAINING, "has just refused a call"
            raise error from None
        except asyncio.CancelledError:
            task = asyncio.current_task()
            if call in self._calls or (task and task.cancelling()):
                raise
            raise PeerLostError(f"the {self.tier} stalled or was lost; try again") from None
        finally:
            self._calls.discard(call)
            call.cancel()

    @contextmanager
    def loaded_with(self, amount: int) -> Iterator[None]:
        self._own_load += amount
        try:
            yield
        finally:
            self._own_load -= amount

    def abandon_calls(self) -> None:
        while self._calls:
            self._calls.pop().cancel()

    def _become(self, state: State, problem: str) -> None:
        # One that is down from the start may only be loading, but a failed handshake is news.
        is_news = state is not self.state or (_TLS_REMEDY in problem) > (
            _TLS_REMEDY in self.problem
        )
        if is_news and (problem or self._was_reported):
            level = logging.INFO if state in (State.READY, State.DRAINING) else logging.WARNING
            logger.log(level, "the %s at %s %s", self.tier, self.address, problem or "is back")
            self._was_reported = True
        self.state, self.problem = state, problem

    def _misfit(self) -> str | None:
        if self.info.protocol_version != PROTOCOL_VERSION:
            return f"speaks protocol {self.info.protocol_version}, not {PROTOCOL_VERSION}"
        if (tier := self.info.WhichOneof("state")) != self.tier:
            return f"is of the {tier} tier"
        for part in _PARTS[self.tier]:
            ours, theirs = getattr(self._expected, part), getattr(self.info.fingerprints, part)
            if ours and theirs != ours:
                return (
                    f"serves another model (its {part} fingerprint is {theirs}, not {ours}; give "
                    "every tier the same MODEL, --lora and --load-format)"
                )
        return None


async def send(call: grpc.aio.StreamStreamCall[Message, Any], message: Message) -> None:
    """Returns also if the call is over, and the next read then says why."""
    with suppress(asyncio.InvalidStateError):
        # gRPC never wakes a write whose call was cancelled before it had connected.
        await until_one_ends(call.write(message), call.code())


def _cause(error: grpc.RpcError) -> str:
    if error.code() is grpc.StatusCode.DEADLINE_EXCEEDED:
        return "silent for longer than --stall-timeout"
    details = error.details() or ""
    remedy = _TLS_REMEDY if _HANDSHAKE.search(details) else ""
    return details.rpartition("last error: ")[2][:200] + remedy
