"""Serve a sample of architectures and compare with their libraries. `make sweep` covers more."""

import pytest
import torch

from models.loading import load_model
from testkit import architectures

ALL_INCLUDES = ["patch_shapes", "embedding", "heatmap"]
POOLED_INCLUDES = ["embedding", "heatmap"]


def assert_matches_library(saved, directory, expected_includes):
    comparison = architectures.compare_with_library(saved, directory)
    assert comparison.failures == []
    assert comparison.fallback_reason is None
    assert comparison.includes == [*expected_includes, "preview"]


@pytest.mark.parametrize(
    "config_overrides",
    [{"crop_mode": "border"}, {"input_size": (3, 96, 160)}, {"crop_pct": 1.15}],
    ids=["border", "not square", "padded"],
)
def test_preprocessing_matches_timm(tmp_path, config_overrides):
    saved = architectures.save_timm_model(tmp_path, "test_resnet", **config_overrides)
    assert_matches_library(saved, tmp_path, POOLED_INCLUDES)


def test_grayscale_model_matches_timm(tmp_path):
    config = {"input_size": (1, 160, 160), "mean": (0.4,), "std": (0.3,)}
    saved = architectures.save_timm_model(tmp_path, "test_convnext", {"in_chans": 1}, **config)
    assert_matches_library(saved, tmp_path, ["patch_shapes", "embedding"])


def test_sharded_checkpoint_matches_transformers(tmp_path):
    config = {"embed_dim": 16, "depths": [2, 1], "num_heads": [1, 2], "image_size": 112}
    saved = architectures.save_transformers_model(
        tmp_path, "Swin", config, "ViT", {"size": 112}, max_shard_size="30KB"
    )
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    assert_matches_library(saved, tmp_path, ALL_INCLUDES)


def test_distilled_model_averages_its_heads(tmp_path):
    class_name = "DeiTForImageClassificationWithTeacher"
    config = {"hidden_size": 24, "num_hidden_layers": 1, "intermediate_size": 48}
    saved = architectures.save_transformers_model(tmp_path, class_name, config, "DeiT", {})
    assert_matches_library(saved, tmp_path, ["patch_shapes", "embedding"])


def test_timm_wrapper_matches_transformers(tmp_path):
    saved = architectures.save_timm_wrapper(tmp_path, "test_resnet")
    assert_matches_library(saved, tmp_path, POOLED_INCLUDES)


def test_head_followed_by_activation_matches_torchvision(tmp_path):
    saved = architectures.save_torchvision_model(tmp_path, "squeezenet1_1")
    assert_matches_library(saved, tmp_path, ["embedding"])


def test_comparison_detects_incorrect_crop(tmp_path):
    saved = architectures.save_timm_model(tmp_path, "test_resnet")
    saved.settings["crop_pct"] = 0.85
    assert architectures.compare_with_library(saved, tmp_path).failures


def test_half_precision_copy_drops_tensors_cached_in_fp32(tmp_path):
    config = {"depths": [1, 1, 1], "hidden_sizes": [32, 48, 64]}
    architectures.save_transformers_model(tmp_path, "Levit", config, "Levit", {})
    network = load_model(str(tmp_path)).network.copy_to_device("cpu", "bf16")
    logits, _ = network(torch.zeros(1, *network.crop_shape, dtype=torch.uint8))
    assert logits.isfinite().all()
