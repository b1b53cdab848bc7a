import argparse
from dataclasses import replace

from pydantic import PositiveInt

from app.cli.flags import add_flags, read_flags
from app.cli.text_tables import print_table
from app.errors import UsageError
from app.settings import ModelSettings
from app.telemetry.progress import escape_unprintable
from app.training.mixer.dimensions import MixerDimensions
from models.metadata import LayerProfile, PatchShapes

# A title, the layers, and the patch embedding if there is one.
ModelSummary = tuple[str, list[LayerProfile], PatchShapes | None]


class SummaryDimensions(MixerDimensions):
    channels: PositiveInt | None = None
    """number of input channels"""
    num_classes: PositiveInt | None = None
    """number of output classes"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_flags(parser, SummaryDimensions, "dimensions, instead of a model (defaults: B/16)")
    add_flags(parser, ModelSettings, "model")


def run_command(arguments: argparse.Namespace) -> int:
    settings = read_flags(arguments, ModelSettings)
    if "model" in arguments:
        vars(arguments).pop("image_size", None)
    dimensions = read_flags(arguments, SummaryDimensions)
    if dimensions.has_overrides() and "model" in arguments:
        raise UsageError(
            "--model determines the dimensions; pass --model or dimension flags, not both."
        )

    from app.engine.devices import choose_device

    choose_device(settings.device)
    title, layers, shapes = (
        _summarize_dimensions(dimensions)
        if dimensions.has_overrides()
        else _summarize_loaded_model(settings)
    )
    print(f"{escape_unprintable(title)}\n")
    print_table(
        ["Layer", "Output shape", "Parameters", "Multiply-adds"],
        [
            [layer.name, str(layer.output_shape), layer.parameters, layer.multiply_adds]
            for layer in layers
        ],
    )
    print()
    if shapes:
        print(f"Patches of {shapes.patch_size} px: ", end="")
        print(shapes.input, shapes.projected, shapes.tokens, sep=" -> ")
    print(f"Parameters: {sum(layer.parameters for layer in layers):,}")
    print(f"Multiply-adds: {sum(layer.multiply_adds for layer in layers):,}")
    return 0


def _summarize_loaded_model(settings: ModelSettings) -> ModelSummary:
    from app.pipeline.loading import build_load_options
    from models.artifacts import read_artifacts
    from models.loading import build_model

    artifacts = read_artifacts(settings.model, settings.labels)
    options = replace(build_load_options(settings), head_activation=settings.head_activation)
    metadata = build_model(artifacts, options).metadata
    output_shape = [1, len(metadata.labels.names)]
    layers = metadata.layers or [
        LayerProfile("(ONNX graph)", output_shape, metadata.parameter_count, 0)
    ]
    return metadata.name, layers, metadata.patch_shapes


def _summarize_dimensions(dimensions: SummaryDimensions) -> ModelSummary:
    import torch

    from models.mixer import PRESETS, MlpMixer
    from models.structure import StructureInspector
    from models.summary import profile_layers

    config = dimensions.build_config(PRESETS["B/16"])
    if not (dimensions.width or dimensions.preset):
        config = replace(config, width=config.channels * config.patch_size**2)
    # Meta tensors have shapes but no storage, so even H/14 allocates no memory.
    with torch.device("meta"):
        mixer = MlpMixer(config)
        images = torch.zeros(1, config.channels, config.image_size, config.image_size)
    with StructureInspector(mixer, images) as tracer:
        layers, _ = profile_layers(mixer, images)
    return f"Mixer: {config.format_dimensions()}", layers, tracer.patch_shapes
