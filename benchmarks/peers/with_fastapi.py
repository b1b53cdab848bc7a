"""Plain FastAPI, which has no batching: each request runs in the thread pool."""

from contextlib import asynccontextmanager

import uvicorn
from fastapi import FastAPI, Request
from fastapi.concurrency import run_in_threadpool

from benchmarks.peers.timm_model import PORT, WORKER_COUNT, TimmModel


@asynccontextmanager
async def lifespan(app):
    yield {"model": TimmModel()}


app = FastAPI(lifespan=lifespan)


@app.get("/health")
async def get_health():
    return "ok"


@app.post("/predict")
async def predict_image(request: Request):
    model = request.state.model
    data = await request.body()
    return await run_in_threadpool(lambda: model.classify_images([model.preprocess_image(data)])[0])


if __name__ == "__main__":
    uvicorn.run(f"{__spec__.name}:app", port=PORT, workers=WORKER_COUNT, log_level="warning")
