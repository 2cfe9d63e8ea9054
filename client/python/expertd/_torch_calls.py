"""Calls that take their turn in a CUDA stream, while Python goes on to launch more kernels."""

import os
import threading
import time

import torch
from torch import Tensor

from . import _native, _requests
from ._connection import Connection
from ._errors import InvalidArgumentError
from ._torch_buffers import TENSORS, refuse_tracing

_SPIN_SECONDS = 0.1
_NAP_SECONDS = 0.001


class _Unfinished(threading.local):
    """The streams on which this thread has calls that `finish` must wait for."""

    def __init__(self) -> None:
        self.streams: set[torch.cuda.Stream] = set()


_unfinished = _Unfinished()


def _on_device(name: str, value: object, device: torch.device) -> "_native.Buffer":
    if not (isinstance(value, Tensor) and value.device == device and value.layout is torch.strided):
        raise InvalidArgumentError(f"{name}: a queued call needs a dense tensor on {device}")
    code = TENSORS.code_of(name, value.dtype)
    value = value.contiguous().resolve_neg()
    return value, value.data_ptr(), code, value.shape


def enqueue(
    connection: Connection,
    layer: int,
    hidden_states: Tensor,
    inputs: tuple[Tensor | None, ...],
    routed_only: bool,
    allow_partial: bool,
    output_dtype: torch.dtype,
    will_finish: bool,
) -> Tensor:
    """With `will_finish`, a failure is raised by this thread's `finish`. On the CPU it blocks."""
    if not hidden_states.is_cuda:
        options = (routed_only, allow_partial, output_dtype, None)
        result: Tensor = _requests.forward(
            connection.client, TENSORS, layer, hidden_states, inputs, *options
        )
        return result
    refuse_tracing()
    sources = TENSORS.gradient_sources((hidden_states, *inputs))
    device = hidden_states.device
    with torch.cuda.device(device):
        hidden = _on_device("hidden_states", hidden_states, device)
        others = {
            name: _on_device(name, value, device)
            for name, value in zip(_requests.INPUT_NAMES, inputs, strict=True)
            if value is not None
        }
        result = hidden_states.new_empty(hidden_states.shape, dtype=output_dtype)
        output = _on_device("output_dtype", result, device)
        stream = torch.cuda.current_stream()
        # Asking also makes the device's context current in a thread that has not used it yet.
        capturing = torch.cuda.is_current_stream_capturing()
        caller = connection.thread_caller().native if will_finish else connection.common_caller
        if will_finish and capturing:
            connection.captured_callers.add(connection.thread_caller())
        elif will_finish:
            _unfinished.streams.add(stream)
        request = (layer, hidden, output, others, routed_only, allow_partial, None)
        caller.enqueue(request, stream.cuda_stream)
    if sources:
        TENSORS.refuse_backward(result, sources)
    return result


def finish(connection: Connection, result: Tensor | None = None) -> None:
    """Waits for this thread's calls, and raises their first failure. In a capture it does nothing.

    A graph's replay queues calls unseen, so it also waits for the stream that `result` is due on.
    """
    streams = _unfinished.streams
    if result is not None and result.is_cuda:
        with torch.cuda.device(result.device):
            if not torch.cuda.is_current_stream_capturing():
                streams.add(torch.cuda.current_stream())
    if not streams:
        return
    try:
        for stream in tuple(streams):
            _wait_for(stream)
            streams.remove(stream)
    finally:
        connection.thread_caller().check()


def _wait_for(stream: torch.cuda.Stream) -> None:
    """`synchronize` alone would spin too, and ignore Ctrl-C. Only the main thread gets that."""
    if threading.current_thread() is threading.main_thread():
        stop_spinning = time.monotonic() + _SPIN_SECONDS
        while not stream.query():
            if time.monotonic() < stop_spinning:
                os.sched_yield()  # Even sleep(0) takes the timer's slack of 50 µs.
            else:
                time.sleep(_NAP_SECONDS)
    stream.synchronize()
