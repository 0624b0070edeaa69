"""A server's log, as text or as JSON: one line for each event.

A message about a request starts with "request %s", so that its id becomes a field. `fields` adds more.
"""

import json
import logging
import socket
from datetime import UTC, datetime

_PACKAGES = ("kvrelay_common", "kvrelay_worker", "kvrelay_coordinator", "kvrelay_cli", "llama.cpp")


def fields(**values: object) -> dict[str, object]:
    """For a log call's `extra`. Ids, counts and reasons only: never a client's text. Empty ones are left out."""
    return {"fields": {name: value for name, value in values.items() if value not in (None, "")}}


class _Text(logging.Formatter):
    def __init__(self, node: str) -> None:
        super().__init__("%(asctime)s %(levelname)s %(who)s: %(message)s", defaults={"who": node})

    def formatMessage(self, record: logging.LogRecord) -> str:
        pairs = (f" {name}={value}" for name, value in getattr(record, "fields", {}).items())
        line = super().formatMessage(record) + "".join(pairs)
        # Details from peers and clients must not be able to start a log line of their own.
        return line if line.isprintable() else "".join(c if c.isprintable() else repr(c)[1:-1] for c in line)


class _Json(logging.Formatter):
    def __init__(self, node: str) -> None:
        super().__init__()
        self._source = {"host": socket.gethostname(), "node": node}

    def format(self, record: logging.LogRecord) -> str:
        entry: dict[str, object] = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            **self._source,
            "logger": record.name,
            "message": record.getMessage(),
        }
        if str(record.msg).startswith("request %s") and isinstance(record.args, tuple) and record.args:
            entry["request_id"] = record.args[0]
        if record.exc_info:
            entry["exception"] = self.formatException(record.exc_info)
        return json.dumps(entry | getattr(record, "fields", {}), default=str, separators=(",", ":"))


FORMATS = {"text": _Text, "json": _Json}


def _is_not_a_hang_up(record: logging.LogRecord) -> bool:
    """False for gRPC's error at a caller that left just as its call ended. It is silent if it hears of that first."""
    return not str(record.msg).startswith("ExecuteBatchError raised in core")


def start_logging(level: str, node: str, log_format: str = "text") -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(FORMATS[log_format](node))
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.getLogger("grpc._cython.cygrpc").addFilter(_is_not_a_hang_up)
    logging.captureWarnings(True)
    set_level(level)


def set_level(level: str) -> None:
    for package in _PACKAGES:
        logging.getLogger(package).setLevel(level.upper())
