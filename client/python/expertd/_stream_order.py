"""Calls that are enqueued in a CUDA stream, so that Python can go on launching kernels.

Decoding in transformers is bound by Python, so a blocking call would add its whole round trip to
each layer.
"""

import contextvars
import ctypes
import functools

import torch
from torch import Tensor

from . import _native
from ._client import Client
from ._torch_buffers import TENSORS

# A call's pinned memory is held until its scope ends. Larger calls gain little, so they block.
_MOST_BYTES = 1 << 20


@functools.cache
def _launch_host_function() -> int:
    address = ctypes.cast(ctypes.CDLL("libcuda.so.1").cuLaunchHostFunc, ctypes.c_void_p).value
    assert address is not None
    return address


class Scope:
    """Inside it, `forward` only enqueues. Leaving it waits for the calls and raises any error."""

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __enter__(self) -> None:
        self.calls = _native.OrderedCalls()
        self.streams: set[torch.cuda.Stream] = set()
        self._token = _scope.set(self)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __exit__(self, *_: object) -> None:
        _scope.reset(self._token)
        for stream in self.streams:
            stream.synchronize()
        self.calls.finish()


_scope: contextvars.ContextVar[Scope | None] = contextvars.ContextVar("scope", default=None)


def forward(client: Client, layer: int, x: Tensor, router_input: Tensor | None) -> Tensor:
    """As `client.forward`."""
    scope = _scope.get()
    in_stream = x.is_cuda and x.nbytes <= _MOST_BYTES
    if scope is None or not in_stream or TENSORS.gradient_sources((x, router_input)):
        return client.forward(layer, x, router_input=router_input)
    with torch.cuda.device(x.device):
        hidden = TENSORS.read("hidden_states", x, followed_by=x)
        others = {}
        if router_input is not None:
            others["router_input"] = TENSORS.read("router_input", router_input, followed_by=x)
        output = TENSORS.make(x, x.dtype)
        stream = torch.cuda.current_stream()
        scope.streams.add(stream)
        request = (layer, hidden, output, others, False, False, None)
        scope.calls.add(client._native, request, _launch_host_function(), stream.cuda_stream)
        result: Tensor = TENSORS.deliver(output[0], x)
        return result
