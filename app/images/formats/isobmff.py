"""ISOBMFF parsing for what Pillow does not report of an AVIF or HEIC: nclx and the coded size."""

from collections.abc import Iterator
from dataclasses import dataclass
from io import BytesIO
from itertools import islice

from app.images import cicp
from app.images.errors import check_part_count
from app.images.formats import av1

# The property index in an `ipma` association has 15 bits.
MAX_PROPERTIES = 2**15
# For each container box type, the offset of the first child box in its payload.
CHILD_BOX_OFFSETS = {
    **dict.fromkeys((b"iprp", b"ipco", b"grpl", b"moov", b"trak", b"mdia", b"minf", b"stbl"), 0),
    **{b"meta": 4, b"iref": 4, b"iinf": 6, b"stsd": 8},
}


@dataclass(slots=True)
class ContainerSummary:
    """The maximum size and bit depth over all images in a file, and the file's part count."""

    max_pixel_count: int = 0
    # The sum over all AV1 frames.
    total_pixel_count: int = 0
    samples_per_pixel: float = 1.5
    is_high_bit_depth: bool = False
    part_count: int = 0

    def add_parts(self, part_count: int) -> None:
        """Add `part_count` to the total, and enforce `MAX_PARTS`."""
        self.part_count += part_count
        check_part_count(self.part_count)


