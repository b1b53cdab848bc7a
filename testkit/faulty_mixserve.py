"""`mixserve` with fault injection, triggered by the color of an image's top-left pixel."""

import os
import sys
import time

from app.cli.main import main
from app.engine.backends.cuda.buckets import BucketRunner
from app.engine.backends.onnx_runtime import OnnxRunner
from testkit.remote_mixserve import report_one_gpu

# Fails the batch that contains the image.
ERROR_COLOR = (255, 0, 0)
# Fails that batch and every later batch in the process.
FATAL_ERROR_COLOR = (0, 255, 0)
HANG_COLOR = (0, 0, 255)
SLOW_COLOR = (255, 255, 0)


def inject_faults(original_start):
    has_fatal_error = False

    def start_with_faults(self, crops, extras=()):
        nonlocal has_fatal_error
        colors = {tuple(crop[0, 0].tolist()) for crop in crops}
        has_fatal_error |= FATAL_ERROR_COLOR in colors
        time.sleep(3600 * (HANG_COLOR in colors) + 1.5 * (SLOW_COLOR in colors))
        time.sleep(float(os.getenv("FAULTY_SECONDS", 0)) * len(crops))
        if has_fatal_error or ERROR_COLOR in colors:
            raise RuntimeError("CUDA error: an illegal memory access in /secret/path")
        return original_start(self, crops, extras)

    return start_with_faults


if os.path.exists(os.getenv("FAULTY_START", "")):
    sys.exit("This worker cannot start.")
if __name__ in ("__main__", "__mp_main__"):
    for runner_class in (OnnxRunner, BucketRunner):
        runner_class.start_batch = inject_faults(runner_class.start_batch)
if __name__ == "__main__":
    if os.getenv("TEST_ENGINE") == "remote":
        report_one_gpu()
    sys.exit(main())
