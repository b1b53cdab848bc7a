"""Parsing of AV1 sequence headers, whose frame size and bit depth may contradict the container."""

from collections.abc import Iterator
from dataclasses import dataclass

OBU_SEQUENCE_HEADER = 1
FRAME_OBU_TYPES = (3, 6)


@dataclass(frozen=True, slots=True)
class SequenceHeader:
    pixel_count: int
    # An upper bound.
    samples_per_pixel: float
    is_high_bit_depth: bool


def iter_obus(data: memoryview) -> Iterator[tuple[int, memoryview]]:
    """Yield the type and payload of each open bitstream unit (OBU)."""
    while data:
        payload_offset = 1 + (data[0] >> 2 & 1)
        payload_size = len(data)
        if data[0] & 2:
            # The size field is LEB128-encoded.
            payload_size = 0
            for index, byte in enumerate(data[payload_offset : payload_offset + 8]):
                payload_size |= (byte & 0x7F) << 7 * index
                payload_offset += 1
                if byte < 0x80:
                    break
        yield data[0] >> 3 & 15, data[payload_offset : payload_offset + payload_size]
        data = data[payload_offset + payload_size :]


def parse_sequence_header(payload: memoryview) -> SequenceHeader:
    """Parse a sequence header, following section 5.5 of the AV1 specification."""
    remaining_bits = 4096
    bits = int.from_bytes(bytes(payload[: remaining_bits // 8]).ljust(remaining_bits // 8, b"\xff"))

    def read_bits(bit_count: int) -> int:
        nonlocal remaining_bits
        remaining_bits = max(0, remaining_bits - bit_count)
        return bits >> remaining_bits & (1 << bit_count) - 1

    profile = read_bits(3)
    is_reduced_header = read_bits(2) & 1
    if is_reduced_header:
        read_bits(5)
    else:
        delay_bits = 0
        if read_bits(1):
            read_bits(64)
            if read_bits(1):
                read_bits(next((zero_count for zero_count in range(32) if read_bits(1)), 0))
            if read_bits(1):
                delay_bits = read_bits(5) + 1
                read_bits(42)
        has_display_delay = read_bits(1)
        for _ in range(read_bits(5) + 1):
            read_bits(int(read_bits(17) & 31 > 7))
            read_bits(2 * delay_bits + 1 if delay_bits and read_bits(1) else 0)
            read_bits(4 if has_display_delay and read_bits(1) else 0)
    width_bits = read_bits(4) + 1
    height_bits = read_bits(4) + 1
    width = read_bits(width_bits) + 1
    height = read_bits(height_bits) + 1
    read_bits(7 if not is_reduced_header and read_bits(1) else 0)
    read_bits(3)
    if not is_reduced_header:
        has_order_hint = read_bits(5) & 1
        read_bits(2 * has_order_hint)
        if (read_bits(1) or read_bits(1)) and not read_bits(1):
            read_bits(1)
        read_bits(3 * has_order_hint)
    is_high_bit_depth = bool(read_bits(4) & 1)
    # The decoder pads a frame to a multiple of the superblock size.
    padded_pixels = -(-width // 128) * -(-height // 128) * 128**2
    return SequenceHeader(padded_pixels, 3 if profile else 1.5, is_high_bit_depth)
