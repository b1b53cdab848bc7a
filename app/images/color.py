"""Alpha compositing onto white and conversion to sRGB, matching how a browser renders an image."""

from functools import lru_cache
from io import BytesIO

import numpy as np
from PIL import Image, ImageCms

from app.images import cicp, heap

SRGB_PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB"))


def is_flat(image: Image.Image) -> bool:
    """Return whether `image` is opaque L or RGB."""
    return image.mode in ("L", "RGB") and not image.has_transparency_data


def flatten_image(image: Image.Image, code_points: cicp.CodePoints | None) -> Image.Image:
    """Convert any 8-bit mode to opaque L, RGB or CMYK, the modes that resize correctly."""
    opaque_mode = "L" if image.mode in ("1", "L", "LA", "La") else "RGB"
    if image.has_transparency_data:
        alpha_mode = opaque_mode + "A"
        foreground = image if image.mode == alpha_mode else image.convert(alpha_mode)
        white_value = cicp.find_white_value(code_points) if code_points else 255
        background = Image.new(opaque_mode, image.size, (white_value,) * len(opaque_mode))
        background.paste(foreground, mask=foreground)
        return background
    if image.mode == opaque_mode or (image.mode == "CMYK" and image.info.get("icc_profile")):
        return image
    return image.convert(opaque_mode)


def to_srgb(
    image: Image.Image, icc_profile: object, code_points: cicp.CodePoints | None
) -> Image.Image:
    if code_points:
        return cicp.to_srgb(image.convert("RGB"), code_points)
    transform = get_icc_transform(icc_profile, image.mode)
    if transform:
        return transform.apply(image)
    return image if image.mode == "RGB" else image.convert("RGB")


def get_icc_transform(icc_profile: object, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Return the transform to sRGB, or None if `icc_profile` is absent or requires none."""
    if icc_profile and isinstance(icc_profile, bytes):
        return _build_icc_transform(icc_profile, mode)
    return None


@lru_cache(maxsize=8)
def _build_icc_transform(icc_profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Return the transform to sRGB, or None if `icc_profile` is invalid or equivalent to sRGB."""
    try:
        # NOCACHE makes the transform thread-safe.
        transform = ImageCms.buildTransform(
            BytesIO(icc_profile), SRGB_PROFILE, mode, "RGB", flags=ImageCms.Flags.NOCACHE
        )
    except ImageCms.PyCMSError as error:
        # An allocation failure raises the same error, and `lru_cache` must not cache None for it.
        if not heap.can_allocate(len(icc_profile)):
            raise MemoryError from error
        return None
    noise = np.random.default_rng(0).bytes(32 * 32 * len(mode))
    test_image = Image.frombytes(mode, (32, 32), noise)
    transformed = np.asarray(transform.apply(test_image), np.int16)
    difference = transformed - np.asarray(test_image.convert("RGB"))
    return transform if np.abs(difference).max() > 1 else None
