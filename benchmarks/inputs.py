"""The images and models that the benchmarks use."""

import shutil
from functools import cache, partial

import numpy as np
import timm
import torch
from PIL import Image, ImageEnhance, ImageOps

from testkit.images import CAT_PATH, encode_image
from testkit.servers import REPO_ROOT

BENCH_DIRECTORY = REPO_ROOT / "build" / "bench"
# The name of both the simulated GPU and the model that runs on it.
SIMULATED = "simulated"
# Each test image's (width, height), and its target JPEG size in bytes.
TEST_IMAGES = {"web": ((500, 375), 100_000), "phone": ((4032, 3024), 3_800_000)}


def resize_with_noise(path, size, noise_std):
    """Resize and add sensor noise, without which an upscaled image decodes atypically fast."""
    pixels = np.asarray(Image.open(path).convert("RGB").resize(size, Image.Resampling.BICUBIC))
    noise = np.random.default_rng(0).standard_normal((size[1], size[0], 1), np.float32)
    return Image.fromarray((pixels + noise_std * noise).clip(0, 255).astype(np.uint8))


@cache
def load_test_image(name):
    """Return the JPEG for a key of `TEST_IMAGES`, and create it on first use."""
    path = BENCH_DIRECTORY / f"{name}.jpg"
    if not path.exists():
        size, target_bytes = TEST_IMAGES[name]
        # Bisect for the noise level at which the JPEG has `target_bytes`.
        min_std, max_std = 0.0, 24.0
        for _ in range(7):
            noise_std = (min_std + max_std) / 2
            data = encode_image(resize_with_noise(CAT_PATH, size, noise_std), "JPEG", quality=92)
            if len(data) < target_bytes:
                min_std = noise_std
            else:
                max_std = noise_std
        BENCH_DIRECTORY.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
    return path.read_bytes()


def generate_augmented_crops(image, size, crop_count):
    """Yield crops that vary in position, scale, mirroring, saturation, brightness and contrast."""
    generator = np.random.default_rng(0)
    for index in range(crop_count):
        scale = generator.uniform(0.4, 1)
        left, top = generator.uniform(0, 1 - scale, 2)
        box = np.array([left, top, left + scale, top + scale]) * (image.size * 2)
        crop = image.resize(size, Image.Resampling.BICUBIC, tuple(box))
        for enhancer in (ImageEnhance.Color, ImageEnhance.Brightness, ImageEnhance.Contrast):
            crop = enhancer(crop).enhance(generator.uniform(0.6, 1.4))
        yield ImageOps.mirror(crop) if index % 2 else crop


def create_if_missing(path, write_output):
    """Return `path`. If it is missing, call `write_output` with a temporary path, and rename that.

    The rename is atomic, so an interrupted run leaves no partial output at `path`.
    """
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary_path = path.with_name(f"partial-{path.name}")
        shutil.rmtree(temporary_path, ignore_errors=True)
        write_output(temporary_path)
        temporary_path.rename(path)
    return path


def get_calibration_directory():
    def write_images(directory):
        directory.mkdir()
        source_image = resize_with_noise(CAT_PATH, (900, 600), 6)
        for index, crop in enumerate(generate_augmented_crops(source_image, (480, 360), 32)):
            crop.save(directory / f"{index}.jpg", quality=90)

    return create_if_missing(BENCH_DIRECTORY / "calibration", write_images)


def get_model_directory(name, use_random_weights=None):
    """Return the directory of the model `name`, and create it on first use.

    `use_random_weights` affects only ResNet-50, and does not change the compute cost. It defaults
    to True if there is a GPU, because `make gpu-check` runs offline.
    """
    if use_random_weights is None:
        use_random_weights = torch.cuda.is_available()
    if name == "bundled":
        return REPO_ROOT / "weights"
    if name == SIMULATED:
        return create_if_missing(BENCH_DIRECTORY / name, _write_small_mixer)
    if name == "mixer-b16":
        return create_if_missing(BENCH_DIRECTORY / name, _write_mixer)
    if name == "resnet50" and not use_random_weights:
        return create_if_missing(BENCH_DIRECTORY / name, _download_resnet)
    return create_if_missing(BENCH_DIRECTORY / f"{name}-random", partial(_write_random_model, name))


def _write_mixer(directory):
    from testkit import oracles

    oracles.save_timm_model(oracles.create_timm_mixer(oracles.GOOGLE_MIXER_NAME), directory)


def _write_small_mixer(directory):
    """Write a model that loads quickly, with Mixer-B/16's preprocessing and class count."""
    from testkit import oracles

    oracles.save_timm_model(oracles.create_small_timm_mixer(), directory)


def _download_resnet(directory):
    from huggingface_hub import hf_hub_download

    directory.mkdir()
    for filename in ("config.json", "model.safetensors"):
        shutil.copyfile(hf_hub_download("timm/resnet50.a1_in1k", filename), directory / filename)


@torch.no_grad()
def _write_random_model(name, directory):
    from testkit import oracles

    # Without running statistics at the input's scale, the output would not depend on the image.
    def calibrate_statistics(norm, inputs):
        norm.running_var.fill_(inputs[0].square().mean())

    torch.manual_seed(0)
    if name == "dinov2-small":
        # The input size that transformers uses, and a LayerScale that is not close to 0.
        options = {"img_size": 224, "num_classes": 1000, "init_values": 0.5}
        config_overrides = {"input_size": (3, 224, 224), "crop_pct": 0.875}
        model = timm.create_model(
            "vit_small_patch14_dinov2", pretrained_cfg_overlay=config_overrides, **options
        ).eval()
    else:
        model = timm.create_model(name.replace("-", "_")).eval()
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.weight.uniform_(0.4, 0.8)
            layer.bias.normal_(0, 0.1)
            layer.register_forward_pre_hook(calibrate_statistics)
    logits = model(oracles.build_timm_input(model, load_test_image("web")))
    # Logits with a standard deviation of 3 give the top-1 class a clear margin.
    model.get_classifier().weight.mul_(3 / logits.std())
    oracles.save_timm_model(model, directory)
