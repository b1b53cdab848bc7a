"""Cache each model's exported graph, keyed by all of its inputs."""

import hashlib
from importlib.metadata import version
from pathlib import Path

import models
from app.cache import CacheEntry, get_or_build_entry, read_source_files
from app.engine.backend_config import BackendConfig
from models.onnx_graph import onnxruntime

LIBRARIES = ("torch", "timm", "transformers", "torchvision", "peft")


def get_exported_graph(config: BackendConfig) -> CacheEntry:
    """Return the model's ONNX graph: in int8 if `config.precision` is int8, otherwise in fp32."""

    def build_graph() -> bytes:
        # Imported lazily, so that a cache hit does not import onnx.
        from app.engine.graphs.export import export_network

        return export_network(
            config.network, config.precision == "int8", config.options.calibration_images
        )

    key = compute_cache_key(config)
    if key not in config.exported_graphs:
        config.exported_graphs[key] = get_or_build_entry(
            config.options.cache_dir, key, build_graph, "onnx"
        )
    return config.exported_graphs[key]


def compute_cache_key(config: BackendConfig) -> str:
    """Return a key that covers the model, calibration images, library versions and source code."""
    source_code = read_source_files(Path(models.__file__).parent, Path(__file__).parent)
    image_hashes = [
        hashlib.sha256(image.tobytes()).hexdigest() for image in config.options.calibration_images
    ]
    # Read from the module, since ONNX Runtime's GPU build has a different distribution name.
    versions = [onnxruntime.__version__, *map(version, LIBRARIES)]
    is_int8 = config.precision == "int8"
    return repr((config.model.metadata.version, is_int8, image_hashes, versions, source_code))
