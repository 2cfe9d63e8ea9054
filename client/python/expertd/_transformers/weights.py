"""Chooses the tensors that the caller loads, and who decodes those that are quantised."""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import safetensors
import torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key
from transformers.quantizers.auto import AutoHfQuantizer

from .. import _checkpoint
from .._checkpoint_files import CONFIG, QUANTIZATION_CONFIG, CheckpointFiles, read_json
from .._dequantize import (
    INTEGER_DTYPES,
    Decoded,
    Stored,
    UnknownFormatError,
    declared_blocks,
    dequantized,
    merely_cast,
    read_as_on_servers,
    weight_name,
)
from . import rotations
from .blocks import block_paths

_PLAIN_DTYPES = {
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "F64": torch.float64,
}
# The caller quantises neither its activations nor its KV cache, so it needs none of these.
_ACTIVATION_SCALE = re.compile(
    r"\.((input|output|activation|prob|kv|[qkv])_(global_)?(scale|zero_point)(_ub)?"
    r"|qscale_act|(input|output|[qkv]_bmm)_quantizer\._amax)$"
)
# What Transformer Engine and bitsandbytes leave beside a weight, with no effect on its values.
_BOOKKEEPING = ("._extra_state", ".weight_format")
# transformers leaves these methods' tensors unscaled, or scales ragged blocks wrongly.
_UNTRUSTED_METHODS = {"fp8", "mxfp8", "modelopt"}


@dataclass(frozen=True)
class CallerWeights:
    state_dict: dict[str, Stored]
    # Set if expertd cannot decode a tensor. transformers' quantiser then loads them all.
    quantization_config: dict[str, Any] | None = None
    unknown_format: UnknownFormatError | None = None


@contextlib.contextmanager
def open_tensors(files: CheckpointFiles, use_mmap: bool) -> Iterator[dict[str, Stored]]:
    """All of a checkpoint's tensors, by name. Only the files' headers are read."""
    backend = "mmap" if use_mmap else "pread"
    with contextlib.ExitStack() as stack:
        tensors = {}
        for shard in files.shards:
            try:
                file: Any = safetensors.safe_open(shard, "pt", backend=backend)
            except safetensors.SafetensorError as error:
                raise ValueError(f"{shard} is damaged: {error}") from None
            stack.enter_context(file)
            tensors.update({name: file.get_slice(name) for name in file.offset_keys()})
        yield tensors


def usual_dtype(tensors: dict[str, Stored]) -> torch.dtype:
    """That of the largest tensor that is not quantised, for a config that names none."""
    plain = [tensor for tensor in tensors.values() if tensor.get_dtype() in _PLAIN_DTYPES]
    if not plain:
        return torch.bfloat16
    largest = max(plain, key=lambda tensor: torch.Size(tensor.get_shape()).numel())
    return _PLAIN_DTYPES[largest.get_dtype()]


def caller_weights(
    skeleton: Any, files: CheckpointFiles, tensors: dict[str, Stored]
) -> CallerWeights:
    """`skeleton` is the whole model on the meta device. `tensors` excludes the known MoE ones."""
    places = skeleton.state_dict()
    place_of = _renamer(skeleton, places)
    blocks = tuple(f"{path}." for path in block_paths(skeleton))
    for name in tensors:
        if place_of(name).startswith(blocks):
            _refuse_moe_tensor(name, files)

    declared = _declared_quantization(files)
    rotations.refuse_online_transforms(declared)
    if declared.get("transform_config"):
        tensors = {n: t for n, t in tensors.items() if not rotations.ATTENTION_TENSOR.search(n)}
    try:
        return CallerWeights(
            _decode(tensors, lambda name: places.get(place_of(name)), declared, files)
        )
    except UnknownFormatError as error:
        method = declared.get("quant_method")
        if not method or method in _UNTRUSTED_METHODS or not _is_supported(declared):
            raise ValueError(f"{error}; expertd and transformers cannot read the format") from None
        return CallerWeights(tensors, declared, error)


def _is_supported(quantization_config: dict[str, Any]) -> bool:
    return bool(AutoHfQuantizer.supports_quant_method(quantization_config))  # type: ignore[no-untyped-call]


def _renamer(model: Any, state_dict: dict[str, torch.Tensor]) -> Callable[[str], str]:
    """A function from a tensor's name in the checkpoint to its name in `model`."""
    conversions = get_model_conversion_mapping(model)
    renamings = [entry for entry in conversions if isinstance(entry, WeightRenaming)]
    converters = [entry for entry in conversions if isinstance(entry, WeightConverter)]
    prefix = model.base_model_prefix

    def rename(name: str) -> str:
        renamed, _ = rename_source_key(name, renamings, converters, prefix, state_dict)
        return name if renamed not in state_dict and name in state_dict else renamed

    return rename


def _refuse_moe_tensor(name: str, files: CheckpointFiles) -> None:
    if files.stripped_version:
        raise ValueError(
            f"the checkpoint is marked as stripped, but holds {name}; if it is a whole model, "
            f"remove {_checkpoint.STRIPPED_KEY} from its {CONFIG}"
        )
    raise ValueError(f"transformers would load {name} into an MoE block, but servers do not use it")


