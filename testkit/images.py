"""Generated images and ICC color profiles."""

import struct
import zlib
from io import BytesIO

import numpy as np
from PIL import ExifTags, Image, ImageCms

from testkit.servers import REPO_ROOT

CAT_PATH = REPO_ROOT / "docs" / "chelsea.png"
# Each column holds the XYZ coordinates of one primary, adapted to D50.
DISPLAY_P3_TO_XYZ = np.array(
    [[0.5151, 0.2920, 0.1571], [0.2412, 0.6922, 0.0666], [-0.0011, 0.0419, 0.7841]]
)
SRGB_TO_XYZ = np.array(
    [[0.4361, 0.3851, 0.1431], [0.2225, 0.7169, 0.0606], [0.0139, 0.0971, 0.7141]]
)


def create_image(width=96, height=64, seed=0):
    """Return a smooth RGB image with random colors and no flip or rotation symmetry."""
    coarse_pixels = np.random.default_rng(seed).integers(0, 256, (4, 5, 3), np.uint8)
    return Image.fromarray(coarse_pixels).resize((width, height), Image.Resampling.BICUBIC)


def encode_image(image, format="PNG", **options):
    stream = BytesIO()
    if format == "HEIF":
        import pillow_heif

        pillow_heif.encode(image.mode, image.size, image.tobytes(), stream, **options)
    else:
        image.save(stream, format, **options)
    return stream.getvalue()


def build_solid_png(color):
    return encode_image(Image.new("RGB", (32, 32), color))


def build_orientation_exif(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation.value] = orientation
    return exif.tobytes()


def build_png_chunk(chunk_type, body):
    checksum = zlib.crc32(chunk_type + body)
    return struct.pack(">I", len(body)) + chunk_type + body + struct.pack(">I", checksum)


def build_png(width, height, bit_depth, color_type, scanlines, extra_chunks=b""):
    header = struct.pack(">IIBBBBB", width, height, bit_depth, color_type, 0, 0, 0)
    chunks = [
        build_png_chunk(b"IHDR", header),
        extra_chunks,
        build_png_chunk(b"IDAT", zlib.compress(scanlines)),
        build_png_chunk(b"IEND", b""),
    ]
    return b"\x89PNG\r\n\x1a\n" + b"".join(chunks)


def insert_png_chunk(png, chunk):
    """Return `png` with `chunk` inserted directly after IHDR."""
    return png[:33] + chunk + png[33:]


def build_16bit_png(samples, extra_chunks=b""):
    height, width, channel_count = np.atleast_3d(samples).shape
    scanlines = b"".join(b"\0" + row.astype(">u2").tobytes() for row in samples)
    color_type = (0, 4, 2, 6)[channel_count - 1]
    return build_png(width, height, 16, color_type, scanlines, extra_chunks)


def build_tiff(samples, deflate=False, planar=False, **tags):
    """Return a TIFF in the dtype and byte order of `samples`. `tags` overrides tags by name."""
    samples = np.atleast_3d(samples)
    height, width, channel_count = samples.shape
    planes = np.moveaxis(samples, 2, 0) if planar else [samples]
    strips = [plane.tobytes() for plane in planes]
    if deflate:
        strips = [zlib.compress(strip) for strip in strips]
    strip_sizes = [len(strip) for strip in strips]
    tags = {
        "ImageWidth": width,
        "ImageLength": height,
        "BitsPerSample": [8 * samples.itemsize] * channel_count,
        "SampleFormat": [" uif".index(samples.dtype.kind)] * channel_count,
        "SamplesPerPixel": channel_count,
        "PhotometricInterpretation": 2 if channel_count > 2 else 1,
        "Compression": 8 if deflate else 1,
        "PlanarConfiguration": 2 if planar else 1,
        "StripOffsets": np.cumsum([8, *strip_sizes[:-1]]),
        "StripByteCounts": strip_sizes,
        **tags,
    }
    byte_order = ">" if samples.dtype.byteorder == ">" else "<"
    body = b"".join(strips)
    ifd_entries = b""
    sorted_tags = sorted((ExifTags.Base[name], np.ravel(value)) for name, value in tags.items())
    for tag, values in sorted_tags:
        value_field = values.astype(byte_order + "u4").tobytes()
        if len(values) > 1:
            # The values exceed the 4-byte field, so the field holds their offset.
            offset = 8 + len(body)
            body += value_field
            value_field = struct.pack(byte_order + "I", offset)
        ifd_entries += struct.pack(byte_order + "HHI", tag, 4, len(values)) + value_field
    byte_order_mark = b"MM" if byte_order == ">" else b"II"
    header = byte_order_mark + struct.pack(byte_order + "HI", 42, 8 + len(body))
    return header + body + struct.pack(byte_order + "H", len(tags)) + ifd_entries + bytes(4)


def _pack_fixed_point(*values):
    """Encode `values` as ICC s15Fixed16 numbers."""
    return b"".join(struct.pack(">i", round(value * 65536)) for value in values)


def _build_icc_profile(device_class, color_space, connection_space, tags):
    tags = {b"wtpt": b"XYZ \0\0\0\0" + _pack_fixed_point(0.9642, 1, 0.8249), **tags}
    tag_table = struct.pack(">I", len(tags))
    body = b""
    for signature, content in tags.items():
        tag_table += signature + struct.pack(">II", 132 + 12 * len(tags) + len(body), len(content))
        body += content + bytes(-len(content) % 4)
    header = bytearray(build_srgb_profile()[:128])
    header[:4] = struct.pack(">I", 128 + len(tag_table) + len(body))
    header[8:24] = b"\x02\x10\0\0" + device_class + color_space + connection_space
    return bytes(header) + tag_table + body


def build_srgb_profile():
    return ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


def build_display_p3_profile():
    curve_parameters = _pack_fixed_point(2.4, 1 / 1.055, 0.055 / 1.055, 1 / 12.92, 0.04045)
    tags = {}
    for channel, primary in zip((b"r", b"g", b"b"), DISPLAY_P3_TO_XYZ.T, strict=True):
        tags[channel + b"XYZ"] = b"XYZ \0\0\0\0" + _pack_fixed_point(*primary)
        tags[channel + b"TRC"] = b"para\0\0\0\0\0\x03\0\0" + curve_parameters
    return _build_icc_profile(b"mntr", b"RGB ", b"XYZ ", tags)


def build_gray_ink_profile():
    """Return a CMYK profile that maps cyan to a neutral gray."""
    identity_curve = bytes(range(256))
    identity_matrix = _pack_fixed_point(*np.eye(3).flat)
    clut = b"".join(bytes([lightness, 128, 128]) for lightness in [255, 0] * 4 + [128, 0] * 4)
    lut_header = b"mft1\0\0\0\0\x04\x03\x02\0"
    lut = lut_header + identity_matrix + identity_curve * 4 + clut + identity_curve * 3
    return _build_icc_profile(b"scnr", b"CMYK", b"Lab ", {b"A2B0": lut})


def write_color_dataset(directory, images_per_class=24, size=16, seed=0):
    """Write three class directories, each named after the brightest channel of its images."""
    generator = np.random.default_rng(seed)
    for channel, class_name in enumerate(("red", "green", "blue")):
        (directory / class_name).mkdir(parents=True)
        for index in range(images_per_class):
            pixels = generator.integers(0, 150, (size, size, 3), np.uint8)
            pixels[..., channel] += np.uint8(generator.integers(20, 100))
            Image.fromarray(pixels).save(directory / class_name / f"{index}.png")
    return directory
