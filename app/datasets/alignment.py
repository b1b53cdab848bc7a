"""Affine registration of thumbnails, for similarity invariant to rotation, flip, shift, scale."""

import math

import torch
from torch import Tensor
from torch.nn import functional

ANGLE_COUNT = 16
# Coarse to fine: the size in pixels, the iteration count, and how many transforms are kept.
PYRAMID_LEVELS = ((8, 4, 6), (16, 6, 2), (32, 4, 1))
# Only a central disc is compared, because rotation moves the corners out of the image.
MASK_RADIUS = 0.85
# The Levenberg-Marquardt damping factor, relative to the mean diagonal of the Hessian.
DAMPING = 0.05


def compute_aligned_correlation(fixed: Tensor, moving: Tensor) -> Tensor:
    """Return the normalized cross-correlation of each pair after affine registration.

    `fixed` and `moving` are grayscale thumbnails of shape `[pairs, 1, size, size]`. The
    correlation is 1 if both show the same image.
    """
    angles = torch.arange(ANGLE_COUNT) * 2 * math.pi / ANGLE_COUNT
    cos = angles.cos()
    sin = angles.sin()
    zeros = 0 * angles
    initial_transforms = [
        torch.stack([flip * cos, -sin, zeros, flip * sin, cos, zeros], 1) for flip in (1, -1)
    ]
    transforms = torch.cat(initial_transforms).view(1, -1, 2, 3).repeat(len(fixed), 1, 1, 1)
    for size, step_count, keep_count in PYRAMID_LEVELS:
        pair = (functional.adaptive_avg_pool2d(images, size) for images in (fixed, moving))
        transforms, correlations = _refine_transforms(transforms, step_count, *pair)
        correlations, best_indices = correlations.topk(keep_count)
        transforms = transforms.take_along_dim(best_indices[..., None, None], 1)
    return correlations[:, 0]


def _refine_transforms(
    transforms: Tensor, step_count: int, fixed: Tensor, moving: Tensor
) -> tuple[Tensor, Tensor]:
    """Refine the affine `transforms` by Lucas-Kanade. Return them and their correlations."""
    size = fixed.shape[-1]
    grid = functional.affine_grid(torch.eye(2, 3)[None], [1, 1, size, size], False).view(-1, 2)
    mask = grid.norm(dim=1) < MASK_RADIUS
    coordinates = functional.pad(grid[mask], (0, 1), value=1)
    plane_basis = torch.linalg.qr(coordinates).Q

    def remove_linear_trend(values: Tensor) -> Tensor:
        """Subtract the mean and the linear illumination gradient, common to unrelated images."""
        residual: Tensor = values - values @ plane_basis @ plane_basis.T
        return residual

    template = functional.normalize(remove_linear_trend(fixed.flatten(1)[:, mask]))[:, None]
    gradient_y, gradient_x = torch.gradient(moving, spacing=2 / size, dim=(2, 3))
    channels = torch.cat([moving, gradient_x, gradient_y], 1)
    for step in range(step_count + 1):
        sample_grid = coordinates @ transforms.mT
        sampled = functional.grid_sample(channels, sample_grid, "bilinear", "border", False)
        warped = remove_linear_trend(sampled[:, 0])
        contrast = warped.norm(dim=2, keepdim=True).clamp_min(1e-3)
        warped /= contrast
        if step == step_count:
            break
        jacobian = (sampled[:, 1:].transpose(1, 2)[:, :, :, None] * coordinates.T).flatten(2, 3)
        jacobian = remove_linear_trend(jacobian) / contrast[..., None]
        jacobian -= jacobian @ warped[..., None] * warped[:, :, None]
        hessian = jacobian @ jacobian.mT
        damping = DAMPING * hessian.diagonal(dim1=2, dim2=3).mean(2) + 1e-6
        hessian += damping[..., None, None] * torch.eye(6)
        update = torch.linalg.solve(hessian, jacobian @ (template - warped)[..., None])
        transforms = transforms + update.view_as(transforms)
    return transforms, (warped * template).sum(2)
