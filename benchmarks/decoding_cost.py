"""Compare the estimated and measured time and memory of decoding, in one process per file.

python -m benchmarks.decoding_cost [MEGAPIXELS] [NAME_SUBSTRING ...]
"""

# mypy: allow-untyped-calls

import json
import re
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np
import pillow_heif
from PIL import Image

from app.errors import ServiceError
from app.images.decoding import read_image_header
from app.images.geometry import DecodeOptions
from models.preprocessing import Preprocessing
from testkit.images import (
    build_16bit_png,
    build_orientation_exif,
    build_tiff,
    create_image,
    encode_image,
)

FAST_HEVC_OPTIONS = {"enc_params": {"preset": "ultrafast"}, "quality": 30}


def build_variant_encoders(megapixels: float) -> dict[str, Callable[[], bytes]]:
    """Return, for each format variant, a function that encodes an image of about `megapixels`."""
    side = int((megapixels * 1e6) ** 0.5) // 64 * 64
    rgb = create_image(side, side)
    rgba = Image.merge("RGBA", (*rgb.split(), rgb.getchannel(0)))
    gray = rgb.convert("L")

    def build_encoder(image: Image.Image, format: str, **options: Any) -> Callable[[], bytes]:
        return lambda: encode_image(image, format, **options)

    def convert_to_16bit(image: Image.Image, scale: int = 257) -> Any:
        return np.asarray(image, np.uint16) * scale

    def encode_10bit_heic(**options: Any) -> bytes:
        stream = BytesIO()
        samples = convert_to_16bit(rgb).tobytes()
        pillow_heif.encode("RGB;16", rgb.size, samples, stream, **FAST_HEVC_OPTIONS, **options)
        return stream.getvalue()

    def understate_size(data: bytes) -> bytes:
        """Declare a size of 64 x 64 in the `ispe` box, without changing the coded size."""
        offset = data.index(b"ispe") + 8
        return data[:offset] + (64).to_bytes(4) * 2 + data[offset + 8 :]

    def shrink_logical_screen(data: bytes) -> bytes:
        """Declare a GIF logical screen of 1 x 1, without changing the frame size."""
        return data[:6] + b"\1\0\1\0" + data[10:]

    animation_options = {"save_all": True, "append_images": [rgba.rotate(180)]}
    short_side = side**2 // 10**6 + 1
    return {
        "jpeg": build_encoder(rgb, "JPEG", exif=build_orientation_exif(6)),
        "jpeg progressive 420": build_encoder(rgb, "JPEG", progressive=True),
        "jpeg progressive 444": build_encoder(rgb, "JPEG", progressive=True, subsampling=0),
        "jpeg progressive cmyk": build_encoder(rgb.convert("CMYK"), "JPEG", progressive=True),
        "jpeg without eoi": lambda: encode_image(rgb, "JPEG", progressive=True)[:-2],
        "png rotated": build_encoder(rgb, "PNG", compress_level=1, exif=build_orientation_exif(6)),
        "png alpha": build_encoder(rgba, "PNG", compress_level=1),
        "png palette": build_encoder(gray.convert("P"), "PNG", compress_level=1, transparency=3),
        "png 16-bit gray": lambda: build_16bit_png(convert_to_16bit(gray)),
        "png 12-bit color": lambda: build_16bit_png(
            convert_to_16bit(Image.new("RGBA", rgb.size, (9,) * 4), 400)
        ),
        "png tall": build_encoder(Image.new("RGBA", (short_side, 10**6)), "PNG"),
        "png wide": build_encoder(Image.new("RGBA", (10**6, short_side)), "PNG"),
        "webp": build_encoder(rgb, "WEBP", method=0),
        "webp alpha": build_encoder(rgba, "WEBP", method=0),
        "webp lossless": build_encoder(rgba, "WEBP", lossless=True, method=0, quality=0),
        "webp animated": build_encoder(rgba, "WEBP", method=0, **animation_options),
        "gif": build_encoder(gray.convert("P"), "GIF", transparency=3, disposal=2),
        "gif oversized frame": lambda: shrink_logical_screen(encode_image(gray, "GIF")),
        "bmp": build_encoder(rgb, "BMP"),
        "tiff rotated": build_encoder(rgb, "TIFF", tiffinfo={274: 6}),
        "tiff one strip": build_encoder(rgba, "TIFF", compression="tiff_lzw", strip_size=2**31),
        "tiff 16-bit": lambda: build_tiff(convert_to_16bit(rgb), deflate=True),
        "tiff float": lambda: build_tiff(np.asarray(gray, "f4") / 255),
        "avif": build_encoder(rgb, "AVIF", speed=10),
        "avif 444 alpha": build_encoder(rgba, "AVIF", speed=10, subsampling="4:4:4"),
        "avif animated": build_encoder(rgba, "AVIF", speed=10, **animation_options),
        "avif understated": lambda: understate_size(encode_image(rgb, "AVIF", speed=10)),
        "heic": build_encoder(rgb, "HEIF", **FAST_HEVC_OPTIONS),
        "heic tiled": build_encoder(rgb, "HEIF", tile_size=512, **FAST_HEVC_OPTIONS),
        "heic 444 alpha": build_encoder(rgba, "HEIF", chroma=444, **FAST_HEVC_OPTIONS),
        "heic 10-bit": encode_10bit_heic,
        "heic hdr": lambda: encode_10bit_heic(color_primaries=9, transfer_characteristics=16),
        "heic understated": lambda: understate_size(encode_image(rgb, "HEIF", **FAST_HEVC_OPTIONS)),
    }


