"""Open Inference Protocol messages: a JSON header, optionally followed by binary tensor data."""

import struct
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import msgspec
from fastapi import Response

from app.api.streaming import JSON_PLACEHOLDER, build_response, encode_json_chunks
from app.api.uploads.json_bodies import decode_base64, decode_json
from app.api.uploads.options import MAX_OPTION_BYTES
from app.api.uploads.request_body import check_batch_size
from app.errors import BadRequestError, UnprocessableContentError
from app.pipeline.classifier import ImageOutputs
from app.pipeline.postprocessing import NUMBER_BYTES
from app.pipeline.results import Result
from models.activation import apply_activation
from models.metadata import ModelMetadata
from models.preprocessing import Activation

JSON_LENGTH_HEADER = "Inference-Header-Content-Length"
LENGTH_PREFIX = struct.Struct("<I")
MAX_ID_LENGTH = 1024
OutputName = Literal["probabilities", "label", "accepted", "familiar", "familiarity"]
EncodedRow = dict[OutputName, bytes]
DATATYPES: dict[OutputName, str] = {
    "probabilities": "FP32",
    "label": "BYTES",
    "accepted": "BOOL",
    "familiar": "BOOL",
    "familiarity": "FP32",
}
STRUCT_FORMATS = {"BOOL": "<?", "FP32": "<f"}
INPUT_HINT = (
    "send one input named image, with datatype BYTES and shape [N] or [N, 1], "
    "whose elements are image files, not pixel values"
)
OUTPUT_HINT = "request outputs from the model metadata, with no parameter except binary_data"


class InputParameters(msgspec.Struct):
    binary_data_size: int | None = None


class RequestInput(msgspec.Struct):
    name: Literal["image"]
    datatype: Literal["BYTES"]
    # Raw, so that an oversized list is rejected before it is allocated.
    shape: msgspec.Raw
    data: msgspec.Raw = msgspec.Raw(b"[]")
    parameters: InputParameters | None = None


# Ignoring `classification` or shared-memory parameters would silently return the wrong output.
class OutputParameters(msgspec.Struct, forbid_unknown_fields=True):
    binary_data: bool | None = None


class RequestOutput(msgspec.Struct):
    name: OutputName
    parameters: OutputParameters | None = None


class RequestParameters(msgspec.Struct):
    binary_data_output: bool = False


class RequestMessage(msgspec.Struct):
    inputs: tuple[RequestInput]
    id: Annotated[str, msgspec.Meta(max_length=MAX_ID_LENGTH)] | None = None
    outputs: msgspec.Raw = msgspec.Raw(b"[]")
    parameters: RequestParameters | None = None


@dataclass(frozen=True, slots=True)
class InferenceRequest:
    id: str | None
    images: list[bytes]
    # Maps each requested output to whether it is returned as binary data.
    outputs: dict[OutputName, bool]


def get_output_shapes(model: ModelMetadata, image_count: int = -1) -> dict[OutputName, list[int]]:
    """Return the shape of each output that `model` has."""
    shapes: dict[OutputName, list[int]] = {
        "probabilities": [image_count, len(model.labels.names)],
        "label": [image_count],
    }
    if model.confidence_threshold is not None:
        shapes["accepted"] = [image_count]
    if model.ood_detector:
        shapes["familiar"] = shapes["familiarity"] = [image_count]
    return shapes


def parse_request(
    body: bytes, json_length: str | None, output_names: Collection[OutputName]
) -> InferenceRequest:
    """Parse an inference request for a model whose outputs are `output_names`."""
    if json_length == "0":
        image = _strip_length_prefix(body)
        return InferenceRequest(None, [image], dict.fromkeys(output_names, True))
    json_end = len(body)
    if json_length is not None:
        json_end = int(json_length) if json_length.isdecimal() and len(json_length) < 16 else 0
        if not 0 < json_end <= len(body):
            raise _build_framing_error(
                f"{JSON_LENGTH_HEADER} must be the length of the JSON header, "
                f"at most the body size of {len(body)} bytes"
            )
    message = decode_json(body[:json_end], RequestMessage, INPUT_HINT)
    outputs = _parse_requested_outputs(message, output_names)
    images = _parse_images(message.inputs[0], memoryview(body)[json_end:])
    return InferenceRequest(message.id, images, outputs)


def _strip_length_prefix(body: bytes) -> bytes:
    """Return the image in a body that has no JSON header, without its optional length prefix."""
    prefix_size = LENGTH_PREFIX.size
    has_prefix = int.from_bytes(body[:prefix_size], "little") == len(body) - prefix_size
    return body[prefix_size:] if has_prefix else body


