"""Declared checkpoint metadata is either applied, or fails the load with an error that names it.

Each checkpoint is written by its own library, which also computes the expected outputs.
"""

import argparse
import ctypes
import importlib.metadata
import json
import shutil

import huggingface_hub
import numpy as np
import peft
import pytest
import timm
import torch
import torchvision
import transformers
import yaml
from PIL import Image
from safetensors.torch import load_file, save_file
from timm.utils import CheckpointSaver
from torch import nn
from torchvision import transforms

from app.cli.main import main
from app.engine.graphs import cache, export
from models.loading import load_model
from testkit import architectures, other_saves
from testkit.architectures import CLASS_COUNT, SavedModel
from testkit.engines import build_runtime
from testkit.hub import start_mock_hub
from testkit.images import CAT_PATH, write_color_dataset
from testkit.loading import compute_scores, get_load_error
from testkit.oracles import read_config
from testkit.servers import run_cli, start_server

VIT_CONFIG = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 64,
    "image_size": 32,
    "patch_size": 8,
}
CLASS_NAMES = [f"tree {index}" for index in range(CLASS_COUNT)]


def assert_matches_library(saved, activation=lambda logits: logits.softmax(1)):
    """Assert that the scores match those of `saved.module`, and return the model's metadata."""
    actual, metadata = compute_scores(architectures.generate_images(), **saved.settings)
    inputs = architectures.build_library_inputs(saved)
    logits, _ = architectures.compute_library_outputs(saved, inputs)
    expected = activation(logits)
    assert expected.std(0).mean() > 1e-3
    assert actual == pytest.approx(expected.numpy(), abs=2e-3)
    return metadata


def update_json(path, **overrides):
    path.write_text(json.dumps(json.loads(path.read_text()) | overrides))


def build_center_crop_transform(resize_size, crop_size):
    preset = torchvision.models.SqueezeNet1_1_Weights.DEFAULT.transforms
    bicubic = transforms.InterpolationMode.BICUBIC
    return preset(crop_size=crop_size, resize_size=resize_size, interpolation=bicubic)


@pytest.fixture
def saved_vit(tmp_path):
    return architectures.save_transformers_model(tmp_path, "ViT", VIT_CONFIG, "ViT", {"size": 32})


@pytest.fixture
def save_checkpoint(tmp_path):
    """A function that saves a timm model's state dict with `metadata`, and no config.json."""

    def save_checkpoint(architecture="test_resnet", model_args=None, **metadata):
        saved = architectures.save_timm_model(tmp_path / "timm", architecture, model_args)
        path = tmp_path / "saved.pth"
        torch.save({"model": saved.module.state_dict(), **metadata}, path)
        saved.settings = {"model": path, "architecture": architecture}
        return saved

    return save_checkpoint


def test_shared_checkpoints_match_expected_probabilities(shared_data):
    manifest = json.loads((shared_data / "saved/expected.json").read_text())
    images = [Image.open(shared_data / path).convert("RGB") for path in manifest["photos"]]
    for name, case in manifest["cases"].items():
        arguments = [
            shared_data / argument if argument.startswith("saved/") else argument
            for argument in case["flags"]
        ]
        flag_values = zip(arguments[::2], arguments[1::2], strict=True)
        settings = {flag.removeprefix("--"): value for flag, value in flag_values}
        actual, metadata = compute_scores(images, **settings)
        assert list(metadata.labels.names) == case["labels"], name
        assert actual == pytest.approx(np.array(case["probabilities"]), abs=0.01), name


# PEFT adapters


@pytest.mark.parametrize(
    "options",
    [{}, {"use_dora": True}, {"init_lora_weights": "pissa"}, {"config": peft.LoHaConfig}],
    ids=["LoRA", "DoRA", "PiSSA", "LoHa"],
)
def test_adapter_in_base_model_directory_is_merged(saved_vit, tmp_path, options):
    base_version = load_model(str(tmp_path)).metadata.version
    other_saves.save_adapter(saved_vit, tmp_path, **options)
    metadata = assert_matches_library(saved_vit)
    assert metadata.version != base_version


def test_adapter_is_merged_into_timm_model(tmp_path):
    saved = architectures.save_timm_model(tmp_path, "test_vit")
    other_saves.save_adapter(saved, tmp_path)
    assert_matches_library(saved)


