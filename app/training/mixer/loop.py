"""The training loop: augment, optimize, evaluate, keep the best weights and save a checkpoint."""

import logging
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from app.errors import UsageError
from app.evaluation.metrics import MetricsAccumulator
from app.telemetry.progress import Progress
from app.training.mixer.augment import apply_cutmix, augment_batch
from app.training.mixer.dataset import MixerDataset
from app.training.mixer.muon import Muon
from app.training.mixer.plan import TrainingPlan
from app.training.mixer.priors import materialize_state_dict
from models.mixer import MlpMixer
from models.normalize import PixelNormalizer
from models.type_aliases import IndexArray

logger = logging.getLogger("mixserve")

LABEL_SMOOTHING = 0.1
WEIGHT_DECAY = 0.05
# The learning rate follows a warmup-stable-decay schedule, with these fractions of all steps.
WARMUP_FRACTION = 0.02
DECAY_FRACTION = 0.7
# A CPU is fastest when a forward pass's activations fit in its cache, so gradients are accumulated
# over micro-batches with at most this many activations.
MAX_CPU_ACTIVATIONS = 2**19
MAX_GPU_ACTIVATIONS = 2**25
DIVERGENCE_MESSAGE = "Training diverged: the loss is not finite. Restart with a lower --lr."


class DivergenceError(UsageError):
    """The loss is not finite. A resumed run would diverge again."""


@torch.no_grad()
def evaluate_network(
    network: MlpMixer, normalize: PixelNormalizer, dataset: MixerDataset, indices: IndexArray
) -> MetricsAccumulator:
    """Score the images at `indices` in fp32, with the same crop as in serving."""
    logits: list[Any] = []
    for pixels, _ in dataset.iterate_batches(indices, 32, network.head.weight.device):
        logits.extend(network.eval()(normalize(pixels)).cpu().numpy())
    if not np.isfinite(logits).all():
        raise DivergenceError(DIVERGENCE_MESSAGE)
    metrics = MetricsAccumulator(dataset.class_names)
    for index, image_logits in zip(indices, logits, strict=True):
        metrics.add_prediction(dataset.paths[index], [int(dataset.targets[index])], image_logits)
    return metrics


