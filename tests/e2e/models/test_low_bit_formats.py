"""INT4, INT8, NVFP4 and MXFP8 against transformers, which runs the values that they stand for."""

import json

import expertd
import pytest
import torch
from checkpoints import (
    edit_config,
    edit_tensors,
    load_oracle,
    moe_block,
    random_model,
    random_tokens,
)
from families import WIDTH
from oracle import check_block, held_on
from programs import Server, run
from quantizers import compressed_tensors, modelopt_nvfp4, qweight
from remote_models import check_logits, load, serve
from safetensors.torch import load_file
from test_formats import ROUTED_AND_SHARED, STACKED, mxfp4_packed, quantize_checkpoint

PACKED, FLOATS, NVFP4 = "pack-quantized", "float-quantized", "nvfp4-pack-quantized"
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": False}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 64, "version": "GEMM", "zero_point": True}
AUTO_ROUND = {"quant_method": "auto-round", "bits": 4, "group_size": 128}
MODELOPT = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
# compressed-tensors has no short groups.
WHOLE_GROUPS = {"hidden_size": 256, "moe_intermediate_size": 384}


def deepseek_mxfp4(weight):
    values, parts = mxfp4_packed(weight)
    scales = parts["_scale"].view(torch.float8_e8m0fnu)
    return values, {"": parts["_packed"].view(torch.int8), ".scale": scales}


def with_zero_bias(quantize):
    def both(weight):
        values, parts = quantize(weight)
        return values, parts | {".bias": torch.zeros(len(weight), dtype=torch.float16)}

    return both


# How the tensors are quantised, quantization_config, and the format that holds them.
CASES = {
    "kimi": (*compressed_tensors("W4A16", PACKED, group_size=32), "INT4_G32_SYMMETRIC"),
    "f16-scales": (*compressed_tensors("W4A16", PACKED, torch.half, group_size=32), "INT4_G32"),
    "zero-points": (*compressed_tensors("W4A16_ASYM", PACKED, group_size=32), "INT4_G32"),
    "whole-128": (*compressed_tensors("W4A16_ASYM", PACKED, torch.float32), "INT4_G128"),
    "rows": (
        *compressed_tensors("W4A16_ASYM", PACKED, strategy="channel", group_size=None),
        "INT4_G128",
    ),
    "whole-int8": (*compressed_tensors("W8A16", PACKED, symmetric=False), "INT8"),
    "int8-bytes": (*compressed_tensors("W8A8", "int-quantized"), "INT8"),
    "int8-bytes-zeros": (*compressed_tensors("W8A8", "int-quantized", symmetric=False), "INT8"),
    "groups-of-16": (*compressed_tensors("W4A16", PACKED, group_size=16), "BF16"),
    "nvfp4": (*compressed_tensors("NVFP4", NVFP4), "NVFP4"),
    "mxfp8": (*compressed_tensors("MXFP8", "mxfp8-quantized"), "MXFP8"),
    "fp8-with-activations": (*compressed_tensors("FP8_DYNAMIC", FLOATS), "FP8_CHANNEL"),
    "gptq": (with_zero_bias(qweight("gptq", 128)), GPTQ, "INT4_G128"),
    "gptq-v2": (qweight("gptq_v2", 128), GPTQ | {"checkpoint_format": "gptq_v2"}, "INT4_G128"),
    "gptq-rows": (qweight("gptq", None), GPTQ | {"group_size": -1}, "INT4_G128"),
    "gptq-own-group": (
        qweight("gptq", 32),
        GPTQ | {"dynamic": {".*": {"group_size": 32}}},
        "INT4_G32",
    ),
    "gptq-int8": (qweight("gptq", 128, bits=8), GPTQ | {"bits": 8}, "INT8"),
    "awq": (qweight("awq", 64), AWQ, "INT4_G64"),
    "auto-round": (
        qweight("gptq", 128),
        AUTO_ROUND | {"packing_format": "auto_round:auto_gptq"},
        "INT4_G128",
    ),
    "auto-round-own": (
        qweight("gptq_v2", 128),
        AUTO_ROUND | {"packing_format": "auto_round"},
        "INT4_G128",
    ),
    "modelopt": (modelopt_nvfp4, MODELOPT, "NVFP4"),
    "modelopt-stacked": (modelopt_nvfp4, MODELOPT, "NVFP4"),
    "deepseek-mxfp4": (deepseek_mxfp4, {"quant_method": "fp8"}, "MXFP4"),
}


def checkpoints(case, folder, pattern=ROUTED_AND_SHARED):
    """The exact and the quantised one."""
    quantize, config, _ = CASES[case]
    if case.endswith("stacked"):
        return quantize_checkpoint(random_model("llama4"), folder, STACKED, quantize, config)
    model = random_model("deepseek_v3", **(WHOLE_GROUPS if case.startswith("whole") else {}))
    return quantize_checkpoint(model, folder, pattern, quantize, config)


