"""The timeout of each step of `make gpu-check`. Uses only the standard library."""

import os
import signal
import subprocess
import time
from contextlib import suppress

STEP_TIMEOUT_SECONDS = {
    "install": 30,
    "tests": 50,
    "http": 120,
    "precision": 50,
    "speed": 70,
    "training": 65,
    "serving": 185,
}
# The time that an interrupted step has to stop the servers that it started.
GRACE_PERIOD_SECONDS = 4


def run_step(step, command, **options):
    """Return whether `command` succeeds within the timeout of `step`. Kill its process group."""
    print(f"\n## {step}", flush=True)
    timeout = STEP_TIMEOUT_SECONDS[step]
    start_time = time.monotonic()
    status = "timed out"
    process = subprocess.Popen(command, process_group=0, **options)
    try:
        with suppress(subprocess.TimeoutExpired):
            status = "failed" if process.wait(timeout) else "passed"
    finally:
        for signal_number in (signal.SIGINT, signal.SIGKILL):
            with suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(process.pid, signal_number)
                process.wait(GRACE_PERIOD_SECONDS)
    print(f"{step} {status}: {time.monotonic() - start_time:.0f} s of {timeout}", flush=True)
    return status == "passed"
