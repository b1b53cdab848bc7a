"""Load MLP-Mixer checkpoints: a timm model directory, or a state dict in one of 3 key styles."""

import math
from dataclasses import replace
from typing import Any

import torch

from models.artifacts import ModelArtifacts
from models.errors import ModelError
from models.formats.common import (
    LoadedCheckpoint,
    LoadOptions,
    create_missing_head_error,
    parse_config_labels,
)
from models.formats.state_dicts import (
    load_strict_state_dict,
    rename_keys,
    strip_wrapper_prefix,
    unwrap_head,
)
from models.formats.tensor_files import StateDict, read_checkpoint
from models.formats.timm_config import (
    build_timm_preprocessing,
    get_pretrained_config,
    get_undeclared_fields,
    serialize_timm_model,
)
from models.labels import Labels
from models.mixer import MixerConfig, MlpMixer
from models.preprocessing import Preprocessing

MIXER_ARCHITECTURE = "mlp-mixer"
TIMM_EPS = 1e-6
TUTORIAL_EPS = 1e-5
TUTORIAL_KEY_SUBSTITUTIONS = {
    r"^to_(patch_)?embedding\.0\.": "stem.proj.",
    r"^mixer_blocks\.": "blocks.",
    r"\.token_mix(er)?\.0\.": ".norm1.",
    r"\.token_mix(er)?\.2\.": ".mlp_tokens.",
    r"\.channel_mix(er)?\.0\.": ".norm2.",
    r"\.channel_mix(er)?\.1\.": ".mlp_channels.",
    r"\.net\.0\.": ".fc1.",
    r"\.net\.3\.": ".fc2.",
    r"^layer_norm(al)?\.": "norm.",
    r"^mlp_head\.0\.": "head.",
}
STEM_KEYS = ("stem.proj.weight", "to_embedding.0.weight", "to_patch_embedding.0.weight")
# These `model_args` change the computation without changing any tensor's shape.
LAYER_TYPE_ARGUMENTS = ("act_layer", "norm_layer", "mlp_layer", "block_layer", "global_pool")


def is_standard_mixer(config: dict[str, Any]) -> bool:
    """Return whether a timm config.json describes a network that `MlpMixer` implements."""
    model_args = config.get("model_args") or {}
    _, height, width = get_pretrained_config(config).get("input_size", (3, 224, 224))
    is_standard = all(
        model_args.get(name) in (None, "gelu", "avg") for name in LAYER_TYPE_ARGUMENTS
    )
    return bool(config["architecture"].startswith("mixer_") and is_standard and height == width)


def load_checkpoint(artifacts: ModelArtifacts, options: LoadOptions) -> LoadedCheckpoint:
    """Load a Mixer from a timm model directory."""
    network = _build_mixer(read_checkpoint(artifacts).state_dict, options.new_head_class_count)
    config = network.config
    pretrained_config = get_pretrained_config(artifacts.config)
    preprocessing = build_timm_preprocessing(pretrained_config, config.channels, config.image_size)
    labels = (
        None
        if options.new_head_class_count
        else parse_config_labels(artifacts.config, config.num_classes)
    )
    checkpoint = _create_checkpoint(network, preprocessing, options)
    return replace(
        checkpoint, labels=labels, assumed_fields=get_undeclared_fields(artifacts.config) - {"size"}
    )


def load_mixer_state_dict(state_dict: StateDict, options: LoadOptions) -> LoadedCheckpoint:
    """Load a Mixer from a bare state dict, with the tutorial's preprocessing."""
    state_dict, wrapped_head_path = unwrap_head(
        strip_wrapper_prefix(state_dict, STEM_KEYS), "head", ()
    )
    network = _build_mixer(state_dict, options.new_head_class_count)
    defaults = Preprocessing(size=network.config.image_size)
    return replace(
        _create_checkpoint(network, defaults, options), wrapped_head_path=wrapped_head_path
    )


def _create_checkpoint(
    network: MlpMixer, preprocessing: Preprocessing, options: LoadOptions
) -> LoadedCheckpoint:
    preprocessing = preprocessing.replace(**options.overrides)
    config = network.config

    def serialize_model(labels: Labels, preprocessing: Preprocessing) -> dict[str, bytes]:
        return serialize_mixer(config, network.state_dict(), preprocessing, labels)

    return LoadedCheckpoint(
        network,
        MIXER_ARCHITECTURE,
        preprocessing,
        config.num_classes,
        config.channels,
        serializer=serialize_model,
    )


