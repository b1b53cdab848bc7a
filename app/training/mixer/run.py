"""Train a Mixer from scratch, or fine-tune all of its layers."""

import logging
from dataclasses import asdict, replace

import torch

from app.datasets.training_images import EMPTY_IMAGE_SET, get_backbone_images
from app.engine.devices import choose_device
from app.errors import UsageError
from app.hardware import count_available_cores
from app.settings import DeviceSettings
from app.telemetry.progress import Progress
from app.training.data_loading import TrainingSplits
from app.training.linear_probe import fit_linear_probe
from app.training.mixer.dataset import MixerDataset, load_dataset
from app.training.mixer.dimensions import MixerDimensions
from app.training.mixer.loop import DivergenceError, Trainer, evaluate_network
from app.training.mixer.plan import TrainingPlan, choose_mixer_config, choose_plan
from app.training.mixer.priors import add_priors
from app.training.options import TrainingOptions
from app.training.result import TrainingResult
from app.training.run_directory import RESTART_HINT, RunDirectory
from models.formats.mixer import serialize_mixer
from models.labels import Labels
from models.mixer import MixerConfig, MlpMixer
from models.model import Model
from models.network import Network
from models.normalize import PixelNormalizer
from models.preprocessing import Preprocessing

logger = logging.getLogger("mixserve")

EMBEDDING_BATCH_SIZE = 32


def train_mixer(
    base_model: Model | None,
    splits: TrainingSplits,
    labels: Labels,
    run_directory: RunDirectory,
    options: TrainingOptions,
    dimensions: MixerDimensions,
    settings: DeviceSettings,
) -> TrainingResult:
    """Fine-tune `base_model`, or train a new Mixer if it is None, and return the best weights."""
    device = choose_device(settings.device)
    torch.set_num_threads(min(torch.get_num_threads(), count_available_cores()))
    torch.set_flush_denormal(True)
    torch.manual_seed(options.seed)

    requested_options = {
        **options.model_dump(exclude={"compile", "target_accuracy", "suspects", "drop_classes"}),
        **dimensions.model_dump(),
        **settings.get_preprocessing_overrides(),
    }
    saved_state = run_directory.saved_state
    if saved_state and saved_state["asked"] != requested_options:
        raise UsageError(
            f"The unfinished run in {run_directory.path} had different options. "
            f"Repeat them, or {RESTART_HINT}."
        )
    if base_model:
        assert isinstance(base_model.network, Network)
        network = base_model.network.module
        assert isinstance(network, MlpMixer)
        preprocessing = base_model.metadata.preprocessing
        network.requires_grad_(True)
    else:
        # A resumed run keeps its configuration, even on a machine with other defaults.
        if saved_state:
            config = MixerConfig(**saved_state["config"])
        else:
            training_split, _ = splits
            paths_by_class = {class_id: training_split.classes[class_id] for class_id in labels.ids}
            config = choose_mixer_config(paths_by_class, dimensions, device)
        network = MlpMixer(config)
        overrides = {"interpolation": "bicubic", **settings.get_preprocessing_overrides()}
        preprocessing = Preprocessing.model_validate({"size": config.image_size, **overrides})
    seen_images = get_backbone_images(base_model.metadata) if base_model else EMPTY_IMAGE_SET
    dataset = load_dataset(
        splits,
        labels.ids,
        preprocessing,
        run_directory.scratch_directory,
        options.seed,
        seen_images,
    )
    if saved_state and saved_state["fingerprint"] != dataset.content_hash:
        raise UsageError(
            f"The images have changed since the unfinished run in {run_directory.path}; "
            f"{RESTART_HINT}."
        )

    normalize = PixelNormalizer(preprocessing, network.config.channels).to(device)
    network.to(device)
    logger.info(
        f"Data: {len(labels.ids)} classes, {len(dataset.training_indices):,} images to train on, "
        f"{len(dataset.selection_indices):,} to select the epoch, "
        f"{len(dataset.validation_indices):,} to validate"
    )
    logger.info(
        f"Model: {network.config.format_dimensions()}, "
        f"{network.parameter_count:,} parameters, on {device}"
    )
    if not base_model:
        add_priors(network, normalize, dataset)
    elif not saved_state:
        _initialize_head(network, normalize, dataset, options.seed)

    plan = choose_plan(options, network.config, dataset, device)
    if saved_state:
        plan = replace(TrainingPlan(**saved_state["plan"]), compile=plan.compile)
    logger.info("Plan: %s", plan.format_summary())
    trainer = Trainer(network, normalize, dataset, plan)
    if saved_state:
        trainer.load_state_dict(saved_state["trainer"])
        logger.info("Resuming after epoch %s", trainer.epoch)
    run_state = {
        "asked": requested_options,
        "fingerprint": dataset.content_hash,
        "config": asdict(network.config),
        "plan": asdict(plan),
    }

    def save_checkpoint() -> None:
        run_directory.save_checkpoint({**run_state, "trainer": trainer.state_dict()})

    try:
        trainer.run_epochs(save_checkpoint)
    except DivergenceError:
        run_directory.remove_checkpoint()
        raise
    best_network = MlpMixer(network.config)
    best_network.load_state_dict(trainer.best_state)
    best_network.to(device)
    dataset = replace(dataset, class_names=list(labels.names))
    selection_metrics = evaluate_network(
        best_network, normalize, dataset, dataset.selection_indices
    )
    validation_metrics = evaluate_network(
        best_network, normalize, dataset, dataset.validation_indices
    )
    files = serialize_mixer(network.config, trainer.best_state, preprocessing, labels)
    return TrainingResult(files, {}, dataset.record, selection_metrics, validation_metrics)


def _initialize_head(
    network: MlpMixer, normalize: PixelNormalizer, dataset: MixerDataset, seed: int
) -> None:
    """Fit a linear probe first (LP-FT), so that a random head does not distort trained layers."""
    indices = dataset.training_indices
    embeddings = []
    with Progress("Embedding", len(indices)) as progress, torch.no_grad():
        for pixels, _ in dataset.iterate_batches(
            indices, EMBEDDING_BATCH_SIZE, network.head.weight.device
        ):
            embeddings.append(network.eval().compute_embeddings(normalize(pixels)).cpu())
            progress.increment_count(len(pixels))
    class_count = network.config.num_classes
    probe = fit_linear_probe(
        torch.cat(embeddings), dataset.targets[indices], dataset.groups[indices], class_count, seed
    )
    network.head.load_state_dict({"weight": probe.weight, "bias": probe.bias})
