"""Start the peers, which are the baseline servers, each in its fastest known configuration."""

import json
import sys
import warnings

import torch

from app.hardware import count_available_cores
from benchmarks.inputs import BENCH_DIRECTORY, create_if_missing
from benchmarks.report import HAND_TUNED, OPENVINO_SCRIPT
from testkit import oracles
from testkit.servers import REPO_ROOT, find_free_port, start_server_process

# The package that each peer requires. Its server is the module `with_PACKAGE`.
PEER_PACKAGES = {
    "FastAPI": "fastapi",
    "LitServe": "litserve",
    "Mosec": "mosec",
    HAND_TUNED: "onnxruntime",
    OPENVINO_SCRIPT: "openvino",
}
# The best worker counts by model and peer, which `--tune` writes.
WORKER_COUNTS_PATH = BENCH_DIRECTORY / "workers.json"


def load_tuned_worker_counts():
    return json.loads(WORKER_COUNTS_PATH.read_text()) if WORKER_COUNTS_PATH.exists() else {}


def get_worker_counts(peer_name, model):
    """Return the worker counts at which to measure a peer. The highest rate is reported."""
    if peer_name == OPENVINO_SCRIPT:
        # The better count depends on the image.
        return sorted({1, count_available_cores()})
    # One hand-tuned worker saturates the cores, unless the model is small enough to be GIL-bound.
    default_count = 1 if peer_name == HAND_TUNED and model != "bundled" else count_available_cores()
    return [load_tuned_worker_counts().get(model, {}).get(peer_name, default_count)]


def export_to_onnx(model_directory):
    """Return the path of the model's ONNX export, which is cached by the weights' mtime."""

    def write_export(path):
        model = oracles.load_timm_model(model_directory)
        example = torch.zeros(1, *model.pretrained_cfg["input_size"])
        network = torch.nn.Sequential(model, torch.nn.Softmax(1)).eval()
        with warnings.catch_warnings(action="ignore"):
            # Opset 20 is the first with GELU as one operator.
            torch.onnx.export(
                network, (example,), path, dynamo=False, opset_version=20, input_names=["image"]
            )

    mtime = int((model_directory / "model.safetensors").stat().st_mtime)
    export_path = BENCH_DIRECTORY / "onnx" / f"{model_directory.name}-{mtime}.onnx"
    return create_if_missing(export_path, write_export)


def start_peer(peer_name, model_directory, worker_count, batch_size, device):
    port = find_free_port()
    uses_onnx = peer_name in (HAND_TUNED, OPENVINO_SCRIPT)
    settings = {
        "PORT": port,
        "WORKER_COUNT": worker_count,
        "CORE_COUNT": count_available_cores(),
        "DEVICE": device,
        "MODEL": model_directory,
        "BATCH_SIZE": batch_size,
        "ONNX": export_to_onnx(model_directory) if uses_onnx else "",
    }
    environment = {f"PEER_{key}": str(value) for key, value in settings.items()}
    command = [sys.executable, "-m", f"benchmarks.peers.with_{PEER_PACKAGES[peer_name]}"]
    ready_path = "/" if peer_name == "Mosec" else "/health"
    return start_server_process(command, port, environment, REPO_ROOT, ready_path)
