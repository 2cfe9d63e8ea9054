"""A checkpoint's config and model class, from transformers' own code alone."""

import copy
from collections.abc import Collection
from pathlib import Path
from typing import Any

import transformers
from transformers.utils import GENERATION_CONFIG_NAME

from .. import _checkpoint
from .._checkpoint_files import CONFIG
from .._identity import options_by_key

# Families that transformers implements under another name.
_MODEL_TYPE_ALIASES = {"kimi_k2": "deepseek_v3"}
# A config has these too, but as arguments they are for the loader.
_LOADER_OPTIONS = {"dtype", "torch_dtype", "quantization_config"}
_EXPERT_COUNT_KEYS = ("num_experts", "num_local_experts", "n_routed_experts")


def take_config(folder: Path, hub_options: dict[str, Any], kwargs: dict[str, Any]) -> Any:
    """The config to load with. Removes the arguments that it applies from `kwargs`."""
    given = kwargs.pop("config", None)
    wants_router_logits = kwargs.get("output_router_logits")
    saved = _read(folder)
    if isinstance(given, transformers.PreTrainedConfig):
        config = copy.deepcopy(given)
    else:
        keys = [key for key in kwargs if key not in _LOADER_OPTIONS and hasattr(saved, key)]
        changes = {key: kwargs.pop(key) for key in keys}
        config = _read(given, **hub_options, **changes) if given else _read(folder, **changes)
    # Some fine-tunes are published with this left on. It adds only the routers' training loss.
    if getattr(saved.get_text_config(), "output_router_logits", False) and not wants_router_logits:
        config.get_text_config().output_router_logits = False
    if "moe_sparsity_config" in (getattr(saved, "quantization_config", None) or {}):
        _count_pruned_experts(config.get_text_config(), saved.get_text_config(), folder)
    return config


def _count_pruned_experts(config: Any, saved: Any, folder: Path) -> None:
    """llm-compressor leaves the number of experts as it was, and records the real one apart."""
    options = options_by_key(_checkpoint.options(str(folder)))
    for key in _EXPERT_COUNT_KEYS:
        if getattr(saved, key, None) and getattr(config, key, None) == getattr(saved, key):
            setattr(config, key, int(options["num_experts"]))


def _read(name: str | Path, **kwargs: Any) -> Any:
    """As AutoConfig.from_pretrained, but it ignores `auto_map`."""
    fields, changes = transformers.PreTrainedConfig.get_config_dict(name, **kwargs)
    model_type = fields.get("model_type", "")
    model_type = _MODEL_TYPE_ALIASES.get(model_type, model_type)
    if model_type not in transformers.CONFIG_MAPPING:
        raise ValueError(
            f"transformers has no model of the type '{model_type}', and expertd never runs a "
            "checkpoint's own code"
        )
    config_class = transformers.CONFIG_MAPPING[model_type]
    return config_class.from_dict(fields | {"model_type": model_type}, **changes)


def model_class(config: Any, tensor_names: Collection[str]) -> Any:
    """The language model's, unless the checkpoint was saved from a class without its head.

    With tied embeddings, a base model has all the weights of a language model, and loads as one.
    """
    if not any("lm_head." in name for name in tensor_names):
        tied = getattr(config, "tie_word_embeddings", False)
        for name in config.architectures or ():
            saved_class = getattr(transformers, name, None)
            is_base_model = "For" not in name
            if getattr(saved_class, "config_class", None) is type(config) and not (
                tied and is_base_model
            ):
                return saved_class
    for classes in (
        transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
        transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
        transformers.MODEL_FOR_MULTIMODAL_LM_MAPPING,
    ):
        if type(config) in classes:
            return classes[type(config)]
    raise ValueError(f"transformers has no language model of the type '{config.model_type}'")


def generation_config(folder: Path) -> Any:
    """The one that transformers would load."""
    if (folder / GENERATION_CONFIG_NAME).exists():
        return transformers.GenerationConfig.from_pretrained(folder)
    return transformers.GenerationConfig.from_pretrained(
        folder, config_file_name=CONFIG, _from_model_config=True
    )
