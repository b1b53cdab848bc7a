"""Merge a PEFT adapter into the weights of its base model."""

import dataclasses
import warnings

from torch import nn

from models.artifacts import PeftAdapter
from models.errors import ModelError, get_first_line
from models.formats.tensor_files import StateDict, read_tensor_file

PEFT_KEY_PREFIX = "base_model.model."
# Each of these keys makes peft import a module or read files that the config names.
UNSAFE_CONFIG_KEYS = (
    "megatron_config",
    "adapters",
    "corda_config",
    "lora_ga_config",
    "astra_config",
)


def get_replacement_tensors(adapter: PeftAdapter) -> StateDict:
    """Return the `modules_to_save` tensors, such as a new head's, under the base model's keys."""
    module_names = [f".{name}." for name in adapter.config.get("modules_to_save") or ()]
    return {
        key.removeprefix(PEFT_KEY_PREFIX): tensor
        for key, tensor in _read_tensors(adapter).items()
        if any(name in key for name in module_names)
    }


def merge_adapter(module: nn.Module, adapter: PeftAdapter) -> None:
    import peft  # slow to import

    config = adapter.config
    peft_type = config.get("peft_type")
    config_class = peft.PEFT_TYPE_TO_CONFIG_MAPPING.get(peft_type)
    if not config_class:
        raise ModelError(f"peft does not support peft_type {peft_type}; merge the adapter first.")
    supported_keys = {field.name for field in dataclasses.fields(config_class)}
    for key, value in config.items():
        if value and (key in UNSAFE_CONFIG_KEYS or key not in supported_keys):
            raise ModelError(
                f"{key} in adapter_config.json is not supported; save the merged model."
            )
    saved_tensors = _read_tensors(adapter)
    tensors = _rename_legacy_keys(module, saved_tensors)
    if tensors.keys() != saved_tensors.keys():
        target_modules = {
            key.removeprefix(PEFT_KEY_PREFIX).partition(".lora_")[0]
            for key in tensors
            if ".lora_" in key
        }
        if config.get("rank_pattern") or config.get("alpha_pattern"):
            raise ModelError(
                "rank_pattern or alpha_pattern in adapter_config.json uses legacy layer names; "
                "save the merged model."
            )
        config = config | {"target_modules": target_modules, "layers_to_transform": None}
    try:
        with warnings.catch_warnings(action="ignore"):
            arguments = {key: config[key] for key in supported_keys & config.keys()}
            peft_model = peft.PeftModel(module, config_class(**arguments))
            result = peft.set_peft_model_state_dict(peft_model, tensors)
            missing_keys = [key for key in result.missing_keys if "default" in key.split(".")]
            invalid_keys = [*result.unexpected_keys, *missing_keys]
            if invalid_keys:
                raise ValueError(f"tensor {invalid_keys[0]} is unexpected or missing")
            peft_model.merge_and_unload()
    except (ValueError, RuntimeError, KeyError, AttributeError) as error:
        raise ModelError(
            f"the adapter cannot be merged into its base model ({get_first_line(error)}); "
            "check the base model, or save the model after merge_and_unload()."
        ) from error


def _rename_legacy_keys(module: nn.Module, tensors: StateDict) -> StateDict:
    """Rename the tensors of layers that transformers has renamed since the adapter was saved."""
    if not hasattr(module, "config"):
        return tensors
    from transformers.conversion_mapping import get_model_conversion_mapping

    layers = dict(module.named_modules())
    renamed_tensors = {}
    for key, tensor in tensors.items():
        layer_name, separator, suffix = key.removeprefix(PEFT_KEY_PREFIX).partition(".lora_")
        if separator and layer_name not in layers:
            for conversion in get_model_conversion_mapping(module):
                layer_name = conversion.rename_source_key(layer_name)[0]
        renamed_tensors[PEFT_KEY_PREFIX + layer_name + separator + suffix] = tensor
    return renamed_tensors


def _read_tensors(adapter: PeftAdapter) -> StateDict:
    state_dict = read_tensor_file(adapter.filename, adapter.content).state_dict
    return {
        key: tensor.float() if tensor.is_floating_point() else tensor
        for key, tensor in state_dict.items()
    }
