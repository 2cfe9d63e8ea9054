"""Servers compute no derivatives, so whatever would need one of a call raises.

A result that merely had no history would let a gradient take the residual path alone.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd import forward_ad

_NO_GRADIENTS = "expertd computes no gradients through a remote MoE block"


class _NoBackward(torch.autograd.Function):
    """Records in the graph that `result` was computed from the sources."""

    @staticmethod
    def forward(context: Any, result: Tensor, *_sources: Tensor) -> Tensor:
        context.mark_dirty(result)
        return result

    @staticmethod
    def backward(_: Any, *_gradients: Any) -> NoReturn:
        raise NotImplementedError(_NO_GRADIENTS)


def gradient_sources(values: Iterable[Any], out: Any) -> list[Tensor]:
    """The tensors to which a backward pass from a call's result would lead."""
    if forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active():
        values = tuple(values)
        for value in (*values, out):
            if isinstance(value, Tensor):
                _refuse_transformed(value)
    sources = []
    if torch.is_grad_enabled():
        for value in values:
            if value is not None and getattr(value, "requires_grad", False):
                sources.append(value)
    # Even under no_grad: the call overwrites `out`, so its recorded history becomes false.
    if out is not None and getattr(out, "requires_grad", False):
        sources.append(out)
    return sources


def _refuse_transformed(value: Tensor) -> None:
    if torch._C._functorch.is_functorch_wrapped_tensor(value):
        raise NotImplementedError(f"{_NO_GRADIENTS}, and supports no transform of torch.func")
    if forward_ad.unpack_dual(value).tangent is not None:  # type: ignore[no-untyped-call]
        raise NotImplementedError(f"{_NO_GRADIENTS}, in forward mode either")


def is_leaf_or_its_view(tensor: Tensor) -> bool:
    return tensor.is_leaf or (tensor._base is not None and tensor._base.is_leaf)


def refuse_backward(result: Tensor, sources: Sequence[Tensor]) -> None:
    # Gradients were enabled when the call began, even if they are not by the time of `wait`.
    with torch.inference_mode(False), torch.enable_grad():
        _NoBackward.apply(result, *sources)


# A compiler traces the backward pass along with the forward one. This raises only when it runs.
@torch.library.custom_op("expertd::refuse_gradient", mutates_args=())
def _refuse_gradient(gradient: Tensor) -> Tensor:
    raise NotImplementedError(_NO_GRADIENTS)


_refuse_gradient.register_fake(lambda gradient: gradient.new_empty(()))


def refuse_backward_of(op: Any) -> None:
    """Makes a backward pass through a custom op raise."""

    def note_inputs(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
        ctx.sources = [
            (value.shape, value.dtype) if getattr(value, "requires_grad", False) else None
            for value in inputs
        ]

    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        refusal = _refuse_gradient(gradient)
        return tuple(source and refusal.expand(source[0]).to(source[1]) for source in ctx.sources)

    op.register_autograd(backward, setup_context=note_inputs)
