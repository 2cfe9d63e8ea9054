"""Calls as torch ops, which torch.compile can trace. Outside it they skip torch's dispatcher."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import _autograd, _torch_calls
from ._connection import CONNECTIONS, Connection
from ._errors import InvalidArgumentError
from ._torch_buffers import TENSORS


def enqueue(
    connection: Connection,
    layer: int,
    hidden_states: Tensor,
    inputs: Sequence[Any],
    routed_only: bool = False,
    allow_partial: bool = False,
    output_dtype: Any = None,
    *,
    will_finish: bool,
) -> Tensor:
    """As `_torch_calls.enqueue`."""
    if output_dtype is None:
        TENSORS.code_of("hidden_states", hidden_states.dtype)
        output_dtype = TENSORS.usual_outputs[hidden_states.dtype][int(bool(allow_partial))]
    TENSORS.code_of("output_dtype", output_dtype)
    options = (bool(routed_only), bool(allow_partial), output_dtype, will_finish)
    if not torch.compiler.is_dynamo_compiling():
        return _torch_calls.enqueue(connection, layer, hidden_states, tuple(inputs), *options)
    if _is_exporting():
        raise NotImplementedError("an exported program cannot hold a connection to expertd")
    result: Tensor = _enqueue(connection.number, layer, hidden_states, *inputs, *options)
    return result


# Outside the trace, since within one, torch 2.11 says that every compilation is an export.
@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _is_exporting() -> bool:
    return torch.compiler.is_exporting()


def finish(connection: Connection, result: Tensor) -> Tensor:
    """Gives `result` once the calls that it depends on have succeeded."""
    if torch.compiler.is_dynamo_compiling():
        checked: Tensor = _finish(connection.number, result)
        return checked
    _torch_calls.finish(connection, result)
    return result


def forward(
    connection: Connection,
    layer: int,
    hidden_states: Any,
    inputs: Sequence[Any],
    routed_only: bool,
    allow_partial: bool,
    output_dtype: Any,
    out: Any,
) -> Any:
    """`Client.forward`, while it is compiled or captured."""
    if out is not None:
        if output_dtype not in (None, out.dtype) or out.shape != hidden_states.shape:
            raise InvalidArgumentError("out: expected the output's shape and dtype")
        output_dtype = out.dtype
    options = (routed_only, allow_partial, output_dtype)
    result = enqueue(connection, layer, hidden_states, inputs, *options, will_finish=True)
    result = finish(connection, result)
    return result if out is None else out.copy_(result)


@torch.library.custom_op("expertd::enqueue", mutates_args=())
def _enqueue(
    connection: int,
    layer: int,
    hidden_states: Tensor,
    router_input: Tensor | None,
    router_logits: Tensor | None,
    topk_ids: Tensor | None,
    topk_weights: Tensor | None,
    hidden_scales: Tensor | None,
    routed_only: bool,
    allow_partial: bool,
    output_dtype: torch.dtype,
    will_finish: bool,
) -> Tensor:
    inputs = (router_input, router_logits, topk_ids, topk_weights, hidden_scales)
    options = (routed_only, allow_partial, output_dtype, will_finish)
    return _torch_calls.enqueue(CONNECTIONS[connection], layer, hidden_states, inputs, *options)


@_enqueue.register_fake
def _(_connection: int, _layer: int, hidden_states: Tensor, *others: Any) -> Tensor:
    *_, output_dtype, _will_finish = others
    return hidden_states.new_empty(hidden_states.shape, dtype=output_dtype)


_autograd.refuse_backward_of(_enqueue)


# The tag keeps it out of torch.compile's CUDA graphs, where it would never run again.
@torch.library.custom_op("expertd::finish", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def _finish(connection: int, result: Tensor) -> Tensor:
    _torch_calls.finish(CONNECTIONS[connection], result)
    return result.clone()


_finish.register_fake(lambda _, result: torch.empty_like(result))
_finish.register_autograd(lambda _, gradient: (None, gradient))
