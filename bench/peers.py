"""Times transformers' Qwen3MoeSparseMoeBlock on the BF16 shapes of expertd_bench.

On a GPU it empties L2, and replays a CUDA graph of several calls over four layers. It writes CSV to
stdout.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeSparseMoeBlock

# H, I, E and K.
PRESETS = {"qwen3-30b-a3b": (2048, 768, 128, 8), "mixtral-8x7b": (4096, 14336, 8, 2)}
LAPS = 7


def make_block(preset: str, implementation: str) -> torch.nn.Module:
    hidden, width, experts, top_k = PRESETS[preset]
    options: dict[str, Any] = {
        "hidden_size": hidden,
        "moe_intermediate_size": width,
        "num_experts": experts,
        "num_experts_per_tok": top_k,
        "norm_topk_prob": True,
        "experts_implementation": implementation,
    }
    block = Qwen3MoeSparseMoeBlock(transformers.Qwen3MoeConfig(**options))
    for parameter in block.parameters():
        parameter.data.normal_(std=parameter.shape[-1] ** -0.5)
    return block


def gpu_lap(run: Callable[[], object]) -> Callable[[], float]:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run()
    zeros = torch.zeros(128 << 20)

    def lap() -> float:
        start, stop = torch.Event(enable_timing=True), torch.Event(enable_timing=True)
        zeros.sum()
        start.record()
        graph.replay()
        stop.record()
        stop.synchronize()
        return start.elapsed_time(stop) * 1e3

    return lap


def cpu_lap(run: Callable[[], object]) -> Callable[[], float]:
    def lap() -> float:
        start = time.perf_counter()
        run()
        return (time.perf_counter() - start) * 1e6

    return lap


def median_us(blocks: list[torch.nn.Module], shape: tuple[int, ...], gpu: bool) -> float:
    inputs = [torch.randn(shape) for _ in range(32 if shape[1] <= 16 else 8 if gpu else 1)]

    def run() -> None:
        for call, x in enumerate(inputs):
            blocks[call % len(blocks)](x)

    run()
    lap = (gpu_lap if gpu else cpu_lap)(run)
    return statistics.median(lap() for _ in range(LAPS)) / len(inputs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--preset", choices=PRESETS, nargs="+", default=PRESETS)
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 8, 64, 512, 4096, 16384])
    parser.add_argument("--implementation", default="grouped_mm")
    flags = parser.parse_args()
    torch.set_default_device(flags.device)
    torch.set_default_dtype(torch.bfloat16)
    gpu = flags.device == "cuda"
    peer = f"transformers {transformers.__version__} {flags.implementation}"
    print("preset,tokens,us,peer")
    with torch.no_grad():
        for preset in flags.preset:
            blocks = [make_block(preset, flags.implementation) for _ in range(4 if gpu else 1)]
            for tokens in flags.tokens:
                us = median_us(blocks, (1, tokens, PRESETS[preset][0]), gpu)
                print(f"{preset},{tokens},{us:.1f},{peer}", flush=True)


if __name__ == "__main__":
    main()
