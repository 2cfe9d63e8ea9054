"""The modules that stand in for a transformers model's MoE blocks."""

import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from . import _stream_order
from ._client import Client

# Their decoder layers unpack a pair from the block, and drop the second.
_RETURN_A_PAIR = {"gpt_oss", "llama4"}


class RemoteBlock(nn.Module):
    def __init__(self, client: Client, layer: int) -> None:
        super().__init__()
        self.client = client
        self.layer = layer

    def extra_repr(self) -> str:
        return f"layer={self.layer}"

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(self, hidden_states: Tensor, router_input: Tensor | None = None) -> Any:
        return _stream_order.forward(self.client, self.layer, hidden_states, router_input)


class RemotePairBlock(RemoteBlock):
    def forward(self, hidden_states: Tensor) -> tuple[Tensor, None]:
        return super().forward(hidden_states), None


class RemoteExperts(RemoteBlock):
    """For a layer that calls `router` and then `experts` itself, as gemma4's does."""

    def forward(self, hidden_states: Tensor, router_input: Tensor, _weights: None) -> Any:
        return super().forward(hidden_states, router_input)


class DeferredRouter(nn.Module):
    """Hands its input to RemoteExperts, in the place of the experts' ids."""

    def forward(self, router_input: Tensor) -> tuple[None, None, Tensor]:
        return None, None, router_input


def local_blocks(model: nn.Module) -> Iterator[tuple[int, nn.Module, list[str]]]:
    """Each MoE layer's number, its decoder layer, and the children of that which a server runs."""
    for path, owner in list(model.named_modules()):
        if not (layer := re.search(r"\blayers\.(\d+)$", path)):
            continue
        children = dict(owner.named_children())
        if "experts" in children:
            yield int(layer[1]), owner, ["experts", "router"]
        elif names := [name for name, child in children.items() if hasattr(child, "experts")]:
            yield int(layer[1]), owner, names + ["shared_mlp"] * ("shared_mlp" in children)


def make_remote(model: Any, client: Client, family: str) -> set[str]:
    """Replaces the MoE blocks. Gives patterns for the names of the tensors that they had."""
    block = RemotePairBlock if family in _RETURN_A_PAIR else RemoteBlock
    patterns = set()
    for layer, owner, names in local_blocks(model):
        for name in names:
            patterns.add(rf"\blayers\.{layer}\.{name}\.")
            if name == "shared_mlp":
                setattr(owner, name, None)  # The server adds it to the block's output.
            elif name == "router":
                setattr(owner, name, DeferredRouter())
            elif name == "experts":
                # A quantiser would put local experts in the place of any module of that name.
                delattr(owner, name)
                owner.remote_experts = experts = RemoteExperts(client, layer)
                setattr(owner, name, experts.forward)
            else:
                setattr(owner, name, block(client, layer))
    _stream_order.overlap_calls_in(model.get_decoder())
    return patterns
