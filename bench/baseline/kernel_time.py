"""Checks the baseline server's kernel against a plain formula, then times it alone.

The time is that of one layer, from device to device, with the router and any shared expert, in a
CUDA graph of several calls over the layers in turn. rel_err is that of the worst row checked. It
writes CSV to stdout, and needs the packages that server.py names.
"""

import argparse
import statistics
from importlib.metadata import version

import torch
from moe import GROUPS, KEPT_GROUPS, PRESETS, ROUTED_SCALE, Layer, add_model_flags
from torch import Tensor

LAPS = 7
CHECKED_ROWS = 64


def reference_weights(layer: Layer, x: Tensor) -> Tensor:
    """Each token's weight for each expert held, which is 0 for those not chosen."""
    logits = x @ layer.router.float().T
    if layer.preset.deepseek:
        scores = logits.sigmoid()
        groups = (scores + layer.selection_bias).view(len(x), GROUPS, -1)
        merit = groups.topk(2).values.sum(2)
        dropped = merit < merit.topk(KEPT_GROUPS).values[:, -1:]
        keys = groups.masked_fill(dropped[..., None], -torch.inf).flatten(1)
    else:
        scores = keys = logits.softmax(1)
    ids = keys.topk(layer.preset.top_k).indices
    weights = torch.zeros_like(scores).scatter(1, ids, scores.gather(1, ids))
    weights /= weights.sum(1, keepdim=True)
    if layer.preset.deepseek:
        return torch.cat([weights * ROUTED_SCALE, torch.ones_like(weights[:, :1])], dim=1)
    return weights


def reference(layer: Layer, x: Tensor) -> Tensor:
    x = x.float()
    weights = reference_weights(layer, x)
    y = torch.zeros_like(x)
    for expert in weights.any(0).nonzero().flatten().tolist():
        gate, up = (x @ layer.gate_up.decode(expert).T).chunk(2, dim=1)
        y += weights[:, expert, None] * ((gate * gate.sigmoid() * up) @ layer.down.decode(expert).T)
    return y


def worst_row_error(layer: Layer, x: Tensor, y: Tensor) -> float:
    rows = torch.linspace(0, len(x) - 1, min(len(x), CHECKED_ROWS)).long()
    expected = reference(layer, x[rows])
    return float(((y[rows] - expected).norm(dim=1) / expected.norm(dim=1)).max())


def median_us(layers: list[Layer], inputs: Tensor) -> float:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call, x in enumerate(inputs):
            layers[call % len(layers)](x)

    def lap() -> float:
        start, stop = torch.Event(enable_timing=True), torch.Event(enable_timing=True)
        start.record()
        graph.replay()
        stop.record()
        stop.synchronize()
        return start.elapsed_time(stop) * 1e3

    return statistics.median(lap() for _ in range(LAPS)) / len(inputs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_model_flags(parser)
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 8, 64, 512, 4096, 16384])
    flags = parser.parse_args()
    torch.manual_seed(0)
    preset = PRESETS[flags.preset]
    layers = [Layer(preset) for _ in range(flags.layers)]
    # The formula does not round activations to FP8, as the kernel does.
    tolerance = 0.08 if preset.deepseek else 0.01
    peer = f"vllm {version('vllm')} fused_moe"
    print("preset,tokens,us,rel_err,peer")
    for tokens in flags.tokens:
        shape = (32 if tokens <= 16 else 8, tokens, preset.hidden_size)
        inputs = torch.randn(shape, dtype=torch.bfloat16, device="cuda")
        error = worst_row_error(layers[0], inputs[0], layers[0](inputs[0]))
        if not error < tolerance:  # A NaN fails too.
            raise SystemExit(f"T={tokens}: expected an error under {tolerance}, got {error}")
        us = median_us(layers, inputs)
        print(f"{flags.preset},{tokens},{us:.1f},{error:.4f},{peer}", flush=True)


if __name__ == "__main__":
    main()