def _declared_quantization(files: CheckpointFiles) -> dict[str, Any]:
    for part in (files.config, files.config.get("text_config") or {}):
        if isinstance(declared := part.get("quantization_config"), dict) and declared:
            return declared
    path = files.folder / QUANTIZATION_CONFIG
    return read_json(path) if path.exists() else {}


def _decode(
    tensors: dict[str, Stored],
    parameter_for: Callable[[str], torch.Tensor | None],
    declared: dict[str, Any],
    files: CheckpointFiles,
) -> dict[str, Stored]:
    """Replaces codes and scales by their product, for the weights that the model has."""
    block_sizes = list(declared_blocks(declared))
    plain = {name for name, stored in tensors.items() if stored.get_dtype() in _PLAIN_DTYPES}
    if not declared:
        plain |= merely_cast(tensors)
    matrices = functools.cache(files.open_matrices)
    result, unused = dict(tensors), []
    for name in tensors:
        weight = weight_name(name)
        if (parameter := parameter_for(weight)) is None:
            unused.append(name)
        elif parameter.is_floating_point() and name not in plain:
            decoded: Decoded
            if tensors[name].get_dtype() in INTEGER_DTYPES:
                decoded = read_as_on_servers(name, tensors[name], list(parameter.shape), matrices())
            else:
                decoded = dequantized(name, tensors, block_sizes)
            for source in decoded.sources:
                if parameter_for(source) is None:  # A bias of zeros stays if the model has one.
                    del result[source]
            result[weight] = decoded

    # In this state of compressed-tensors, the weights have been multiplied by their scales already.
    decompressed = declared.get("quantization_status") == "decompressed"
    for name in filter(result.__contains__, unused):
        spent = decompressed and name.endswith((".weight_scale", ".weight_zero_point"))
        inert = name.endswith(_BOOKKEEPING) or 0 in tensors[name].get_shape()
        # Some tools save a zero point even when the quantisation is symmetric.
        if name.endswith(".weight_zero_point") and name.removesuffix("_zero_point") in result:
            inert |= not tensors[name][...].float().any()
        if spent or inert or _ACTIVATION_SCALE.search(name):
            del result[name]
        elif not name.endswith(".bias"):
            # Beside a weight, it is some quantiser's: a second scale, a permutation or the like.
            module = name
            while module := module.rpartition(".")[0]:
                if parameter_for(f"{module}.weight") is not None:
                    raise UnknownFormatError(
                        f"{name} may affect {module}.weight in an unknown way "
                        "(if it is left over, remove it)"
                    )
    return result


def forget_quantization(config: Any, kwargs: dict[str, Any]) -> None:
    """Removes what would have transformers decode weights that arrive decoded.

    Any other `quantization_config` in `kwargs` stays, and quantises them as they load.
    """
    for part in (config, config.get_text_config()):
        vars(part).pop("quantization_config", None)
    given = kwargs.get("quantization_config") or {}
    fields = given if isinstance(given, dict) else vars(given)
    if fields.get("dequantize") or fields.get("quant_method") == "compressed-tensors":
        del kwargs["quantization_config"]


def load(
    model_class: Any, config: Any, weights: CallerWeights, kwargs: dict[str, Any]
) -> tuple[Any, dict[str, Any]]:
    """The model, and transformers' report on its weights."""
    if weights.quantization_config is not None:
        config.quantization_config = weights.quantization_config
    try:
        model, report = model_class.from_pretrained(
            None, config=config, state_dict=weights.state_dict, output_loading_info=True, **kwargs
        )
    except ImportError as error:
        if weights.unknown_format is None:
            raise
        raise ImportError(f"{weights.unknown_format}. {error}") from error
    _check_report(model, weights, report)
    return model, report


def _check_report(model: Any, weights: CallerWeights, report: dict[str, Any]) -> None:
    """transformers only warns when it makes up a weight or drops a scale."""
    if weights.unknown_format is not None:
        modules = dict(model.named_modules())
        for name in sorted(report["unexpected_keys"]):
            if name.rpartition(".")[0] in modules and not _ACTIVATION_SCALE.search(name):
                raise ValueError(f"{weights.unknown_format}, and transformers did not use {name}")
    # Text-only fine-tunes of multimodal models often lack the other parts, and work without them.
    language_model = (model.get_decoder(), model.get_output_embeddings())
    paths = [path for path, module in model.named_modules() if module in language_model]
    prefixes = tuple(f"{path}." if path else "" for path in paths)
    missing = sorted(name for name in report["missing_keys"] if name.startswith(prefixes))
    if weights.unknown_format is None:
        # Quantising on load skips a weight with ragged blocks, which then needs no scales.
        missing = [name for name in missing if not name.endswith("_scale_inv")]
    if missing:
        raise ValueError(f"the checkpoint lacks {len(missing)} weights, such as {missing[0]}")
