"""Inter-process communication between the supervisor and a worker."""

import ctypes
from dataclasses import dataclass
from multiprocessing.connection import Connection

from app.serving.service_files import ServiceFiles

# The files to load, or whether to commit (True) or abort (False) the prepared reload.
Instruction = ServiceFiles | bool
# The ID of the message that carries a worker's initial models.
INITIAL_MESSAGE_ID = 0


@dataclass(frozen=True)
class SupervisorChannel:
    """The worker's end of its connection to the supervisor."""

    # Receives (message ID, instruction), and sends (message ID, error message or None).
    pipe: Connection
    # In shared memory. Incremented every second while the worker's event loop is responsive.
    heartbeat_count: ctypes.c_uint64
