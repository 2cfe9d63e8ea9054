"""Tiny random checkpoints, saved by transformers in the layouts that are published."""

import json
import re

import torch
import transformers
from safetensors.torch import load_file, save_file

HIDDEN, WIDTH, EXPERTS, TOP_K = 160, 96, 12, 3

COMMON = {
    "vocab_size": 32,
    "hidden_size": HIDDEN,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_experts_per_tok": TOP_K,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}

MIXTRAL = {"intermediate_size": WIDTH, "num_local_experts": EXPERTS}
QWEN = {"intermediate_size": 32, "moe_intermediate_size": WIDTH, "num_experts": EXPERTS}
GATED_SHARED = {"shared_expert_intermediate_size": 224}
GROUPED = {
    "intermediate_size": 32,
    "moe_intermediate_size": WIDTH,
    "n_routed_experts": EXPERTS,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 1.5,
}
DEEPSEEK = GROUPED | {"first_k_dense_replace": 1, "n_shared_experts": 2, "q_lora_rank": 32}

# By model_type. Layer 1 is always MoE.
FAMILIES = {
    "deepseek_v2": DEEPSEEK | {"topk_method": "group_limited_greedy"},
    "deepseek_v3": DEEPSEEK,
    "deepseek_v32": DEEPSEEK,
    "gemma4": QWEN
    | {"enable_moe_block": True, "top_k_experts": TOP_K, "vocab_size_per_layer_input": 32},
    "glm4_moe": GROUPED | {"norm_topk_prob": False},
    "glm4_moe_lite": GROUPED,
    "glm_moe_dsa": DEEPSEEK,
    "gpt_oss": MIXTRAL,
    "granitemoe": MIXTRAL,
    "granitemoeshared": MIXTRAL | {"shared_intermediate_size": 224},
    "lfm2_moe": QWEN
    | {
        "num_dense_layers": 1,
        "layer_types": ["conv", "full_attention"],
        "routed_scaling_factor": 1.5,
    },
    "llama4": MIXTRAL | {"intermediate_size_mlp": 32, "interleave_moe_layer_step": 2},
    "minimax_m2": MIXTRAL,
    "mixtral": MIXTRAL,
    "muse_spark": MIXTRAL
    | {
        "moe_intermediate_size": 64,
        "moe_hidden_size": 288,
        "mlp_layer_types": ["dense", "sparse"],
        "output_multiplier": 0.7,
        "routed_scaling_factor": 1.5,
    },
    "nemotron_h": GROUPED
    | {
        "layers_block_type": ["mlp", "moe"],
        "moe_latent_size": 288,
        "moe_shared_expert_intermediate_size": 224,
    },
    "olmoe": {"intermediate_size": WIDTH, "num_experts": EXPERTS},
    "qwen2_moe": QWEN | GATED_SHARED | {"decoder_sparse_step": 2},
    "qwen3_5_moe": QWEN | GATED_SHARED,
    "qwen3_moe": QWEN | {"norm_topk_prob": True, "mlp_only_layers": [0]},
    "qwen3_next": QWEN | GATED_SHARED,
    "qwen3_vl_moe": QWEN,
}

# The families that are published inside a multimodal model, and its vision part.
QWEN_VISION = {
    "depth": 1,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_heads": 2,
    "out_hidden_size": HIDDEN,
}
VISION = {
    "gemma4": None,
    "llama4": {
        "num_hidden_layers": 1,
        "hidden_size": 32,
        "intermediate_size": 32,
        "projector_input_dim": 32,
        "projector_output_dim": 32,
    },
    "muse_spark": {
        "num_hidden_layers": 1,
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_attention_heads": 2,
    },
    "qwen3_5_moe": QWEN_VISION,
    "qwen3_vl_moe": QWEN_VISION | {"deepstack_visual_indexes": []},
}
OTHER_PARTS = {
    "muse_spark": {
        "audio_config": {"hidden_sizes": [8] * 4, "depths": [1] * 4, "out_hidden_size": HIDDEN},
        "out_hidden_size": 128,
        "projector_hidden_size": 32,
    }
}


def auto_class(config):
    if hasattr(config, "text_config"):
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def random_model(model_type, dtype=torch.bfloat16, **overrides):
    """Matrices about keep their input's variance, and no bias or scale is zero or one."""
    options = COMMON | FAMILIES[model_type.removesuffix("_text")] | overrides
    if model_type in VISION:
        options = {"text_config": options, "vision_config": VISION[model_type]}
        options |= OTHER_PARTS.get(model_type, {})
    config = transformers.AutoConfig.for_model(model_type, **options)
    torch.manual_seed(0)
    model = auto_class(config).from_config(config, dtype=dtype)
    for name, tensor in model.state_dict().items():
        if name.endswith("scale"):
            tensor.uniform_(0.5, 1.5)
        elif name.endswith(("bias", "expert_norm.weight")):
            tensor.normal_(std=0.2)
        elif tensor.dim() > 1 and tensor.numel():
            tensor.normal_(std=tensor.shape[-1] ** -0.5)
    return model


def load_oracle(folder):
    return auto_class(transformers.AutoConfig.from_pretrained(folder)).from_pretrained(
        folder, dtype=torch.float32, experts_implementation="eager"
    )


def moe_layers(model):
    """The numbers of the layers that have experts."""
    names = (re.search(r"layers\.(\d+)\..*experts$", name) for name, _ in model.named_modules())
    return sorted({int(match[1]) for match in names if match})


def moe_block(model, layer):
    """A function from hidden states [1, T, H], and gemma4's router input, to the block's output."""
    layers = (m for name, m in model.named_modules() if name.endswith(f"layers.{layer}"))
    owner = next(m for m in layers if any(hasattr(part, "experts") for part in m.modules()))
    if hasattr(owner, "experts"):

        def gemma4(x, r):
            _, weights, ids = owner.router(r[0])
            return owner.experts(x[0], ids, weights)

        return gemma4
    block = next(m for m in owner.children() if hasattr(m, "experts"))
    if getattr(owner, "shared_mlp", None):
        return lambda x: block(x) + owner.shared_mlp(x)
    return block


def random_tokens(tokens, hidden=HIDDEN, dtype=torch.bfloat16):
    return torch.randn(tokens, hidden, generator=torch.Generator().manual_seed(tokens)).to(dtype)


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensors(folder, edit):
    """`edit` changes the dictionary of tensors in place."""
    tensors = {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()}
    edit(tensors)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
