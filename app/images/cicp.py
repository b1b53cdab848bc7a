"""Conversion to sRGB from ITU-T H.273 code points (CICP): nclx in HEIC and AVIF, cICP in PNG."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import NDArray
from PIL import Image

ColorArray = NDArray[np.floating]

BT709 = 1
UNSPECIFIED = 2
SRGB = 13
PQ = 16
HLG = 18
HDR_TRANSFERS = (PQ, HLG)
REFERENCE_WHITE_NITS = 203
HLG_PEAK_NITS = 1000
# The fraction of reference white above which tone mapping compresses HDR highlights.
TONE_MAP_KNEE = 0.9
D65 = (0.3127, 0.3290)
_BT601_PRIMARIES = ((0.630, 0.340), (0.310, 0.595), (0.155, 0.070))
_P3_PRIMARIES = ((0.680, 0.320), (0.265, 0.690), (0.150, 0.060))
# The xy chromaticities of red, green and blue, by code point.
PRIMARIES = {
    BT709: ((0.640, 0.330), (0.300, 0.600), (0.150, 0.060)),
    5: ((0.640, 0.330), (0.290, 0.600), (0.150, 0.060)),
    6: _BT601_PRIMARIES,
    7: _BT601_PRIMARIES,
    9: ((0.708, 0.292), (0.170, 0.797), (0.131, 0.046)),
    11: _P3_PRIMARIES,
    12: _P3_PRIMARIES,
}
# Camera transfer functions (BT.601, BT.709, BT.2020). Such images are displayed as sRGB.
SRGB_LIKE_TRANSFERS = (1, UNSPECIFIED, 6, 7, 14, 15)


def _linearize_pq(signal: ColorArray) -> ColorArray:
    """Apply the PQ EOTF. Reference white maps to 1."""
    power = signal ** (32 / 2523)
    ratio = np.maximum(power - 107 / 128, 0) / (2413 / 128 - 2392 / 128 * power)
    return ratio ** (8192 / 1305) * (10_000 / REFERENCE_WHITE_NITS)


def _linearize_hlg(signal: ColorArray) -> ColorArray:
    """Apply the inverse HLG OETF."""
    upper_segment = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
    return np.where(signal <= 0.5, signal**2 / 3, upper_segment)


def _linearize_srgb(signal: ColorArray) -> ColorArray:
    return np.where(signal <= 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)


# The function from encoded signal to linear light, by transfer code point.
LINEARIZATION_FUNCTIONS: dict[int, Callable[[ColorArray], ColorArray]] = {
    4: lambda signal: signal**2.2,
    5: lambda signal: signal**2.8,
    8: lambda signal: signal,
    SRGB: _linearize_srgb,
    PQ: _linearize_pq,
    17: lambda signal: signal**2.6,
    HLG: _linearize_hlg,
}


@dataclass(frozen=True, slots=True)
class CodePoints:
    primaries: int
    transfer: int
    is_full_range: bool


def parse_code_points(primaries: int, transfer: int, full_range: bool = True) -> CodePoints | None:
    """Return normalized `CodePoints`, or None if `primaries` or `transfer` is unsupported."""
    primaries = BT709 if primaries == UNSPECIFIED else primaries
    transfer = SRGB if transfer in SRGB_LIKE_TRANSFERS else transfer
    is_supported = primaries in PRIMARIES and transfer in LINEARIZATION_FUNCTIONS
    return CodePoints(primaries, transfer, full_range) if is_supported else None


def to_srgb(image: Image.Image, code_points: CodePoints) -> Image.Image:
    if code_points == CodePoints(BT709, SRGB, True):
        return image
    codes = np.arange(256.0)
    signal = codes / 255 if code_points.is_full_range else np.clip((codes - 16) / 219, 0, 1)
    linear = LINEARIZATION_FUNCTIONS[code_points.transfer](signal)[np.asarray(image)]
    rgb_to_xyz = _compute_xyz_matrix(code_points.primaries)
    if code_points.transfer == HLG:
        # HLG is scene-referred. The BT.2100 OOTF applies a gamma of 1.2 to the luminance.
        linear *= (linear @ rgb_to_xyz[1])[..., None] ** 0.2 * (
            HLG_PEAK_NITS / REFERENCE_WHITE_NITS
        )
    linear = linear @ np.linalg.solve(_compute_xyz_matrix(BT709), rgb_to_xyz).T
    if code_points.transfer in HDR_TRANSFERS:
        linear = _compress_highlights(linear)
    linear = np.clip(linear, 0, 1)
    signal = np.where(linear <= 0.0031308, linear * 12.92, 1.055 * linear ** (1 / 2.4) - 0.055)
    return Image.fromarray(np.rint(signal * 255).astype(np.uint8))


@cache
def find_white_value(code_points: CodePoints) -> int:
    """Return the lowest code value that converts to white.

    In PQ, a background of 255 is so bright that it would dominate any color blended with it.
    """
    gray_ramp = Image.fromarray(np.arange(256, dtype=np.uint8)[None]).convert("RGB")
    return int(np.asarray(to_srgb(gray_ramp, code_points)).min(axis=-1).argmax())


def _compress_highlights(linear: ColorArray) -> ColorArray:
    """Tone-map HDR highlights to at most 1. A pixel's channels scale together to preserve hue."""
    peak = np.maximum(linear.max(axis=-1, keepdims=True), TONE_MAP_KNEE)
    compressed: ColorArray = (
        linear
        * (1 - (1 - TONE_MAP_KNEE) * np.exp((TONE_MAP_KNEE - peak) / (1 - TONE_MAP_KNEE)))
        / peak
    )
    return compressed


@cache
def _compute_xyz_matrix(primaries: int) -> ColorArray:
    """Return the matrix from linear RGB to CIE XYZ, for a D65 white point."""
    columns = np.array([(x / y, 1, (1 - x - y) / y) for x, y in (*PRIMARIES[primaries], D65)]).T
    matrix: ColorArray = columns[:, :3] * np.linalg.solve(columns[:, :3], columns[:, 3])
    return matrix
