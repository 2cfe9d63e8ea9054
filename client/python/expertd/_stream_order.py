"""Calls that take their turn in a CUDA stream, while Python goes on to launch what follows them.

Decoding in transformers is bound by Python, so a call that made it wait would add its whole time to
each layer.
"""

import contextvars
import ctypes
import functools
import inspect
import weakref
from typing import Any

import torch
from torch import Tensor

from . import _native
from ._client import Client
from ._torch_buffers import TENSORS

# A call's pinned memory is held until its scope ends. Larger calls gain little, and wait.
_MOST_BYTES = 1 << 20


@functools.cache
def _launch_host_function() -> int:
    address = ctypes.cast(ctypes.CDLL("libcuda.so.1").cuLaunchHostFunc, ctypes.c_void_p).value
    assert address is not None
    return address


class _Scope:
    """Lets `forward` return early. At its end it waits for those calls, and raises their error."""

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


_scope: contextvars.ContextVar[_Scope | None] = contextvars.ContextVar("scope", default=None)


def overlap_calls_in(module: torch.nn.Module) -> None:
    """Makes each forward pass of `module` a scope."""
    # Weakly, or the weights would outlive `del model` until a garbage collection.
    own_class, owner = type(module), weakref.ref(module)

    def in_a_scope(*args: Any, **kwargs: Any) -> Any:
        with _Scope():
            return own_class.forward(owner(), *args, **kwargs)

    in_a_scope.__signature__ = inspect.signature(module.forward)  # type: ignore[attr-defined]
    module.forward = in_a_scope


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
