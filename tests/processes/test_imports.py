"""What the supervisor and the fork server may import."""

import subprocess
import sys

from testkit.servers import REPO_ROOT


def run_script(script):
    return subprocess.check_output([sys.executable, "-c", script], cwd=REPO_ROOT, text=True)


def test_supervisor_does_not_import_torch():
    script = "import sys, app.cli.serve, app.processes.supervisor; print('torch' in sys.modules)"
    assert run_script(script) == "False\n"


def test_preloaded_modules_neither_query_cuda_nor_start_threads():
    """Either would make the forked processes unusable."""
    script = """
import threading, torch
for name in ("is_available", "device_count", "init", "_lazy_init"):
    setattr(torch.cuda, name, lambda *_, name=name: print(name))
import app.processes.entry_points
print(threading.active_count())
"""
    assert run_script(script) == "1\n"
