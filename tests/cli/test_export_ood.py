"""An export contains the training images' embeddings, unless `--no-familiarity` is set."""

import json
import shutil

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from PIL import Image

from models.ood import OOD_DETECTOR_FILE, OodDetector
from testkit.exports import open_export
from testkit.images import CAT_PATH, write_color_dataset
from testkit.oracles import get_probabilities
from testkit.servers import REPO_ROOT, run_cli

# A DINOv2 linear probe with a stored confidence threshold, and an OOD detector without a center.
UNCENTERED_MODEL = REPO_ROOT / "tests" / "fixtures" / "format-4"
EMBEDDINGS_NOTICE = "The file contains the embeddings of"
THRESHOLD_NOTICE = "The file omits the stored min_probability"


@pytest.fixture(scope="module", params=["uncentered", "centered"])
def trained_model(request, tmp_path_factory):
    """A model directory with an OOD detector and a stored confidence threshold."""
    is_centered = request.param == "centered"
    model_directory = UNCENTERED_MODEL
    if is_centered:
        # `train` fits a center only for a vision-language model.
        backbone = request.getfixturevalue("small_siglip")
        directory = tmp_path_factory.mktemp("centered")
        data_directory = write_color_dataset(directory / "data", images_per_class=12)
        model_directory = directory / "model"
        flags = ["--from", backbone, "--out", model_directory, "--target-accuracy", 0.6]
        process = run_cli("train", data_directory, *flags)
        assert process.returncode == 0, process.stderr
    assert (read_ood_detector(model_directory).center is not None) == is_centered
    return model_directory


def read_ood_detector(model_directory):
    return OodDetector.from_bytes((model_directory / OOD_DETECTOR_FILE).read_bytes())


def read_stored_threshold(model_directory):
    return json.loads((model_directory / "config.json").read_text())["min_probability"]


def get_properties(session):
    properties = session.get_modelmeta().custom_metadata_map
    return {key: json.loads(value) for key, value in properties.items()}


def get_detector_tensors(detector):
    tensors = {"references": detector.reference_embeddings}
    if detector.center is not None:
        tensors["center"] = detector.center
        tensors["centered references"] = detector.centered_references
    return tensors


def find_exported_tensors(export_path, tensors):
    """Return the keys of the `tensors` that are initializers, under any name and in any layout."""
    initializers = map(numpy_helper.to_array, onnx.load(export_path).graph.initializer)
    sorted_initializers = [np.sort(values, axis=None) for values in initializers]
    return {
        name
        for name, tensor in tensors.items()
        for values in sorted_initializers
        if values.size == tensor.size and np.allclose(values, np.sort(tensor, axis=None), atol=1e-3)
    }


def test_default_export_contains_and_reports_embeddings(
    trained_model, run_export, export_path, predict_image
):
    session, stdout = run_export(trained_model)
    detector = read_ood_detector(trained_model)
    assert f"{EMBEDDINGS_NOTICE} {len(detector.reference_embeddings)} training images" in stdout
    assert "add --no-familiarity" in stdout
    assert THRESHOLD_NOTICE not in stdout
    tensors = get_detector_tensors(detector)
    assert find_exported_tensors(export_path, tensors) == tensors.keys()
    assert [output.name for output in session.get_outputs()] == ["probabilities", "familiarity"]
    properties = get_properties(session)
    assert properties["familiarity_threshold"] == detector.threshold
    assert properties["min_probability"] == read_stored_threshold(trained_model)
    assert predict_image(CAT_PATH, export_path).keys() >= {"familiar", "familiarity", "accepted"}


def test_no_familiarity_omits_embeddings_and_stored_threshold(
    trained_model, run_export, export_path, predict_image
):
    session, stdout = run_export(trained_model, "--no-familiarity")
    assert EMBEDDINGS_NOTICE not in stdout
    assert f"{THRESHOLD_NOTICE}={read_stored_threshold(trained_model):.3g}," in stdout
    tensors = get_detector_tensors(read_ood_detector(trained_model))
    assert not find_exported_tensors(export_path, tensors)
    assert [output.name for output in session.get_outputs()] == ["probabilities"]
    properties = get_properties(session)
    assert "familiarity_threshold" not in properties
    assert "min_probability" not in properties
    assert properties["mixserve_export"]["familiarity_floor"] is None

    actual = predict_image(CAT_PATH, export_path)
    expected = predict_image(CAT_PATH, trained_model, "--backend=torch")
    assert actual.keys() == expected.keys() - {"familiar", "familiarity", "accepted"}
    np.testing.assert_allclose(get_probabilities(actual), get_probabilities(expected), atol=1e-3)


def test_no_familiarity_preserves_probabilities(trained_model, run_export, export_path):
    pixels = np.array(Image.open(CAT_PATH).convert("RGB"))[None]

    def compute_probabilities(*flags):
        run_export(trained_model, "--overwrite", *flags)
        return [run_graph(pixels) for run_graph in open_export(export_path).values()]

    expected = compute_probabilities()
    actual = compute_probabilities("--no-familiarity")
    # A relative tolerance, so that probabilities near 0 are compared too.
    np.testing.assert_allclose(actual, expected, rtol=1e-4)


def test_no_familiarity_keeps_explicit_threshold(run_export, export_path, predict_image):
    session, stdout = run_export(UNCENTERED_MODEL, "--no-familiarity", "--min-probability", 0.3)
    assert THRESHOLD_NOTICE not in stdout
    assert get_properties(session)["min_probability"] == 0.3
    # The image is out of distribution, so only the export, which has no detector, accepts it.
    assert predict_image(CAT_PATH, UNCENTERED_MODEL, "--min-probability", 0.3)["accepted"] is False
    result = predict_image(CAT_PATH, export_path)
    assert result["accepted"] is True
    assert "familiar" not in result


def test_no_familiarity_has_no_effect_without_ood_detector(run_export, export_path, tmp_path):
    model_directory = shutil.copytree(UNCENTERED_MODEL, tmp_path / "model")
    (model_directory / OOD_DETECTOR_FILE).unlink()
    config_path = model_directory / "config.json"
    config = json.loads(config_path.read_text())
    del config["familiarity"]
    config_path.write_text(json.dumps(config))

    _, stdout = run_export(model_directory)
    assert EMBEDDINGS_NOTICE not in stdout
    expected_content = export_path.read_bytes()
    session, stdout = run_export(model_directory, "--no-familiarity", "--overwrite")
    assert THRESHOLD_NOTICE not in stdout
    assert export_path.read_bytes() == expected_content
    assert get_properties(session)["min_probability"] == config["min_probability"]
