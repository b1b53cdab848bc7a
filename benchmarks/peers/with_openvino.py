"""FastAPI on OpenVINO, with timm's transform, the throughput hint and default precision."""

import asyncio
import os
import sys
from contextlib import asynccontextmanager

import numpy as np
import uvicorn
from fastapi import FastAPI, Request
from fastapi.concurrency import run_in_threadpool

from benchmarks.peers.timm_model import PORT, WORKER_COUNT, TimmModel

# Block this import, so that OpenVINO does not start its telemetry.
sys.modules["openvino_telemetry"] = None


@asynccontextmanager
async def lifespan(app):
    import openvino

    compiled_model = openvino.compile_model(
        os.environ["PEER_ONNX"], "CPU", {"PERFORMANCE_HINT": "THROUGHPUT"}
    )
    idle_requests = asyncio.Queue()
    for _ in range(compiled_model.get_property("OPTIMAL_NUMBER_OF_INFER_REQUESTS")):
        idle_requests.put_nowait(compiled_model.create_infer_request())
    yield {
        "preprocess_image": TimmModel(load_weights=False).preprocess_image,
        "idle_requests": idle_requests,
    }


app = FastAPI(lifespan=lifespan)


@app.get("/health")
async def get_health():
    return "ok"


@app.post("/predict")
async def predict_image(request: Request):
    state = request.state
    image = await run_in_threadpool(state.preprocess_image, await request.body())
    infer_request = await state.idle_requests.get()
    try:
        scores = (await run_in_threadpool(infer_request.infer, image[None]))[0][0]
    finally:
        state.idle_requests.put_nowait(infer_request)
    top_indices = np.argsort(-scores)[:5].tolist()
    predictions = [{"index": index, "probability": float(scores[index])} for index in top_indices]
    return {"predictions": predictions}


if __name__ == "__main__":
    uvicorn.run(f"{__spec__.name}:app", port=PORT, workers=WORKER_COUNT, log_level="warning")
