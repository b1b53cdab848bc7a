"""Runs calls that may block indefinitely, such as a read from a stalled mount."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future


def run_in_daemon_thread[T](function: Callable[..., T], *arguments: object) -> asyncio.Future[T]:
    """Call `function` in a new daemon thread, so a hang blocks neither other calls nor exit."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def call_function() -> None:
        try:
            future.set_result(function(*arguments))
        except Exception as error:
            future.set_exception(error)
        except BaseException as panic:  # such as a Rust panic, which would stop the event loop
            future.set_exception(RuntimeError(str(panic)))

    threading.Thread(target=call_function, name="reload", daemon=True).start()
    return asyncio.wrap_future(future)
