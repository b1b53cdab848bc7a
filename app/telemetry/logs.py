"""Logging to stderr, as text or JSON Lines. The server's handler never blocks its caller."""

import json
import logging
import time
from collections.abc import Callable, Mapping
from datetime import UTC, datetime

from app.telemetry.line_writer import LineWriter
from app.telemetry.progress import write_terminal_line

STDERR_DESCRIPTOR = 2
DROPPED_LINES_MESSAGE = (
    "Dropped %(dropped)d log lines that could not be written to stderr; check the log consumer."
)


class NonBlockingHandler(logging.Handler):
    def __init__(self, log_format: str) -> None:
        super().__init__()
        self._is_json = log_format == "json"
        self.on_drop: Callable[[int], None] = lambda line_count: None
        self.writer = LineWriter(
            STDERR_DESCRIPTOR, lambda line_count: self.on_drop(line_count), self._format_drop_notice
        )

    def format_line(
        self, level: str, message: str, fields: Mapping[str, object], traceback: str = ""
    ) -> str:
        if self._is_json:
            timestamp = datetime.now(UTC).isoformat(timespec="milliseconds")
            entry = {"time": timestamp, "level": level.lower(), "message": message, **fields}
            return json.dumps(entry | {"exception": traceback} if traceback else entry)
        now = time.time()
        timestamp = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(now))
        text = f"{timestamp},{int(now % 1 * 1000):03d} {level} {message}"
        return f"{text}\n{traceback}" if traceback else text

    def emit(self, record: logging.LogRecord) -> None:
        try:
            fields = record.args if isinstance(record.args, dict) else {}
            exc_info = record.exc_info
            traceback = logging.Formatter().formatException(exc_info) if exc_info else ""
            line = self.format_line(record.levelname, record.getMessage(), fields, traceback)
            self.writer.write(line, flush=True)
        except Exception:
            self.handleError(record)

    def close(self) -> None:
        """Flush and stop the writer. `logging` calls this at interpreter exit."""
        self.writer.close()
        super().close()

    def _format_drop_notice(self, line_count: int) -> str:
        fields = {"dropped": line_count}
        return self.format_line("WARNING", DROPPED_LINES_MESSAGE % fields, fields)


class _TerminalHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        write_terminal_line(self.format(record))


_handler: NonBlockingHandler | None = None


def configure_logging(log_format: str) -> None:
    global _handler
    _handler = NonBlockingHandler(log_format)
    logging.basicConfig(handlers=[_handler], level=logging.WARNING, force=True)
    logging.getLogger("mixserve").setLevel(logging.INFO)
    logging.captureWarnings(True)


def configure_terminal_logging() -> None:
    """Configure logging for CLI commands: plain lines that do not overwrite a progress bar."""
    logger = logging.getLogger("mixserve")
    logger.handlers = [_TerminalHandler()]
    logger.setLevel(logging.INFO)


def log_access(template: str, fields: Mapping[str, object]) -> None:
    """Write an access log line, bypassing `logging`, whose records cost several times as much."""
    if _handler:
        _handler.writer.write(_handler.format_line("INFO", template % fields, fields))
    else:
        logging.getLogger("mixserve.access").info(template, fields)


def set_drop_callback(callback: Callable[[int], None]) -> None:
    """Register `callback` to receive the number of lines whenever log lines are dropped."""
    if _handler:
        _handler.on_drop = callback


def flush_log() -> None:
    """Write the buffered lines now, before an exit that skips interpreter finalization."""
    if _handler:
        _handler.writer.flush()
