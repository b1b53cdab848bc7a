"""The fast path for an image whose decoded pixels need only a resize and a crop."""

from PIL import Image

from app.images import color
from app.images.geometry import MAX_FULL_DECODE_PIXELS, DecodeOptions
from app.images.orientation import ORIENTATION_TRANSFORMS, read_exif_orientation
from models.cropping import can_crop_array
from models.type_aliases import Size


def is_plain_image(image: Image.Image, size: Size, options: DecodeOptions) -> bool:
    """Return whether an opened lossy image of original `size` is small, upright and sRGB."""
    return (
        options.allow_reduced_decode
        and not options.include_preview
        and image.mode == "RGB"
        and size[0] * size[1] <= MAX_FULL_DECODE_PIXELS
        and options.compute_downscale_factors(size, size, False) == (1, 1)
        and can_crop_array(size, options.preprocessing)
        and not color.get_icc_transform(image.info.get("icc_profile"), image.mode)
        and read_exif_orientation(image) not in ORIENTATION_TRANSFORMS
    )
