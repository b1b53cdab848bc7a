"""File signatures of common unsupported formats, so that an error can name the format."""

import re

CAMERA_RAW = "Camera raw"
IMAGE_SIGNATURES = {
    "JPEG XL": rb"\xff\x0a|\0\0\0\x0cJXL \r\n\x87\n",
    "JPEG 2000": rb"\xff\x4f\xff\x51|\0\0\0\x0cjP  \r\n\x87\n",
    "JPEG XR": rb"II\xbc\x01",
    "Photoshop (PSD)": rb"8BPS\0[\x01\x02]",
    "OpenEXR": rb"v/1\x01",
    "Radiance HDR": rb"#\?(RADIANCE|RGBE)\n",
    "Netpbm": rb"P[4-6]\n(#|\d+ \d)",
    # Canon (three formats), Olympus, Panasonic and Fujifilm. The others have the TIFF signature.
    CAMERA_RAW: (
        rb"II\*\0.{4}CR\x02|.{4}ftypcrx |II.{4}HEAPCCDR|IIR[OS]\x08\0|MMOR\0|IIU\0|FUJIFILMCCD"
    ),
}
DOCUMENT_SIGNATURES = {
    "PDF": rb"%PDF-",
    "PostScript": rb"%!PS",
    "SVG": rb"(\xef\xbb\xbf)?\s*(<[?!].*)?<svg\b",
}
SUFFIXES = {
    *(".jxl", ".jp2", ".j2k", ".jpf", ".jpx", ".jxr", ".psd", ".psb", ".exr", ".tga"),
    *(".pbm", ".pgm", ".ppm", ".pnm"),
    *(".arw", ".cr2", ".cr3", ".crw", ".dng", ".nef", ".nrw", ".orf", ".pef", ".raf", ".rw2"),
}
SIGNATURE_SEARCH_BYTES = 1024


def detect_format_name(
    data: bytes, signatures: dict[str, bytes] = IMAGE_SIGNATURES | DOCUMENT_SIGNATURES
) -> str | None:
    prefix = data[:SIGNATURE_SEARCH_BYTES]
    matching_names = (
        name for name, pattern in signatures.items() if re.match(pattern, prefix, re.DOTALL)
    )
    return next(matching_names, None)
