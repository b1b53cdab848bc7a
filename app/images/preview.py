"""A small, oriented preview of the uncropped image, for clients that cannot display its format."""

from io import BytesIO

from PIL import Image

from app.images import color
from app.images.formats.base import DecodedImage, ImageFile
from app.images.orientation import ORIENTATION_TRANSFORMS, TRANSPOSED_ORIENTATIONS
from models.type_aliases import Size

MAX_PREVIEW_SIDE = 768
MIN_PREVIEW_SIDE = 480


def render_preview(
    file: ImageFile,
    decoded_image: DecodedImage,
    flattened: Image.Image,
    orientation: object,
    size: Size,
) -> bytes:
    """Encode `flattened` as a JPEG. If its resolution is too low, decode `file` again instead."""
    if max(flattened.size) < min(MIN_PREVIEW_SIDE, max(size)):
        larger_image = file.decode_at_scale(MIN_PREVIEW_SIDE / max(size))
        if larger_image:
            flattened = color.flatten_image(larger_image, decoded_image.code_points)
    scale = min(MAX_PREVIEW_SIDE, max(flattened.size)) / max(size)
    width, height = (max(1, round(side * scale)) for side in size)
    unoriented_size = (height, width) if orientation in TRANSPOSED_ORIENTATIONS else (width, height)
    preview = flattened.resize(unoriented_size, Image.Resampling.BILINEAR, reducing_gap=2)
    if orientation in ORIENTATION_TRANSFORMS:
        preview = preview.transpose(ORIENTATION_TRANSFORMS[orientation][0])
    icc_profile = decoded_image.image.info.get("icc_profile")
    preview = color.to_srgb(preview, icc_profile, decoded_image.code_points)
    output = BytesIO()
    # Omit the comment and all other metadata of the original image.
    preview.save(output, "JPEG", quality=80, comment=b"")
    return output.getvalue()
