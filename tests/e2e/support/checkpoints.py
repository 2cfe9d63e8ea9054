"""Tiny random checkpoints, saved by transformers in the layouts that are published."""

import copy
import json
import re

import torch
import transformers
from families import EXPERTS, HIDDEN, tiny_config
from safetensors.torch import load_file, save_file


def auto_class(config):
    if hasattr(config, "thinker_config"):
        return transformers.AutoModelForMultimodalLM
    if hasattr(config, "text_config"):
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def random_model(model_type, dtype=torch.bfloat16, **overrides):
    """Matrices about keep their input's variance, and no bias or scale is zero or one."""
    config = tiny_config(model_type, **overrides)
    torch.manual_seed(0)
    model = auto_class(config).from_config(config, dtype=dtype)
    for name, tensor in model.state_dict().items():
        if name.endswith("tid2eid"):
            tensor.random_(EXPERTS)
        elif name.endswith("scale"):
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


def layers_with_experts(model):
    """The language model's, by number."""
    return {
        int(match[2]): module
        for name, module in model.named_modules()
        if (match := re.search(r"(layers|transformer\.blocks)\.(\d+)$", name))
        and not re.search("vision|talker", name)
        and any(hasattr(part, "experts") for part in module.modules())
    }


def moe_layers(model):
    return sorted(layers_with_experts(model))


def moe_block(model, layer):
    """A function from hidden states [1, T, H], and gemma4's router input, to the block's output."""
    owner = layers_with_experts(model)[layer]
    if hasattr(owner, "experts"):

        def gemma4(x, r):
            _, weights, ids = owner.router(r[0])
            return owner.experts(x[0], ids, weights)

        return gemma4
    block = next(m for m in owner.children() if hasattr(m, "experts"))
    if getattr(owner, "shared_mlp", None):
        return lambda x: block(x) + owner.shared_mlp(x)
    if hasattr(block, "post_mlp_layernorm"):  # It stays with the caller.
        block = copy.deepcopy(block)
        block.post_mlp_layernorm = torch.nn.Identity()
    return block


def is_routed_by_caller(block):
    kinds = ("InklingMoE", "LongcatFlashMoE", "PhimoeSparseMoeBlock", "ZayaSparseMoeBlock")
    return type(block).__name__ in kinds or getattr(block, "is_hash", False)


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