def _parse_requested_outputs(
    message: RequestMessage, output_names: Collection[OutputName]
) -> dict[OutputName, bool]:
    outputs_json = memoryview(message.outputs)
    if len(outputs_json) > MAX_OPTION_BYTES:
        detail = (
            f"outputs has {len(outputs_json):,} bytes of JSON, which exceeds the limit of "
            f"{MAX_OPTION_BYTES:,}; {OUTPUT_HINT}."
        )
        raise UnprocessableContentError("bad_query", detail)
    requested_outputs: list[RequestOutput] | None = decode_json(
        bytes(outputs_json),
        list[RequestOutput] | None,  # type: ignore[arg-type]
        OUTPUT_HINT,
    )
    is_binary_by_default = (message.parameters or RequestParameters()).binary_data_output
    outputs = {}
    for output in requested_outputs or map(RequestOutput, output_names):
        if output.name not in output_names:
            expected = ", ".join(output_names)
            detail = f"The model has no output {output.name}; expected one of {expected}."
            raise UnprocessableContentError("bad_query", detail)
        is_binary = (output.parameters or OutputParameters()).binary_data
        outputs[output.name] = is_binary_by_default if is_binary is None else is_binary
    return outputs


def _parse_images(tensor: RequestInput, binary_data: memoryview) -> list[bytes]:
    shape = decode_json(bytes(memoryview(tensor.shape)[:MAX_OPTION_BYTES]), list[int], INPUT_HINT)
    if not shape or shape[0] < 1 or shape[1:] not in ([], [1]):
        raise UnprocessableContentError("bad_query", f"The input shape is invalid; {INPUT_HINT}.")
    image_count = shape[0]
    check_batch_size(image_count)
    declared_size = (tensor.parameters or InputParameters()).binary_data_size
    if (declared_size or 0) != len(binary_data):
        raise _build_framing_error(
            f"binary_data_size must equal the {len(binary_data)} bytes after the JSON header"
        )
    if declared_size is None:
        element_type = str | tuple[str] if shape[1:] else str
        schema: Any = tuple.__class_getitem__((element_type,) * image_count)
        hint = f"data must list {image_count} base64-encoded image file(s)"
        elements = decode_json(tensor.data, schema, hint)
        texts = (element if isinstance(element, str) else element[0] for element in elements)
        return [decode_base64(text, f"Image {index}") for index, text in enumerate(texts)]
    images: list[bytes] = []
    while len(images) < image_count and len(binary_data) >= LENGTH_PREFIX.size:
        element_end = LENGTH_PREFIX.size + LENGTH_PREFIX.unpack_from(binary_data)[0]
        if element_end > len(binary_data):
            break
        images.append(bytes(binary_data[LENGTH_PREFIX.size : element_end]))
        binary_data = binary_data[element_end:]
    if len(images) < image_count or binary_data:
        raise _build_framing_error(
            f"expected {image_count} file(s), each with a 4-byte length prefix, but found "
            f"{len(images)} and {len(binary_data)} trailing bytes"
        )
    return images


def _build_framing_error(reason: str) -> BadRequestError:
    detail = f"The binary framing is invalid: {reason}. Let your client library encode the request."
    return BadRequestError("bad_request", detail)


def estimate_probabilities_bytes(request: InferenceRequest, class_count: int) -> int:
    """Return an upper bound on the encoded size of one image's probabilities, in bytes."""
    if "probabilities" not in request.outputs:
        return 0
    return class_count * (4 if request.outputs["probabilities"] else NUMBER_BYTES)


def encode_row(
    request: InferenceRequest, activation: Activation, _: int, result: Result, image: ImageOutputs
) -> EncodedRow:
    """Encode one image's elements of every requested output."""
    row: EncodedRow = {}
    for name, is_binary in request.outputs.items():
        if name == "label":
            label = result.predictions[0].label
            prefixed_label = LENGTH_PREFIX.pack(len(label.encode())) + label.encode()
            row[name] = prefixed_label if is_binary else msgspec.json.encode(label)
        elif name == "probabilities":
            scores = apply_activation(image.outputs["logits"], activation).astype("<f4")
            # JSON tensors are flattened, so a row is its elements without the brackets.
            row[name] = (
                scores.tobytes() if is_binary else msgspec.json.encode(scores.tolist())[1:-1]
            )
        elif is_binary:
            row[name] = struct.pack(STRUCT_FORMATS[DATATYPES[name]], getattr(result, name))
        else:
            row[name] = msgspec.json.encode(getattr(result, name))
    return row


def build_inference_response(
    request: InferenceRequest, rows: Sequence[EncodedRow], model: ModelMetadata
) -> Response:
    shapes = get_output_shapes(model, len(rows))
    outputs = []
    json_fragments: list[bytes] = []
    binary_chunks: list[bytes] = []
    for name, is_binary in request.outputs.items():
        elements = [row[name] for row in rows]
        output: dict[str, object] = {
            "name": name,
            "datatype": DATATYPES[name],
            "shape": shapes[name],
        }
        if is_binary:
            output["parameters"] = {"binary_data_size": sum(map(len, elements))}
            binary_chunks += elements
        else:
            output["data"] = [JSON_PLACEHOLDER] * len(elements)
            json_fragments += elements
        outputs.append(output)
    message: dict[str, object] = {"model_name": model.name, "model_version": model.version}
    if request.id is not None:
        message["id"] = request.id
    message["outputs"] = outputs
    json_chunks = encode_json_chunks(message, json_fragments)
    if not binary_chunks:
        return build_response(json_chunks)
    headers = {JSON_LENGTH_HEADER: str(sum(map(len, json_chunks)))}
    return build_response(json_chunks + binary_chunks, "application/octet-stream", headers)
