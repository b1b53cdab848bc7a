"""LitServe with batching. It accepts files only as multipart uploads."""

import litserve

from benchmarks.peers.timm_model import (
    BATCH_SIZE,
    BATCH_TIMEOUT_MS,
    DEVICE,
    PORT,
    WORKER_COUNT,
    TimmModel,
)


class ClassifierApi(litserve.LitAPI):
    def setup(self, device):
        self.model = TimmModel()

    def decode_request(self, request):
        return self.model.preprocess_image(request["file"].file.read())

    def batch(self, inputs):
        return inputs

    def predict(self, images):
        return self.model.classify_images(images)


if __name__ == "__main__":
    api = ClassifierApi(max_batch_size=BATCH_SIZE, batch_timeout=BATCH_TIMEOUT_MS / 1000)
    accelerator = "cpu" if DEVICE == "simulated" else DEVICE
    server = litserve.LitServer(
        api, accelerator=accelerator, devices=1, workers_per_device=WORKER_COUNT, timeout=False
    )
    server.run(host="127.0.0.1", port=PORT, log_level="warning", generate_client_file=False)
