"""The MoE method, in vLLM's sense, of a layer whose routed experts are remote."""

from typing import Any

import torch
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase

from .caller import Caller


class RemoteMethod(FusedMoEMethodBase):  # type: ignore[misc]
    """It has no weights. vLLM keeps the router, with every factor of a route's weight, and the
    shared expert and latent projections. The server adds the experts' biases, and puts the weight
    on an expert's input in the models that do so.
    """

    def __init__(self, moe: Any, layer_index: int, caller: Caller | None) -> None:
        """Only the first tensor-parallel rank has a `caller`. vLLM adds up the ranks' outputs."""
        super().__init__(moe)
        self.layer_index = layer_index
        self._caller = caller

    @property
    def supports_internal_mk(self) -> bool:
        return True  # Otherwise vLLM would wrap it in a modular kernel of its own.

    @property
    def topk_indices_dtype(self) -> torch.dtype:
        return torch.int32

    def create_weights(self, layer: Any, **sizes: Any) -> None:
        pass

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    def apply(
        self,
        layer: Any,
        x: torch.Tensor,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
        shared_experts: Any,
        shared_experts_input: torch.Tensor | None,
    ) -> torch.Tensor:
        if self._caller is None:
            return torch.zeros_like(x)
        return self._caller.run_experts(self.layer_index, x, topk_ids, topk_weights)
