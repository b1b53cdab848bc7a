"""Run an exported model directly in ONNX Runtime and OpenVINO, as a user's program would."""

from app.engine.backends.open_vino import get_core
from models.onnx_graph import onnxruntime


def open_export(path, openvino_precision="f32"):
    """Return, for each runtime, a function from an input tensor to the image's probabilities."""
    session = onnxruntime.InferenceSession(path)
    openvino_config = {"INFERENCE_PRECISION_HINT": openvino_precision}
    compiled_model = get_core().compile_model(path, "CPU", openvino_config)
    return {
        "ONNX Runtime": lambda image: session.run(["probabilities"], {"image": image})[0][0],
        "OpenVINO": lambda image: compiled_model(image)["probabilities"][0],
    }
