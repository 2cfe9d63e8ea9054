"""Quantised tensors outside the MoE blocks, against the values that they stand for."""

import json
import shutil

import expertd
import pytest
import torch
import transformers
from checkpoints import edit_config, edit_tensors, load_oracle, random_model
from programs import strip
from remote_models import TOKENS, WITH_ATTENTION, check_logits, load, serve
from test_formats import (
    FLOAT_QUANTIZED,
    FP8_BLOCK,
    ROUTED,
    fp8,
    mxfp4_packed,
    quantize_checkpoint,
    with_input_scale,
)
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

PROJECTIONS = r"_proj(_with_mqa)?\.weight$"
ATTENTION = r"self_attn\.\w_proj\.weight$"
Q_PROJ = "model.layers.0.self_attn.q_proj"
PER_TENSOR = with_input_scale(fp8((None, None), "_scale", scale_shape=[]))


def as_modelopt_blocks(weight):
    values, tensors = fp8((128, 128), "_scale")(weight)
    return values, tensors | {"_scale": tensors["_scale"][:, None, :, None]}


def with_byte_scales(weight):
    values, tensors = fp8((1, 32), scale_type=torch.float8_e8m0fnu)(weight)
    return values, tensors | {"_scale_inv": tensors["_scale_inv"].view(torch.uint8)}


def as_modelopt_mxfp4(weight):
    values, tensors = mxfp4_packed(weight)
    return values, {"": tensors["_packed"], "_scale": tensors["_scale"]}


def cast_to_fp8(weight):
    codes = weight.to(torch.float8_e4m3fn)
    return codes.float(), {"": codes}


def groups(**weights):
    return FLOAT_QUANTIZED | {"config_groups": {"a": {"weights": weights}}}


