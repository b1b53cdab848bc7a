"""Inductive biases that reduce the number of images that a Mixer needs, applied during training.

Each prior is a torch parametrization. `materialize_state_dict` evaluates them, so the saved model
is a standard Mixer with dense matrices.
"""

from operator import attrgetter

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.parametrize import register_parametrization

from app.training.mixer.dataset import MixerDataset
from models.formats.tensor_files import StateDict
from models.mixer import MlpMixer
from models.normalize import PixelNormalizer

KERNEL_SIZE = 3
WHITENING_IMAGE_COUNT = 500
# Added to each eigenvalue, so that whitening does not amplify noise in low-variance directions.
WHITENING_EPSILON = 1e-2


class ConvolutionPrior(nn.Module):
    """Parametrizes a token-mixing matrix as small convolution kernels over the patch grid."""

    shifts: Tensor

    def __init__(self, grid_size: int, is_output_layer: bool) -> None:
        super().__init__()
        self._is_output_layer = is_output_layer
        one_hot_patches = torch.eye(grid_size * grid_size).view(-1, 1, grid_size, grid_size)
        shifts = functional.unfold(one_hot_patches, KERNEL_SIZE, padding=KERNEL_SIZE // 2).permute(
            1, 2, 0
        )
        self.register_buffer("shifts", shifts.contiguous(), persistent=False)

    def forward(self, kernels: Tensor) -> Tensor:
        blocks: Tensor = torch.tensordot(kernels, self.shifts, dims=1)
        return blocks.transpose(0, 1).flatten(1) if self._is_output_layer else blocks.flatten(0, 1)

    def right_inverse(self, matrix: Tensor) -> Tensor:
        """Sample the initial kernels. Small output kernels initialize a block near the identity."""
        kernel_count = max(matrix.shape) // min(matrix.shape)
        std = (0.3 if self._is_output_layer else 1) / KERNEL_SIZE
        return matrix.new_empty(kernel_count, KERNEL_SIZE**2).normal_(0, std)


class SharedBiasPrior(nn.Module):
    """Parametrizes a token-mixing bias as one value per kernel, shared by all patches."""

    def __init__(self, patch_count: int) -> None:
        super().__init__()
        self._patch_count = patch_count

    def forward(self, biases: Tensor) -> Tensor:
        return biases[:, None].expand(-1, self._patch_count).flatten()

    def right_inverse(self, bias: Tensor) -> Tensor:
        return bias.new_zeros(len(bias) // self._patch_count)


class WhiteningPrior(nn.Module):
    """PCA-whitens the patch projection's input, so that it learns edges as fast as brightness."""

    # The buffer's name is a key in checkpoints.
    whitening: Tensor

    def __init__(self, patches: Tensor) -> None:
        super().__init__()
        eigenvalues, eigenvectors = torch.linalg.eigh(patches.T @ patches / len(patches))
        scales = (eigenvalues.clamp_min(0) + WHITENING_EPSILON).rsqrt()
        self.register_buffer("whitening", (eigenvectors * scales).T.contiguous())

    def forward(self, kernel: Tensor) -> Tensor:
        return (kernel.flatten(1) @ self.whitening).view_as(kernel)


@torch.no_grad()
def add_priors(network: MlpMixer, normalize: PixelNormalizer, dataset: MixerDataset) -> None:
    config = network.config
    device = network.head.weight.device
    indices = dataset.training_indices[
        :: max(1, len(dataset.training_indices) // WHITENING_IMAGE_COUNT)
    ]
    pixels, _ = next(dataset.iterate_batches(indices, len(indices), device))
    patches = functional.unfold(normalize(pixels), config.patch_size, stride=config.patch_size)
    register_parametrization(network.stem.proj, "weight", WhiteningPrior(patches.mT.flatten(0, 1)))
    for block in network.blocks:
        nn.init.zeros_(block.get_parameter("mlp_channels.fc2.weight"))
        # A convolution requires an integer number of hidden units per patch. Others stay dense.
        if config.token_mlp % config.patch_count == 0:
            for name in ("fc1", "fc2"):
                layer = block.get_submodule(f"mlp_tokens.{name}")
                convolution = ConvolutionPrior(
                    network.stem.grid_size, is_output_layer=name == "fc2"
                )
                register_parametrization(layer, "weight", convolution.to(device))
                register_parametrization(layer, "bias", SharedBiasPrior(config.patch_count))


@torch.no_grad()
def materialize_state_dict(network: MlpMixer) -> StateDict:
    """Return a CPU copy of the state dict, with every parametrization evaluated."""
    with torch.device("meta"):
        keys = MlpMixer(network.config).state_dict()
    return {key: attrgetter(key)(network).detach().cpu().clone() for key in keys}
