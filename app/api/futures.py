"""Awaits, on the event loop, a `BatchFuture` that worker threads resolve."""

import asyncio
from contextlib import suppress
from typing import Any

from starlette.types import Receive

from app.scheduling.batch_future import BatchFuture

# Most requests complete within this delay, and so need no task to detect a client disconnect.
DISCONNECT_WATCH_DELAY_SECONDS = 0.05


async def wait_for_future(future: BatchFuture[Any], receive: Receive) -> None:
    """Wait until `future` is done. Cancel it if the client disconnects first."""
    loop = asyncio.get_running_loop()
    waiter = loop.create_future()
    disconnect_tasks: list[asyncio.Future[Any]] = []

    def resolve_waiter() -> None:
        if not waiter.done():
            waiter.set_result(None)

    def notify_loop(_: object) -> None:
        # The loop may have closed.
        with suppress(RuntimeError):
            loop.call_soon_threadsafe(resolve_waiter)

    def watch_disconnect() -> None:
        # The body has been read, so the only message left to receive is a disconnect.
        disconnect_tasks.append(asyncio.ensure_future(receive()))
        disconnect_tasks[0].add_done_callback(lambda _: future.cancel())

    future.add_done_callback(notify_loop)
    timer = loop.call_later(DISCONNECT_WATCH_DELAY_SECONDS, watch_disconnect)
    try:
        await waiter
    finally:
        timer.cancel()
        future.cancel()
        for task in disconnect_tasks:
            task.cancel()
