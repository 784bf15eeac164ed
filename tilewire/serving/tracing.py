"""What follows a request through the tiers: its id, and its OpenTelemetry trace.

Both live in context variables that a call's task sets once, and that its own tasks inherit.
"""

import re
import secrets
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING

from tilewire.errors import RequestError, StartupError
from tilewire.serving.metrics import STAGE_SECONDS

if TYPE_CHECKING:
    from tilewire.serving.otlp import Exporter

ID_HEADER = "x-request-id"

request_id: ContextVar[str] = ContextVar("request_id", default="")
_parent: ContextVar[Mapping[str, str]] = ContextVar("parent")  # as W3C trace headers
_exporter: "Exporter | None" = None  # the whole process's, as its log handlers are


@contextmanager
def exporting_traces(tier: str, endpoint: str | None) -> Iterator[None]:
    global _exporter
    if endpoint:
        try:
            from tilewire.serving.otlp import Exporter
        except ModuleNotFoundError as error:
            raise StartupError(
                f"--otlp-traces-endpoint needs {error.name}; install tilewire's tracing extra"
            ) from error
        _exporter = Exporter(tier, endpoint)
    try:
        yield
    finally:
        if _exporter:
            _exporter.flush()


def adopt(headers: Mapping[str, str]) -> str:
    """Takes the caller's request id and trace for this task. An unfit id is replaced."""
    given = headers.get(ID_HEADER, "")
    fit = re.fullmatch(r"[\w.:/=+-]{1,128}", given, re.ASCII)
    request_id.set(own := given if fit else f"chatcmpl-{secrets.token_hex(12)}")
    _parent.set({name: headers[name] for name in ("traceparent", "tracestate") if name in headers})
    return own


def outgoing() -> tuple[tuple[str, str], ...]:
    """The metadata for a call to another tier."""
    return (ID_HEADER, request_id.get()), *(_parent.get({}).items() if _exporter else ())


@contextmanager
def span(name: str, encloses: bool = True) -> Iterator[None]:
    """With `encloses`, it is the parent of all that this task does from now on."""
    if _exporter is None:
        yield
        return
    own, headers = _exporter.start(name, _parent.get({}), request_id.get())
    if encloses:
        _parent.set(headers)
    try:
        yield
    except Exception as error:
        _exporter.fail(own, _kind_of(error))
        raise
    finally:
        own.end()


@contextmanager
def stage(name: str) -> Iterator[None]:
    """A part of a request's way: a span in its trace, and if it completes, a time in metrics."""
    started = time.monotonic()
    with span(name, encloses=False):
        yield
    STAGE_SECONDS.labels(name).observe(time.monotonic() - started)


def stage_ended(name: str, seconds: float, completed: bool, error: BaseException | None) -> None:
    """The same, for a part that no block of code encloses."""
    if completed:
        STAGE_SECONDS.labels(name).observe(seconds)
    if _exporter:
        own, _ = _exporter.start(name, _parent.get({}), request_id.get(), seconds_ago=seconds)
        if isinstance(error, Exception):
            _exporter.fail(own, _kind_of(error))
        own.end()


def _kind_of(error: Exception) -> str:
    """Not its message, which may quote the request."""
    return error.reason.name if isinstance(error, RequestError) else type(error).__name__
