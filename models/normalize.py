"""Normalize the pixels of decoded crops for a network."""

import torch
from torch import Tensor, nn

from models.errors import ModelError
from models.preprocessing import Preprocessing, check_channel_count

LUMA_WEIGHTS = (0.299, 0.587, 0.114)


class PixelNormalizer(nn.Module):
    """Converts `[batch, height, width, 3]` pixels in 0-255 to normalized, channels-first floats."""

    mean: Tensor
    std: Tensor
    luma: Tensor | None

    def __init__(self, preprocessing: Preprocessing, channel_count: int) -> None:
        super().__init__()
        check_channel_count(channel_count)
        if not {len(preprocessing.mean), len(preprocessing.std)} <= {1, channel_count}:
            raise ModelError(
                f"it has {channel_count} input channels, but mean has {len(preprocessing.mean)} "
                f"values and std has {len(preprocessing.std)}; set --mean and --std with one "
                "value per channel."
            )
        self._is_bgr = preprocessing.channel_order == "BGR"
        # Expanded to a full row: with channels-last input, broadcasting 3 values is far slower.
        row = torch.full((preprocessing.width,), 255.0)
        self.register_buffer("mean", torch.tensor(preprocessing.mean).view(-1, 1, 1) * row)
        self.register_buffer("std", torch.tensor(preprocessing.std).view(-1, 1, 1) * row)
        luma = torch.tensor(LUMA_WEIGHTS).view(3, 1, 1) if channel_count == 1 else None
        self.register_buffer("luma", luma)

    def forward(self, pixels: Tensor) -> Tensor:
        images = pixels.permute(0, 3, 1, 2).float()
        if self.luma is not None:
            images = (images * self.luma).sum(dim=1, keepdim=True).round()
        elif self._is_bgr:
            images = images.flip(1)
        return (images - self.mean) / self.std