def _build_mixer(state_dict: StateDict, new_head_class_count: int | None) -> MlpMixer:
    """Build a Mixer from `state_dict`, inferring every dimension from the tensor shapes."""
    state_dict = strip_wrapper_prefix(state_dict, STEM_KEYS)
    eps = TIMM_EPS if STEM_KEYS[0] in state_dict else TUTORIAL_EPS
    state_dict = rename_keys(state_dict, TUTORIAL_KEY_SUBSTITUTIONS)
    if "stem.proj.weight" not in state_dict or "blocks.0.mlp_tokens.fc2.weight" not in state_dict:
        raise ModelError(
            "the checkpoint declares no architecture and is not an MLP-Mixer; specify one, "
            "such as --architecture resnet50 or --architecture torchvision:resnet50."
        )
    if new_head_class_count:
        # The saved model is served with timm's epsilon, so training must use it too.
        eps = TIMM_EPS
        head = torch.nn.Linear(len(state_dict["stem.proj.weight"]), new_head_class_count)
        state_dict |= head.state_dict(prefix="head.")
    if "head.weight" not in state_dict:
        backbone_prefixes = ("stem.", "blocks.", "norm.")
        unexpected_keys = [key for key in state_dict if not key.startswith(backbone_prefixes)]
        if unexpected_keys:
            raise ModelError(
                f"the checkpoint has {unexpected_keys[0]} instead of a Mixer's head.weight; "
                "export the model to ONNX."
            )
        raise create_missing_head_error()
    width, channel_count, patch_size, _ = state_dict["stem.proj.weight"].shape
    token_mlp_width, patch_count = state_dict["blocks.0.mlp_tokens.fc1.weight"].shape
    if state_dict["blocks.0.mlp_tokens.fc2.weight"].shape[1] * 2 == token_mlp_width:
        raise ModelError(
            "the checkpoint is a gMixer; specify its architecture, "
            "such as --architecture gmixer_24_224."
        )
    if math.isqrt(patch_count) ** 2 != patch_count:
        raise ModelError(
            f"the checkpoint's {patch_count} patches do not form a square grid; "
            "pass --architecture and --image-size."
        )
    config = MixerConfig(
        patch_size=patch_size,
        depth=len({key.split(".")[1] for key in state_dict if key.startswith("blocks.")}),
        width=width,
        token_mlp=token_mlp_width,
        channel_mlp=state_dict["blocks.0.mlp_channels.fc1.weight"].shape[0],
        image_size=math.isqrt(patch_count) * patch_size,
        channels=channel_count,
        num_classes=state_dict["head.weight"].shape[0],
        norm_eps=eps,
        stem_norm="stem.norm.weight" in state_dict,
    )
    with torch.device("meta"):
        network = MlpMixer(config)
    load_strict_state_dict(network, state_dict, "an MLP-Mixer")
    return network


def serialize_mixer(
    config: MixerConfig, state_dict: StateDict, preprocessing: Preprocessing, labels: Labels
) -> dict[str, bytes]:
    """Return the files of a timm model directory, with `model_args` for timm's `MlpMixer`."""
    hidden_widths = (config.token_mlp, config.channel_mlp)
    timm_config = {
        "architecture": f"mixer_patch{config.patch_size}_{config.image_size}",
        "num_features": config.width,
        "global_pool": "avg",
        "model_args": {
            "img_size": config.image_size,
            "in_chans": config.channels,
            "patch_size": config.patch_size,
            "num_blocks": config.depth,
            "embed_dim": config.width,
            "mlp_ratio": [_compute_mlp_ratio(hidden, config.width) for hidden in hidden_widths],
            "stem_norm": config.stem_norm,
        },
        "pretrained_cfg": {
            "fixed_input_size": True,
            "first_conv": "stem.proj",
            "classifier": "head",
        },
    }
    return serialize_timm_model(timm_config, state_dict, preprocessing, config.channels, labels)


def _compute_mlp_ratio(hidden_width: int, width: int) -> float:
    """Return `hidden_width / width`, plus one ULP if timm's truncation would lose a unit."""
    ratio = hidden_width / width
    return ratio if int(ratio * width) == hidden_width else math.nextafter(ratio, math.inf)
