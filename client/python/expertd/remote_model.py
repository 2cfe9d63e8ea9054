"""Loads a transformers model whose MoE blocks run on expertd servers."""

import copy
import math
import os
from collections.abc import Callable, Sequence
from typing import Any

import torch

from . import _checkpoint
from ._checkpoint_files import WEIGHTS_KEY, CheckpointFiles
from ._client import Client
from ._identity import check_servers, identify
from ._transformers import adapters, blocks, configs, hub, saving, weights


def from_pretrained(
    name_or_path: str | os.PathLike[str],
    target: str | Sequence[str] | Client = "127.0.0.1:50051",
    **kwargs: Any,
) -> Any:
    """The model of a whole or a stripped checkpoint, with its MoE blocks on the servers.

    `target` is HOST:PORT[,HOST:PORT...], a list of those, or a Client. `kwargs` are those of
    transformers' `from_pretrained`. Raises expertd.Error or ValueError unless the servers hold
    exactly this checkpoint's MoE weights.
    """
    hub_options = {key: kwargs.pop(key) for key in hub.OPTIONS if key in kwargs}
    adapter_options = kwargs.pop("adapter_kwargs", None) or {}
    adapter_name = kwargs.pop("adapter_name", None)
    wants_report = kwargs.pop("output_loading_info", False)
    kwargs.pop("trust_remote_code", None)  # A checkpoint's own code is never run.
    _refuse_other_weights(kwargs)

    adapter, name = adapters.find_adapter(os.fspath(name_or_path), hub_options, adapter_options)
    files = CheckpointFiles.find(hub.download(name, hub_options))
    config = configs.take_config(files.folder, hub_options, kwargs)
    if vars(config).pop(WEIGHTS_KEY, None) not in (None, files.config.get(WEIGHTS_KEY)):
        _refuse_other_weights({WEIGHTS_KEY: True})
    model, report = _load(name, files, config, target, kwargs)
    files.check_unchanged()

    adapters.guard_against_adapters(model)
    if adapter is not None:
        model.load_adapter(adapter, adapter_name, adapter_kwargs=hub_options | adapter_options)
    return (model, report) if wants_report else model


def _refuse_other_weights(options: dict[str, Any]) -> None:
    """With these, transformers would load weights that the digests do not cover."""
    others = ("gguf_file", "key_mapping", "state_dict", "variant", WEIGHTS_KEY)
    given = [option for option in others if options.get(option)]
    if options.get("use_safetensors") is False:
        given.append("use_safetensors=False")
    if given:
        raise ValueError(f"{given[0]}: servers read only a checkpoint's default safetensors")


def _load(
    name: str,
    files: CheckpointFiles,
    config: Any,
    target: str | Sequence[str] | Client,
    kwargs: dict[str, Any],
) -> tuple[Any, dict[str, Any]]:
    """The model, and transformers' report on its weights."""
    identity = identify(files)
    config.name_or_path = name
    setattr(config, _checkpoint.STRIPPED_KEY, identity.fingerprint)
    weights.forget_quantization(config, kwargs)
    with weights.open_tensors(files, use_mmap=not kwargs.get("disable_mmap")) as stored:
        tensors = {key: stored[key] for key in stored if key not in identity.moe_tensors}
        model_class = configs.model_class(config, tensors)
        with torch.device("meta"):
            skeleton = model_class(copy.deepcopy(config))
        own = weights.caller_weights(skeleton, files, tensors)

        client = target
        if not isinstance(client, Client):
            client = Client(client, fingerprint=identity.fingerprint, digests=identity.digests)
        layers = [block.layer for block in blocks.local_blocks(skeleton)]
        info = check_servers(client, identity, config.to_json_string(), layers)
        # A missing server fails a load quickly, but a pass waits for it.
        if not isinstance(target, Client):
            pins = info.digests | identity.digests
            client = Client(
                target, connect_timeout=math.inf, fingerprint=info.fingerprint, digests=pins
            )

        def prepare(model: Any) -> None:
            model.name_or_path = model.config.name_or_path = name
            blocks.make_remote(model, client, info.family)

        config.dtype = config.dtype or weights.usual_dtype(tensors)
        if kwargs.get("generation_config") is None:
            kwargs["generation_config"] = configs.generation_config(files.folder)
        model, report = weights.load(_loader(model_class, prepare), config, own, kwargs)
    saving.save_as_stripped(model, identity)
    return model, report


def _loader(model_class: Any, prepare: Callable[[Any], None]) -> Any:
    """A class whose `from_pretrained` returns a plain `model_class`.

    transformers builds the model on the meta device, and then loads its weights. This class calls
    `prepare` between the two.
    """

    def build(_: type, config: Any, **options: Any) -> Any:
        model = model_class(config, **options)
        prepare(model)
        return model

    members = {"__new__": build, "__module__": model_class.__module__}
    return type(model_class.__name__, (model_class,), members)
