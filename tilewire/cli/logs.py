"""Log lines on stderr, as text or as JSON, each with the id of the request that it is about."""

import json
import logging
import os
import select
import sys
from datetime import UTC, datetime

from tilewire.serving.tracing import request_id

_READER_SECONDS = 1.0


def stderr_has_room(seconds: float = _READER_SECONDS) -> bool:
    return bool(select.select([], [sys.stderr], [], seconds)[1])


class _Stderr(logging.StreamHandler):  # type: ignore[type-arg]
    """Drops lines while nothing reads them, since a write would block the whole process."""

    _dropped = 0

    def emit(self, record: logging.LogRecord) -> None:
        if not stderr_has_room(0 if self._dropped else _READER_SECONDS):
            self._dropped += 1
            return
        if self._dropped:
            text = f"{self._dropped:,} log lines were dropped, as nothing read stderr"
            super().emit(logging.makeLogRecord({"msg": text, "levelname": "WARNING"}))
            self._dropped = 0
        super().emit(record)


class _Text(logging.Formatter):
    def __init__(self, source: str) -> None:
        super().__init__(f"%(asctime)s {source}: %(about)s%(message)s", "%H:%M:%S")

    def format(self, record: logging.LogRecord) -> str:
        record.about = f"[{own}] " if (own := request_id.get()) else ""
        return super().format(record)


class _Json(logging.Formatter):
    def __init__(self, source: str) -> None:
        super().__init__()
        self._source = source

    def format(self, record: logging.LogRecord) -> str:
        fields = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "source": self._source,
            "request_id": request_id.get(),
            "message": record.getMessage(),
            "exception": record.exc_info and self.formatException(record.exc_info),
        }
        return json.dumps({name: value for name, value in fields.items() if value})


def _without_the_quote(record: logging.LogRecord) -> bool:
    """aiohttp's errors quote what it could not parse, which may be a key or a prompt."""
    if record.exc_info and (kind := record.exc_info[0]):
        record.msg, record.exc_info = f"{record.msg} ({kind.__name__})", None
    return True


def start_logging(source: str, level: str, log_format: str) -> None:
    handler = _Stderr()
    handler.setFormatter((_Json if log_format == "json" else _Text)(source))
    logging.basicConfig(handlers=[handler])
    logging.captureWarnings(True)
    logging.getLogger("aiohttp.server").addFilter(_without_the_quote)
    for package in ("", "_gateway", "_encoder", "_decoder", "_kernels"):
        logging.getLogger(f"tilewire{package}").setLevel(level.upper())


def hide_progress_bars(_context: object, _option: object, log_format: str) -> str:
    """A flag's callback, since tqdm reads this when it is imported. gRPC's core writes no JSON."""
    if log_format == "json":
        os.environ.setdefault("GRPC_VERBOSITY", "NONE")
        os.environ["TQDM_DISABLE"] = os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    return log_format
