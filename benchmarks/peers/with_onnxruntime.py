"""The hand-tuned peer: FastAPI, ONNX Runtime, one image per core, reduced JPEG decoding.

It does not import torch.
"""

import asyncio
import json
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from io import BytesIO
from pathlib import Path

import numpy as np
import onnxruntime
import uvicorn
from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse
from PIL import Image

from benchmarks.peers.timm_model import CORE_COUNT, PORT, WORKER_COUNT


class OnnxModel:
    def __init__(self):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self.session = onnxruntime.InferenceSession(os.environ["PEER_ONNX"], options)
        config = json.loads(Path(os.environ["PEER_MODEL"], "config.json").read_text())
        pretrained_cfg = config["pretrained_cfg"]
        self.crop_size = pretrained_cfg["input_size"][-1]
        self.resize_size = int(self.crop_size / pretrained_cfg["crop_pct"])
        self.is_squash = pretrained_cfg["crop_mode"] == "squash"
        self.resampling = Image.Resampling[pretrained_cfg["interpolation"].upper()]
        self.mean = 255 * np.float32(pretrained_cfg["mean"])[:, None, None]
        self.scale = 1 / (255 * np.float32(pretrained_cfg["std"])[:, None, None])

    def preprocess_image(self, data):
        image = Image.open(BytesIO(data))
        image.draft("RGB", (self.resize_size, self.resize_size))
        image = image if image.mode == "RGB" else image.convert("RGB")
        # Resize only the region that timm's center crop would keep.
        size = np.array(image.size)
        if self.is_squash:
            scaled_size = np.full(2, self.resize_size)
        else:
            scaled_size = size * self.resize_size // size.min()
        corner = np.round((scaled_size - self.crop_size) / 2)
        box = (*(corner * size / scaled_size), *((corner + self.crop_size) * size / scaled_size))
        pixels = np.asarray(image.resize((self.crop_size, self.crop_size), self.resampling, box))
        planes = pixels.transpose(2, 0, 1).astype(np.float32, order="C")
        return ((planes - self.mean) * self.scale)[None]

    def classify_image(self, data):
        scores = self.session.run(None, {"image": self.preprocess_image(data)})[0][0]
        top_indices = np.argsort(-scores)[:5].tolist()
        predictions = [
            {"index": index, "probability": float(scores[index])} for index in top_indices
        ]
        return {"predictions": predictions}


@asynccontextmanager
async def lifespan(app):
    # Every worker has one thread per core, because connections are distributed unevenly.
    with ThreadPoolExecutor(CORE_COUNT) as pool:
        yield {"model": OnnxModel(), "pool": pool}


app = FastAPI(lifespan=lifespan)


@app.get("/health")
async def get_health():
    return "ok"


@app.post("/predict")
async def predict_image(request: Request):
    state = request.state
    future = state.pool.submit(state.model.classify_image, await request.body())
    return JSONResponse(await asyncio.wrap_future(future))


if __name__ == "__main__":
    uvicorn.run(f"{__spec__.name}:app", port=PORT, workers=WORKER_COUNT, log_level="warning")
