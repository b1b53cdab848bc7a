"""A simulated GPU, and a `mixserve` executable that runs every model on it.

A batch takes a fixed time plus a time per image, during which no CPU is used. It shows what the
host would leave of a GPU's speed, and says nothing about a real GPU.
"""

import logging
import math
import os
import signal
import sys
import time
from weakref import WeakSet

import numpy as np

# A single image takes 0.7 ms, and full batches approach 5,000 images per second.
BATCH_SECONDS = float(os.getenv("SIMULATED_BATCH_SECONDS", "0.0005"))
IMAGE_SECONDS = float(os.getenv("SIMULATED_IMAGE_SECONDS", "0.0002"))
MAX_BATCH = 128
CLASS_COUNT = 1000
# The outputs depend on the pixels at these offsets along each axis of a 224 x 224 crop.
SAMPLE_SLICE = slice(16, None, 32)
MAX_LOGIT = 8


def sample_pixels(images):
    """Return the sampled pixels of `[batch, height, width, 3]` images."""
    return images[:, SAMPLE_SLICE, SAMPLE_SLICE]


def compute_output(samples, shape=(CLASS_COUNT,)):
    """Return an output that starts with `samples`, scaled from 0..255, and is otherwise zero."""
    output = np.zeros((len(samples), math.prod(shape)), np.float32)
    values = samples.reshape(len(samples), -1)[:, : output.shape[1]]
    output[:, : values.shape[1]] = values * (MAX_LOGIT / 255)
    return output.reshape(-1, *shape)


def compute_timm_output(images, pretrained_cfg):
    """Return the logits of `[batch, 3, height, width]` images that timm has normalized."""
    samples = sample_pixels(images.transpose(0, 2, 3, 1))
    return compute_output(255 * (samples * pretrained_cfg["std"] + pretrained_cfg["mean"]))


class SimulatedDevice:
    """Runs one batch at a time, asynchronously to the host."""

    def __init__(self):
        self._end_time = 0

    def start_batch(self, batch_size):
        """Return a function that sleeps until the batch is complete."""
        start_time = max(time.monotonic(), self._end_time)
        end_time = start_time + BATCH_SECONDS + batch_size * IMAGE_SECONDS
        self._end_time = end_time
        return lambda: time.sleep(max(0, end_time - time.monotonic()))


class SimulatedRunner:
    is_asynchronous = True

    def __init__(self, crop_shape, output_shapes, max_batch):
        self.max_batch = max_batch
        self._output_shapes = output_shapes
        self._device = SimulatedDevice()
        self._staging_buffer = np.empty((max_batch, *crop_shape), np.uint8)

    def start_batch(self, crops, extra_outputs=()):
        # A real GPU needs this copy to pinned memory too.
        images = np.stack(crops, out=self._staging_buffer[: len(crops)])
        wait_for_device = self._device.start_batch(len(crops))
        samples = sample_pixels(images)
        outputs = {
            name: compute_output(samples, self._output_shapes[name])
            for name in ("logits", *extra_outputs)
        }

        def wait_for_outputs():
            wait_for_device()
            return outputs

        return wait_for_outputs


def choose_simulated_runtime(model, options):
    from app.engine.backends.torch_eager import TorchRunner
    from app.engine.runner import Runners
    from app.engine.selection import Runtime

    crop_shape = model.network.crop_shape
    outputs = TorchRunner(model.network, 1).start_batch(
        [np.zeros(crop_shape, np.uint8)], model.metadata.output_names[1:]
    )()
    output_shapes = {name: values.shape[1:] for name, values in outputs.items()}
    runner = SimulatedRunner(crop_shape, output_shapes, options.max_batch or MAX_BATCH)
    return Runtime(
        backend="simulated",
        device="cuda:0",
        precision="fp32",
        fallback_reason=None,
        max_batch=runner.max_batch,
        seconds_per_image=BATCH_SECONDS + IMAGE_SECONDS,
        output_shapes=output_shapes,
        runners=Runners(runner),
    )


def install_simulated_runtime():
    from app.pipeline import loading

    loading.choose_runtime = choose_simulated_runtime


def install_slot_report():
    """Make SIGUSR1 log the number of free slots of each of this worker's models."""
    from app.remote.client import RemoteEngine

    engines = WeakSet()
    original_init = RemoteEngine.__init__

    def init_and_register(engine, *arguments):
        original_init(engine, *arguments)
        engines.add(engine)

    def log_free_slots(*_):
        counts = [len(set(engine._free_slots)) for engine in engines if not engine.failure]
        logging.getLogger("mixserve").info("Free slots: %s", counts)

    RemoteEngine.__init__ = init_and_register
    signal.signal(signal.SIGUSR1, log_free_slots)


if __name__ == "__mp_main__":
    install_simulated_runtime()
    install_slot_report()
elif __name__ == "__main__":
    from app.cli.main import main
    from testkit.remote_mixserve import report_one_gpu

    # A supervisor runs no model, and must not import torch.
    if sys.argv[1] != "serve" or "--workers=1" in sys.argv:
        install_simulated_runtime()
    report_one_gpu()
    sys.exit(main())
