"""The daemon's log: one line an event, as text with `key=value` fields, or as JSON."""

import datetime
import json
import logging
from typing import Any

from gemmtune.core.errors import escaped

_STANDARD = {*vars(logging.makeLogRecord({})), "message", "asctime", "color_message"}


class _Formatter(logging.Formatter):
    """Writes a record on one line, together with the fields that were passed as `extra`."""

    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        moment = datetime.datetime.fromtimestamp(record.created, datetime.UTC)
        time, message = moment.isoformat(timespec="milliseconds"), record.getMessage()
        fields: dict[str, Any] = {k: v for k, v in vars(record).items() if k not in _STANDARD}
        if record.exc_info:
            fields["traceback"] = self.formatException(record.exc_info)
        if self._as_json:
            head = {"time": time, "level": record.levelname.lower(), "logger": record.name}
            return json.dumps(head | {"message": message} | fields, default=str)
        # Users' text must not start a line of its own.
        words = [time, record.levelname, escaped(message)]
        return " ".join(words + [f"{k}={json.dumps(v, default=str)}" for k, v in fields.items()])


def configure(as_json: bool) -> None:
    """Send log records and Python's warnings to standard error, in the daemon's format."""
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(as_json))
    logging.basicConfig(handlers=[handler])
    logging.captureWarnings(True)
    logging.getLogger("gemmtune.daemon").setLevel(logging.INFO)
