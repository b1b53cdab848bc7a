"""Select unset dimensions and hyperparameters from the data set and the device."""

import logging
import random
import shutil
import statistics
from dataclasses import dataclass, replace
from pathlib import Path

from app.errors import UsageError
from app.images.crops import Crop
from app.pipeline.bulk import decode_files
from app.training.mixer.augment import FULL_STRENGTH_EPOCHS
from app.training.mixer.dataset import MixerDataset
from app.training.mixer.dimensions import MixerDimensions
from app.training.options import TrainingOptions
from models.mixer import MixerConfig
from models.preprocessing import Preprocessing

logger = logging.getLogger("mixserve")

SAMPLE_IMAGE_COUNT = 32
# Forward multiply-accumulates (MACs) in a default run. The CPU's take 5 to 10 minutes on 2 cores.
CPU_MAC_BUDGET = 2.5e12
GPU_MAC_BUDGET = 2e15


@dataclass(frozen=True)
class TrainingPlan:
    """The hyperparameters of a run. The field names are keys in checkpoints."""

    epochs: int
    batch_size: int
    learning_rate: float
    augmentation: float
    flip: bool
    compile: bool
    seed: int
    fine_tuning: bool

    def format_summary(self) -> str:
        return (
            f"{self.epochs} epochs, batch {self.batch_size}, learning rate {self.learning_rate:g}, "
            f"augmentation {self.augmentation:.2g}, {'flips' if self.flip else 'no flips'}"
            f"{', compiled' if self.compile else ''}"
        )


def choose_mixer_config(
    paths_by_class: dict[str, list[Path]], dimensions: MixerDimensions, device: str
) -> MixerConfig:
    is_cpu = device == "cpu"
    max_size = 64 if is_cpu else 128
    image_size = dimensions.image_size or min(_estimate_median_side(paths_by_class), max_size)
    # About 8 patches per side on a CPU, and 16 on a GPU.
    patch_size = dimensions.patch_size or max(4, image_size // (8 if is_cpu else 16))
    if dimensions.image_size:
        patch_size = max(size for size in range(1, patch_size + 1) if image_size % size == 0)
    elif dimensions.grid_size:
        image_size = max(image_size // dimensions.grid_size, 1) * dimensions.grid_size
    else:
        image_size = max(image_size // patch_size, 2) * patch_size
    width = dimensions.width or (64 if is_cpu else 256)
    default_config = MixerConfig(patch_size, 4 if is_cpu else 8, width, 1, 2 * width, image_size)
    config = dimensions.build_config(default_config)
    if not (dimensions.token_mlp or dimensions.preset):
        config = replace(config, token_mlp=2 * config.patch_count)
    return replace(config, num_classes=len(paths_by_class))


def choose_plan(
    options: TrainingOptions, config: MixerConfig, dataset: MixerDataset, device: str
) -> TrainingPlan:
    is_fine_tuning = options.base_model is not None
    image_count = len(dataset.training_indices)
    if options.flip is None and dataset.mirrored_classes:
        first, second = (dataset.class_names[target] for target in dataset.mirrored_classes)
        logger.info(f"Disabling horizontal flips: class {first} is the mirror image of {second}")
    mac_budget = CPU_MAC_BUDGET if device == "cpu" else GPU_MAC_BUDGET
    hidden_width = config.token_mlp + config.channel_mlp
    macs_per_epoch = (
        image_count * config.depth * 2 * config.patch_count * config.width * hidden_width
    )
    max_epochs = 30 if is_fine_tuning else 100
    epochs = options.epochs or max(3, min(round(mac_budget / macs_per_epoch), max_epochs))
    batch_size = options.batch_size or (128 if image_count >= 5000 else 32)
    augmentation = min(1.0, epochs / FULL_STRENGTH_EPOCHS)
    should_compile = epochs * macs_per_epoch > 2 * mac_budget and shutil.which("g++") is not None
    # Wider layers need a lower learning rate.
    learning_rate = (1e-3 if is_fine_tuning else 6e-3) * min(1, 128 / config.width)
    return TrainingPlan(
        epochs=epochs,
        batch_size=min(batch_size, image_count),
        learning_rate=options.learning_rate or learning_rate,
        augmentation=augmentation if options.augmentation is None else options.augmentation,
        flip=not dataset.mirrored_classes if options.flip is None else options.flip,
        compile=should_compile if options.compile is None else options.compile,
        seed=options.seed,
        fine_tuning=is_fine_tuning,
    )


def _estimate_median_side(paths_by_class: dict[str, list[Path]]) -> int:
    """Return the median length in pixels of the shorter side, over a sample of the images."""
    paths = [path for class_paths in paths_by_class.values() for path in class_paths]
    sample = random.Random(0).sample(paths, min(SAMPLE_IMAGE_COUNT, len(paths)))
    results = decode_files(sample, Preprocessing(size=1))
    shorter_sides = [min(crop.size) for _, crop in results if isinstance(crop, Crop)]
    if not shorter_sides:
        raise UsageError(
            f"None of the {len(sample)} sampled images could be read. "
            f"To see the error, run `mixserve predict {sample[0]}`."
        )
    return int(statistics.median(shorter_sides))
