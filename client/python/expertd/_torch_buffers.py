"""torch's tensors as host memory.

A tensor on the CPU is used in place. One on a GPU passes through pinned memory from torch's
caching allocator, which hands a block out again only once the copies from it have finished. All
copies run on the current stream, and a call waits for that stream once.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import torch

from . import _autograd
from ._buffers import Kind
from ._errors import InvalidArgumentError
from ._native import DType, shared_bytes

if TYPE_CHECKING:
    from ._native import Buffer


def _pinned(name: str, like: torch.Tensor, dtype: torch.dtype, shape: Sequence[int]) -> Any:
    if not like.is_cuda:
        raise InvalidArgumentError(f"{name}: expected the device cpu or cuda, got {like.device}")
    return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=True)


def refuse_tracing() -> None:
    # A trace would record the allocation of the output, and nothing that fills it.
    fx_tracer = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY)
    if fx_tracer is not None or torch._C._is_tracing():
        raise NotImplementedError("a trace cannot record a call to expertd")


class Tensors(Kind):
    def __init__(self) -> None:
        super().__init__({getattr(torch, code.name): code for code in DType})

    def read(self, name: str, value: torch.Tensor, followed_by: Any = None) -> Buffer:
        code = self.code_of(name, value.dtype)
        if value.is_cpu and value.is_contiguous() and not value.is_neg():
            return value, value.data_ptr(), code, value.shape
        if value.layout is not torch.strided:
            raise InvalidArgumentError(f"{name}: expected a dense tensor, got {value.layout}")
        if value.is_cpu:
            host = value.contiguous().resolve_neg()
        else:
            host = _pinned(name, value, value.dtype, value.shape)
            same_stream = followed_by is not None and followed_by.device == value.device
            host.copy_(value.detach(), non_blocking=same_stream)
        return host, host.data_ptr(), code, host.shape

    def make(self, like: torch.Tensor, dtype: Any, shape: Sequence[int] | None = None) -> Buffer:
        code = self.code_of("output_dtype", dtype)
        refuse_tracing()
        if not like.is_cpu:
            host = _pinned("out", like, dtype, shape or like.shape)
        elif shape is None and dtype is like.dtype and like.is_contiguous():
            host = torch.empty_like(like)  # In half the time of torch.empty.
        else:
            host = like.new_empty(shape or like.shape, dtype=dtype)
        return host, host.data_ptr(), code, host.shape

    def adopt(self, out: torch.Tensor) -> Buffer:
        if (out.requires_grad and _autograd.is_leaf_or_its_view(out)) or not out.is_contiguous():
            raise InvalidArgumentError("out: expected a contiguous tensor that needs no gradient")
        refuse_tracing()
        # Autograd cannot see a write through the address, and may have saved the old values.
        torch.autograd.graph.increment_version(out)
        return self.read("out", out) if out.is_cpu else self.make(out, out.dtype)

    def deliver(self, result: torch.Tensor, like: torch.Tensor, out: Any = None) -> Any:
        if out is None:
            return result if like.is_cpu else result.to(like.device, non_blocking=True)
        if result is out:
            torch.autograd.graph.increment_version(out)  # It may have been saved since `adopt`.
        else:
            out.detach().copy_(result, non_blocking=True)
        return out

    def shared_like(self, value: torch.Tensor) -> torch.Tensor:
        self.code_of("value", value.dtype)
        if value.numel() == 0:  # torch has no view of no bytes.
            return torch.zeros_like(value, device="cpu")
        return torch.from_numpy(shared_bytes(value.nbytes)).view(value.dtype).view(value.shape)

    def is_recorded(self, value: torch.Tensor) -> bool:
        if torch.compiler.is_dynamo_compiling():
            return True
        return value.is_cuda and torch.cuda.is_current_stream_capturing()

    def gradient_sources(self, values: Iterable[Any], out: Any = None) -> Sequence[Any]:
        return _autograd.gradient_sources(values, out)

    def refuse_backward(self, result: Any, sources: Sequence[Any]) -> None:
        _autograd.refuse_backward(result, sources)


TENSORS = Tensors()
