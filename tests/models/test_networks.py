"""The MLP-Mixer implementation, its patch embedding, and layer profiling."""

from dataclasses import replace

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from models.errors import ModelError
from models.loading import load_model
from models.mixer import PRESETS, MixerConfig, MlpMixer
from models.patches import PatchEmbedding
from models.summary import profile_layers


def build_meta_mixer(config):
    """Build a Mixer on the meta device, which allocates no memory for the weights."""
    with torch.device("meta"):
        return MlpMixer(config)


def profile_mixer(config):
    layers, _ = profile_layers(build_meta_mixer(config), torch.zeros(1, 3, 224, 224, device="meta"))
    return layers


def count_parameters(config):
    return sum(layer.parameters for layer in profile_mixer(config))


@pytest.mark.parametrize(
    ("options", "kernel_size", "projected_shape", "token_shape"),
    [
        ({"patch_size": 16}, 16, (1, 768, 14, 14), (1, 196, 768)),
        ({"grid_size": 16}, 14, (1, 588, 16, 16), (1, 256, 588)),
        ({"patch_size": 16, "width": 512}, 16, (1, 512, 14, 14), (1, 196, 512)),
    ],
)
def test_patch_embedding_has_expected_shapes(options, kernel_size, projected_shape, token_shape):
    stem = PatchEmbedding(224, **options)
    images = torch.zeros(1, 3, 224, 224)
    assert stem.proj.kernel_size == (kernel_size, kernel_size)
    assert stem.proj(images).shape == projected_shape
    assert stem(images).shape == token_shape


def test_input_size_error_names_actual_and_expected_sizes():
    with pytest.raises(ValueError, match=r"200 x 100 .* 224 x 224"):
        PatchEmbedding(224, patch_size=16)(torch.zeros(1, 3, 100, 200))


@pytest.mark.parametrize("options", [{"patch_size": 15}, {}, {"patch_size": 16, "grid_size": 14}])
def test_invalid_patch_options_are_rejected(options):
    with pytest.raises(ModelError):
        PatchEmbedding(224, **options)


@pytest.mark.parametrize(
    ("preset", "expected_millions"),
    {"S/32": 19, "S/16": 18, "B/32": 60, "B/16": 59, "L/32": 206, "L/16": 207, "H/14": 431}.items(),
)
def test_preset_parameter_count_matches_paper(preset, expected_millions):
    network = build_meta_mixer(PRESETS[preset])
    head_parameter_count = network.head.weight.numel() + network.head.bias.numel()
    assert round((network.parameter_count - head_parameter_count) / 1e6) == expected_millions


def test_profiled_parameter_counts_are_exact():
    assert count_parameters(PRESETS["B/16"]) == 59_880_472
    assert count_parameters(replace(PRESETS["S/16"], depth=1)) == 3_110_316


def test_multiply_adds_match_torch_flop_counter():
    network = build_meta_mixer(PRESETS["B/16"])
    with FlopCounterMode(display=False) as counter:
        network(torch.zeros(1, 3, 224, 224, device="meta"))
    multiply_adds = sum(layer.multiply_adds for layer in profile_mixer(PRESETS["B/16"]))
    assert 2 * multiply_adds == counter.get_total_flops()


def test_summary_counts_every_vit_parameter(small_vit):
    model = load_model(str(small_vit))
    expected = sum(parameter.numel() for parameter in model.network.parameters())
    assert model.metadata.parameter_count == expected


def test_dropout_is_active_only_in_training_mode():
    network = MlpMixer(MixerConfig(4, 1, 8, 8, 8, image_size=8, dropout=0.5))
    images = torch.rand(1, 3, 8, 8)
    network.train()
    assert not torch.equal(network(images), network(images))
    network.eval()
    assert torch.equal(network(images), network(images))
