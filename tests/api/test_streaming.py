"""`encode_json_chunks`, with the standard library's JSON parser as the oracle."""

import json

import msgspec
import pytest

from app.api.streaming import JSON_PLACEHOLDER, encode_json_chunks

# Strings that contain the placeholder byte or JSON syntax.
SPECIAL_STRINGS = {
    "NUL": "\0",
    "NUL in brackets": "[\0,\0]",
    "NUL escape sequence": "\\u0000",
    "backslash before NUL": "\\\0",
    "quotes": 'say "cat" \\"',
    "brackets": "][}{[]{}",
    "JSON syntax": '"],"results":["\0"]}',
    "non-ASCII": "猫\0é",
}


def decode_chunks(chunks):
    return json.loads(b"".join(chunks))


@pytest.mark.parametrize("row_count", [0, 1, 3])
@pytest.mark.parametrize("text", SPECIAL_STRINGS.values(), ids=SPECIAL_STRINGS)
def test_special_characters_in_rows_and_envelope_round_trip(text, row_count):
    def build_envelope(results):
        return {"id": text, "results": results, text: [text]}

    rows = [{"index": index, "label": text, text: [text]} for index in range(row_count)]
    fragments = [msgspec.json.encode(row) for row in rows]
    chunks = encode_json_chunks(build_envelope([JSON_PLACEHOLDER] * row_count), fragments)
    assert decode_chunks(chunks) == build_envelope(rows)


def test_fragments_fill_nested_placeholders_in_document_order():
    """As in an Open Inference response, one fragment may hold multiple array elements."""
    message = {"outputs": [{"data": [JSON_PLACEHOLDER] * 2}, {"data": [JSON_PLACEHOLDER] * 2}]}
    chunks = encode_json_chunks(message, [b"1,2", b"3,4", b'"]"', b'"\\u0000"'])
    assert decode_chunks(chunks) == {"outputs": [{"data": [1, 2, 3, 4]}, {"data": ["]", "\0"]}]}


def test_fragments_are_not_copied():
    fragment = msgspec.json.encode(list(range(100)))
    chunks = encode_json_chunks({"results": [JSON_PLACEHOLDER]}, [fragment])
    assert any(chunk is fragment for chunk in chunks)


@pytest.mark.parametrize("fragment_count", [1, 3])
def test_fragment_count_must_equal_placeholder_count(fragment_count):
    with pytest.raises(ValueError):
        encode_json_chunks([JSON_PLACEHOLDER] * 2, [b"1"] * fragment_count)