def test_adapter_with_legacy_transformers_layer_names_is_merged(saved_vit, tmp_path):
    config = peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    peft.get_peft_model(saved_vit.module, config).save_pretrained(tmp_path)
    legacy_names = {
        ".layers.": ".encoder.layer.",
        "q_proj": "attention.query",
        "v_proj": "attention.value",
    }
    path = tmp_path / "adapter_model.safetensors"
    state_dict = load_file(path)
    for name, legacy_name in legacy_names.items():
        state_dict = {key.replace(name, legacy_name): tensor for key, tensor in state_dict.items()}
    save_file(state_dict, path)
    update_json(tmp_path / "adapter_config.json", target_modules=["query", "value"])
    assert_matches_library(saved_vit)


@pytest.mark.slow
def test_standalone_adapter_loads_base_model_and_defines_classes(tmp_path):
    base_directory = tmp_path / "base"
    adapter_directory = tmp_path / "adapter"
    backbone = transformers.ViTModel(transformers.ViTConfig(**VIT_CONFIG, initializer_range=0.2))
    backbone.save_pretrained(base_directory)
    processor = transformers.ViTImageProcessor(size=32)
    processor.save_pretrained(base_directory)
    module = transformers.ViTForImageClassification.from_pretrained(
        base_directory, num_labels=CLASS_COUNT
    )
    saved = SavedModel(
        module,
        transform=lambda image: processor(image, return_tensors="pt")["pixel_values"][0],
        settings={"model": adapter_directory},
    )
    other_saves.save_adapter(saved, adapter_directory)
    metadata = assert_matches_library(saved)
    assert metadata.labels.names[-1] == f"LABEL_{CLASS_COUNT - 1}"
    model = load_model(str(adapter_directory), new_head_class_count=3)
    assert model.network.structure.class_count == 3

    update_json(adapter_directory / "adapter_config.json", base_model_name_or_path="some/base")
    offline_run = run_cli("summary", "--model", adapter_directory, env={"HF_HUB_OFFLINE": "1"})
    assert "the adapter's base model some/base failed to load" in offline_run.stderr
    repositories = {"some/base": base_directory, "some/adapter": adapter_directory}
    with start_mock_hub(repositories, tmp_path) as hub_env:
        online_run = run_cli(
            "predict", CAT_PATH, "--model", "some/adapter", "--backend", "torch", env=hub_env
        )
    assert "LABEL_" in online_run.stdout, online_run.stderr


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [
        ({"megatron_config": {"a": 1}, "megatron_core": "this"}, "megatron_config"),
        ({"use_something_newer": True}, "use_something_newer"),
        ({"target_modules": ["q_proj"]}, "cannot be merged"),
        ({"peft_type": "NONEXISTENT"}, "NONEXISTENT"),
    ],
)
def test_unsupported_adapter_config_is_rejected(saved_vit, tmp_path, overrides, expected_message):
    other_saves.save_adapter(saved_vit, tmp_path)
    update_json(tmp_path / "adapter_config.json", **overrides)
    assert expected_message in get_load_error(tmp_path)


# transformers model directories


def test_combined_processor_config_is_applied(tmp_path):
    processor_args = {"size": {"height": 32, "width": 32}}
    saved = architectures.save_transformers_model(
        tmp_path, "Siglip", {"vision_config": VIT_CONFIG}, "Siglip", processor_args
    )
    other_saves.save_combined_processor(saved, tmp_path)
    assert not (tmp_path / "preprocessor_config.json").exists()
    metadata = assert_matches_library(saved)
    assert metadata.assumptions == {}


def test_vit_fine_tuned_at_other_size_interpolates_position_encoding(saved_vit, tmp_path):
    other_saves.save_other_input_size(saved_vit, tmp_path)
    metadata = assert_matches_library(saved_vit)
    assert "interpolate_pos_encoding" in metadata.assumptions


def test_dinov2_with_registers_runs_on_onnx_runtime(tmp_path):
    processor_args = {"size": {"shortest_edge": 48}, "crop_size": 48}
    saved = architectures.save_transformers_model(
        tmp_path, "Dinov2WithRegisters", VIT_CONFIG, "Bit", processor_args
    )
    comparison = architectures.compare_with_library(saved, tmp_path)
    assert comparison.failures == []
    assert comparison.backend == "onnxruntime"


def test_unexpected_tensor_error_names_key(saved_vit, tmp_path):
    path = tmp_path / "model.safetensors"
    save_file(load_file(path) | {"projector.weight": torch.ones(4, 4)}, path)
    assert "projector.weight is not part of" in get_load_error(tmp_path)


def test_quantization_config_is_rejected(saved_vit, tmp_path):
    update_json(tmp_path / "config.json", quantization_config={"quant_method": "bitsandbytes"})
    assert "quantization_config" in get_load_error(tmp_path)


