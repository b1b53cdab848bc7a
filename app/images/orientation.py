"""EXIF orientation."""

from PIL import ExifTags, Image

from app.images.errors import MAX_PARTS
from app.images.formats import tiff

# For each EXIF orientation: the transpose, and whether it flips the resulting x and y axes.
ORIENTATION_TRANSFORMS: dict[object, tuple[Image.Transpose, bool, bool]] = {
    2: (Image.Transpose.FLIP_LEFT_RIGHT, True, False),
    3: (Image.Transpose.ROTATE_180, True, True),
    4: (Image.Transpose.FLIP_TOP_BOTTOM, False, True),
    5: (Image.Transpose.TRANSPOSE, False, False),
    6: (Image.Transpose.ROTATE_270, True, False),
    7: (Image.Transpose.TRANSVERSE, True, True),
    8: (Image.Transpose.ROTATE_90, False, True),
}
TRANSPOSED_ORIENTATIONS = (5, 6, 7, 8)


def read_exif_orientation(image: Image.Image) -> object:
    """Read the orientation from EXIF only, as browsers do. TIFF and HEIC decode as oriented."""
    if "exif" not in image.info:
        return 1
    try:
        if tiff.count_parts(bytes(image.info["exif"]).removeprefix(b"Exif\0\0")) > MAX_PARTS:
            return 1
        exif = Image.Exif()
        exif.load(image.info["exif"])
        return exif.get(ExifTags.Base.Orientation, 1)
    except MemoryError:
        raise
    except Exception:  # malformed EXIF does not imply that the pixels are corrupt
        return 1
