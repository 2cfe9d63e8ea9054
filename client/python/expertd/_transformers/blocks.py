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
# An attribute of a decoder layer: by name, the modules that were replaced, on the meta device.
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

    def call_servers(self, hidden_states: Tensor, router_input: Tensor | None = None) -> Tensor:
        connection = self.client._connection
        inputs = (router_input, None, None, None, None)
        output = _torch_ops.enqueue(connection, self.layer, hidden_states, inputs, will_finish=True)
        return output if _decoder_pass.is_open else _torch_ops.finish(connection, output)


class RemoteBlock(_RemoteModule):
    def forward(self, hidden_states: Tensor) -> Tensor:
        return self.call_servers(hidden_states)


class RemotePairBlock(_RemoteModule):
    def forward(self, hidden_states: Tensor) -> tuple[Tensor, None]:
        return self.call_servers(hidden_states), None


class RemoteExperts(_RemoteModule):
    """For a layer that calls `router` and then `experts` itself, as gemma4's does."""

    def forward(self, hidden_states: Tensor, router_input: Tensor, _weights: None) -> Any:
        return self.call_servers(hidden_states, router_input)


class DeferredRouter(nn.Module):
    """Returns its input where the layer expects expert ids, so that it reaches RemoteExperts."""

    def forward(self, router_input: Tensor) -> tuple[None, None, Tensor]:
        return None, None, router_input


class LocalBlock(NamedTuple):
    layer: int
    path: str  # The decoder layer's name in the model.
    owner: nn.Module  # The decoder layer.
    names: list[str]  # Those of its children that a server runs.


def local_blocks(model: nn.Module) -> Iterator[LocalBlock]:
    for path, owner in list(model.named_modules()):
        if not (layer := re.search(r"\blayers\.(\d+)$", path)):
            continue
        children = dict(owner.named_children())
        if "experts" in children:
            yield LocalBlock(int(layer[1]), path, owner, ["experts", "router"])
        elif names := [name for name, child in children.items() if hasattr(child, "experts")]:
            if "shared_mlp" in children:
                names.append("shared_mlp")
            yield LocalBlock(int(layer[1]), path, owner, names)


def block_paths(model: nn.Module) -> list[str]:
    """The names of the modules that servers run, whether or not they are remote yet."""
    local = [(block.path, block.names) for block in local_blocks(model)]
    remote = [(path, vars(owner).get(_REPLACED, ())) for path, owner in model.named_modules()]
    return [f"{path}.{name}".lstrip(".") for path, names in local + remote for name in names]


def make_remote(model: Any, client: Client, family: str) -> None:
    """Replaces the MoE blocks of a model that is still on the meta device."""
    block = RemotePairBlock if family in _RETURN_A_PAIR else RemoteBlock
    for layer, _, owner, names in local_blocks(model):
        setattr(owner, _REPLACED, {name: getattr(owner, name) for name in names})
        for name in names:
            if name == "shared_mlp":
                setattr(owner, name, None)  # The server adds it to the block's output.
            elif name == "router":
                setattr(owner, name, DeferredRouter())
            elif name == "experts":
                # A quantiser would replace any module of this name by local experts.
                delattr(owner, name)
                owner.remote_experts = experts = RemoteExperts(client, layer)
                setattr(owner, name, experts.forward)
            else:
                setattr(owner, name, block(client, layer))
    override(model.get_decoder(), "forward", functools.partial(_run_decoder, client))
    for entry in (model, model.get_decoder()):
        entry.register_forward_pre_hook(_refuse_router_logits, with_kwargs=True)


def _run_decoder(
    client: Client, _: Any, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Decoding is bound by Python, so a wait in each block would add its whole round trip."""
    was_open, _decoder_pass.is_open = _decoder_pass.is_open, True
    try:
        output = forward(*args, **kwargs)
    except BaseException:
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