def edit_one(folder, ending, change):
    """Replaces the last expert's tensor of that name by `change(tensor)`. None removes it."""

    def edit(tensors):
        name = max(name for name in tensors if ".experts." in name and name.endswith(ending))
        if (changed := change(tensors.pop(name))) is not None:
            tensors[name] = changed

    edit_tensors(folder, edit)


@pytest.mark.parametrize("case", CASES)
def test_a_checkpoint_agrees_with_transformers(case, device, tmp_path):
    exact, quantized = checkpoints(case, tmp_path)
    block = moe_block(load_oracle(exact), 1)
    with Server(f"--model={quantized}", f"--device={device}") as server:
        info = server.describe()
        assert info["formats"] == held_on(device, CASES[case][-1])
        for tokens in (1, 100):
            check_block(server, 1, block, random_tokens(tokens, int(info["hidden_size"])))


def test_gptq_may_be_declared_only_in_a_file_of_its_own(tmp_path):
    exact, folder = checkpoints("gptq-v2", tmp_path)
    edit_config(folder, quantization_config=None)
    (folder / "quantize_config.json").write_text(
        json.dumps({"group_size": 128, "format": "gptq_v2"})
    )
    with serve(folder) as server:
        check_block(server, 1, moe_block(load_oracle(exact), 1), random_tokens(5))


def refusal(folder):
    with pytest.raises(AssertionError, match="did not start") as failure:
        serve(folder).kill()
    return str(failure.value)


@pytest.mark.parametrize(
    ("case", "ending", "change", "message"),
    [
        ("gptq", "up_proj.g_idx", lambda groups: groups.flip(0), "act-order"),
        ("gptq", ".qzeros", lambda points: points | 0xF, "either 0 or 16"),
        ("gptq", ".bias", torch.ones_like, "has no place"),
        ("gptq", ".qweight", lambda codes: codes[: len(codes) * 3 // 4], "4 or 8 bits"),
        ("awq", ".qzeros", lambda _: None, "qzeros is missing"),
        ("zero-points", "_zero_point", lambda _: None, "weight_zero_point is missing"),
        ("rows", "_zero_point", lambda _: torch.full((WIDTH, 1), 8).char(), "does not fit"),
        ("nvfp4", "_global_scale", lambda _: None, "weight_scale: expected F8_E8M0"),
        ("nvfp4", "_global_scale", torch.zeros_like, "holds the scale 0"),
    ],
)
def test_tensors_that_cannot_be_served_are_refused_by_name(case, ending, change, message, tmp_path):
    _, folder = checkpoints(case, tmp_path)
    edit_one(folder, ending, change)
    assert message in refusal(folder)


@pytest.mark.parametrize(
    "config", [GPTQ | {"checkpoint_format": "marlin"}, AWQ | {"version": "gemv"}, None]
)
def test_another_layout_of_qweight_is_refused(config, tmp_path):
    _, folder = checkpoints("gptq", tmp_path)
    edit_config(folder, quantization_config=config)
    assert "qweight: the quant_method" in refusal(folder)


@pytest.mark.parametrize(
    ("case", "ending", "change"),
    [
        ("awq", ".qzeros", lambda points: points ^ 1),
        ("modelopt", "_scale_2", lambda scale: scale.nextafter(2 * scale)),
    ],
)
def test_digests_cover_zero_points_and_tensor_scales(case, ending, change, tmp_path):
    _, folder = checkpoints(case, tmp_path)
    with serve(folder) as server:
        expertd.from_pretrained(folder, server.target)
        edit_one(folder, ending, change)
        with pytest.raises((ValueError, expertd.Error), match=r"digest|other weights"):
            expertd.from_pretrained(folder, server.target)


@pytest.mark.parametrize("case", ["zero-points", "int8-bytes", "nvfp4", "modelopt", "gptq", "awq"])
def test_from_pretrained_decodes_attention_in_the_same_format(case, tmp_path):
    quantize, config, _ = CASES[case]
    exact, folder = quantize_checkpoint(
        random_model("qwen3_moe"), tmp_path, r"_proj\.weight$", quantize, config
    )
    stripped = tmp_path / "stripped"
    run("expertctl", "strip", folder, stripped)
    assert not [n for n in load_file(stripped / "expertd/model.safetensors") if ".experts." in n]
    with serve(folder) as server:
        for source in (folder, stripped):
            check_logits(load(source, server.target), load_oracle(exact))


def test_from_pretrained_keeps_a_bias_of_zeros_that_the_model_has(tmp_path):
    quantize, config, _ = CASES["gptq"]
    model = random_model("qwen2_moe")  # Its attention has biases, except in o_proj.
    for name, tensor in model.state_dict().items():
        if name.endswith("_proj.bias"):
            tensor.zero_()
    exact, folder = quantize_checkpoint(model, tmp_path, r"attn.*proj\.weight$", quantize, config)
    with serve(folder) as server:
        check_logits(load(folder, server.target), load_oracle(exact))
