"""The peers' timm model and transform, and their settings from `PEER_*` environment variables."""

import os
from io import BytesIO
from pathlib import Path

from PIL import Image

PORT = int(os.environ["PEER_PORT"])
WORKER_COUNT = int(os.environ["PEER_WORKER_COUNT"])
CORE_COUNT = int(os.environ["PEER_CORE_COUNT"])
BATCH_SIZE = int(os.environ["PEER_BATCH_SIZE"])
DEVICE = os.environ["PEER_DEVICE"]
BATCH_TIMEOUT_MS = 2


class TimmModel:
    def __init__(self, load_weights=True):
        # Imported lazily, so that a peer's HTTP-only processes do not load torch.
        import torch

        from testkit import oracles

        uses_cpu = load_weights and DEVICE != "simulated"
        torch.set_num_threads(max(1, CORE_COUNT // WORKER_COUNT) if uses_cpu else 1)
        model_directory = Path(os.environ["PEER_MODEL"])
        pretrained_cfg = oracles.read_config(model_directory)["pretrained_cfg"]
        self.transform = oracles.build_timm_transform(pretrained_cfg)
        self.dtype = torch.float32 if DEVICE == "cpu" else torch.float16
        self._pretrained_cfg = pretrained_cfg
        if DEVICE == "simulated":
            from testkit.simulated_gpu import SimulatedDevice

            self._simulated_device = SimulatedDevice()
        elif load_weights:
            self.model = oracles.load_timm_model(model_directory).to(DEVICE, self.dtype)

    def preprocess_image(self, data):
        return self.transform(Image.open(BytesIO(data)).convert("RGB")).numpy()

    def classify_images(self, images):
        import numpy as np
        import torch

        with torch.inference_mode():
            top_classes = self._compute_logits(np.stack(images)).softmax(dim=1).topk(5)
        return [
            {
                "predictions": [
                    {"index": index, "probability": probability}
                    for index, probability in zip(*row, strict=True)
                ]
            }
            for row in zip(top_classes.indices.tolist(), top_classes.values.tolist(), strict=True)
        ]

    def _compute_logits(self, batch):
        import torch

        from testkit.simulated_gpu import compute_timm_output

        if DEVICE != "simulated":
            return self.model(torch.from_numpy(batch).to(DEVICE, self.dtype)).float()
        wait_for_device = self._simulated_device.start_batch(len(batch))
        logits = compute_timm_output(batch, self._pretrained_cfg)
        wait_for_device()
        return torch.from_numpy(logits)
