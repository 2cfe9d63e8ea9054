"""Functions from a matrix to its quantised values, and its tensors by suffix."""

import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]


def compressed_tensors(preset, layout, scale_type=torch.bfloat16, tensor_range=None, **changes):
    """Gives the function and its quantization_config. That package both writes and decodes.

    With `tensor_range`, all matrices share the scale for it, as those that vLLM fuses must.
    """
    scheme = preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = args = scheme.weights.model_copy(update=changes)
    compressor = BaseCompressor.get_value_from_registry(layout)

    def quantize(weight):
        # Each matrix and each row has its own range, so that no scale can stand in for another.
        weight = weight * (0.5 + torch.rand(())) * (0.5 + torch.rand(len(weight), 1))
        state = {"weight": weight.to(scale_type)}
        groups = state["weight"].unflatten(1, (-1, args.group_size or weight.shape[1]))
        if args.strategy == "tensor_group":
            extremes = torch.tensor([0, tensor_range]) if tensor_range else weight.aminmax()
            state["weight_global_scale"] = generate_gparam(*map(torch.atleast_1d, extremes))
        state["weight_scale"], state["weight_zero_point"] = calculate_qparams(
            *groups.aminmax(dim=-1), args, state.get("weight_global_scale")
        )
        stored = compressor.compress(state, scheme)
        values = compressor.decompress(stored, scheme)["weight"].float()
        return values, {name.removeprefix("weight"): tensor for name, tensor in stored.items()}

    groups = {"group_0": scheme.model_dump(mode="json")}
    config = {"quant_method": "compressed-tensors", "format": layout, "config_groups": groups}
    return quantize, config | {"quantization_status": "compressed"}


def modelopt_nvfp4(weight, tensor_range=None):
    """compressed-tensors' codes, under ModelOpt's names and with its reciprocal scale."""
    quantize, _ = compressed_tensors("NVFP4A16", "nvfp4-pack-quantized", tensor_range=tensor_range)
    stacked = weight.dim() == 3  # Then it is [E, inputs, outputs], with one scale for them all.
    values, parts = quantize(weight.mT.flatten(0, 1) if stacked else weight)
    codes, scales, factor = parts["_packed"], parts["_scale"], 1 / parts["_global_scale"][0]
    if not stacked:
        return values, {"": codes, "_scale": scales, "_scale_2": factor}
    values, codes, scales = (
        t.unflatten(0, (len(weight), -1)).mT.contiguous() for t in (values, codes, scales)
    )
    return values, {"": codes, "_weight_scale": scales, "_weight_scale_2": factor}


def pack_words(numbers, bits):
    """Along the last dimension, with the first in the lowest bits."""
    words = numbers.long().unflatten(-1, (-1, 32 // bits)) << torch.arange(0, 32, bits)
    return words.sum(-1).to(torch.uint32).view(torch.int32)


def qweight(layout, group, bits=4, symmetric=False):
    """For "gptq", "gptq_v2" or "awq". The last group may be short, and one of None is a row."""

    def quantize(weight):
        outputs, inputs = weight.shape
        group_of = torch.arange(inputs) // (group or inputs)
        grid = (int(group_of[-1]) + 1, outputs)
        scales = (weight.std() * (2 + 3 * torch.rand(grid)) / 2**bits).half()
        zeros = torch.full(grid, 2 ** (bits - 1)) if symmetric else torch.randint(1, 2**bits, grid)
        codes = (weight.T / scales[group_of] + zeros[group_of]).round().clamp(0, 2**bits - 1)
        values = ((codes - zeros[group_of]) * scales[group_of].float()).T
        if layout == "awq":
            codes, zeros = (
                t.unflatten(1, (-1, 8))[..., AWQ_ORDER].flatten(1) for t in (codes, zeros)
            )
            parts = {".qweight": pack_words(codes, bits)}
        else:
            parts = {".qweight": pack_words(codes.T, bits).T.contiguous(), ".g_idx": group_of.int()}
            zeros -= int(layout == "gptq")
        return values, parts | {".qzeros": pack_words(zeros, bits), ".scales": scales}

    return quantize
