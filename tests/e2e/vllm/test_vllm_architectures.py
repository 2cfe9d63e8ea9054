"""Each architecture, with remote experts, against transformers."""

from functools import partial

import pytest
import vllm
from checkpoints import load_oracle, random_model
from engines import VOCABULARY, check_logprobs, engine, generate, large, save_model, worker_of
from families import VISION, WIDTH
from quantizers import compressed_tensors, modelopt_nvfp4, qweight
from remote_models import serve
from test_formats import CASES, quantize_checkpoint
from test_low_bit_formats import AUTO_ROUND, AWQ, GPTQ, MODELOPT, NVFP4, PACKED
from vllm.config import ModelConfig

NO_LINEAR_ATTENTION = {"layer_types": ["full_attention"] * 2}  # cpu_kernels.py has none.
# By model_type, with the keys that vLLM expects of a published config.
ALWAYS = {
    "deepseek_v3": {"topk_method": "noaux_tc", "scoring_func": "sigmoid"},
    "gemma4_text": {"vocab_size_per_layer_input": VOCABULARY},
    "glm4_moe": {"head_dim": 64},
    "gpt_oss": {},
    "granitemoe": {},
    "llama4": {},
    "mixtral": {},
    "nemotron_h": {"layers_block_type": ["attention", "moe"]},
    "qwen2_moe": {},
    "qwen3_moe": {},
}
ON_REQUEST = {
    "afmoe": {"score_func": "sigmoid", "route_norm": True, "n_group": 1, "topk_group": 1},
    "axk1": {},
    "cohere2_moe": {},
    "deepseek_v2": {},
    "exaone_moe": {},
    "flex_olmo": {},
    "gemma4": {"vocab_size_per_layer_input": VOCABULARY},
    "glm4_moe_lite": {"first_k_dense_replace": 1, "topk_method": "noaux_tc"},
    "glm4v_moe": {"use_qk_norm": False},
    "granitemoe_swa": {},
    "granitemoehybrid": NO_LINEAR_ATTENTION,
    "granitemoeshared": {},
    "hunyuan_v1_moe": {},
    "hy_v3": {
        "first_k_dense_replace": 1,
        "expert_hidden_dim": WIDTH,
        "route_norm": True,
        "qk_norm": True,
    },
    "lfm2_moe": NO_LINEAR_ATTENTION,
    "llama4_text": {},
    "mellum": {},
    "minimax_m2": {"rotary_dim": 128, "scoring_func": "sigmoid", "use_routing_bias": True},
    "olmoe": {},
    "qwen3_5_moe": NO_LINEAR_ATTENTION,
    "qwen3_5_moe_text": NO_LINEAR_ATTENTION,
    "qwen3_next": NO_LINEAR_ATTENTION,
    "qwen3_vl_moe": {"norm_topk_prob": True},
}


@pytest.mark.parametrize("family", [*ALWAYS, *(pytest.param(f, marks=large) for f in ON_REQUEST)])
def test_matches_transformers(family, tmp_path, monkeypatch):
    # Or vLLM would insist on a layer of linear attention, and on a part for vision.
    monkeypatch.setattr(ModelConfig, "is_hybrid", False)
    monkeypatch.setitem(VISION, "gemma4", {"num_hidden_layers": 1, "intermediate_size": 32})
    oracle = save_model(tmp_path, family, **(ALWAYS | ON_REQUEST)[family])
    with serve(tmp_path) as server, engine(tmp_path, server) as llm:
        check_logprobs(oracle, *generate(llm))


@pytest.mark.parametrize("case", ["mxfp4", "tensor"])
def test_a_quantised_checkpoint_matches_transformers(case, tmp_path):
    family, pattern, quantize, config, _ = CASES[case]
    if case == "tensor":
        config = {"quant_method": "fp8", "activation_scheme": "static"}
        # cpu_kernels.py has no product in FP8.
        modules = [f"self_attn.{name}_proj" for name in "qkvo"]
        config["ignored_layers"] = [f"model.layers.{i}.{name}" for i in (0, 1) for name in modules]
    model = random_model(family, vocab_size=VOCABULARY)
    exact, quantized = quantize_checkpoint(model, tmp_path, pattern, quantize, config)
    with serve(quantized) as server, engine(quantized, server) as llm:
        assert llm.model_config.quantization
        check_logprobs(load_oracle(exact), *generate(llm))


def with_ignored_modules(quantize, config):
    return quantize, config | {"ignore": ["lm_head", "re:.*mlp.gate$"]}


# vLLM takes only symmetric GPTQ.
LOW_BIT = {
    "int4": with_ignored_modules(*compressed_tensors("W4A16", PACKED, group_size=32)),
    "int4-zero-points": with_ignored_modules(*compressed_tensors("W4A16_ASYM", PACKED)),
    "nvfp4": with_ignored_modules(*compressed_tensors("NVFP4A16", NVFP4, tensor_range=1.0)),
    "modelopt": (
        partial(modelopt_nvfp4, tensor_range=1.0),
        MODELOPT | {"quant_algo": "W4A16_NVFP4", "ignore": ["lm_head", "*mlp.gate"]},
    ),
    "awq": (qweight("awq", 64), AWQ | {"modules_to_not_convert": ["mlp.gate"]}),
    "gptq": (qweight("gptq", 128, symmetric=True), GPTQ | {"sym": True}),
    "auto-round": (
        qweight("gptq", 128, symmetric=True),
        AUTO_ROUND
        | {
            "sym": True,
            "packing_format": "auto_round:auto_gptq",
            "extra_config": {f"model.layers.{i}.mlp.gate": {"bits": 16} for i in (0, 1)},
        },
    ),
}


@pytest.mark.skipif(vllm.__version__.startswith("0.26."), reason="it has no stand-in kernels")
@pytest.mark.parametrize(
    "case", [c if c in ("int4", "nvfp4") else pytest.param(c, marks=large) for c in LOW_BIT]
)
def test_4_bit_experts_and_attention_match_transformers(case, tmp_path):
    sizes = {"hidden_size": 256, "moe_intermediate_size": 128, "mlp_only_layers": []}
    model = random_model("qwen3_moe", vocab_size=VOCABULARY, **sizes)
    exact, quantized = quantize_checkpoint(model, tmp_path, r"_proj\.weight$", *LOW_BIT[case])
    with serve(quantized) as server, engine(quantized, server) as llm:
        layer = worker_of(llm).model_runner.get_model().model.layers[0]
        assert hasattr(layer.self_attn.qkv_proj, "decoded")  # So vLLM loaded it quantised.
        check_logprobs(load_oracle(exact), *generate(llm))
