"""How a worker or an engine takes part in the supervisor's reloads."""

import asyncio
from contextlib import suppress
from multiprocessing.connection import Connection

from app.processes.channel import Instruction
from app.processes.reloading import ReloadParticipant, format_reload_error
from app.processes.threads import run_in_daemon_thread


async def follow_instructions(pipe: Connection, participant: ReloadParticipant) -> None:
    """Return when the supervisor has exited, or its message was truncated.

    Instructions are handled concurrently, since one can abort the previous.
    """
    tasks: set[asyncio.Task[None]] = set()
    with suppress(EOFError, OSError, MemoryError):
        while True:
            message = await run_in_daemon_thread(pipe.recv)
            task = asyncio.create_task(_handle_instruction(pipe, participant, *message))
            tasks.add(task)
            task.add_done_callback(tasks.discard)
            del message


async def _handle_instruction(
    pipe: Connection, participant: ReloadParticipant, message_id: int, instruction: Instruction
) -> None:
    error_message = None
    try:
        if isinstance(instruction, bool):
            await participant.commit_or_abort(instruction)
        else:
            await participant.prepare_reload(instruction)
    except Exception as error:
        error_message = format_reload_error(error)
    with suppress(OSError):
        pipe.send((message_id, error_message))
