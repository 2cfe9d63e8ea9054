"""Holds a server to transformers, run in FP32, row by row."""

import torch
from checkpoints import random_tokens
from programs import Server, refusal
from torch.overrides import TorchFunctionMode

ROW_TOLERANCE = 0.02
# Where an FP8 checkpoint asks for it, the GPU quantises activations too.
FP8_ROW_TOLERANCE = 0.08
# FP32 arithmetic may rank two experts either way when their keys are closer than this.
ROUTING_MARGIN = 1e-5


def worst_row(actual, expected, tolerance=ROW_TOLERANCE):
    """The largest relative L2 error of any row. Fails above the tolerance, or on NaN."""
    assert actual.shape == expected.shape
    errors = (actual.double() - expected.double()).norm(dim=-1) / expected.double().norm(dim=-1)
    bad = (~(errors <= tolerance)).nonzero().flatten().tolist()
    assert not bad, f"{len(bad)} rows differ, and row {bad[0]} by {errors[bad[0]]}"
    return errors.max().item()


class FollowNearTies(TorchFunctionMode):
    """Makes a block take the server's experts in rows where its own choice is a near tie, and
    checks that they agree in all others."""

    def __init__(self, ids, num_experts):
        super().__init__()
        self.ids = ids.long()
        self.shape = (len(ids), num_experts)
        self.near_ties = None

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func not in (torch.topk, torch.Tensor.topk) or args[0].shape != self.shape:
            return result
        keys, top_k = args[0], self.ids.shape[1]
        ranked = keys.sort(descending=True).values
        near = ranked[:, top_k - 1] - ranked[:, top_k] < ROUTING_MARGIN
        ids = torch.where(near[:, None], self.ids, result.indices)
        assert torch.equal(ids.sort().values, self.ids.sort().values), "other experts"
        self.near_ties = int(near.sum())
        return torch.return_types.topk((keys.gather(1, ids), ids))


def check_block(server, layer, block, x):
    """Sends x [T, H] to the server and to `block`. Gives the worst error and the near ties."""
    info = server.describe()
    inputs = {"hidden_states": x}
    if info["needs_router_input"] == "true":
        inputs["router_input"] = x.roll(1, dims=1) * 3
    reply = server.forward(layer, "--return_routing", **inputs)
    assert reply["output"].dtype == x.dtype
    compute_type = {"BF16": torch.bfloat16, "F16": torch.float16}[info["compute_dtype"]]
    decoded = [tensor.to(compute_type).float()[None] for tensor in inputs.values()]
    with torch.no_grad(), FollowNearTies(reply["topk_ids"], int(info["num_experts"])) as mode:
        expected = block(*decoded)
    assert mode.near_ties is not None, "the block's choice of experts was not seen"
    expected = expected[0] if isinstance(expected, tuple) else expected
    fp8 = "FP8" in info["formats"] and info["device"].startswith("cuda")
    tolerance = FP8_ROW_TOLERANCE if fp8 else ROW_TOLERANCE
    return worst_row(reply["output"], expected.reshape(x.shape), tolerance), mode.near_ties


def check_experts(server, layer, block, x):
    """For a block that the caller routes. Only in DeepSeek-V4 has the server a shared expert."""
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(block.experts.num_experts, (len(x), 2), generator=generator)
    weights = torch.rand(ids.shape, generator=generator)
    expected = block.experts(x.float(), ids, weights)
    if getattr(block, "is_hash", False):
        expected += block.shared_experts(x.float())
    reply = server.forward(layer, hidden_states=x, topk_ids=ids, topk_weights=weights)
    worst_row(reply["output"], expected)
    arguments = server.forward_arguments(layer, {"hidden_states": x})
    assert f"router of layer {layer} of" in refusal("expertctl", *arguments)


def held_on(device, format_name):
    """A GPU widens the formats that it has no kernels for."""
    has_kernels = format_name in ("BF16", "F16", "FP8_BLOCK", "FP8_CHANNEL", "MXFP4")
    return format_name if device == "cpu" or has_kernels else "BF16"


def served_layers(server):
    ranges = (part.split("-") for part in server.describe()["layers"].split(","))
    return [layer for ends in ranges for layer in range(int(ends[0]), int(ends[-1]) + 1)]


def check_checkpoint(folder, device, block, dtype=torch.bfloat16):
    """Serves `folder`, and holds its layer 1 to `block`. Gives the server's description."""
    with Server(f"--model={folder}", f"--device={device}") as server:
        for tokens in (1, 300):
            check_block(server, 1, block, random_tokens(tokens, dtype=dtype))
        return server.describe()
