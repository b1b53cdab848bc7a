"""Imported by the fork server only. Every process that it forks inherits this state.

The processes share the pages of the preloaded modules, and start without importing them again.
CUDA is not fork-safe, so nothing here may initialize it.
"""

import atexit
import gc
import os
import signal
import sys
from importlib import import_module

# With a separate process group, Ctrl-C reaches only the supervisor, which drains the workers.
os.setpgrp()
signal.signal(signal.SIGTTOU, signal.SIG_IGN)
# systemd sends SIGTERM to every process, but the fork server and engines must outlive the workers.
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
# On macOS, forking is unsafe once torch has loaded the system frameworks.
if sys.platform == "linux":
    import_module("app.processes.entry_points")
    # The garbage collector would otherwise write to every object, and so copy its page.
    gc.freeze()
    # Finalization would take a second, and make triton report its frozen objects as leaks.
    atexit.register(os._exit, 0)
