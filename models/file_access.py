"""Read a model's files from a local directory or the Hugging Face Hub."""

import json
import posixpath
from pathlib import Path
from typing import Any, Protocol

from models.errors import ModelError, get_first_line

WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "model.onnx",
    "onnx/model.onnx",
)
ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")


class FileResolver(Protocol):
    def __call__(self, filename: str, allow_download: bool = True) -> Path | None:
        """Return a model file's local path. Use the network only if `allow_download` is true."""


def is_safetensors(content: bytes) -> bool:
    """Return whether `content` starts with a safetensors header: a length, then a JSON object."""
    return content[5:9] == b"\0\0\0{"


def is_onnx(content: bytes) -> bool:
    """Return whether `content` starts with the protobuf tag of ONNX's `ir_version` field."""
    return content.startswith(b"\x08") and not is_safetensors(content)


class ArtifactReader:
    """Read a model's files, and detect concurrent modification."""

    def __init__(self, resolver: FileResolver) -> None:
        self._resolve_path = resolver
        # Whether the weights are available without a download.
        self.is_cached = any(resolver(name, False) for name in (*WEIGHT_FILES, *ADAPTER_FILES))
        self._signatures: dict[Path, tuple[int, int, int]] = {}

    def has_file(self, filename: str, query_hub: bool = False) -> bool:
        """Return whether the file exists. A cached model uses the network only if `query_hub`."""
        if not self.is_cached:
            return bool(self._resolve_path(filename))
        try:
            return bool(self._resolve_path(filename, query_hub))
        except ModelError:
            return False

    def find_first_file(self, filenames: tuple[str, ...]) -> str | None:
        """Return the first of `filenames` that exists, preferring one that needs no download."""
        local_filenames = (name for name in filenames if self._resolve_path(name, False))
        return next(local_filenames, None) or next(filter(self.has_file, filenames), None)

    def read_weights(self, filename: str) -> dict[str, bytes]:
        """Read a weight file and its external data files, or the shards that an index lists."""
        if filename.endswith(".index.json"):
            return self._read_files(set(self.read_json(filename)["weight_map"].values()), "")
        content = self.read_bytes(filename)
        external_files = _list_external_files(content) if is_onnx(content) else set()
        return {filename: content} | self._read_files(external_files, posixpath.dirname(filename))

    def _read_files(self, filenames: set[str], directory: str) -> dict[str, bytes]:
        return {
            name: self.read_bytes(posixpath.join(directory, name)) for name in sorted(filenames)
        }

    def get_path(self, filename: str) -> Path:
        if Path(filename).is_absolute() or ".." in Path(filename).parts:
            raise ModelError(
                f"the referenced file {filename} is outside the model directory; "
                "save the model again."
            )
        path = self._resolve_path(filename)
        if not path:
            raise ModelError(
                f"{filename} is missing; pass a complete model, or the path of its weight file."
            )
        self._signatures[path] = _get_file_signature(path)
        return path

    def read_bytes(self, filename: str) -> bytes:
        return self.get_path(filename).read_bytes()

    def read_json(self, filename: str) -> dict[str, Any]:
        try:
            document = json.loads(self.read_bytes(filename))
        except ValueError as error:
            raise ModelError(
                f"{filename} is not valid JSON ({get_first_line(error)}); "
                "correct it, or download it again."
            ) from error
        if not isinstance(document, dict):
            raise ModelError(
                f"{filename} must contain a JSON object, got {type(document).__name__}; "
                "correct it, or move it out of the model directory."
            )
        return document

    def check_unchanged(self) -> None:
        for path, signature in self._signatures.items():
            if _get_file_signature(path) != signature:
                raise ModelError(
                    f"{path.name} was modified while being read; finish copying it first."
                )


def _list_external_files(content: bytes) -> set[str]:
    """Return the names of the external data files of a serialized ONNX model."""
    import onnx  # slow to import, and most models do not need it

    try:
        model = onnx.load_from_string(content)
    except Exception as error:  # protobuf's `DecodeError`
        raise ModelError("the ONNX file is corrupt; download or export it again.") from error
    # Constants and subgraphs can also have external data, and no public function lists them.
    tensors = onnx.external_data_helper._get_all_tensors(model)
    entries = (entry for tensor in tensors for entry in tensor.external_data)
    return {entry.value for entry in entries if entry.key == "location"}


def _get_file_signature(path: Path) -> tuple[int, int, int]:
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns
