"""Read the files that a `--model` value names: bundled, on disk, or on the Hugging Face Hub.

The files are read into memory once, so later changes on disk affect neither the served model, its
checksum nor any worker's copy. The supervisor imports this module, so it must not import torch.
"""

import hashlib
import posixpath
import re
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import weights
from models.errors import OPEN_CLIP_MESSAGE, ModelError, get_first_line, translate_load_errors
from models.file_access import ADAPTER_FILES, WEIGHT_FILES, ArtifactReader, FileResolver, is_onnx
from models.hub import HubFileResolver
from models.labels import LabelFile
from models.ood import OOD_DETECTOR_FILE
from models.training_record import TRAINING_RECORD_FILE

MODEL_ALIASES = {"mixer-imagenet": "timm/mixer_b16_224.miil_in21k_ft_in1k"}
BUNDLED_MODEL = "mixer-cifar10"
WEIGHT_FILE_SUFFIXES = (".safetensors", ".pth", ".pt", ".bin", ".ckpt", ".tar", ".onnx", ".pt2")
LABEL_FILES = (
    *("labels.txt", "classes.txt", "class_names.txt", "synset.txt", "labels.json"),
    *("classes.json", "class_names.json", "class_to_idx.json", "index_to_name.json"),
)
VOCABULARY_FILES = ("tokenizer.json", "vocab.json", "merges.txt", "spiece.model")
TOKENIZER_CONFIG_FILES = ("tokenizer_config.json", "special_tokens_map.json")
HUB_NAME_PATTERN = re.compile(r"(?P<repository>\w[\w.-]*/\w[\w.-]*)(@(?P<revision>.+))?")


@dataclass(frozen=True)
class PeftAdapter:
    """A PEFT adapter: updates to the weights of a base model."""

    config: dict[str, Any]
    filename: str
    content: bytes = field(repr=False)


@dataclass(frozen=True)
class ModelArtifacts:
    """An in-memory snapshot of a model's files."""

    spec: str
    # Sent to clients, so never a path.
    name: str
    # By filename: one file, its shards, or an ONNX graph followed by its external data files.
    weight_files: dict[str, bytes] = field(repr=False)
    # The timm or transformers `config.json`, and the image processor's config. Empty if absent.
    config: dict[str, Any]
    processor_config: dict[str, Any]
    # The parsed contents of other files in the model directory, by filename.
    sidecar_metadata: dict[str, Any]
    adapter: PeftAdapter | None
    # The file passed as --labels, and the label file in the model directory.
    label_file: LabelFile | None
    sidecar_label_file: LabelFile | None
    # The serialized `OodDetector` and `TrainingRecord`.
    ood_detector_bytes: bytes | None = field(repr=False)
    training_record_bytes: bytes | None = field(repr=False)
    # By filename. Empty except for a vision-language model.
    tokenizer_files: dict[str, bytes] = field(repr=False)

    @cached_property
    def sha256(self) -> str:
        """The checksum of the weights, including the adapter's."""
        digest = hashlib.sha256()
        for content in self.get_tensor_files():
            digest.update(content)
        return digest.hexdigest()

    @property
    def is_onnx(self) -> bool:
        return is_onnx(next(iter(self.weight_files.values())))

    def get_tensor_files(self) -> list[bytes]:
        """Return the contents of the weight files, followed by the adapter's."""
        return [*self.weight_files.values(), *([self.adapter.content] if self.adapter else [])]


def read_artifacts(spec: str, label_file: Path | None = None) -> ModelArtifacts:
    labels = LabelFile.from_path(label_file) if label_file else None
    with translate_load_errors(spec):
        return replace(_read_model_files(spec), label_file=labels)


def _read_model_files(spec: str, is_base_model: bool = False) -> ModelArtifacts:
    name, resolver, selected_file = _resolve_spec(spec)
    reader = ArtifactReader(resolver)
    has_config = reader.has_file("config.json", query_hub=True)
    config = reader.read_json("config.json") if has_config else {}
    sidecar_metadata = {}
    if config and not (is_timm_config(config) or is_transformers_config(config)):
        sidecar_metadata = {"config.json": config}
        config = {}
    if is_transformers_config(config) and config["model_type"].startswith("siglip2"):
        raise ModelError(
            f"model_type {config['model_type']} is SigLIP 2 NaFlex, whose variable input size is "
            "not supported; use a fixed-resolution checkpoint, such as "
            "google/siglip2-base-patch16-224."
        )
    if selected_file and not (config and selected_file in (*WEIGHT_FILES, *ADAPTER_FILES)):
        name = posixpath.basename(selected_file)
    if selected_file in ADAPTER_FILES:
        selected_file = None
    # Read the small files first: once the weights are cached, the Hub is not queried for them.
    is_mixserve_model = "mixserve_format" in config
    has_training_record = is_mixserve_model and config.get("training")
    adapter = None if is_mixserve_model else _read_adapter(reader)
    artifacts = ModelArtifacts(
        spec,
        name,
        weight_files={},
        config=config,
        processor_config={}
        if is_timm_config(config)
        else _read_processor(reader, is_transformers_config(config)),
        sidecar_metadata=sidecar_metadata | ({} if config else _read_sidecar_metadata(reader)),
        adapter=adapter,
        label_file=None,
        sidecar_label_file=None if is_mixserve_model else _read_label_file(reader),
        ood_detector_bytes=reader.read_bytes(OOD_DETECTOR_FILE)
        if config.get("familiarity")
        else None,
        training_record_bytes=reader.read_bytes(TRAINING_RECORD_FILE)
        if has_training_record
        else None,
        tokenizer_files=_read_tokenizer(reader)
        if is_vision_language_config(config) and not adapter
        else {},
    )
    weight_file = (
        selected_file or config.get("transformers_weights") or reader.find_first_file(WEIGHT_FILES)
    )
    if not (weight_file or adapter) and reader.has_file("open_clip_config.json"):
        raise ModelError(OPEN_CLIP_MESSAGE)
    if adapter and is_base_model:
        raise ModelError(f"base model {spec} also has an adapter; merge that adapter first.")
    if adapter and not weight_file:
        artifacts = _add_base_model(artifacts, adapter)
    else:
        artifacts = replace(
            artifacts, weight_files=reader.read_weights(weight_file or WEIGHT_FILES[0])
        )
        if not (selected_file or config or artifacts.is_onnx):
            raise ModelError(
                "the directory has no timm or transformers config.json; "
                "pass the path of the weight file, with --architecture."
            )
    reader.check_unchanged()
    if adapter and (artifacts.is_onnx or selected_file not in (None, *WEIGHT_FILES)):
        raise ModelError(
            f"the directory also contains the adapter {adapter.filename}, which may or may not "
            "be merged into the weights; move one of them to another directory."
        )
    return artifacts


def _read_adapter(reader: ArtifactReader) -> PeftAdapter | None:
    # Another library may have populated the cache without this file.
    if not reader.has_file("adapter_config.json", query_hub=True):
        return None
    filename = reader.find_first_file(ADAPTER_FILES) or ADAPTER_FILES[0]
    return PeftAdapter(
        reader.read_json("adapter_config.json"), filename, reader.read_bytes(filename)
    )


def _add_base_model(artifacts: ModelArtifacts, adapter: PeftAdapter) -> ModelArtifacts:
    """Return `artifacts` with the base model's weights, and any other files the adapter lacks."""
    spec = adapter.config.get("base_model_name_or_path")
    if not spec:
        raise ModelError(
            "adapter_config.json has no base_model_name_or_path; "
            "copy the base model's files into the adapter's directory."
        )
    revision = adapter.config.get("revision")
    if revision and not Path(spec).exists():
        spec = f"{spec}@{revision}"
    try:
        base = _read_model_files(spec, is_base_model=True)
    except ModelError as error:
        raise ModelError(f"the adapter's base model {spec} failed to load: {error}") from error
    return replace(
        artifacts,
        weight_files=base.weight_files,
        config=artifacts.config or base.config,
        processor_config=artifacts.processor_config or base.processor_config,
        sidecar_label_file=artifacts.sidecar_label_file or base.sidecar_label_file,
    )