def measure_decoding(data: bytes, thread_count: int = 1) -> dict[str, Any]:
    """Decode `data` once on each of `thread_count` threads of a new process. Return the cost."""
    command = [sys.executable, "-m", "benchmarks.decoding_cost", "-", str(thread_count)]
    repo_root = Path(__file__).parent.parent
    result = subprocess.run(command, input=data, stdout=subprocess.PIPE, check=True, cwd=repo_root)
    return dict(json.loads(result.stdout))


def _read_memory_bytes(field: str) -> int:
    return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) * 1024


def _measure_in_process(data: bytes, thread_count: int) -> dict[str, Any]:
    options = DecodeOptions(Preprocessing(size=224, white_level=65_535))
    # Warm up, so that one-time initialization is not measured.
    read_image_header(encode_image(create_image(), "JPEG"), options).decode_crop()
    header = read_image_header(data, options)
    # Reset the peak resident set size, VmHWM.
    Path("/proc/self/clear_refs").write_text("5")
    initial_rss = _read_memory_bytes("VmRSS")
    start_time = time.process_time()
    outcome = "decoded"
    # The threads decode sequentially and stay alive, so their malloc arenas are measured too.
    executors = [ThreadPoolExecutor(1) for _ in range(thread_count)]
    try:
        for executor in executors:
            executor.submit(header.decode_crop).result()
    except ServiceError as error:
        outcome = error.code
    return {
        "outcome": outcome,
        "seconds": time.process_time() - start_time,
        "peak_bytes": _read_memory_bytes("VmHWM") - initial_rss,
        "retained_bytes": _read_memory_bytes("VmRSS") - initial_rss,
        "estimated_seconds": header.estimated_seconds,
        "estimated_bytes": header.memory_bytes,
    }


def main(megapixels: str = "12", *arguments: str) -> None:
    # `measure_decoding` runs this module with `- THREAD_COUNT`, and the file on stdin.
    if megapixels == "-":
        print(json.dumps(_measure_in_process(sys.stdin.buffer.read(), int(arguments[0]))))
        return
    print(f"{'':24}{'MiB':>6}{'estimate':>9}{'seconds':>9}{'estimate':>9}")
    for name, encode_variant in build_variant_encoders(float(megapixels)).items():
        if not arguments or any(substring in name for substring in arguments):
            cost = measure_decoding(encode_variant())
            print(
                f"{name:24}{cost['peak_bytes'] / 2**20:6.0f}{cost['estimated_bytes'] / 2**20:9.0f}"
                f"{cost['seconds']:9.3f}{cost['estimated_seconds']:9.3f}  {cost['outcome']}",
                flush=True,
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
