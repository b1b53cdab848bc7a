"""`mixserve` with an engine process, as on a host with one GPU. The models still run on the CPU."""

import sys

from app.cli.main import main
from app.processes import fork_server
from app.serving import topology


def report_one_gpu():
    """Make the supervisor count one GPU, even with `--device cpu`."""
    topology.may_use_gpu = lambda _: True
    fork_server.count_gpus = lambda _: 1


if __name__ == "__main__":
    report_one_gpu()
    sys.exit(main())
