"""Refuses peft adapters that reach into a remote block, of which only a part would be applied.

peft finds its targets by walking the model, and skips those that it does not find. So an adapter's
config is first matched against the model as it would be with local blocks.
"""

import copy
import functools
import os
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NoReturn

import torch
from torch import nn
from transformers.integrations.peft import maybe_load_adapters
from transformers.utils.import_utils import is_peft_available
from transformers.utils.peft_utils import find_adapter_config_file

from .blocks import block_paths, has_remote_blocks, with_local_blocks
from .methods import override

# What some checkpoints, and the adapters trained on them, call the module `mlp`.
_PUBLISHED_BLOCK_NAMES = ("block_sparse_moe", "ffn", "moe")
# What precedes the names in a saved adapter.
_PEFT_PREFIX = "base_model.model."


def find_adapter(
    name: str, hub_options: dict[str, Any], adapter_options: dict[str, Any]
) -> tuple[str | None, str]:
    """The adapter that transformers would load for `name`, if any, and the base model."""
    if not is_peft_available() and find_adapter_config_file(name, **hub_options):
        raise ImportError(f"{name} holds an adapter, which needs the package peft")
    options: Any = hub_options
    adapter, base, _ = maybe_load_adapters(name, options, **adapter_options)
    return adapter, os.fspath(base)


def guard_against_adapters(model: Any) -> None:
    _watch_for_tuners()
    for part in model.modules():
        if hasattr(part, "load_adapter") and has_remote_blocks(part):
            override(part, "load_adapter", _load_adapter)
    model.get_decoder().register_load_state_dict_pre_hook(_check_state_dict)


def _refuse(target: str) -> NoReturn:
    raise ValueError(
        f"{target} belongs to an MoE block that runs on the expertd servers, so it cannot be "
        "adapted or replaced here. Merge the adapter into the whole model, save that, and serve "
        "the result"
    )


def _tensors_in_blocks(model: nn.Module, names: Iterable[str], prefix: str = "") -> list[str]:
    paths = block_paths(model)
    paths += [re.sub(r"\bmlp\b", name, path) for path in paths for name in _PUBLISHED_BLOCK_NAMES]
    prefixes = tuple(f"{root}{path}." for root in (prefix, _PEFT_PREFIX) for path in paths)
    return sorted(name for name in names if name.startswith(prefixes))


def _check_state_dict(model: nn.Module, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
    """peft loads an adapter's weights with strict=False, which would drop these."""
    if names := _tensors_in_blocks(model, state_dict, prefix):
        _refuse(names[0])


def _load_adapter(model: Any, load: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """transformers' loader only warns about an adapter's weights that have no place."""
    before = set(getattr(model, "peft_config", ()))
    report = load(*args, **kwargs)
    in_blocks = _tensors_in_blocks(model, report.unexpected_keys)
    if not in_blocks and not (report.unexpected_keys and report.missing_keys):
        return report
    if added := set(model.peft_config) - before:
        model.delete_adapter(list(added))
    if in_blocks:
        _refuse(in_blocks[0])
    raise ValueError(
        f"transformers found no place for the adapter's {min(report.unexpected_keys)}, as happens "
        "with DoRA; load the adapter with peft.PeftModel.from_pretrained"
    )


@functools.cache
def _watch_for_tuners() -> None:
    """Every way of adding an adapter makes a peft tuner, which takes the model as a submodule and
    then calls its own `inject_adapter`. Tuners of other models are left alone."""

    def on_submodule(parent: nn.Module, _name: str, child: nn.Module | None) -> None:
        if child is None:
            return
        if hasattr(type(parent), "inject_adapter") and has_remote_blocks(child):
            override(parent, "inject_adapter", _inject_adapter)

    torch.nn.modules.module.register_module_module_registration_hook(on_submodule)


def _inject_adapter(
    tuner: Any, inject: Callable[..., Any], model: Any, adapter_name: str, *args: Any, **kwargs: Any
) -> Any:
    blocks = block_paths(model)
    targets = _targets(tuner, tuner.peft_config[adapter_name], with_local_blocks(model))
    hits = [name for name in targets if any(_overlap(name, block) for block in blocks)]
    hits += _tensors_in_blocks(model, kwargs.get("state_dict") or ())
    if hits:
        # Undo what peft and transformers have noted so far, so that the model stays usable.
        del tuner.peft_config[adapter_name]
        if not tuner.peft_config and getattr(model, "_hf_peft_config_loaded", False):
            model._hf_peft_config_loaded = False
        _refuse(hits[0])
    return inject(model, adapter_name, *args, **kwargs)


def _overlap(first: str, second: str) -> bool:
    """Whether either of two modules or parameters contains the other."""
    return f"{first}.".startswith(f"{second}.") or f"{second}.".startswith(f"{first}.")


def _targets(tuner: Any, config: Any, model: Any) -> Iterator[str]:
    """The names of the modules and parameters of `model` that the adapter would change."""
    from peft.tuners.tuners_utils import _maybe_include_all_linear_layers
    from peft.utils.transformers_weight_conversion import convert_peft_config_for_transformers

    # These are the steps by which `inject_adapter` completes a config.
    config = copy.deepcopy(config)
    convert_peft_config_for_transformers(config, model, conversions=None)
    config = tuner._prepare_adapter_config(config, tuner.get_model_config(model))
    config = _maybe_include_all_linear_layers(config, model)

    def suffixes(option: str) -> tuple[str, ...]:
        return tuple(f".{name}" for name in getattr(config, option, None) or ())

    saved_modules, parameters = suffixes("modules_to_save"), suffixes("target_parameters")
    for name, _ in model.named_modules():
        if f".{name}".endswith(saved_modules) or tuner._check_target_module_exists(config, name):
            yield name
    for name, _ in model.named_parameters():
        if f".{name}".endswith(parameters):
            yield name
