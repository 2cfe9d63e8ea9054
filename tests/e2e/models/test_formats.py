"""Quantised checkpoints against transformers, which runs the values that they stand for."""

import re
import shutil

import pytest
import torch
from checkpoints import edit_config, edit_tensors, load_oracle, moe_block, random_model
from families import WIDTH
from oracle import check_checkpoint, held_on
from programs import Server
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

ROUTED = r"\.experts\.\d+\..*weight$"
ROUTED_AND_SHARED = r"experts?\.(\d+\.)?\w+\.weight$"
STACKED = r"experts\.\w+_proj$"
FP8_BLOCK = {"quant_method": "fp8", "weight_block_size": [128, 128], "activation_scheme": "dynamic"}
EVERY_LINEAR = r"layers\.1\.(mlp\.(experts|shared).*|router\.proj\.)weight$"
MODELOPT = {"quant_method": "modelopt", "quant_algo": "FP8"}
MODELOPT_BLOCK = MODELOPT | {"quant_algo": "FP8_PB_WO"}
FLOAT_QUANTIZED = {"quant_method": "compressed-tensors", "format": "float-quantized"}


def fp8(block, suffix="_scale_inv", scale_type=torch.float32, scale_shape=None):
    """Gives a function from a matrix to its values and its tensors by suffix. A side of `block`
    that is None is the matrix's own."""

    def quantize(weight):
        rows, columns = (
            side or whole for side, whole in zip(block, weight.shape[-2:], strict=True)
        )
        largest = torch.nn.functional.max_pool2d(
            weight.abs().reshape(-1, *weight.shape[-2:]), (rows, columns), ceil_mode=True
        ).reshape(*weight.shape[:-2], -(-weight.shape[-2] // rows), -1)
        # Far apart, so that no scale can stand in for another.
        scales = (largest / 448 * (2 + 6 * torch.rand(largest.shape))).to(scale_type)
        each = scales.float().repeat_interleave(rows, -2).repeat_interleave(columns, -1)
        each = each[..., : weight.shape[-2], : weight.shape[-1]]
        codes = (weight / each).to(torch.float8_e4m3fn)
        stored = scales if scale_shape is None else scales.reshape(scale_shape)
        return codes.float() * each, {"": codes, suffix: stored}

    return quantize


def fp8_one_scale(weight):
    """ModelOpt's, for all the experts of a stacked tensor."""
    scale = weight.abs().max() / 448
    codes = (weight / scale).to(torch.float8_e4m3fn)
    return codes.float() * scale, {"": codes, "_weight_scale": scale, "_input_scale": scale * 3}


def fp8_modelopt_blocks(weight):
    """Scales [R, 1, C, 1]. For stacked experts it swaps R and C, without moving the numbers."""
    values, tensors = fp8((128, 128))(weight)
    codes, scales = tensors.values()
    rows, columns = scales.shape[-2:]
    if weight.dim() == 2:
        return values, {"": codes, "_scale": scales.reshape(rows, 1, columns, 1)}
    return values, {"": codes, "_weight_scale": scales.reshape(-1, columns, 1, rows, 1)}


def random_mxfp4(*shape):
    """For matrices [E, outputs, inputs]: the values as transformers decodes them, [E, inputs,
    outputs], and the blocks and scales."""
    groups = (*shape[:-1], shape[-1] // 32)
    blocks = torch.randint(256, (*groups, 16), dtype=torch.uint8)
    scales = torch.randint(120, 124, groups, dtype=torch.uint8)
    return convert_moe_packed_tensors(blocks, scales, dtype=torch.float32), blocks, scales


def mxfp4_stacked(weight):
    values, blocks, scales = random_mxfp4(*weight.mT.shape)
    return values, {"_blocks": blocks, "_scales": scales}


def mxfp4_packed(weight):
    values, blocks, scales = random_mxfp4(1, *weight.shape)
    return values[0].T, {"_packed": blocks[0].flatten(1), "_scale": scales[0]}


def mxfp4_repacked(weight):
    """llm-compressor's for stacked experts. Even in gpt_oss, the gate's rows all come first."""
    values, blocks, scales = random_mxfp4(*weight.mT.shape)
    if weight.shape[-1] == 2 * WIDTH:
        blocks, scales = (torch.cat([t[:, 0::2], t[:, 1::2]], dim=1) for t in (blocks, scales))
    return values, {".weight_packed": blocks.flatten(2), ".weight_scale": scales}


def with_input_scale(quantize):
    def both(weight):
        values, tensors = quantize(weight)
        return values, tensors | {"input_scale": torch.ones(1)}

    return both


# The family, the tensors to quantise and how, quantization_config, and the format to be held.
CASES = {
    "block": ("deepseek_v3", ROUTED_AND_SHARED, fp8((128, 128)), FP8_BLOCK, "FP8_BLOCK"),
    "block-bf16": (
        "qwen3_next",
        ROUTED,
        fp8((128, 128), scale_type=torch.bfloat16),
        FP8_BLOCK,
        "FP8_BLOCK",
    ),
    "block-e8m0": (
        "deepseek_v32",
        ROUTED_AND_SHARED,
        fp8((128, 128), scale_type=torch.float8_e8m0fnu),
        FP8_BLOCK,
        "FP8_BLOCK",
    ),
    "block-compressed": (
        "mixtral",
        ROUTED,
        fp8((128, 128), "_scale"),
        FLOAT_QUANTIZED | {"config_groups": {"a": {"weights": {"block_structure": [128, 128]}}}},
        "FP8_BLOCK_A16",
    ),
    "tensor": (
        "mixtral",
        ROUTED,
        with_input_scale(fp8((None, None), "_scale", scale_shape=[1])),
        FLOAT_QUANTIZED,
        "FP8_BLOCK_A16",
    ),
    "scalar": (
        "nemotron_h",
        ROUTED,
        fp8((None, None), "_scale", scale_shape=[]),
        MODELOPT,
        "FP8_BLOCK",
    ),
    "channel": (
        "qwen2_moe",
        ROUTED_AND_SHARED,
        fp8((1, None), "_scale", torch.bfloat16),
        FLOAT_QUANTIZED,
        "FP8_CHANNEL_A16",
    ),
    "stacked": ("gemma4", STACKED, fp8((128, 128)), FP8_BLOCK, "FP8_BLOCK"),
    "transposed": ("llama4", STACKED, fp8((128, 128)), FP8_BLOCK, "FP8_BLOCK"),
    "transposed-channel": (
        "gpt_oss",
        STACKED,
        fp8((None, 1), "_scale"),
        FLOAT_QUANTIZED,
        "FP8_CHANNEL_A16",
    ),
    "one-scale-llama4": ("llama4", STACKED, fp8_one_scale, MODELOPT, "FP8_BLOCK"),
    "one-scale-gpt-oss": ("gpt_oss", STACKED, fp8_one_scale, MODELOPT, "FP8_BLOCK"),
    "modelopt-block": ("qwen3_moe", ROUTED, fp8_modelopt_blocks, MODELOPT_BLOCK, "FP8_BLOCK_A16"),
    "modelopt-stacked": ("llama4", STACKED, fp8_modelopt_blocks, MODELOPT_BLOCK, "FP8_BLOCK_A16"),
    "default-block": ("olmoe", ROUTED, fp8((128, 128)), {"quant_method": "fp8"}, "FP8_BLOCK"),
    "gate-and-up": ("gemma4", r"gate_up_proj$", fp8((96, None)), {"quant_method": "fp8"}, "BF16"),
    "router": ("gemma4", EVERY_LINEAR, fp8((1, None), "_scale"), FLOAT_QUANTIZED, "BF16"),
    "router-mxfp4": ("gemma4", EVERY_LINEAR, mxfp4_packed, FLOAT_QUANTIZED, "BF16"),
    "shared-gate": (
        "qwen2_moe",
        EVERY_LINEAR,
        fp8((1, None), "_scale"),
        FLOAT_QUANTIZED,
        "FP8_CHANNEL_A16",
    ),
    "mxfp8": (
        "olmoe",
        ROUTED,
        fp8((1, 32), scale_type=torch.float8_e8m0fnu),
        {"quant_method": "mxfp8", "weight_block_size": [1, 32]},
        "MXFP8",
    ),
    # No format holds these four as they are.
    "groups": (
        "olmoe",
        ROUTED,
        fp8((1, 32), "_scale"),
        FLOAT_QUANTIZED
        | {"config_groups": {"a": {"weights": {"strategy": "group", "group_size": 32}}}},
        "BF16",
    ),
    "one-expert": ("olmoe", r"experts\.5\..*weight$", fp8((128, 128)), FP8_BLOCK, "BF16"),
    "small-blocks": (
        "olmoe",
        ROUTED,
        fp8((32, 64)),
        FP8_BLOCK | {"weight_block_size": [32, 64]},
        "BF16",
    ),
    "up-within-a-block": ("gemma4", STACKED, fp8((128, 128)), FP8_BLOCK, "BF16"),
    "mxfp4": ("gpt_oss", STACKED, mxfp4_stacked, {"quant_method": "mxfp4"}, "MXFP4"),
    "mxfp4-repacked": ("gpt_oss", STACKED, mxfp4_repacked, FLOAT_QUANTIZED, "MXFP4"),
    "mxfp4-packed": (
        "qwen3_moe",
        ROUTED,
        mxfp4_packed,
        FLOAT_QUANTIZED | {"format": "mxfp4-pack-quantized"},
        "MXFP4",
    ),
}


def quantize_checkpoint(model, folder, pattern, quantize, quantization_config):
    """Saves the model twice: as the values that the quantised tensors stand for, and quantised."""
    exact, quantized = folder / "exact", folder / "quantized"
    model.save_pretrained(exact)
    shutil.copytree(exact, quantized)
    values = {}

    def replace(tensors):
        for name in [name for name in tensors if re.search(pattern, name)]:
            value, parts = quantize(tensors.pop(name).float())
            values[name] = value.contiguous()
            for suffix, part in parts.items():
                stem = name.removesuffix("weight") if suffix == "input_scale" else name
                if suffix.startswith("."):
                    stem = name.removesuffix(".weight")
                tensors[stem + suffix] = part

    edit_tensors(quantized, replace)
    assert values
    edit_config(quantized, quantization_config=quantization_config)
    edit_tensors(exact, lambda tensors: tensors.update(values))
    return exact, quantized


@pytest.mark.parametrize("case", CASES)
def test_a_quantised_checkpoint_agrees_with_transformers(case, device, tmp_path):
    family, pattern, quantize, config, held = CASES[case]
    # These keep FP8 only if the up matrix begins with a block.
    widths = {
        "stacked": {"moe_intermediate_size": 256},
        "transposed": {"intermediate_size": 256},
        "modelopt-stacked": {"intermediate_size": 256},
    }
    model = random_model(family, **widths.get(case, {}))
    exact, quantized = quantize_checkpoint(model, tmp_path, pattern, quantize, config)
    block = moe_block(load_oracle(exact), 1)
    assert check_checkpoint(quantized, device, block)["formats"] == held_on(device, held)


@pytest.mark.parametrize(
    ("case", "fingerprint"),
    [
        ("block", "bc181a3247fe819e"),
        ("channel", "7b50a551b54b7e74"),
        ("mxfp4", "9028c5b6ce1d0df7"),
        ("one-expert", "de23c858436b622b"),
        ("scalar", "8323edda5ddbad0c"),
        ("stacked", "562a43a6791c247b"),
        ("transposed", "c2ada24e00717432"),
        ("transposed-channel", "4f6e49929a764a68"),
    ],
)
def test_fingerprints_keep_the_values_that_users_have_stored(case, fingerprint, tmp_path):
    def fill(tensors):
        """With bytes that depend on no random generator, and are finite in every dtype."""
        for tensor in tensors.values():
            data = tensor.view(-1).view(torch.uint8)
            data.copy_(torch.arange(len(data)) % 61)

    family, pattern, quantize, config, _ = CASES[case]
    _, folder = quantize_checkpoint(random_model(family), tmp_path, pattern, quantize, config)
    edit_tensors(folder, fill)
    with Server(f"--model={folder}", "--device=cpu") as server:
        assert server.describe()["fingerprint"] == fingerprint
