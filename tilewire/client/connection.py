"""How both clients reach a server: the channel, and what every call carries."""

from dataclasses import dataclass
from typing import Any

import grpc

from tilewire.client.errors import invalid
from tilewire.errors import quoted
from tilewire.serving.rpc import CHANNEL_OPTIONS

DEFAULT_ADDRESS = "127.0.0.1:50051"
DEFAULT_TIMEOUT = 1860.0  # just past the server's own, whose message says more
_MAX_TIMEOUT = 365 * 86400  # gRPC takes a far larger one as already passed

# Many long answers with logprobs can be larger than any request.
_OPTIONS = [*(dict(CHANNEL_OPTIONS) | {"grpc.max_receive_message_length": -1}).items()]


@dataclass(frozen=True)
class Connection:
    address: str
    timeout: float

    def __post_init__(self) -> None:
        if self.address.lower().startswith(("http://", "https://")):
            raise invalid(
                f"{quoted(self.address)} is a URL; give the server's gRPC address, "
                f"such as {DEFAULT_ADDRESS}"
            )

    def channel(self) -> grpc.Channel:
        return grpc.insecure_channel(self.address, options=_OPTIONS)

    def async_channel(self) -> grpc.aio.Channel:
        return grpc.aio.insecure_channel(self.address, options=_OPTIONS)

    def call_arguments(self, timeout: float | None) -> dict[str, Any]:
        """The keywords of every call on a stub: its deadline, and any metadata."""
        seconds = self.timeout if timeout is None else timeout
        if not (isinstance(seconds, int | float) and seconds > 0):
            raise invalid(f"timeout is {quoted(seconds)}; it must be a number of seconds above 0")
        return {"timeout": min(seconds, _MAX_TIMEOUT)}