# The family and its options, the tensors to quantise and how, and quantization_config.
CASES = {
    "192-rows": ("deepseek_v3", {"kv_lora_rank": 128}, PROJECTIONS, fp8((128, 128)), FP8_BLOCK),
    "576-rows": ("deepseek_v3", {"kv_lora_rank": 512}, PROJECTIONS, fp8((128, 128)), FP8_BLOCK),
    "small-blocks": (
        "olmoe",
        {},
        ATTENTION,
        fp8((96, 96)),  # As many scales as blocks of 128 would have.
        FP8_BLOCK | {"weight_block_size": [96, 96]},
    ),
    "undeclared": ("mixtral", {}, ATTENTION, fp8((128, 128)), None),
    "mamba": (
        "nemotron_h",
        {"layers_block_type": ["mamba", "moe"], "mamba_num_heads": 8, "ssm_state_size": 16},
        PROJECTIONS,
        PER_TENSOR,
        None,
    ),
    "modelopt": ("qwen3_moe", {}, PROJECTIONS, PER_TENSOR, {"quant_method": "modelopt"}),
    "modelopt-blocks": ("mixtral", {}, ATTENTION, as_modelopt_blocks, {"quant_method": "modelopt"}),
    "channels": (
        "qwen3_next",
        WITH_ATTENTION["qwen3_next"],
        r"(_proj\w*|lm_head|embed_tokens)\.weight$",
        fp8((1, None), "_scale", torch.bfloat16),
        FLOAT_QUANTIZED,
    ),
    "groups": ("mixtral", {}, ATTENTION, fp8((1, 32), "_scale"), groups(group_size=32)),
    "vision": (
        "qwen3_vl_moe",
        {},
        r"(proj|qkv|fc\d)\.weight$(?<!embed.proj.weight)",
        PER_TENSOR,
        None,
    ),
    "byte-scales": ("mixtral", {}, ATTENTION, with_byte_scales, None),
    "cast": ("mixtral", {}, r"(self_attn.*|norm)\.weight$", cast_to_fp8, None),
    "modelopt-mxfp4": ("mixtral", {}, ATTENTION, as_modelopt_mxfp4, {"quant_method": "modelopt"}),
    "mxfp4": (
        "qwen3_moe",
        {},
        PROJECTIONS,
        mxfp4_packed,
        FLOAT_QUANTIZED | {"format": "mxfp4-pack-quantized"},
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_a_weight_is_its_codes_times_its_scales(case, tmp_path):
    family, options, pattern, quantize, config = CASES[case]
    model = random_model(family, **options)
    exact, quantized = quantize_checkpoint(model, tmp_path, pattern, quantize, config)
    if case == "mamba":
        declared = {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "FP8"}}
        (quantized / "hf_quant_config.json").write_text(json.dumps(declared))
    local = load_oracle(exact)
    with serve(quantized) as server:
        for folder in (quantized, strip(quantized, tmp_path / "stripped")):
            remote = load(folder, server.target)
            for name, weight in remote.state_dict().items():
                assert torch.equal(weight, local.state_dict()[name]), name
        check_logits(remote, local)


@pytest.fixture(scope="module")
def fp8_attention(tmp_path_factory):
    """The exact and the quantised checkpoint, and a server of their plain experts."""
    model, folder = random_model("mixtral"), tmp_path_factory.mktemp("fp8")
    exact, quantized = quantize_checkpoint(model, folder, ATTENTION, fp8((128, 128)), FP8_BLOCK)
    with serve(exact) as server:
        yield exact, quantized, server.target


def test_the_result_is_the_same_on_any_device(fp8_attention, device):
    exact, quantized, target = fp8_attention
    options = {"device_map": device, "use_kernels": False}  # Or a GPU would get some from the Hub.
    expected = expertd.from_pretrained(exact, target, **options)(TOKENS.to(device)).logits
    for config in (None, transformers.FineGrainedFP8Config(dequantize=True)):
        model = expertd.from_pretrained(quantized, target, quantization_config=config, **options)
        assert torch.equal(model(TOKENS.to(device)).logits, expected)


def test_an_argument_quantises_the_callers_weights_as_they_load(tmp_path, monkeypatch):
    monkeypatch.setattr(FineGrainedFP8HfQuantizer, "validate_environment", lambda *_, **__: None)
    model = random_model("gemma4_text", hidden_size=256, hidden_size_per_layer_input=0)
    pattern = r"_proj(\.weight)?$"
    _, folder = quantize_checkpoint(model, tmp_path, pattern, fp8((128, 128)), FP8_BLOCK)
    with serve(folder) as server:
        config = transformers.FineGrainedFP8Config()
        remote = expertd.from_pretrained(folder, server.target, quantization_config=config)
    assert remote.model.layers[0].self_attn.q_proj.weight.dtype == torch.float8_e4m3fn
    assert remote.model.layers[0].mlp.down_proj.weight.dtype == torch.bfloat16  # It is ragged.
    assert not [name for name in remote.state_dict() if "expert" in name]


def change(**tensors):
    def edit(all_tensors):
        for suffix, tensor in tensors.items():
            all_tensors.pop(f"{Q_PROJ}.{suffix}", None)
            if tensor is not None:
                all_tensors[f"{Q_PROJ}.{suffix}"] = tensor

    return edit


UNKNOWN = {
    "no-scales": change(weight_scale_inv=None),
    "other-grid": change(weight_scale_inv=torch.ones(3, 2)),
    "integer-scales": change(weight_scale_inv=torch.ones(2, 2, dtype=torch.int32)),
    "two-scales": change(weight_scale=torch.ones(2, 2)),
    "smoothing": change(pre_quant_scale=torch.ones(160)),
    "zero-point": change(weight_zero_point=torch.ones(2, 2)),
    "scales-of-plain": change(weight=torch.ones(160, 160)),
    "int8": change(weight=torch.ones(160, 160, dtype=torch.int8)),
    "nvfp4-of-other-groups": change(
        weight=torch.ones(160, 80, dtype=torch.uint8),
        weight_scale_inv=None,
        weight_scale=torch.ones(160, 5).to(torch.float8_e4m3fn),
        weight_scale_2=torch.ones(()),
    ),
    "gptq": change(weight=None, weight_scale_inv=None, qweight=torch.ones(20, 160).int()),
}


@pytest.mark.parametrize("case", UNKNOWN)
@pytest.mark.parametrize("config", [FP8_BLOCK, None], ids=["declared", "undeclared"])
def test_what_cannot_be_decoded_is_refused_by_name(case, config, fp8_attention, tmp_path):
    _, quantized, target = fp8_attention
    folder = shutil.copytree(quantized, tmp_path / "copy")
    edit_tensors(folder, UNKNOWN[case])
    edit_config(folder, quantization_config=config)
    with pytest.raises(ValueError, match=f"{Q_PROJ}.*cannot read the format"):
        expertd.from_pretrained(folder, target)


def test_scales_of_activations_and_zeros_as_zero_points_change_nothing(fp8_attention, tmp_path):
    exact, quantized, target = fp8_attention
    folder = shutil.copytree(quantized, tmp_path / "copy")
    edit_tensors(folder, change(weight_zero_point=torch.zeros(2, 2), input_scale=torch.ones(1) * 3))
    edit_tensors(folder, lambda t: t.update({"model.layers.0.self_attn.k_scale": torch.ones(1)}))
    assert torch.equal(load(folder, target)(TOKENS).logits, load(exact, target)(TOKENS).logits)


def test_bookkeeping_beside_a_weight_changes_nothing(fp8_attention, tmp_path):
    exact, _, target = fp8_attention
    folder = shutil.copytree(exact, tmp_path / "copy")
    extras = {"_extra_state": torch.ones(4).byte(), "weight_format": torch.tensor(0).byte()}
    edit_tensors(folder, change(**extras, empty=torch.zeros(0)))
    assert torch.equal(load(folder, target)(TOKENS).logits, load(exact, target)(TOKENS).logits)


def test_the_scales_beside_decompressed_weights_are_not_applied_again(fp8_attention, tmp_path):
    exact, _, target = fp8_attention
    folder = shutil.copytree(exact, tmp_path / "decompressed")
    edit_tensors(folder, change(weight_scale=torch.full((1,), 3.0)))
    declared = {"quant_method": "compressed-tensors", "quantization_status": "decompressed"}
    edit_config(folder, quantization_config=declared)
    assert torch.equal(load(folder, target)(TOKENS).logits, load(exact, target)(TOKENS).logits)


def test_the_config_of_a_quantiser_that_left_no_tensor_is_ignored(fp8_attention, tmp_path):
    exact, _, target = fp8_attention
    folder = shutil.copytree(exact, tmp_path / "merged")
    edit_config(folder, quantization_config={"quant_method": "bitsandbytes", "load_in_4bit": True})
    assert torch.equal(load(folder, target)(TOKENS).logits, load(exact, target)(TOKENS).logits)


@pytest.mark.parametrize("config", [FLOAT_QUANTIZED, {"quant_method": "modelopt"}, FP8_BLOCK])
def test_quantised_experts_for_multi_token_prediction_are_left_alone(config, tmp_path):
    model = random_model("deepseek_v3", num_nextn_predict_layers=1)
    exact, quantized = quantize_checkpoint(model, tmp_path, ROUTED, PER_TENSOR, config)

    def add_prediction_layers(tensors):
        for name in [name for name in tensors if name.startswith("model.layers.1.")]:
            for layer in ("model.layers.2.", "mtp.layers.1."):
                tensors[name.replace("model.layers.1.", layer)] = tensors[name].clone()

    edit_tensors(quantized, add_prediction_layers)
    with serve(quantized) as server:
        for folder in (quantized, strip(quantized, tmp_path / "stripped")):
            remote = expertd.from_pretrained(folder, server.target, dtype=torch.float32)
            check_logits(remote, load_oracle(exact))


def transform(kind, *locations, **scheme):
    steps = [{"targets": ["re:.*self_attn$"], "location": location} for location in locations]
    schemes = {"R": {"type": kind, "apply": steps, **scheme}}
    return {"quant_method": "compressed-tensors", "transform_config": {"config_groups": schemes}}


def test_a_transform_is_refused_unless_it_is_folded_in_or_cancels(fp8_attention, tmp_path):
    exact, _, target = fp8_attention
    expected = load(exact, target)(TOKENS).logits
    whole = shutil.copytree(exact, tmp_path / "whole")
    folders = (whole, strip(whole, tmp_path / "stripped"))
    for config, location in [
        (transform("hadamard", "q_attn"), "q_attn"),
        (transform("random-matrix", "k_cache", "q_attn"), "k_cache"),
        (transform("hadamard", "q_attn", "k_cache", requires_grad=True), "q_attn"),
        (transform("hadamard", "weight_input", "input"), "input"),
        (transform("hadamard", "weight_output", "output"), "output"),
    ]:
        for folder in folders:
            edit_config(folder, quantization_config=config)
            with pytest.raises(ValueError, match=f"transform_config.*location '{location}'"):
                expertd.from_pretrained(folder, target)

    edit_config(whole, quantization_config=transform("random-matrix", "weight_input"))
    assert torch.equal(load(whole, target)(TOKENS).logits, expected)
    edit_config(whole, quantization_config=transform("hadamard", "q_attn", "k_cache"))
    matrix = {"model.layers.0.self_attn.R_q_attn.weight": torch.ones(80, 80)}
    edit_tensors(whole, lambda tensors: tensors.update(matrix))
    assert torch.equal(load(whole, target)(TOKENS).logits, expected)
