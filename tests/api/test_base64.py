"""Decoding of the base64 variants that clients send."""

import base64

import pytest

from app.api.uploads.json_bodies import decode_base64
from app.errors import BadRequestError
from testkit.images import CAT_PATH


def wrap_lines(text):
    return "".join(f"{text[offset : offset + 3]}\r\n" for offset in range(0, len(text), 3))


BASE64_VARIANTS = {
    "standard": lambda text: text,
    "unpadded": lambda text: text.rstrip("="),
    "URL-safe": lambda text: text.replace("+", "-").replace("/", "_").rstrip("="),
    "data URL": lambda text: f"data:image/png;base64,{text}",
    "line-wrapped": wrap_lines,
    "surrounding whitespace": lambda text: f" \t{text} \n",
}


@pytest.mark.parametrize("apply_variant", BASE64_VARIANTS.values(), ids=BASE64_VARIANTS)
@pytest.mark.parametrize("byte_count", [0, 1, 2, 3, 254, 255, 256])
def test_base64_variants_decode_to_original_bytes(apply_variant, byte_count):
    data = bytes(range(byte_count))
    text = apply_variant(base64.b64encode(data).decode())
    assert decode_base64(text, "image") == data


@pytest.mark.parametrize("text", ["Q", "QQ==QQ==", "QUJé", "QU\0JD", "https://example.com/a.png"])
def test_invalid_base64_is_rejected(text):
    with pytest.raises(BadRequestError, match="image is not valid base64"):
        decode_base64(text, "image")


@pytest.mark.parametrize("path", ["/predict", "/hf", "/predictions/any"])
@pytest.mark.parametrize("encoding", ["multipart", "urlencoded", "raw"])
@pytest.mark.parametrize("prefix", ["", "data:image/png;base64,"])
def test_base64_outside_json_error_names_the_cause(server, path, encoding, prefix):
    text = prefix + base64.b64encode(CAT_PATH.read_bytes()).decode()
    request_options = {
        "multipart": {"files": {"image": (None, text)}},
        "urlencoded": {"data": {"top_k": 1, "image": text}},
        "raw": {"content": text},
    }
    response = server.post(path, **request_options[encoding])
    assert response.status_code == 415
    assert "base64 text" in response.text
