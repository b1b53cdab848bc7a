"""Serve many architectures with random weights, and compare each with its source library.

Each model is saved in its library's default format, and then with each of `SAVE_VARIANTS`. Run
`python -m benchmarks.architectures [NAME ...]`, where NAME is a model or a save variant as printed.
"""

import logging
import sys
import tempfile
from collections import Counter
from functools import partial
from pathlib import Path

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from models.errors import ModelError, get_first_line
from models.loading import load_model
from testkit.architectures import (
    build_library_inputs,
    compare_with_library,
    save_timm_model,
    save_torchvision_model,
    save_transformers_model,
)
from testkit.other_saves import SAVE_VARIANTS

MIN_SERVED_FRACTION = 0.9
TIMM_MODELS = """
resnet10t efficientnet_b0 swin_tiny_patch4_window7_224 resmlp_12_224 gmlp_ti16_224 mixer_s32_224
gmixer_12_224 vit_tiny_patch16_224 deit_tiny_distilled_patch16_224 levit_128s convnext_atto
convnextv2_atto mobilenetv2_035 mobilenetv3_small_050 mobilenetv4_conv_small_035 regnety_002
tf_efficientnet_lite0 ghostnet_050 mobilevit_xxs mobilevitv2_050 edgenext_xx_small poolformer_s12
pvt_v2_b0 xcit_nano_12_p16_224 pit_ti_224 coat_lite_tiny crossvit_tiny_240 convit_tiny
efficientformerv2_s0 efficientvit_b0 efficientvit_m0 fastvit_t8 repvit_m0_9 tiny_vit_5m_224
eva02_tiny_patch14_224 dla46_c hgnetv2_b0 starnet_s050 fasternet_t0 mobileone_s0 rexnet_100
mambaout_femto maxvit_pico_rw_256 test_nfnet
"""
TORCHVISION_MODELS = {
    "resnet18": {},
    "squeezenet1_1": {},
    "densenet121": {},
    "shufflenet_v2_x0_5": {},
    "mobilenet_v3_small": {},
    "vit_b_32": {},
    "inception_v3": {"transform_input": True, "init_weights": False},
}
IMAGENET = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
ENCODER = {"hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
VIT = {**ENCODER, "intermediate_size": 96}
STAGES = {"hidden_sizes": [16, 32, 48, 64], "depths": [1, 1, 2, 1]}
SWIN = {"embed_dim": 24, "depths": [2, 2, 2, 2], "num_heads": [1, 2, 4, 8]}
CONVNEXT = {"size": {"shortest_edge": 224}, "crop_pct": 0.875, "resample": 3, **IMAGENET}
BICUBIC = {"size": 224, "resample": 3, **IMAGENET}
DINO = {**BICUBIC, "size": {"shortest_edge": 256}, "crop_size": 224}
MOBILEVIT = {"size": {"shortest_edge": 288}, "crop_size": 256, "resample": 2}
EFFICIENTNET = {
    "size": 224,
    "resample": 0,
    "include_top": True,
    "image_mean": IMAGENET["image_mean"],
    "image_std": [0.47853944, 0.4732864, 0.47434163],
}
B0 = {"width_coefficient": 1.0, "depth_coefficient": 1.0, "hidden_dim": 1280, "image_size": 224}
# Arguments of `save_transformers_model`: the model's class and config, then the processor's.
TRANSFORMERS_MODELS = {
    "resnet": ("ResNet", STAGES, "ConvNext", CONVNEXT),
    "convnext": ("ConvNext", STAGES, "ConvNext", CONVNEXT),
    "vit": ("ViT", VIT, "ViT", {}),
    "dinov2": ("Dinov2", {**ENCODER, "image_size": 518, "patch_size": 14}, "Bit", DINO),
    "swin": ("Swin", SWIN, "ViT", BICUBIC),
    "swinv2": (
        "Swinv2",
        {**SWIN, "image_size": 256, "window_size": 8},
        "ViT",
        {**BICUBIC, "size": 256},
    ),
    "deit": ("DeiTForImageClassificationWithTeacher", VIT, "DeiT", IMAGENET),
    "levit": ("LevitForImageClassificationWithTeacher", {"depths": [1, 1, 1]}, "Levit", {}),
    "poolformer": ("PoolFormer", STAGES, "PoolFormer", {}),
    "siglip": ("Siglip", {"vision_config": VIT}, "Siglip", {}),
    "clip": ("CLIP", {"vision_config": VIT}, "CLIP", {}),
    "mobilevit": ("MobileViT", {"hidden_sizes": [32, 48, 64]}, "MobileViT", MOBILEVIT),
    "efficientnet": ("EfficientNet", B0, "EfficientNet", EFFICIENTNET),
    "mobilenet_v2": ("MobileNetV2", {"depth_multiplier": 0.35}, "MobileNetV2", {}),
    "beit": (
        "Beit",
        {**VIT, "use_relative_position_bias": True},
        "Beit",
        {"size": 224, "resample": 2, "do_center_crop": False},
    ),
    "segformer": ("Segformer", {}, "Segformer", BICUBIC),
}
# For each `include` value, the name prefixes of the models that must support it.
MODEL_PREFIXES_BY_INCLUDE = {
    "heatmap": ("resnet", "efficientnet", "swin", "resmlp", "gmlp"),
    "patch_shapes": ("mixer", "gmixer", "resmlp", "gmlp", "vit", "dinov2", "swin"),
    "embedding": ("",),
}


def generate_cases():
    """Yield each model's name, and a function that saves the model to a directory."""
    for name, arguments in TRANSFORMERS_MODELS.items():
        yield (
            f"transformers:{name}",
            lambda directory, arguments=arguments: save_transformers_model(directory, *arguments),
        )
    for name in TIMM_MODELS.split():
        yield f"timm:{name}", partial(save_timm_model, name=name)
    for name, arguments in TORCHVISION_MODELS.items():
        yield f"torchvision:{name}", partial(save_torchvision_model, name=name, **arguments)


@torch.no_grad()
def find_network_failures(saved):
    """Yield a message for a wrong multiply-add count, or an error in a GPU's bf16 module."""
    model = load_model(saved.settings["model"], architecture=saved.settings.get("architecture"))
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as flop_counter:
        saved.module.requires_grad_(False)(build_library_inputs(saved)[:1])
    actual = model.metadata.multiply_adds
    expected = flop_counter.get_total_flops() // 2
    if actual != expected:
        yield f"multiply_adds is {actual}, but torch counts {expected}"
    pixels = torch.full((1, *model.network.crop_shape), 99, dtype=torch.uint8)
    try:
        model.network.copy_to_device("cpu", "bf16")(pixels)
    except RuntimeError as error:
        yield f"the bf16 forward pass failed ({get_first_line(error)})"


def check_model(name, save_model, save_variant):
    """Return a status and its details. If set, `save_variant` converts the saved model.

    The status is None if `save_variant` does not apply to the model.
    """
    with tempfile.TemporaryDirectory() as directory:
        saved = save_model(Path(directory))
        if save_variant and not save_variant(saved, Path(directory)):
            return None, "its library does not support this save variant"
        try:
            comparison = compare_with_library(saved, Path(directory))
        except ModelError as error:
            return "rejected", str(error)
        failures = list(comparison.failures)
        if not save_variant:
            failures += find_network_failures(saved)
            for include, prefixes in MODEL_PREFIXES_BY_INCLUDE.items():
                is_required = name.partition(":")[2].startswith(prefixes)
                if is_required and include not in comparison.includes:
                    failures.append(f"include={include} is not supported")
    status = "FAILED" if failures else "served by torch" if comparison.fallback_reason else "served"
    details = [
        comparison.backend,
        comparison.fallback_reason,
        ",".join(comparison.includes),
        f"batch size {comparison.max_batch_size}",
        f"relative error {comparison.relative_error:.1g}",
        *failures,
    ]
    return status, "; ".join(filter(None, details))


def main(names):
    # Log only the warnings that give the cause of a fallback. The others repeat the printed rows.
    logging.getLogger("mixserve").addFilter(lambda record: record.msg.startswith("Using"))
    save_variants = {"default": None} | {variant.__name__: variant for variant in SAVE_VARIANTS}
    selected_variants = [name for name in save_variants if name in names] or save_variants
    selected_models = set(names) - save_variants.keys()
    counts_by_variant = {}
    for variant_name in selected_variants:
        for name, save_model in generate_cases():
            if selected_models and name not in selected_models:
                continue
            # Only transformers has processors. Skip the others early: building a model is slow.
            if variant_name == "save_combined_processor" and not name.startswith("transformers"):
                continue
            try:
                status, details = check_model(name, save_model, save_variants[variant_name])
            except Exception as error:  # One failure must not abort the sweep.
                status = "FAILED"
                details = f"raised {error!r}"
            if status:
                counts_by_variant.setdefault(variant_name, Counter())[status] += 1
                print(f"{name:42} {variant_name:23} {status:15} {details}", flush=True)
    total_counts = sum(counts_by_variant.values(), Counter())
    for variant_name, counts in {**counts_by_variant, "all": total_counts}.items():
        breakdown = ", ".join(f"{count} {status}" for status, count in counts.items())
        print(f"{variant_name}: {counts.total()} models; {breakdown}")
    served_count = total_counts["served"] + total_counts["served by torch"]
    min_served_count = MIN_SERVED_FRACTION * total_counts.total()
    return int(total_counts["FAILED"] > 0 or not served_count or served_count < min_served_count)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
