"""Seeded mutation fuzzing of images and multipart bodies against a test server."""

import random
from collections import Counter

from testkit.images import (
    build_display_p3_profile,
    build_orientation_exif,
    create_image,
    encode_image,
)

FORM_CONTENT_TYPE = "multipart/form-data; boundary=edge"


def build_form_body(*parts):
    """Return a multipart body. Each part is (Content-Disposition parameters, bytes)."""
    header = b"--edge\r\nContent-Disposition: form-data; %s\r\n\r\n"
    encoded_parts = (header % parameters.encode() + data + b"\r\n" for parameters, data in parts)
    return b"".join(encoded_parts) + b"--edge--\r\n"


def build_seed_corpus():
    image = create_image(48, 40)
    metadata = {"exif": build_orientation_exif(6), "icc_profile": build_display_p3_profile()}
    formats_with_metadata = ("JPEG", "PNG", "WEBP", "AVIF", "TIFF")
    return [
        *(encode_image(image, image_format, **metadata) for image_format in formats_with_metadata),
        *(encode_image(image, image_format) for image_format in ("HEIF", "GIF", "BMP")),
        *(encode_image(image.convert(mode)) for mode in ("P", "LA", "1")),
        encode_image(image.convert("L").convert("I;16"), "TIFF", compression="tiff_lzw"),
        encode_image(image.convert("CMYK"), "JPEG"),
        encode_image(image, "JPEG", progressive=True),
    ]


def mutate_bytes(data, generator):
    data = bytearray(data)
    for _ in range(generator.choice((1, 1, 2, 5))):
        # Offsets are biased towards the file header, which exercises the most parser code.
        offset_limit = min(len(data), generator.choice((64, 400, len(data))))
        start = generator.randrange(offset_limit or 1)
        length = generator.choice((1, 1, 2, 4, 32))
        end = start + length
        replacement = generator.choice(
            (generator.randbytes(length), b"\xff" * length, bytes(length), b"", data[start:end] * 2)
        )
        should_truncate = generator.random() < 0.05
        data[start : None if should_truncate else end] = replacement
    return bytes(data)


def post_mutations(server, request_count, seed=0):
    """Post mutated uploads, and return the number of responses for each status code."""
    generator = random.Random(seed)
    corpus = build_seed_corpus()
    status_counts = Counter()
    for _ in range(request_count):
        body = generator.choice(corpus)
        path = "/predict"
        headers = {}
        if generator.random() < 0.3:
            body = build_form_body(('name="top_k"', b"2"), ('name="file"; filename="a.png"', body))
            path = generator.choice(("/predict", "/predict/batch"))
            headers = {"Content-Type": FORM_CONTENT_TYPE}
        mutated_body = mutate_bytes(body, generator)
        response = server.post(path, content=mutated_body, headers=headers, timeout=30)
        if response.status_code != 200:
            assert response.json().keys() == {"detail", "code"}
        status_counts[response.status_code] += 1
    return status_counts
