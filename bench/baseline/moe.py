"""MoE layers with random weights, run by vLLM's router kernels and its Triton fused_moe."""

import argparse
import os
from dataclasses import dataclass

import torch
from torch import Tensor

os.environ.setdefault("VLLM_LOGGING_STREAM", "ext://sys.stderr")  # Its default is stdout.

from vllm import _custom_ops as ops
from vllm.model_executor.layers.fused_moe import fused_experts, fused_topk
from vllm.model_executor.layers.fused_moe.config import fp8_w8a8_moe_quant_config

BLOCK = 128  # An FP8 scale covers this many activations, or this many rows and columns of weights.
GROUPS, KEPT_GROUPS, ROUTED_SCALE = 8, 4, 2.5  # DeepSeek-V3's router.


@dataclass(frozen=True)
class Preset:
    hidden_size: int
    expert_width: int
    num_experts: int
    top_k: int
    # Block-FP8 weights, the grouped sigmoid router and a shared expert.
    deepseek: bool = False


PRESETS = {
    "qwen3-30b-a3b": Preset(2048, 768, 128, 8),
    "deepseek-v3-fp8": Preset(7168, 2048, 256, 8, deepseek=True),
}


def add_model_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--preset", choices=PRESETS, default="qwen3-30b-a3b")
    parser.add_argument("--layers", type=int, default=4)


class Matrices:
    """A matrix for each expert, which about keeps its input's variance."""

    def __init__(self, experts: int, rows: int, columns: int, fp8: bool) -> None:
        dtype = torch.float8_e4m3fn if fp8 else torch.bfloat16
        self.values = torch.empty(experts, rows, columns, dtype=dtype, device="cuda")
        self.scales: Tensor | None = None
        if fp8:
            for matrix in self.values:
                matrix.copy_(torch.randn_like(matrix, dtype=torch.bfloat16))
            blocks = torch.rand(experts, rows // BLOCK, columns // BLOCK, device="cuda")
            self.scales = (blocks + 0.5) * columns**-0.5
        else:
            self.values.normal_(std=columns**-0.5)

    def decode(self, expert: int) -> Tensor:
        matrix = self.values[expert].float()
        if self.scales is None:
            return matrix
        return matrix * self.scales[expert].repeat_interleave(BLOCK, 0).repeat_interleave(BLOCK, 1)


class Layer:
    """The shared expert is held as expert E, so that it needs no matrix products of its own."""

    def __init__(self, preset: Preset) -> None:
        self.preset = preset
        hidden, width, experts = preset.hidden_size, preset.expert_width, preset.num_experts
        held = experts + preset.deepseek
        self.router = Matrices(1, experts, hidden, fp8=False).values[0]  # [E, H]
        self.selection_bias = 0.01 * torch.randn(experts, device="cuda")
        self.gate_up = Matrices(held, 2 * width, hidden, fp8=preset.deepseek)
        self.down = Matrices(held, hidden, width, fp8=preset.deepseek)
        self._shared_id = torch.full((1, 1), experts, dtype=torch.int32, device="cuda")
        self._shared_weight = torch.ones(1, 1, device="cuda")
        self._quantisation = None
        if preset.deepseek:
            self._quantisation = fp8_w8a8_moe_quant_config(
                self.gate_up.scales, self.down.scales, block_shape=[BLOCK, BLOCK]
            )

    def __call__(self, x: Tensor) -> Tensor:
        """From [T, H] in BF16 to the same."""
        weights, ids = self._route(x)
        y: Tensor = fused_experts(
            x, self.gate_up.values, self.down.values, weights, ids, quant_config=self._quantisation
        )
        return y

    def _route(self, x: Tensor) -> tuple[Tensor, Tensor]:
        tokens, top_k = len(x), self.preset.top_k
        if self.preset.deepseek and tokens <= 16:  # The most that this kernel takes.
            logits = ops.dsv3_router_gemm(x, self.router, torch.float32)
        else:
            logits = torch.mm(x, self.router.T, out_dtype=torch.float32)
        if not self.preset.deepseek:
            weights, ids, _ = fused_topk(x, logits, top_k, renormalize=True)
            return weights, ids
        renormalize, sigmoid = True, 1
        bias = self.selection_bias
        weights, ids = ops.grouped_topk(
            logits, GROUPS, KEPT_GROUPS, top_k, renormalize, ROUTED_SCALE, bias, sigmoid
        )
        return (
            torch.cat([weights, self._shared_weight.expand(tokens, 1)], dim=1),
            torch.cat([ids, self._shared_id.expand(tokens, 1)], dim=1),
        )
