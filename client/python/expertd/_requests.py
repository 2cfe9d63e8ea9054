"""Turns the arguments of a call into a request on host memory."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, TypeAlias

from . import _native
from ._buffers import Kind
from ._errors import InvalidArgumentError
from ._kinds import kind_of

if TYPE_CHECKING:
    import numpy.typing as npt
    import torch

    Values: TypeAlias = torch.Tensor | npt.NDArray[Any]
    OutputDType: TypeAlias = torch.dtype | npt.DTypeLike

# What a call may bring beside its hidden states, in the order of every tuple of `inputs`.
INPUT_NAMES = ("router_input", "router_logits", "topk_ids", "topk_weights", "hidden_scales")


def host_request(
    kind: Kind,
    layer: int,
    hidden_states: Values,
    inputs: tuple[Values | None, ...],
    routed_only: bool,
    allow_partial: bool,
    output_dtype: OutputDType | None,
    out: Values | None,
) -> _native.Request:
    others = {}
    for name, value in zip(INPUT_NAMES, inputs):  # noqa: B905, since `strict` is slow.
        if value is not None:
            its_kind = kind_of(name, value)
            others[name] = its_kind.read(name, value, hidden_states if its_kind is kind else None)
    hidden = kind.read("hidden_states", hidden_states)
    allow_partial = bool(allow_partial)

    if out is None:
        if output_dtype is None:
            output_dtype = kind.usual_outputs[hidden_states.dtype][allow_partial]
        output = kind.make(hidden_states, output_dtype)
    elif kind_of("out", out) is not kind:
        raise TypeError(f"out: expected the type of hidden_states, got {type(out).__name__}")
    elif output_dtype is not None and output_dtype != out.dtype:
        raise InvalidArgumentError(f"output_dtype is {output_dtype}, but out holds {out.dtype}")
    else:
        output = kind.adopt(out)
    return layer, hidden, output, others, bool(routed_only), allow_partial, None


def forward(
    client: _native.Client,
    kind: Kind,
    layer: int,
    hidden_states: Values,
    inputs: tuple[Values | None, ...],
    routed_only: bool,
    allow_partial: bool,
    output_dtype: OutputDType | None,
    out: Values | None,
) -> Any:
    """A call that blocks."""
    sources = kind.gradient_sources((hidden_states, *inputs), out)
    request = host_request(
        kind, layer, hidden_states, inputs, routed_only, allow_partial, output_dtype, out
    )
    client.forward(request)
    output = kind.deliver(request[2][0], hidden_states, out)
    if sources:
        kind.refuse_backward(output, sources)
    return output
