"""The Mixer's patch embedding."""

from torch import Tensor, nn

from models.errors import ModelError


class PatchEmbedding(nn.Module):
    """Splits a square image into patches by `patch_size` or `grid_size`, and projects them."""

    def __init__(
        self,
        image_size: int,
        *,
        patch_size: int | None = None,
        grid_size: int | None = None,
        channels: int = 3,
        width: int | None = None,
        norm_eps: float | None = None,
    ) -> None:
        super().__init__()
        self.image_size = image_size
        patch_size = resolve_patch_size(image_size, patch_size, grid_size)
        self.grid_size = image_size // patch_size
        width = width or channels * patch_size**2
        self.proj = nn.Conv2d(channels, width, patch_size, stride=patch_size)
        self.norm = nn.LayerNorm(width, norm_eps) if norm_eps else nn.Identity()

    def forward(self, images: Tensor) -> Tensor:
        height, width = images.shape[-2:]
        if height != self.image_size or width != self.image_size:
            raise ValueError(
                f"The input is {width} x {height} but the model expects "
                f"{self.image_size} x {self.image_size}; resize it first."
            )
        tokens: Tensor = self.norm(self.proj(images).flatten(2).transpose(1, 2))
        return tokens


def resolve_patch_size(image_size: int, patch_size: int | None, grid_size: int | None) -> int:
    divisor = patch_size or grid_size
    if not divisor or (patch_size and grid_size):
        raise ModelError(
            "Specify exactly one of the patch size and the grid size, but got "
            f"patch_size={patch_size} and grid_size={grid_size}."
        )
    if image_size % divisor:
        divisor_name = "patch size" if patch_size else "grid size"
        raise ModelError(
            f"The image size {image_size} is not divisible by the {divisor_name} {divisor}; "
            f"choose a divisor of {image_size}."
        )
    return patch_size or image_size // divisor
