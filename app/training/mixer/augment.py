"""Batched data augmentation on the training device."""

import torch
from torch import Tensor
from torch.nn import functional

# Augmentation is at full strength from this many epochs. A shorter run would underfit with it.
FULL_STRENGTH_EPOCHS = 60


def augment_batch(pixels: Tensor, strength: float, flip: bool) -> Tensor:
    """Apply a random affine transform and color jitter to `[batch, height, width, 3]` in 0-255."""
    images = _apply_random_affine(pixels.permute(0, 3, 1, 2).float(), strength, flip)
    return _apply_color_jitter(images, strength).clamp(0, 255).permute(0, 2, 3, 1)


def apply_cutmix(pixels: Tensor, targets: Tensor, strength: float) -> tuple[Tensor, Tensor]:
    """Apply CutMix: paste a square of the previous image into some images, and mix the targets."""
    batch_size, image_size = pixels.shape[:2]
    device = pixels.device
    is_mixed = torch.rand(batch_size, 1, 1, device=device) < 0.5 * strength
    half_side = is_mixed * torch.rand(batch_size, 1, 1, device=device).sqrt() * 0.35 * image_size
    center = torch.rand(batch_size, 2, 1, device=device) * image_size
    is_inside = (torch.arange(image_size, device=device) - center).abs() < half_side
    mask = is_inside[:, 0, :, None] & is_inside[:, 1, None, :]
    area_fraction = mask.float().mean(dim=(1, 2))[:, None]
    mixed_pixels = torch.where(mask[..., None], pixels.roll(1, 0), pixels)
    return mixed_pixels, targets.lerp(targets.roll(1, 0), area_fraction)


def _sample_uniform(images: Tensor, limit: float) -> Tensor:
    """Sample one value per image, uniformly between `-limit` and `limit`."""
    return torch.empty(len(images), device=images.device).uniform_(-limit, limit)


def _apply_random_affine(images: Tensor, strength: float, flip: bool) -> Tensor:
    # The subject is smaller in a typical image than in a data set's crop, so favor zooming out.
    zoom = (_sample_uniform(images, 0.3 * strength) + 0.07 * strength).exp()
    aspect_ratio = _sample_uniform(images, 0.15 * strength).exp()
    flip_sign = _sample_uniform(images, 1).sign() if flip else 1
    angle = _sample_uniform(images, 0.15 * strength)
    max_shift = 0.08 + 0.12 * strength
    shift_x = _sample_uniform(images, max_shift)
    shift_y = _sample_uniform(images, max_shift)
    scale_x = zoom * aspect_ratio * flip_sign
    scale_y = zoom / aspect_ratio
    matrix = [scale_x * angle.cos(), -scale_y * angle.sin(), shift_x]
    matrix += [scale_x * angle.sin(), scale_y * angle.cos(), shift_y]
    theta = torch.stack(matrix, dim=1).view(-1, 2, 3)
    grid = functional.affine_grid(theta, list(images.shape), align_corners=False)
    # Bilinear sampling would blur every training image, unlike the images in serving.
    return functional.grid_sample(images, grid, "bicubic", "reflection", align_corners=False)


def _apply_color_jitter(images: Tensor, strength: float) -> Tensor:
    """Jitter sharpness, saturation, contrast and brightness, but not hue: it may define a class."""

    def sample_factor(limit: float) -> Tensor:
        return 1 + _sample_uniform(images, limit * strength).view(-1, 1, 1, 1)

    blurred = functional.avg_pool2d(images, 3, 1, 1, count_include_pad=False)
    images = blurred.lerp(images, sample_factor(0.6))
    images = images.mean(dim=1, keepdim=True).lerp(images, sample_factor(0.5))
    images = images.mean(dim=(1, 2, 3), keepdim=True).lerp(images, sample_factor(0.35))
    return images * sample_factor(0.25)