def _read_processor(reader: ArtifactReader, is_required: bool) -> dict[str, Any]:
    """Read the image processor's config. As in transformers, processor_config.json has priority."""
    combined_file = "processor_config.json"
    image_file = "preprocessor_config.json"
    query_hub = is_required and not (reader.has_file(combined_file) or reader.has_file(image_file))
    if reader.has_file(combined_file, query_hub):
        nested_config = reader.read_json(combined_file).get("image_processor")
        if nested_config:
            return dict(nested_config)
    return reader.read_json(image_file) if reader.has_file(image_file, is_required) else {}


def _read_tokenizer(reader: ArtifactReader) -> dict[str, bytes]:
    # Another program may have populated the cache with only the weights.
    query_hub = not any(map(reader.has_file, VOCABULARY_FILES))
    filenames = (*TOKENIZER_CONFIG_FILES, *VOCABULARY_FILES)
    return {name: reader.read_bytes(name) for name in filenames if reader.has_file(name, query_hub)}


def _read_sidecar_metadata(reader: ArtifactReader) -> dict[str, Any]:
    """Read the metadata files written by timm's training script, Lightning and Custom Vision."""
    sidecar_metadata = {}
    for filename in filter(reader.has_file, ("args.yaml", "hparams.yaml")):
        import yaml

        try:
            # `BaseLoader` ignores tags, so every scalar is loaded as a string.
            sidecar_metadata[filename] = yaml.load(reader.read_bytes(filename), yaml.BaseLoader)
        except yaml.YAMLError as error:
            raise ModelError(
                f"{filename} is not valid YAML ({get_first_line(error)}); correct it."
            ) from error
    filename = "metadata_properties.json"
    if reader.has_file(filename):
        sidecar_metadata[filename] = reader.read_json(filename)
    return sidecar_metadata


def _read_label_file(reader: ArtifactReader) -> LabelFile | None:
    filename = next(filter(reader.has_file, LABEL_FILES), None)
    return LabelFile.from_path(reader.get_path(filename)) if filename else None


def is_timm_config(config: dict[str, Any]) -> bool:
    return "architecture" in config and ("pretrained_cfg" in config or "crop_pct" in config)


def is_transformers_config(config: dict[str, Any]) -> bool:
    return "model_type" in config and not is_timm_config(config)


def is_vision_language_config(config: dict[str, Any]) -> bool:
    """Return whether `config` describes a full CLIP or SigLIP model, not a derived classifier."""
    is_classifier = any("Classification" in name for name in config.get("architectures") or ())
    return config.get("model_type") in ("clip", "siglip") and not is_classifier


def _resolve_spec(spec: str) -> tuple[str, FileResolver, str | None]:
    """Return the model's name, its file resolver, and the weight file if `spec` names one."""
    if spec == BUNDLED_MODEL:
        return BUNDLED_MODEL, _create_local_resolver(Path(weights.__file__).parent), None
    spec = MODEL_ALIASES.get(spec, spec)
    path = Path(spec).expanduser()
    if spec and path.is_dir():
        return path.resolve().name, _create_local_resolver(path), None
    if path.is_file():
        # Optimum and Transformers.js store graphs in `onnx/`, one level below config.json.
        directory = path.absolute().parent
        root = directory.parent
        has_config = path.with_name("config.json").exists()
        if directory.name == "onnx" and not has_config and (root / "config.json").is_file():
            return root.resolve().name, _create_local_resolver(root), f"onnx/{path.name}"
        return path.parent.resolve().name, _create_local_resolver(path.parent), path.name
    match = HUB_NAME_PATTERN.fullmatch(spec)
    if match and path.suffix not in WEIGHT_FILE_SUFFIXES:
        return spec, HubFileResolver(match["repository"], match["revision"]).resolve_path, None
    raise ModelError(
        f"no such file or directory; pass an existing path, {BUNDLED_MODEL}, "
        f"{', '.join(MODEL_ALIASES)} or a Hub repository as owner/name."
    )


def _create_local_resolver(directory: Path) -> FileResolver:
    def resolve_path(filename: str, allow_download: bool = True) -> Path | None:
        path = directory / filename
        return path if path.is_file() else None

    return resolve_path
