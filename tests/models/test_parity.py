"""Compare predictions with those of timm and transformers."""

import csv
import json

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file
from torchvision import transforms

from testkit import oracles
from testkit.hub import start_mock_hub
from testkit.images import CAT_PATH, build_orientation_exif, create_image, encode_image
from testkit.oracles import compute_timm_probabilities, get_probabilities
from testkit.servers import REPO_ROOT, start_server
from testkit.tutorial import CSDN_LAYER_NAMES, RISHIKKSH_LAYER_NAMES, TutorialMixer

UPLOADS = [
    CAT_PATH.read_bytes(),
    encode_image(create_image(301, 517)),
    encode_image(create_image(50, 37, seed=1)),
]


@pytest.fixture
def run_predict(command):
    def run_predict(model, *flags, image_path=CAT_PATH):
        flags = ("--model", model, "--format", "jsonl", "--top-k", 1000, *flags)
        status, stdout, stderr = command("predict", image_path, *flags)
        assert status == 0, stderr
        return json.loads(stdout)

    return run_predict


def assert_matches_timm(server, model, tolerance):
    for upload in UPLOADS:
        expected = compute_timm_probabilities(model, upload)
        assert expected.max() > 0.05
        actual = get_probabilities(server.predict_image(upload, top_k=1000))
        np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance)
        assert server.predict_image(upload)["predictions"][0]["index"] == expected.argmax()


def test_bundled_model_matches_timm(server):
    assert_matches_timm(server, oracles.load_timm_model(REPO_ROOT / "weights"), 1e-3)
    assert server.get("/model-info").json()["backend"] == "onnxruntime"


@pytest.mark.parametrize("tag", ["miil_in21k_ft_in1k", "goog_in21k_ft_in1k"])
@pytest.mark.slow
def test_mixer_b16_from_directory_or_hub_matches_timm(tag, tmp_path):
    name = f"mixer_b16_224.{tag}"
    model = oracles.create_timm_mixer(name)
    directory = oracles.save_timm_model(model, tmp_path / name)
    spec = "mixer-imagenet" if "miil" in tag else directory
    with (
        start_mock_hub({f"timm/{name}": directory}, tmp_path / "home") as hub_env,
        start_server("--model", spec, env=hub_env) as server,
    ):
        assert_matches_timm(server, model, 2e-3)
        model_info = server.get("/model-info").json()
    assert model_info["name"].endswith(name)
    assert model_info["parameters"] == 59_880_472
    # Random weights misclassify the sample images, so the ImageNet labels are not applied.
    assert model_info["labels"][281] == "class_281"


@pytest.mark.parametrize(
    ("layer_names", "filename", "key_prefix", "state_dict_key"),
    [
        (CSDN_LAYER_NAMES, "model.pth", "", None),
        (CSDN_LAYER_NAMES, "model.pt", "module.", "state_dict"),
        (RISHIKKSH_LAYER_NAMES, "model.pth", "_orig_mod.module.", "model"),
        (RISHIKKSH_LAYER_NAMES, "half.safetensors", "", None),
    ],
)
def test_tutorial_state_dict_matches_its_module(
    layer_names, filename, key_prefix, state_dict_key, tmp_path, run_predict
):
    model = TutorialMixer(layer_names).half()
    state_dict = {key_prefix + key: tensor for key, tensor in model.state_dict().items()}
    checkpoint = {state_dict_key: state_dict, "epoch": 3} if state_dict_key else state_dict
    save_checkpoint = save_file if "safetensors" in filename else torch.save
    save_checkpoint(checkpoint, tmp_path / filename)
    image = transforms.ToTensor()(transforms.Resize((224, 224))(Image.open(CAT_PATH)))
    image = transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))(image)
    expected = model.float()(image[None]).softmax(dim=1)[0].detach()
    result = run_predict(tmp_path / filename)
    np.testing.assert_allclose(get_probabilities(result), expected, atol=1e-4)
    assert result["model"] == filename


def test_flags_override_state_dict_preprocessing(tmp_path, run_predict):
    model = oracles.create_small_timm_mixer(stem_norm=True)
    torch.save(model.state_dict(), tmp_path / "timm.pth")
    flags = "--mean .5,.5,.5 --std .5 --interpolation bicubic --crop-mode center --crop-pct .875"
    actual = get_probabilities(run_predict(tmp_path / "timm.pth", *flags.split()))
    expected = compute_timm_probabilities(model, CAT_PATH.read_bytes())
    np.testing.assert_allclose(actual, expected, atol=1e-3)


