"""Parsing of JPEG marker segments: the header, and the layout of the scans."""

from dataclasses import dataclass

import numpy as np

from app.images.errors import (
    check_part_count,
    check_scan_count,
    create_damaged_image_error,
)

# Marker codes.
EOI = 0xD9
SOS = 0xDA
DQT = 0xDB
DRI = 0xDD
APP13 = 0xED
SOF_CODES = set(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
PROGRESSIVE_SOF_CODES = {0xC2, 0xC6, 0xCA, 0xCE}
# Markers with no length field. The decoder also skips the reserved codes when it searches for a
# restart marker.
STANDALONE_CODES = {*range(0x01, 0xC0), *range(0xD0, 0xD9)}
# Markers that Pillow parses as having no length field, before the first scan.
PILLOW_STANDALONE_CODES = {0xC8, *range(0xD0, 0xDA), *range(0xF0, 0xFE)}
INTER_SCAN_CODES = {0xC4, 0xCC, SOS, DQT, 0xDC, DRI, *range(0xE0, 0xF0), 0xFE}
ALL_COEFFICIENTS_MASK = 2**64 - 1


@dataclass(frozen=True, slots=True)
class JpegHeader:
    """A summary of the segments that precede the data of the first scan."""

    length: int
    part_count: int
    # Each component's horizontal and vertical block count per minimum coded unit (MCU).
    sampling_factors: list[tuple[int, int]]
    is_arithmetic_coded: bool
    is_multi_scan: bool


def read_header(data: bytes) -> JpegHeader:
    """Parse the segments before the first scan as Pillow will, and enforce `MAX_PARTS`."""
    position = 2
    part_count = 0
    frame_code = 0
    has_exif = False
    sampling_factors: list[tuple[int, int]] = []
    while position + 4 < len(data):
        code = data[position + 1]
        if data[position] != 0xFF or code in (0, 0xFF) or code in PILLOW_STANDALONE_CODES:
            part_count += 1
            check_part_count(part_count)
            position += 1
            continue
        payload_start = position + 4
        segment_length = data[payload_start - 2] << 8 | data[payload_start - 1]
        position = payload_start + max(0, segment_length - 2)
        part_count += 4
        if code == SOS:
            is_progressive = frame_code in PROGRESSIVE_SOF_CODES
            is_multi_scan = is_progressive or data[payload_start] < len(sampling_factors)
            return JpegHeader(
                position, part_count, sampling_factors, frame_code > 0xC8, is_multi_scan
            )
        if code in SOF_CODES or code in (DQT, 0xDE):
            part_count += (position - payload_start) // 4
        if code in SOF_CODES:
            frame_code = code
            sampling_factors = [divmod(byte, 16) for byte in data[payload_start + 7 : position : 3]]
        elif code == APP13:
            part_count += data.count(b"8BIM", payload_start, position)
        elif data.startswith(b"Exif", payload_start):
            part_count += (position - payload_start) // 8 * has_exif
            has_exif = True
        check_part_count(part_count)
    raise create_damaged_image_error()


@dataclass(frozen=True, slots=True)
class ScanLayout:
    # The end of the image data. Without an EOI marker, the data may include part of a trailer.
    end_offset: int
    scan_count: int
    # Whether an EOI marker follows the image data.
    has_eoi_marker: bool
    # Whether every required scan has at least started.
    has_all_scans: bool


def read_scan_layout(data: bytes) -> ScanLayout:
    """Count the scans and find the end of the last one. A trailer may contain false markers."""
    position = 2
    scan_count = 0
    part_count = 0
    is_progressive = False
    has_all_scans = False
    has_restart_markers = False
    # For each component, a bit mask of the coefficients whose final scan has not occurred.
    pending_coefficients: dict[int, int] = {}
    layout = None
    while (marker_offset := _find_next_marker(data, position, has_restart_markers)) is not None:
        code = data[marker_offset + 1]
        position = marker_offset + 2
        if not layout and (code == EOI or has_all_scans):
            layout = ScanLayout(marker_offset, scan_count, code == EOI, has_all_scans)
        # Scans after a complete image are never decoded, but they count toward the limit.
        if layout and code not in INTER_SCAN_CODES:
            break
        part_count += 10
        check_part_count(part_count)
        if code in STANDALONE_CODES:
            continue
        segment_length = int.from_bytes(data[position : position + 2])
        payload = data[position + 2 : position + segment_length]
        position += segment_length
        if code in SOF_CODES:
            is_progressive = code in PROGRESSIVE_SOF_CODES
            pending_coefficients = dict.fromkeys(payload[6:18:3], ALL_COEFFICIENTS_MASK)
        elif code == DRI:
            has_restart_markers = any(payload[:2])
        elif code == SOS and len(payload) >= 6:
            scan_count += 1
            check_scan_count(scan_count)
            # The spectral selection and the successive approximation bit positions.
            band_start, band_end, approximation = payload[-3:] if is_progressive else (0, 63, 0)
            if approximation & 0x0F == 0:
                for component in pending_coefficients.keys() & payload[1:-3:2]:
                    pending_coefficients[component] &= ~((2 << band_end) - (1 << band_start))
            has_all_scans = not any(pending_coefficients.values())
    return layout or ScanLayout(len(data), scan_count, False, has_all_scans)


def _find_next_marker(data: bytes, position: int, skip_restarts: bool) -> int | None:
    """Return the offset of the next marker. A regular expression would be slow on fill bytes."""
    if (
        data[position : position + 1] == b"\xff"
        and b"\xd8" <= data[position + 1 : position + 2] < b"\xff"
    ):
        return position
    byte_array = np.frombuffer(data, np.uint8)
    window_size = 4096
    while position + 1 < len(data):
        window = byte_array[position : position + window_size + 1]
        codes = window[1:]
        is_marker = (window[:-1] == 0xFF) & (codes != 0) & (codes != 0xFF)
        if skip_restarts:
            is_marker &= codes & 0xF8 != 0xD0
        first_index = int(is_marker.argmax())
        if is_marker[first_index]:
            return position + first_index
        position += window_size
        window_size = min(2 * window_size, 2**17)
    return None