def summarize_container(data: bytes) -> ContainerSummary:
    summary = ContainerSummary()
    pending_payloads = [memoryview(data)]
    item_types: dict[int, bytes] = {}
    payloads: dict[bytes, list[memoryview]] = {b"iloc": [], b"idat": [], b"stco": [], b"co64": []}
    while pending_payloads:
        for box_type, payload in _iter_boxes(pending_payloads.pop()):
            summary.add_parts(3)
            if box_type in CHILD_BOX_OFFSETS:
                child_offset = CHILD_BOX_OFFSETS[box_type] + 2 * (
                    box_type == b"iinf" and any(payload[:1])
                )
                pending_payloads.append(payload[child_offset:])
            elif box_type in payloads:
                payloads[box_type].append(payload)
            elif box_type == b"infe" and len(payload) >= 12:
                id_end = 6 if payload[0] == 2 else 8
                item_id = int.from_bytes(payload[4:id_end])
                item_types[item_id] = bytes(payload[id_end + 2 : id_end + 6])
            elif box_type == b"ispe":
                width = int.from_bytes(payload[4:8])
                height = int.from_bytes(payload[8:12])
                summary.max_pixel_count = max(summary.max_pixel_count, width * height)
            elif box_type == b"hvcC" and len(payload) > 18:
                summary.samples_per_pixel = max(
                    summary.samples_per_pixel, (1, 1.5, 2, 3)[payload[16] & 3]
                )
                summary.is_high_bit_depth |= payload[17] & 7 > 0
    for table in payloads[b"iloc"]:
        for item_id, is_inline, extents in _iter_item_locations(table, summary):
            source = payloads[b"idat"][0] if is_inline and payloads[b"idat"] else memoryview(data)
            chunks = [source[start : start + (length or len(data))] for start, length in extents]
            if item_types.get(item_id) == b"Exif":
                summary.add_parts(sum(map(len, chunks)) // 16)
            elif item_types.get(item_id) == b"av01" and chunks:
                summary.add_parts(sum(map(len, chunks)) // 2048 * (len(chunks) > 1))
                _add_av1_stream(memoryview(b"".join(chunks)) if chunks[1:] else chunks[0], summary)
    if data[8:12] == b"avis" or b"av01" in item_types.values():
        for box_type, offset_size in ((b"stco", 4), (b"co64", 8)):
            for table in payloads[box_type]:
                first_sample = memoryview(data)[int.from_bytes(table[8 : 8 + offset_size]) :]
                _add_av1_stream(first_sample, summary, stop_at_first_frame=True)
    return summary


def _add_av1_stream(
    stream: memoryview, summary: ContainerSummary, *, stop_at_first_frame: bool = False
) -> None:
    for obu_type, payload in av1.iter_obus(stream):
        summary.add_parts(20 if obu_type == av1.OBU_SEQUENCE_HEADER else 2)
        if obu_type == av1.OBU_SEQUENCE_HEADER:
            header = av1.parse_sequence_header(payload)
            summary.max_pixel_count = max(summary.max_pixel_count, header.pixel_count)
            summary.samples_per_pixel = max(summary.samples_per_pixel, header.samples_per_pixel)
            summary.total_pixel_count += header.pixel_count
            summary.is_high_bit_depth |= header.is_high_bit_depth
        elif stop_at_first_frame and obu_type in av1.FRAME_OBU_TYPES:
            return


def _iter_item_locations(
    table: memoryview, summary: ContainerSummary
) -> Iterator[tuple[int, bool, list[tuple[int, int]]]]:
    """Yield each item's id, whether it is in the `idat` box, and its (offset, length) extents."""
    position = 0

    def read_uint(byte_count: int) -> int:
        nonlocal position
        position += byte_count
        return int.from_bytes(table[position - byte_count : position])

    version = read_uint(4) >> 24
    offset_size, length_size = divmod(read_uint(1), 16)
    base_offset_size, index_size = divmod(read_uint(1), 16)
    item_id_size = 4 if version == 2 else 2
    for _ in range(min(read_uint(item_id_size), len(table))):
        item_id = read_uint(item_id_size)
        construction_method = read_uint(2 * bool(version))
        read_uint(2)  # data_reference_index
        base_offset = read_uint(base_offset_size)
        extent_count = min(read_uint(2), len(table))
        summary.add_parts(2 + 2 * extent_count)
        extents = []
        for _ in range(extent_count):
            read_uint(index_size * bool(version))
            extents.append((base_offset + read_uint(offset_size), read_uint(length_size)))
        yield item_id, construction_method & 15 == 1, extents


def read_code_points(data: bytes) -> cicp.CodePoints | None:
    """Return the code points in the primary item's nclx box, or None."""
    meta_box = _find_child_box(memoryview(data), b"meta")[4:]
    primary_item_id = int.from_bytes(_find_child_box(meta_box, b"pitm")[4:8])
    properties_box = _find_child_box(meta_box, b"iprp")
    indices = _read_property_indices(_find_child_box(properties_box, b"ipma"), primary_item_id)
    properties = islice(_iter_boxes(_find_child_box(properties_box, b"ipco")), MAX_PROPERTIES)
    for index, (box_type, payload) in enumerate(properties, 1):
        if index in indices and box_type == b"colr" and bytes(payload[:4]) == b"nclx":
            # The decoder has already applied the matrix coefficients and the range.
            return cicp.parse_code_points(
                int.from_bytes(payload[4:6]), int.from_bytes(payload[6:8])
            )
    return None


def _iter_boxes(data: memoryview) -> Iterator[tuple[bytes, memoryview]]:
    """Yield the type and payload of each top-level box in `data`."""
    while len(data) >= 8:
        box_size = int.from_bytes(data[:4]) or len(data)
        header_size = 8
        if box_size == 1:
            box_size = int.from_bytes(data[8:16])
            header_size = 16
        if box_size < header_size:
            return
        yield bytes(data[4:8]), data[header_size:box_size]
        data = data[box_size:]


def _find_child_box(data: memoryview, child_type: bytes) -> memoryview:
    """Return the payload of the first box of `child_type`, or an empty view."""
    payloads = (payload for box_type, payload in _iter_boxes(data) if box_type == child_type)
    return next(payloads, data[:0])


def _read_property_indices(associations: memoryview, item_id: int) -> set[int]:
    stream = BytesIO(associations)

    def read_uint(byte_count: int) -> int:
        return int.from_bytes(stream.read(byte_count))

    item_id_size = 4 if read_uint(1) else 2
    index_size, index_mask = (2, 0x7FFF) if read_uint(3) & 1 else (1, 0x7F)
    for _ in range(min(read_uint(4), len(associations))):
        entry_item_id = read_uint(item_id_size)
        indices = {read_uint(index_size) & index_mask for _ in range(read_uint(1))}
        if entry_item_id == item_id:
            return indices
    return set()