@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_vit_probabilities_and_embedding_match_transformers(small_vit, backend, run_predict):
    from transformers import ViTForImageClassification, ViTImageProcessorPil

    processor = ViTImageProcessorPil.from_pretrained(small_vit)
    inputs = processor(Image.open(CAT_PATH), return_tensors="pt")
    model = ViTForImageClassification.from_pretrained(small_vit)
    with torch.no_grad():
        expected = model(**inputs).logits.softmax(dim=1)[0]
        class_token = model.vit(**inputs).last_hidden_state[0, 0]
    result = run_predict(small_vit, "--backend", backend, "--include", "embedding")
    np.testing.assert_allclose(get_probabilities(result), expected, atol=1e-4)
    np.testing.assert_allclose(result["embedding"], class_token, atol=1e-3)


@pytest.mark.parametrize("name", oracles.PUBLISHED_MODELS)
@pytest.mark.slow
def test_published_model_matches_its_library(name, shared_data):
    image_directory = shared_data / "photos"
    with (image_directory / "reference.csv").open() as csv_file:
        rows = [row for row in csv.DictReader(csv_file) if row["plain"] == "1"]
    images = [(image_directory / row["path"]).read_bytes() for row in rows[::26]]
    # This also downloads the model, so the download does not count against the startup timeout.
    classify_with_library = oracles.build_library_classifier(name)
    with start_server("--model", name, env={"HF_HUB_OFFLINE": "1"}) as server:
        model_info = server.get("/model-info").json()
        top1_agreement, mean_error = oracles.compute_agreement(
            map(server.predict_image, images), map(classify_with_library, images)
        )
        # An image of this size is not resized, so the resize implementations cannot differ.
        preprocessing = model_info["preprocessing"]
        resize_size = int(preprocessing["size"] / preprocessing["crop_pct"])
        upload = encode_image(Image.open(CAT_PATH).resize((resize_size, resize_size)))
        actual = get_probabilities(server.predict_image(upload, top_k=1000))
        heatmap_body = server.post("/predict?include=heatmap", content=upload).json()
        shapes_body = server.post("/predict?include=patch_shapes", content=upload).json()
    assert model_info["backend"] == "onnxruntime"
    assert top1_agreement == 1
    assert mean_error < 0.003
    np.testing.assert_allclose(actual, classify_with_library(upload), rtol=0, atol=1e-3)
    if "vit" in name:
        assert heatmap_body["heatmap"]["exact"] is False
        assert shapes_body["patch_shapes"]["tokens"] == [1, 196, 768]
    else:
        assert np.shape(heatmap_body["heatmap"]["values"]) == (7, 7)
        assert shapes_body["code"] == "patch_shapes_unavailable"
        assert model_info["includes"] == ["embedding", "heatmap", "preview"]
        assert model_info["patch_shapes"] is None


def test_heatmap_matches_timm_head_applied_per_token(small_mixer, tmp_path, run_predict):
    upright_image = create_image(512, 256)
    rotated_image = upright_image.transpose(Image.Transpose.ROTATE_90)
    image_path = tmp_path / "rotated.png"
    image_path.write_bytes(encode_image(rotated_image, exif=build_orientation_exif(6)))
    result = run_predict(small_mixer, "--include", "heatmap,embedding", image_path=image_path)
    model = oracles.create_small_timm_mixer()
    with torch.no_grad():
        inputs = oracles.build_timm_input(model, encode_image(upright_image))
        tokens = model.forward_features(inputs)[0]
        logits = model.head(tokens)
    heatmap = result["heatmap"]
    top_index = int(logits.mean(dim=0).argmax())
    assert heatmap["index"] == top_index
    np.testing.assert_allclose(heatmap["values"], logits[:, top_index].view(14, 14), atol=2e-3)
    np.testing.assert_allclose(result["embedding"], tokens.mean(dim=0), atol=2e-3)
    assert heatmap["logit"] == pytest.approx(float(logits[:, top_index].mean()), abs=2e-3)
    assert heatmap["box"] == [144, 16, 368, 240]
    assert result["image"] == {"format": "PNG", "width": 512, "height": 256}
