"""Tiny random checkpoints, saved by transformers in the layouts that are published."""

import json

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

# By model_type. Layer 1 is always MoE.
FAMILIES = {
    "granitemoe": {"intermediate_size": WIDTH, "num_local_experts": EXPERTS},
    "mixtral": {"intermediate_size": WIDTH, "num_local_experts": EXPERTS},
    "olmoe": {"intermediate_size": WIDTH, "num_experts": EXPERTS},
    "qwen3_moe": {
        "intermediate_size": 32,
        "moe_intermediate_size": WIDTH,
        "num_experts": EXPERTS,
        "norm_topk_prob": True,
        "mlp_only_layers": [0],
    },
}


def random_model(family, dtype=torch.bfloat16, **overrides):
    """Each matrix keeps its input's variance, so that routing and activations are not flat."""
    config = transformers.AutoConfig.for_model(family, **COMMON | FAMILIES[family] | overrides)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    for parameter in model.parameters():
        parameter.data.normal_(std=parameter.shape[-1] ** -0.5)
    return model


def load_oracle(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, experts_implementation="eager"
    )


def moe_block(model, layer):
    return next(m for m in model.model.layers[layer].children() if hasattr(m, "experts"))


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
