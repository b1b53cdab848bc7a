"""A user-supplied ONNX graph, and ONNX Runtime session setup for all graphs."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from models.errors import ModelError
from models.normalize import PixelNormalizer

# Official ONNX Runtime builds send telemetry to Microsoft unless this is set before the import.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import onnxruntime as onnxruntime

CUDA_PROVIDER = "CUDAExecutionProvider"
MIN_PROBABILITY = 1e-30


def open_session(
    graph: Path | bytes,
    thread_count: int,
    device: str = "cpu",
    files: Mapping[str, bytes] | None = None,
) -> onnxruntime.InferenceSession:
    """Open an ONNX Runtime session. `files` holds the graph's external data, by file name."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count
    # Errors are raised as exceptions, so logging them would be redundant.
    options.log_severity_level = 4
    # Busy-waiting threads would take CPU time from decoding.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    if files:
        sizes = [len(content) for content in files.values()]
        options.add_external_initializers_from_files_in_memory([*files], [*files.values()], sizes)
    providers: list[Any] = ["CPUExecutionProvider"]
    if device != "cpu":
        # The CUDA provider links libraries that torch does not load, such as libcurand.
        onnxruntime.preload_dlls()
        providers.insert(0, (CUDA_PROVIDER, {"device_id": device.partition(":")[2], "use_tf32": 0}))
    return onnxruntime.InferenceSession(graph, options, providers)


@dataclass(frozen=True)
class OnnxGraph:
    content: bytes = field(repr=False)
    # The graph's external data, by file name.
    files: dict[str, bytes] = field(repr=False)
    normalizer: PixelNormalizer
    input_name: str
    input_type: np.dtype[Any]
    channels_last: bool
    # None if the batch dimension is dynamic.
    fixed_batch_size: int | None
    # Whether it ends in a softmax that could not be removed. The logits are then its logarithm.
    outputs_probabilities: bool = False
    # Whether its single output value represents two classes.
    is_binary: bool = False
    # 0 unless the file is from `mixserve export`, since no other has an embedding output.
    embedding_width: int = 0

    @property
    def output_names(self) -> list[str]:
        return ["logits", "embedding"] if self.embedding_width else ["logits"]

    def compute_outputs(
        self, session: onnxruntime.InferenceSession, crops: Sequence[NDArray[np.uint8]]
    ) -> dict[str, NDArray[np.float32]]:
        if not self.embedding_width:
            return {"logits": self.compute_logits(session, crops)}
        values = session.run(self.output_names, {self.input_name: np.stack(crops)})
        return dict(zip(self.output_names, values, strict=True))

    def compute_logits(
        self, session: onnxruntime.InferenceSession, crops: Sequence[NDArray[np.uint8]]
    ) -> NDArray[np.float32]:
        images = self.normalizer(torch.from_numpy(np.stack(crops)))
        if self.input_type.kind == "u":
            images = images.round()
        inputs = (images.permute(0, 2, 3, 1) if self.channels_last else images).numpy()
        batch_size = self.fixed_batch_size or len(inputs)
        batch_scores = []
        for offset in range(0, len(inputs), batch_size):
            # Pad a partial batch to the fixed batch size by repeating its images.
            batch = np.resize(inputs[offset : offset + batch_size], (batch_size, *inputs.shape[1:]))
            [scores] = session.run(None, {self.input_name: batch.astype(self.input_type)})
            batch_scores.append(_reshape_scores(scores, batch_size))
        scores = np.concatenate(batch_scores, dtype=np.float32)[: len(inputs)]
        if self.is_binary:
            return np.concatenate([-scores, scores], axis=1)
        return np.log(scores.clip(MIN_PROBABILITY)) if self.outputs_probabilities else scores


def _reshape_scores(scores: NDArray[Any], batch_size: int) -> NDArray[Any]:
    """Reshape to `[batch_size, classes]`. Reject extra axes, such as boxes, pixels or tokens."""
    squeezed_shape = [length for length in scores.shape if length != 1]
    batch_shape = [batch_size] if batch_size > 1 else []
    if (
        squeezed_shape[: len(batch_shape)] != batch_shape
        or len(squeezed_shape) > len(batch_shape) + 1
        or not scores.size
    ):
        raise ModelError(
            f"its output has shape {list(scores.shape)} for a batch of {batch_size}, but one score "
            "per class is expected; use a classifier, not a detector, a segmenter or a backbone."
        )
    return scores.reshape(batch_size, -1)
