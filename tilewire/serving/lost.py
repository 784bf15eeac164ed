"""An error that no single request is to blame for."""

from collections.abc import Iterator
from contextlib import contextmanager

from tilewire.errors import StartupError


class ReplicaLostError(StartupError):
    """Its device or its group cannot take another step, so the process ends, to be replaced."""


@contextmanager
def stopping_the_start(*kinds: type[Exception]) -> Iterator[None]:
    """For other packages' errors whose message is all that a user needs."""
    try:
        yield
    except kinds as error:
        raise StartupError(str(error)) from error