class Trainer:
    def __init__(
        self,
        network: MlpMixer,
        normalize: PixelNormalizer,
        dataset: MixerDataset,
        plan: TrainingPlan,
    ):
        self._network = network
        self._normalize = normalize
        self._dataset = dataset
        self._plan = plan
        self._device = network.head.weight.device
        is_gpu = self._device.type == "cuda"
        uses_bf16 = is_gpu and torch.cuda.is_bf16_supported(including_emulation=False)
        self._half_dtype = torch.bfloat16 if uses_bf16 else torch.float16
        self._scaler = torch.amp.GradScaler(self._device.type, enabled=is_gpu and not uses_bf16)
        activations_per_image = network.config.patch_count * network.config.channel_mlp
        max_activations = MAX_GPU_ACTIVATIONS if is_gpu else MAX_CPU_ACTIVATIONS
        max_images = max(2, max_activations // activations_per_image)
        self._micro_batch_size = min(plan.batch_size, 2 ** int(math.log2(max_images)))
        self._forward: Callable[[Tensor], Tensor] = (
            torch.compile(network, dynamic=False) if plan.compile else network
        )
        self._optimizers = _build_optimizers(
            network, plan.learning_rate, self._half_dtype if is_gpu else None
        )
        self.epoch = 0
        self.best_report = self._evaluate_selection_set() if plan.fine_tuning else {}
        self.best_state = materialize_state_dict(network)

    def state_dict(self) -> dict[str, Any]:
        return {
            "epoch": self.epoch,
            "best_report": self.best_report,
            "best_state": self.best_state,
            "parts": [component.state_dict() for component in self._get_stateful_components()],
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.epoch = state_dict["epoch"]
        self.best_report = state_dict["best_report"]
        self.best_state = state_dict["best_state"]
        components = self._get_stateful_components()
        for component, state in zip(components, state_dict["parts"], strict=True):
            # Only an fp16 run saves a gradient scaler's state. A disabled scaler ignores it.
            if state or component is not self._scaler:
                component.load_state_dict(state)

    def _evaluate_selection_set(self) -> dict[str, Any]:
        """Score the selection images. With none, all epochs tie and the last is kept."""
        dataset = self._dataset
        if not len(dataset.selection_indices):
            return {"balanced_accuracy": 0}
        return evaluate_network(
            self._network, self._normalize, dataset, dataset.selection_indices
        ).confusion_matrix.build_report()

    def _update_best_state(self, report: dict[str, Any]) -> None:
        """Keep the latest epoch within one standard error of the best, which may lead by chance."""
        accuracy = report["balanced_accuracy"]
        if accuracy >= self.best_report.get("balanced_accuracy", 0):
            self.best_report = report
        best_accuracy = self.best_report["balanced_accuracy"]
        image_count = max(1, len(self._dataset.selection_indices))
        standard_error = math.sqrt(best_accuracy * (1 - best_accuracy) / image_count)
        if accuracy >= best_accuracy - standard_error:
            self.best_state = materialize_state_dict(self._network)

    def _get_stateful_components(self) -> list[Any]:
        return [self._network, self._scaler, *self._optimizers]

    def run_epochs(self, save_checkpoint: Callable[[], None]) -> None:
        # Save immediately, so that --resume finds a run that was killed in its first epoch.
        save_checkpoint()
        plan = self._plan
        # Drop the last partial batch, so that a compiled network has one input shape.
        epoch_size = len(self._dataset.training_indices) // plan.batch_size * plan.batch_size
        with Progress("Training", plan.epochs * epoch_size, self.epoch * epoch_size) as progress:
            while self.epoch < plan.epochs:
                loss = self._train_epoch(epoch_size, progress)
                if not math.isfinite(loss):
                    raise DivergenceError(DIVERGENCE_MESSAGE)
                report = self._evaluate_selection_set()
                self._update_best_state(report)
                self.epoch += 1
                save_checkpoint()
                message = f"Epoch {self.epoch}/{plan.epochs}: loss {loss:.3f}"
                if len(self._dataset.selection_indices):
                    message += f", balanced selection accuracy {report['balanced_accuracy']:.2%}"
                logger.info(message)

    def _train_epoch(self, epoch_size: int, progress: Progress) -> float:
        """Train on `epoch_size` images, and return the mean loss."""
        plan = self._plan
        # Seed by epoch, so that a resumed run is identical to an uninterrupted one.
        generator = np.random.default_rng([plan.seed, self.epoch])
        torch.manual_seed(generator.integers(2**62))
        # Balance classes by resampling: with loss weights, most batches would lack a rare class.
        balanced_indices = self._dataset.sample_balanced_indices(generator.spawn(1)[0])
        indices = generator.permutation(balanced_indices)[:epoch_size]
        step_count = epoch_size // plan.batch_size
        totals = torch.zeros(2, device=self._device)
        self._network.train()
        batches = self._dataset.iterate_batches(indices, plan.batch_size, self._device)
        for step, (pixels, targets) in enumerate(batches, 1):
            run_fraction = (self.epoch * step_count + step - 0.5) / (plan.epochs * step_count)
            schedule = min(1, run_fraction / WARMUP_FRACTION, (1 - run_fraction) / DECAY_FRACTION)
            # Reduce augmentation in the last 10% of the run, to approach the served distribution.
            strength = plan.augmentation * min(1, 0.3 + 7 * (1 - run_fraction))
            totals += self._train_batch(pixels, targets, plan.learning_rate * schedule, strength)
            if step % 10 == 1:
                loss, accuracy = (totals / step).tolist()
                progress.bar.set_postfix_str(f"loss {loss:.3f}, accuracy {accuracy:.1%}", False)
            progress.increment_count(plan.batch_size)
        return float(totals[0]) / step_count

    def _train_batch(
        self, pixels: Tensor, targets: Tensor, learning_rate: float, augmentation_strength: float
    ) -> Tensor:
        """Take one optimizer step, and return the batch's `[loss, accuracy]`."""
        soft_targets = functional.one_hot(targets, self._network.config.num_classes).float()
        pixels = augment_batch(pixels, augmentation_strength, self._plan.flip)
        pixels, soft_targets = apply_cutmix(pixels, soft_targets, augmentation_strength)
        images = self._normalize(pixels).contiguous()
        totals = torch.zeros(2, device=self._device)
        self._network.zero_grad()
        for micro_images, micro_targets in zip(
            torch.split(images, self._micro_batch_size),
            torch.split(soft_targets, self._micro_batch_size),
            strict=True,
        ):
            with torch.autocast(self._device.type, self._half_dtype, self._device.type == "cuda"):
                logits = self._forward(micro_images).float()
            loss = functional.cross_entropy(
                logits, micro_targets, reduction="sum", label_smoothing=LABEL_SMOOTHING
            )
            torch.autograd.backward(self._scaler.scale(loss / len(images)))
            correct_count = (logits.argmax(1) == micro_targets.argmax(1)).sum()
            totals += torch.stack([loss.detach(), correct_count])
        for optimizer in self._optimizers:
            optimizer.param_groups[0]["lr"] = learning_rate
            self._scaler.step(optimizer)
        self._scaler.update()
        return totals / len(images)


def _build_optimizers(
    network: nn.Module, learning_rate: float, half_dtype: torch.dtype | None
) -> list[torch.optim.Optimizer]:
    """Build Muon for the blocks' dense matrices, and AdamW for all other parameters."""
    matrices: list[Tensor] = []
    other_parameters: list[Tensor] = []
    for name, parameter in network.named_parameters():
        is_dense = name.startswith("blocks.") and name.endswith(("fc1.weight", "fc2.weight"))
        (matrices if is_dense else other_parameters).append(parameter)
    return [
        Muon(matrices, learning_rate, WEIGHT_DECAY, half_dtype),
        torch.optim.AdamW(
            other_parameters, learning_rate, betas=(0.9, 0.99), weight_decay=0, fused=True
        ),
    ]
