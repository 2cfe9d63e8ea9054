"""The modules that stand in for a transformers model's MoE blocks."""

import functools
import re
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import _torch_calls, _torch_ops
from .._client import Client
from .methods import override

# These families' decoder layers unpack a pair from the block, and drop its second half.
_RETURN_A_PAIR = {"gpt_oss", "llama4"}
# These families' decoder layers call `shared_mlp` without asking whether it is None.
_ALWAYS_CALL_SHARED = {"granitemoehybrid"}
# The classes of blocks that stay with the caller, and those of their children that servers run.
_SPLIT_BLOCKS = {
    "AXK1MoE": ["gate", "experts", "shared_experts"],
    "InklingMoE": ["experts"],
    "LongcatFlashMoE": ["experts"],
    "PhimoeSparseMoeBlock": ["experts"],
    "ZayaSparseMoeBlock": ["experts"],
}
# Likewise for a block of DeepSeek-V4 that routes by token ids.
_HASH_BLOCK_PARTS = ["experts", "shared_experts"]
# The experts in these parts of a multimodal model are the caller's.
_OTHER_PARTS = re.compile(r"\b(talker|vis\w+)\.")
# An attribute of a LocalBlock's owner: by name, the modules that were replaced, on the meta device.
_REPLACED = "_expertd_replaced"


class _DecoderPass(threading.local):
    """While one is open, blocks only queue their calls, and it waits for them at its end."""

    is_open = False


_decoder_pass = _DecoderPass()


class _RemoteModule(nn.Module):
    def __init__(self, client: Client, layer: int) -> None:
        super().__init__()
        self.client = client
        self.layer = layer

    def extra_repr(self) -> str:
        return f"layer={self.layer}"

    def call_servers(
        self,
        hidden_states: Tensor,
        router_input: Tensor | None = None,
        ids: Tensor | None = None,
        weights: Tensor | None = None,
    ) -> Tensor:
        connection = self.client._connection
        inputs = (router_input, None, ids, weights, None)
        output = _torch_ops.enqueue(connection, self.layer, hidden_states, inputs, will_finish=True)
        return output if _decoder_pass.is_open else _torch_ops.finish(connection, output)


class RemoteBlock(_RemoteModule):
    def forward(self, hidden_states: Tensor, input_ids: Tensor | None = None) -> Tensor:
        """DeepSeek-V4 passes `input_ids` to all its blocks, even those that do not use them."""
        return self.call_servers(hidden_states)


class RemotePairBlock(_RemoteModule):
    def forward(self, hidden_states: Tensor) -> tuple[Tensor, None]:
        return self.call_servers(hidden_states), None


class RemoteExperts(_RemoteModule):
    """For a layer that calls `router` and then `experts` itself, as gemma4's does."""

    def forward(self, hidden_states: Tensor, router_input: Tensor, _weights: None) -> Any:
        return self.call_servers(hidden_states, router_input)


class RemoteRoutedExperts(_RemoteModule):
    """For a block that stays with the caller. With no routes, the server finds them."""

    def forward(self, hidden_states: Tensor, ids: Tensor | None, weights: Tensor | None) -> Tensor:
        if ids is not None and weights is not None:
            # Where a token takes no expert, these blocks name any one, with a weight of 0.
            ids = ids.masked_fill(weights == 0, -1)
        return self.call_servers(hidden_states, ids=ids, weights=weights)


class RemoteRouter(nn.Module):
    """Gives RemoteRoutedExperts no routes."""

    def forward(self, _hidden_states: Tensor) -> tuple[None, None, None]:
        return None, None, None


class RemoteSharedExpert(nn.Module):
    """Adds nothing, since the server's output includes the shared expert's."""

    def forward(self, _hidden_states: Tensor) -> int:
        return 0


class DeferredRouter(nn.Module):
    """Returns its input where the layer expects expert ids, so that it reaches RemoteExperts."""

    def forward(self, router_input: Tensor) -> tuple[None, None, Tensor]:
        return None, None, router_input


class LocalBlock(NamedTuple):
    layer: int
    path: str  # The owner's name in the model.
    owner: nn.Module  # The decoder layer, or the block itself if a part of it stays.
    names: list[str]  # Those of its children that a server runs.


