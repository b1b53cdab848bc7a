"""Progress reporting on stderr: progress bars, heartbeat lines and skipped files."""

import logging
import os
import stat
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Self

from tqdm import tqdm

from app.errors import ServiceError

logger = logging.getLogger("mixserve")
# Disable tqdm's monitor thread, which is never joined.
tqdm.monitor_interval = 0
HEARTBEAT_SECONDS = 20
# The steps in progress, innermost last.
_active_steps: list["Progress"] = []


def escape_unprintable(text: object) -> str:
    """Escape unprintable characters, to prevent terminal escape and log line injection."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(text))


def format_truncated_list(items: Iterable[object], max_items: int = 20) -> str:
    """Return the first `max_items` items, comma-separated, followed by a count of the remainder."""
    texts = [escape_unprintable(item) for item in items]
    suffix = f" and {len(texts) - max_items:,} more" if texts[max_items:] else ""
    return ", ".join(texts[:max_items]) + suffix


def write_terminal_line(message: str) -> None:
    """Write to stderr above any progress bar. For the terminal log handler only: use `logging`."""
    tqdm.write(escape_unprintable(message), file=sys.stderr)


def _should_show_bars() -> bool:
    """Return whether stderr is a terminal and stdout is not a pipe, whose reader may print too."""
    return sys.stderr.isatty() and not stat.S_ISFIFO(os.fstat(sys.stdout.fileno()).st_mode)


@contextmanager
def log_heartbeats() -> Iterator[None]:
    """Log the progress every `HEARTBEAT_SECONDS` if progress bars are off, as in a log file."""
    stop_event = threading.Event()
    start_time = time.monotonic()

    def run_heartbeat_loop() -> None:
        while not stop_event.wait(HEARTBEAT_SECONDS):
            statuses = [step.format_status() for step in _active_steps[-1:]] or ["Working"]
            elapsed = tqdm.format_interval(time.monotonic() - start_time)
            logger.info("%s (%s elapsed)", statuses[0], elapsed)

    if _should_show_bars():
        stop_event.set()
    thread = threading.Thread(target=run_heartbeat_loop, name="heartbeat", daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop_event.set()
        thread.join()


class Progress:
    def __init__(
        self,
        title: str,
        total: int,
        completed: int = 0,
        unit: str = "image",
        delay_display: bool = False,
    ) -> None:
        """Start a progress bar. With `delay_display`, it appears only after one second."""
        self.bar = tqdm(
            desc=title,
            total=total,
            initial=completed,
            unit=unit,
            delay=delay_display,
            disable=not _should_show_bars(),
            mininterval=0.2,
            maxinterval=0.2,
            smoothing=0.05,
        )
        self.skipped_count = 0
        self._title = title
        self._total = total
        self._completed = completed
        self._unit = unit

    def __enter__(self) -> Self:
        _active_steps.append(self)
        return self

    def __exit__(self, *_: object) -> None:
        _active_steps.remove(self)
        self.bar.close()

    def increment_count(self, count: int = 1) -> None:
        self._completed += count
        self.bar.update(count)

    def format_status(self) -> str:
        return f"{self._title}: {self._completed:,} of {self._total:,} {self._unit}s"

    def skip_errors[T](
        self, results: Iterable[tuple[Path, T | ServiceError]]
    ) -> Iterator[tuple[Path, T]]:
        """Yield the successful results, and log and count the errors. Both advance the bar."""
        for path, result in results:
            self.increment_count()
            if isinstance(result, ServiceError):
                self.skipped_count += 1
                logger.warning("Skipped %s: %s", path, result.detail)
            else:
                yield path, result

    def iterate_clearing_bar[T](self, items: Iterable[T]) -> Iterator[T]:
        """Yield `items`, clearing the bar before each one if stdout is also a terminal."""
        is_stdout_terminal = sys.stdout.isatty()
        for item in items:
            if is_stdout_terminal:
                self.bar.clear()
            yield item
