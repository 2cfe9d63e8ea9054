"""Loads models with expertd.from_pretrained, and compares them with local ones."""

import logging
import re

import expertd
import torch
import transformers
from checkpoints import is_routed_by_caller
from oracle import worst_row
from programs import Server

TOKENS = torch.randint(3, 32, (2, 9), generator=torch.Generator().manual_seed(0))
# To generate, a hybrid model needs one layer of full attention.
QWEN_HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
WITH_ATTENTION = {
    "nemotron_h": {"layers_block_type": ["attention", "moe"]},
    "qwen3_5_moe": QWEN_HYBRID,
    "qwen3_next": QWEN_HYBRID,
}


def serve(folder, *flags):
    return Server(f"--model={folder}", "--device=cpu", *flags)


def load(folder, target, **kwargs):
    """In FP32. Fails if transformers has anything to say, or leaves any weight unset."""
    warnings = []
    handler = logging.Handler(logging.WARNING)
    handler.emit = warnings.append
    transformers.logging.add_handler(handler)
    try:
        model, report = expertd.from_pretrained(
            folder, target, dtype=torch.float32, output_loading_info=True, **kwargs
        )
    finally:
        transformers.logging.get_logger().removeHandler(handler)
    assert not [record.getMessage() for record in warnings]
    assert not any(report.values()), report
    held = [name for name in model.state_dict() if re.search("expert|router|shared_mlp", name)]
    # Some blocks stay with the caller, but for their experts.
    split = [path for path, module in model.named_modules() if hasattr(module, "remote_experts")]
    kept = tuple(f"{path}.{part}" for path in split for part in ("gate.", "router.", "shared_"))
    assert not [name for name in held if "vision" not in name and not name.startswith(kept)]
    return model


@torch.no_grad()
def check_logits(remote, local, tokens=TOKENS, field="logits"):
    """Gives both models' logits. Any rounding can send a near tie to another expert, so each
    local router's input is held to the remote one's and then replaced by it."""
    inputs = {}

    def record(module, args):
        inputs.setdefault(module, []).append(args[0])

    def follow(module, args):
        sent = inputs[twins[module]].pop(0)
        worst_row(sent, args[0])
        return (sent if is_routed_by_caller(module) else sent.bfloat16().float(), *args[1:])

    twins = {}
    for path, module in remote.named_modules():
        if type(module).__name__ in ("RemoteBlock", "RemotePairBlock", "DeferredRouter"):
            twins[local.get_submodule(path)] = module
        elif type(module).__name__ == "RemoteRoutedExperts":
            block = path.rpartition(".")[0]
            twins[local.get_submodule(block)] = remote.get_submodule(block)
    hooks = [module.register_forward_pre_hook(record) for module in twins.values()]
    hooks += [module.register_forward_pre_hook(follow) for module in twins]
    actual, expected = (model(tokens, use_cache=False)[field] for model in (remote, local))
    for hook in hooks:
        hook.remove()
    assert twins
    assert not any(inputs.values())
    worst_row(actual.flatten(0, 1), expected.flatten(0, 1))
    return actual, expected