def local_blocks(model: nn.Module) -> Iterator[LocalBlock]:
    for path, owner in list(model.named_modules()):
        match = re.search(r"\b(?:layers|blocks)\.(\d+)$", path)
        if not match or _OTHER_PARTS.search(path):
            continue
        layer, children = int(match[1]), dict(owner.named_children())
        if "experts" in children:
            yield LocalBlock(layer, path, owner, ["experts", "router"])
        for name, block in children.items():
            if not isinstance(getattr(block, "experts", None), nn.Module):
                continue
            is_hash = getattr(block, "is_hash", False)
            if parts := _HASH_BLOCK_PARTS if is_hash else _SPLIT_BLOCKS.get(type(block).__name__):
                yield LocalBlock(layer, f"{path}.{name}", block, parts)
            else:
                shared = ["shared_mlp"] if "shared_mlp" in children else []
                yield LocalBlock(layer, path, owner, [name, *shared])


def block_paths(model: nn.Module) -> list[str]:
    """The names of the modules that servers run, whether or not they are remote yet."""
    local = [(block.path, block.names) for block in local_blocks(model)]
    remote = [(path, vars(owner).get(_REPLACED, ())) for path, owner in model.named_modules()]
    return [f"{path}.{name}".lstrip(".") for path, names in local + remote for name in names]


def make_remote(model: Any, client: Client, family: str) -> None:
    """Replaces the MoE blocks of a model that is still on the meta device."""
    for layer, _, owner, names in local_blocks(model):
        setattr(owner, _REPLACED, {name: getattr(owner, name) for name in names})
        for name in names:
            stand_in = _stand_in(name, client, layer, family)
            if stand_in is not None and name == "experts":
                # A quantiser would replace any module of this name by local experts.
                delattr(owner, name)
                owner.remote_experts = stand_in
                setattr(owner, name, stand_in.forward)
            else:
                setattr(owner, name, stand_in)
    override(model.get_decoder(), "forward", functools.partial(_run_decoder, client))
    for entry in (model, model.get_decoder()):
        entry.register_forward_pre_hook(_refuse_router_logits, with_kwargs=True)


def _stand_in(name: str, client: Client, layer: int, family: str) -> nn.Module | None:
    match name:
        case "shared_mlp" if family not in _ALWAYS_CALL_SHARED:
            return None
        case "shared_mlp" | "shared_experts":
            return RemoteSharedExpert()
        case "gate":
            return RemoteRouter()
        case "router":
            return DeferredRouter()
        case "experts":
            return (RemoteExperts if family == "gemma4" else RemoteRoutedExperts)(client, layer)
        case _:
            return (RemotePairBlock if family in _RETURN_A_PAIR else RemoteBlock)(client, layer)


def _run_decoder(
    client: Client, _: Any, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Decoding is bound by Python, so a wait in each block would add its whole round trip."""
    was_open, _decoder_pass.is_open = _decoder_pass.is_open, True
    try:
        output = forward(*args, **kwargs)
    except Exception:  # After Ctrl-C it must not wait.
        if not torch.compiler.is_dynamo_compiling():
            _torch_calls.finish(client._connection)  # Or the next pass would get this one's error.
        raise
    finally:
        _decoder_pass.is_open = was_open
    hidden_states = _torch_ops.finish(client._connection, output[0])
    if isinstance(output, tuple):
        return (hidden_states, *output[1:])
    output["last_hidden_state"] = hidden_states
    return output


def _refuse_router_logits(model: Any, _: object, kwargs: dict[str, Any]) -> None:
    wanted = kwargs.get("output_router_logits")
    if wanted or (wanted is None and getattr(model.config, "output_router_logits", False)):
        raise NotImplementedError(
            "output_router_logits is not supported: the routers run on the expertd servers"
        )


def has_remote_blocks(model: nn.Module) -> bool:
    return any(_REPLACED in vars(module) for module in model.modules())


def with_local_blocks(model: nn.Module) -> nn.Module:
    """A view of `model` for inspection, with its original blocks on the meta device."""
    if not has_remote_blocks(model):
        return model
    replaced = vars(model).get(_REPLACED, {})
    view = object.__new__(type(model))
    vars(view).update({key: value for key, value in vars(model).items() if key not in replaced})
    children = {name: with_local_blocks(child) for name, child in model.named_children()}
    view._modules = children | replaced
    return view