def test_hub_kernels_are_disabled(saved_vit, tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    default_module = transformers.AutoModelForImageClassification.from_pretrained(tmp_path)
    assert default_module.use_kernels
    assert not load_model(str(tmp_path)).network.module.use_kernels


def test_architecture_that_conflicts_with_config_is_rejected(saved_vit, tmp_path):
    assert "declares transformers' vit" in get_load_error(tmp_path, architecture="test_vit")


# timm model directories


def test_input_size_follows_timm_data_config_instead_of_model_args(tmp_path):
    model_args = {"dynamic_img_size": True, "img_size": 256}
    saved = architectures.save_timm_model(tmp_path, "test_vit", model_args)
    reloaded_module = timm.create_model(f"local-dir:{tmp_path}", pretrained=True)
    assert timm.data.resolve_model_data_config(reloaded_module)["input_size"] == (3, 160, 160)
    assert read_config(tmp_path)["model_args"]["img_size"] == [256, 256]
    metadata = assert_matches_library(saved)
    assert metadata.preprocessing.size == 160
    assert architectures.compare_with_library(saved, tmp_path).backend == "onnxruntime"


@pytest.mark.slow
def test_inception_auxiliary_head_is_ignored(tmp_path):
    saved = architectures.save_timm_model(tmp_path, "inception_v3.tv_in1k")
    inception = timm.create_model("inception_v3", aux_logits=True, num_classes=CLASS_COUNT)
    path = tmp_path / "model.safetensors"
    save_file(load_file(path) | inception.AuxLogits.state_dict(prefix="AuxLogits."), path)
    saved.module = timm.create_model(f"local-dir:{tmp_path}", pretrained=True).eval()
    assert_matches_library(saved)


def test_label_offset_removes_background_class(tmp_path):
    saved = architectures.save_timm_model(tmp_path, "test_resnet")
    path = tmp_path / "model.safetensors"
    state_dict = {
        key: torch.cat([tensor[:1], tensor]) if key.startswith("fc.") else tensor
        for key, tensor in load_file(path).items()
    }
    save_file(state_dict, path)
    pretrained_cfg = read_config(tmp_path)["pretrained_cfg"] | {"label_offset": 1}
    update_json(tmp_path / "config.json", pretrained_cfg=pretrained_cfg)
    assert_matches_library(saved)


def test_custom_keys_in_timm_config_are_applied_or_rejected(tmp_path):
    saved = architectures.save_timm_model(tmp_path, "test_vit")
    config_path = tmp_path / "config.json"
    update_json(config_path, task="multilabel", notes="anything")
    assert_matches_library(saved, torch.sigmoid)
    update_json(config_path, global_pool="avg")
    assert "global_pool is avg" in get_load_error(tmp_path)
    update_json(config_path, global_pool="token", crop_mode="squash")
    assert "crop_mode" in get_load_error(tmp_path)


# Training checkpoints


def test_timm_training_script_arguments_are_applied(tmp_path):
    saved = architectures.save_timm_model(tmp_path / "timm", "test_resnet", {"global_pool": "max"})
    arguments = argparse.Namespace(
        model="test_resnet",
        gp="max",
        task="multilabel",
        img_size=96,
        crop_pct=0.8,
        mean=[0.2],
        std=None,
        interpolation="",
        train_interpolation="random",
        class_map="",
        model_kwargs={},
    )
    optimizer = torch.optim.SGD(saved.module.parameters())
    saver = CheckpointSaver(saved.module, optimizer, arguments, checkpoint_dir=tmp_path)
    saver.save_checkpoint(0, 1)
    data_config = timm.data.resolve_data_config(vars(arguments), model=saved.module)
    saved.transform = timm.data.create_transform(**data_config)
    saved.settings = {"model": tmp_path / "last.pth.tar"}
    metadata = assert_matches_library(saved, torch.sigmoid)
    assert metadata.assumptions == {"labels": "numbered"}

    # timm's clean_checkpoint.py keeps only the weights, so the arguments come from args.yaml.
    save_file(saved.module.state_dict(), tmp_path / "clean.safetensors")
    (tmp_path / "args.yaml").write_text(yaml.safe_dump(vars(arguments)))
    saved.settings = {"model": tmp_path / "clean.safetensors"}
    assert_matches_library(saved, torch.sigmoid)


def test_torchvision_training_script_arguments_are_applied(tmp_path):
    saved = architectures.save_torchvision_model(tmp_path, "squeezenet1_1")
    sizes = {"val_crop_size": 128, "val_resize_size": 146, "train_crop_size": 96}
    arguments = argparse.Namespace(model="squeezenet1_1", interpolation="bicubic", **sizes)
    torch.save({"model": saved.module.state_dict(), "args": arguments}, saved.settings["model"])
    saved.transform = build_center_crop_transform(146, 128)
    metadata = assert_matches_library(saved)
    assert "--image-size" not in metadata.assumptions
    del saved.settings["architecture"]
    assert_matches_library(saved)


@pytest.mark.parametrize(
    ("architecture", "model_args", "arguments", "resize_size"),
    [
        ("test_vit", {}, {"input_size": 160, "eval_crop_ratio": 0.95}, 168),
        (
            "test_vit",
            {"img_size": 256, "global_pool": "avg"},
            {"input_size": 256, "global_pool": True},
            256,
        ),
        ("test_convnext", {}, {"input_size": 96, "crop_pct": None}, 109),
    ],
    ids=["DeiT", "MAE", "ConvNeXt"],
)
def test_training_script_with_scalar_input_size_sets_preprocessing(
    save_checkpoint, architecture, model_args, arguments, resize_size
):
    namespace = argparse.Namespace(nb_classes=CLASS_COUNT, **arguments)
    saved = save_checkpoint(architecture, model_args, args=namespace)
    saved.transform = build_center_crop_transform(resize_size, arguments["input_size"])
    assert_matches_library(saved)


def test_lightning_hyperparameters_are_applied(save_checkpoint):
    hyperparameters = {"image_size": (96, 96), "mean": torch.tensor([0.1, 0.2, 0.3]), "lr": 1}
    saved = save_checkpoint(
        hyper_parameters={"class_names": CLASS_NAMES}, datamodule_hyper_parameters=hyperparameters
    )
    data_config = timm.data.resolve_data_config(
        {"img_size": 96, "mean": [0.1, 0.2, 0.3]}, model=saved.module
    )
    saved.transform = timm.data.create_transform(**data_config)
    metadata = assert_matches_library(saved)
    assert metadata.labels.names == tuple(CLASS_NAMES)


@pytest.mark.parametrize("key", ["class_to_idx", "classes"])
def test_numeric_class_names_keep_torchvision_dataset_order(save_checkpoint, key, tmp_path):
    for index in range(CLASS_COUNT):
        class_directory = tmp_path / "data" / str(index)
        class_directory.mkdir(parents=True)
        shutil.copy(CAT_PATH, class_directory)
    dataset = torchvision.datasets.ImageFolder(tmp_path / "data")
    saved = save_checkpoint(**{key: getattr(dataset, key)})
    metadata = assert_matches_library(saved)
    assert metadata.labels.ids == tuple(dataset.classes)
    assert metadata.labels.names == tuple(dataset.classes)


def test_every_assumption_is_reported_in_model_info_and_log(save_checkpoint):
    arguments = argparse.Namespace(lr=0.1, noise_std=3, use_mean_pooling=True)
    saved = save_checkpoint(args=arguments, metrics={"mean": 0.9})
    flags = ["--model", saved.settings["model"], "--architecture", "test_resnet", "--crop-pct", 0.9]
    with start_server(*flags, "--backend", "torch") as server:
        assumptions = server.get("/model-info").json()["assumed"]
        assert assumptions == {
            "--image-size": "160",
            "--interpolation": "bilinear",
            "--crop-mode": "center",
            "--mean": "0.5,0.5,0.5",
            "--std": "0.5,0.5,0.5",
            "--channel-order": "rgb",
            "--activation": "softmax",
            "labels": "numbered",
        }
        # An assumption that has no flag is logged as "name: value".
        log = server.log.replace(":", "")
        for name, value in assumptions.items():
            assert f"{name} {value}" in log


@pytest.mark.parametrize(
    ("metadata", "expected_message", "overrides"),
    [
        (
            {"args": {"img_size": 96, "crop_size": 64}},
            "args.img_size and args.crop_size conflict",
            {"image_size": 64},
        ),
        ({"mean": [123.7, 116.3, 103.5]}, "metadata key mean is", {"mean": "0.5"}),
        ({"config": {"transform": "Compose(...)"}}, "config.transform", {"mean": "0.5"}),
        ({"config": {"normalize": False}}, "config.normalize", {"mean": "0"}),
        ({"config": {"img_height": 64}}, "config.img_height", {"image_size": 64}),
        ({"cfg": {"to_bgr": True}}, "cfg.to_bgr", {"channel_order": "bgr"}),
        ({"args": {"class_map": "names.txt"}}, "args.class_map", None),
        ({"classes": ["a", "b"]}, "metadata key classes has 2 labels", None),
        ({"head": {"weight": torch.ones(2, 3)}}, "stores head separately", None),
    ],
)
def test_unsupported_metadata_is_rejected_unless_overridden(
    save_checkpoint, metadata, expected_message, overrides
):
    settings = save_checkpoint(**metadata).settings
    assert expected_message in get_load_error(settings["model"], architecture="test_resnet")
    if overrides:
        scores, _ = compute_scores(architectures.generate_images(), **settings, **overrides)
        assert scores.shape == (4, CLASS_COUNT)


def test_temperature_tensor_outside_network_is_rejected(save_checkpoint):
    saved = save_checkpoint()
    path = saved.settings["model"]
    torch.save(saved.module.state_dict(prefix="model.") | {"temperature": torch.ones(1)}, path)
    assert "tensor temperature is outside" in get_load_error(path, architecture="test_resnet")


@pytest.mark.parametrize("architecture", ["resnet18", "mobilenet_v2"])
def test_replaced_torchvision_head_loads(tmp_path, architecture):
    saved = architectures.save_torchvision_model(tmp_path, architecture)
    adds_dropout = architecture == "resnet18"
    if adds_dropout:
        saved.module.fc = nn.Sequential(nn.Dropout(), saved.module.fc).eval()
    else:
        saved.module.classifier = saved.module.classifier[1]
    torch.save(saved.module.state_dict(), saved.settings["model"])
    metadata = assert_matches_library(saved)
    assert ("head" in metadata.assumptions) == adds_dropout


def test_single_logit_is_expanded_to_two_classes(save_checkpoint):
    def compute_binary_scores(logits):
        probabilities = logits[:, :1].sigmoid()
        return torch.cat([1 - probabilities, probabilities], 1)

    saved = save_checkpoint()
    state_dict = {
        key: tensor[:1] if key.startswith("fc.") else tensor
        for key, tensor in saved.module.state_dict().items()
    }
    torch.save(state_dict, saved.settings["model"])
    assert_matches_library(saved, compute_binary_scores)


def test_sidecar_label_file_is_applied_and_validated(save_checkpoint, tmp_path):
    saved = save_checkpoint()
    label_file = tmp_path / "classes.txt"
    label_file.write_text("\n".join(CLASS_NAMES))
    metadata = assert_matches_library(saved)
    assert metadata.labels.names == tuple(CLASS_NAMES)
    label_file.write_text("a\nb\nc")
    message = get_load_error(saved.settings["model"], architecture="test_resnet")
    assert "classes.txt has 3 labels" in message


def test_train_reports_assumed_backbone_preprocessing(save_checkpoint, command, tmp_path):
    flags = ["--from", save_checkpoint().settings["model"], "--architecture", "test_resnet"]
    dataset = write_color_dataset(tmp_path / "data", 3)
    status, _, stderr = command("train", dataset, "--out", tmp_path / "out", *flags)
    assert status == 0
    assert "--image-size 160" in stderr


# All formats


def test_library_output_is_excluded_from_stdout(small_resnet, tmp_path, monkeypatch, capfd):
    export_calls = []

    def print_and_fail(*arguments):
        export_calls.append(arguments)
        print("Python output")
        ctypes.CDLL(None).printf(b"native output")
        raise RuntimeError

    monkeypatch.setattr(export, "export_network", print_and_fail)
    flags = ["--model", small_resnet, "--format", "jsonl", "--cache-dir", tmp_path]
    monkeypatch.delenv("MIXSERVE_BACKEND", raising=False)
    monkeypatch.setattr("sys.argv", ["mixserve", "predict", *map(str, (CAT_PATH, *flags))])
    assert main() == 0
    assert export_calls
    ctypes.CDLL(None).fflush(None)
    assert json.loads(capfd.readouterr().out)["predictions"]


def test_onnx_runtime_works_under_another_distribution_name(small_resnet, tmp_path, monkeypatch):
    def get_version(name):
        return importlib.metadata.version(name.replace("onnxruntime", "onnxruntime-replaced"))

    monkeypatch.setattr(cache, "version", get_version)
    model = load_model(str(small_resnet))
    assert build_runtime(model, backend="onnxruntime", cache_dir=tmp_path).fallback_reason is None


def test_unrecognized_config_value_is_not_reported_as_corruption(saved_vit, tmp_path):
    update_json(tmp_path / "config.json", hidden_act="nonexistent")
    message = get_load_error(tmp_path)
    assert "nonexistent" in message
    # test_loading.py asserts these two texts for truncated files.
    assert "is corrupt" not in message
    assert "is not valid JSON" not in message
