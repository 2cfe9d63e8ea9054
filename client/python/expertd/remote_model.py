"""Loads a transformers model whose MoE blocks run on expertd servers."""

import copy
import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import safetensors
import torch
import transformers
from transformers.quantizers.auto import AutoHfQuantizer
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME
from transformers.utils.hub import cached_file, get_checkpoint_shard_files

from . import _checkpoint
from ._client import Client
from ._remote_blocks import local_blocks, make_remote

_HUB_OPTIONS = {
    "cache_dir",
    "force_download",
    "local_files_only",
    "proxies",
    "revision",
    "subfolder",
    "token",
}
# A config has these too, but as arguments they are for the loader.
_LOADER_OPTIONS = {"dtype", "torch_dtype", "quantization_config"}
_QUANTIZED = ("F8", "F4", "U8", "I8", "I32")


def from_pretrained(
    name_or_path: str | os.PathLike[str], target: str | Client = "127.0.0.1:50051", **kwargs: Any
) -> Any:
    """The model of a whole or a stripped checkpoint, with its MoE blocks on the servers.

    `target` is HOST:PORT[,HOST:PORT...] or a Client, and `kwargs` are those of transformers'
    `from_pretrained`. Raises expertd.Error or ValueError unless the servers hold all of this
    checkpoint's experts.
    """
    name = os.fspath(name_or_path)
    hub = {key: value for key, value in kwargs.items() if key in _HUB_OPTIONS}
    saved, config = _configs(name, hub, kwargs)
    _refuse_other_weights(config, kwargs)
    model_class = _model_class(config)
    folder, files = _download(name, hub)
    kwargs.pop("force_download", None)  # Once is enough.
    fingerprint = getattr(saved, _checkpoint.STRIPPED_KEY, None)
    held: Collection[str] = ()
    if fingerprint is None:
        fingerprint, _ = _checkpoint.identify(str(folder))
        held, _ = _checkpoint.block_tensors(str(folder))
    # So that save_pretrained writes a stripped checkpoint.
    setattr(config, _checkpoint.STRIPPED_KEY, fingerprint)
    _settle_quantization(config, files, held)
    client = Client(target, fingerprint=fingerprint) if isinstance(target, str) else target

    def build(_: type, config: Any, **options: Any) -> Any:
        model = model_class(config, **options)
        _check_blocks(model, model_class(saved))
        layers = [layer for layer, *_ in local_blocks(model)]
        if not held:
            _refuse_experts(files, layers)
        family = _check_servers(client, fingerprint, layers)
        model._keys_to_ignore_on_load_unexpected |= make_remote(model, client, family)
        for entry in (model, model.get_decoder()):
            entry.register_forward_pre_hook(_refuse_router_logits, with_kwargs=True)
        return model

    # transformers builds a model on the meta device, and then reads only the tensors that it has a
    # place for. This class steps in between the two, and what it builds is a plain `model_class`.
    members = {"__new__": build, "__module__": model_class.__module__}
    loader: Any = type(model_class.__name__, (model_class,), members)
    return loader.from_pretrained(name, config=config, **kwargs)


def _refuse_other_weights(config: Any, kwargs: dict[str, Any]) -> None:
    """With these, transformers would load files that the fingerprint does not cover."""
    for option, given in {
        "variant": kwargs.get("variant"),
        "gguf_file": kwargs.get("gguf_file"),
        "use_safetensors=False": kwargs.get("use_safetensors") is False,
        "transformers_weights": getattr(config, "transformers_weights", None),
    }.items():
        if given:
            raise ValueError(f"{option}: servers read only a checkpoint's default safetensors")


def _refuse_experts(files: list[str], layers: list[int]) -> None:
    """A recorded fingerprint says nothing about experts that were saved beside it later."""
    experts = re.compile(
        rf"\blayers\.({'|'.join(map(str, layers))})\.(\w+\.)?(experts|input_linear)\."
    )
    for name, _ in _tensors(files):
        if experts.search(name) and "mtp" not in name:
            raise ValueError(
                f"the checkpoint is marked as stripped, but holds {name}; remove "
                f"{_checkpoint.STRIPPED_KEY} from its config.json"
            )


