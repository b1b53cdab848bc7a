"""Mosec as a pipeline: a preprocessing process per core, then batched inference."""

import sys

from mosec import Server, Worker

from benchmarks.peers.timm_model import (
    BATCH_SIZE,
    BATCH_TIMEOUT_MS,
    CORE_COUNT,
    PORT,
    WORKER_COUNT,
    TimmModel,
)


class PreprocessingWorker(Worker):
    def __init__(self):
        super().__init__()
        self.model = TimmModel(load_weights=False)

    def deserialize(self, data):
        return data

    def forward(self, data):
        return self.model.preprocess_image(data)


class InferenceWorker(Worker):
    def __init__(self):
        super().__init__()
        self.model = TimmModel()

    def forward(self, images):
        return self.model.classify_images(images)


if __name__ == "__main__":
    sys.argv += f"--address 127.0.0.1 --port {PORT} --timeout 120000 --log-level warning".split()
    server = Server()
    server.append_worker(PreprocessingWorker, num=CORE_COUNT, route="/predict")
    server.append_worker(
        InferenceWorker,
        num=WORKER_COUNT,
        max_batch_size=BATCH_SIZE,
        max_wait_time=BATCH_TIMEOUT_MS,
        route="/predict",
    )
    server.run()