def _configs(name: str, hub: dict[str, Any], kwargs: dict[str, Any]) -> tuple[Any, Any]:
    """The checkpoint's config, and the one to load with. Takes what it uses out of `kwargs`."""
    given = kwargs.pop("config", None)
    asked = kwargs.get("output_router_logits")
    if isinstance(given, transformers.PreTrainedConfig):
        saved, config = type(given).from_pretrained(name, **hub), copy.deepcopy(given)
    else:
        saved = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False, **hub)
        keys = [key for key in kwargs if key not in _LOADER_OPTIONS and hasattr(saved, key)]
        changes = {key: kwargs.pop(key) for key in keys}
        config = type(saved).from_pretrained(given or name, **hub, **changes)
    # Some fine-tunes are published with this left on. It adds only the routers' training loss.
    if getattr(saved.get_text_config(), "output_router_logits", False) and not asked:
        config.get_text_config().output_router_logits = False
    return saved, config


def _model_class(config: Any) -> Any:
    for classes in (
        transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
        transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
    ):
        if type(config) in classes:
            return classes[type(config)]
    raise ValueError(f"transformers has no language model of the type '{config.model_type}'")


def _download(name: str, hub: dict[str, Any]) -> tuple[Path, list[str]]:
    """The checkpoint's local folder, and its files of weights."""

    def find(file: str) -> str | None:
        return cached_file(name, file, _raise_exceptions_for_missing_entries=False, **hub)

    if single := find(SAFE_WEIGHTS_NAME):
        return Path(single).parent, [single]
    if index := find(SAFE_WEIGHTS_INDEX_NAME):
        return Path(index).parent, get_checkpoint_shard_files(name, index, **hub)[0]  # type: ignore[no-untyped-call]
    raise OSError(f"{name} holds neither {SAFE_WEIGHTS_NAME} nor {SAFE_WEIGHTS_INDEX_NAME}")


def _tensors(files: list[str]) -> Iterator[tuple[str, str]]:
    """Each one's name and dtype."""
    for path in files:
        with safetensors.safe_open(path, "pt") as file:
            for name in file.keys():  # noqa: SIM118, as it is no mapping
                yield name, file.get_slice(name).get_dtype()


def _settle_quantization(config: Any, files: list[str], held: Collection[str]) -> None:
    """Where only the servers' tensors are quantised, the caller needs no quantiser."""
    for part in (config, config.get_text_config()):
        if not (method := getattr(part, "quantization_config", None)):
            continue
        quantized = {name for name, dtype in _tensors(files) if dtype.startswith(_QUANTIZED)}
        if not (local := quantized.difference(held)):
            del part.quantization_config
        elif not AutoHfQuantizer.supports_quant_method(method):  # type: ignore[no-untyped-call]
            raise ValueError(f"transformers cannot read the format of {min(local)}")


def _check_blocks(model: torch.nn.Module, as_saved: torch.nn.Module) -> None:
    """The servers would not follow a change of config that reaches a block."""

    def outline(whole: torch.nn.Module) -> dict[str, object]:
        facts: dict[str, object] = {}
        for layer, owner, names in local_blocks(whole):
            for name in names:
                for path, part in getattr(owner, name).named_modules(prefix=f"{layer}.{name}"):
                    facts[path] = type(part)
                    for key, value in vars(part).items():
                        if isinstance(value, int | float | str):
                            facts[f"{path}.{key}"] = value
        return facts

    served = outline(as_saved)
    for key, value in outline(model).items():
        if served.get(key) != value:
            raise ValueError(
                f"the config makes layers.{key} {value}, but the servers run the checkpoint's "
                f"own MoE blocks, in which it is {served.get(key)}"
            )


def _check_servers(client: Client, fingerprint: str, layers: list[int]) -> str:
    """Gives the model's family."""
    info = client.describe()
    if info.fingerprint != fingerprint:
        raise ValueError(
            f"the servers hold another model: this checkpoint has the fingerprint {fingerprint}, "
            f"and their {info.family} has {info.fingerprint}"
        )
    if missing := sorted(set(layers).difference(info.layers)):
        raise ValueError(f"no ready server holds the layers {missing}")
    if info.experts_held != info.num_experts:
        raise ValueError(
            f"the ready servers hold only {info.experts_held} of a layer's "
            f"{info.num_experts} experts"
        )
    return info.family


def _refuse_router_logits(model: Any, _: object, kwargs: dict[str, Any]) -> None:
    wanted = kwargs.get("output_router_logits")
    if wanted or (wanted is None and getattr(model.config, "output_router_logits", False)):
        raise NotImplementedError(
            "output_router_logits is not supported: the routers run on the expertd servers"
        )
