"""The client, and its calls in progress."""

from __future__ import annotations

import functools
import math
import os
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

from . import _native, _requests
from ._buffers import Kind
from ._connection import Connection
from ._errors import InvalidArgumentError
from ._kinds import kind_of
from ._model_info import ModelInfo, ServerInfo
from ._native import DType

if TYPE_CHECKING:
    from collections.abc import Mapping

    import torch

    from ._requests import OutputDType, Values

T = TypeVar("T", bound="Values")

_LONGEST_SECONDS = 1e9


class ForwardStats(NamedTuple):
    round_trip_seconds: float
    # As the server measured them; for a large call, those of the piece that came back last.
    queue_seconds: float
    compute_seconds: float
    batch_tokens: int  # Of the largest batch that the call took part in.
    retries: int  # Requests that were sent again.
    call_id: int  # As in a server's log of slow calls.


class PendingCall(Generic[T]):
    """A call that goes on in the background. Dropping it cancels it. Thread-safe."""

    def __init__(
        self,
        call: _native.Call,
        request: _native.Request,
        kind: Kind,
        like: T,
        out: T | None,
        gradient_sources: Sequence[Any],
    ) -> None:
        self._call = call
        self._request = request
        self._kind = kind
        self._like = like
        self._out = out
        self._gradient_sources = gradient_sources
        self._output: T | None = None
        self._lock = threading.Lock()

    def done(self) -> bool:
        """Whether `wait` would return or raise at once."""
        return self._call.done()

    def cancel(self) -> None:
        """Unless the call is done, it fails with CANCELLED."""
        self._call.cancel()

    def wait(self) -> T:
        """Blocks until the call is done, and returns its output or raises its error."""
        self._call.wait()
        with self._lock:
            if self._output is None:
                self._output = self._kind.deliver(self._request[2][0], self._like, self._out)
                if self._gradient_sources and self._out is None:
                    self._kind.refuse_backward(self._output, self._gradient_sources)
            return self._output

    def stats(self) -> ForwardStats:
        """Waits, and returns the call's times."""
        return ForwardStats(*self._call.wait())

    def routes(self) -> tuple[T, T]:
        """Waits, and returns each token's expert ids and weights: [..., K] in int32 and float32."""
        if (routes := self._request[6]) is None:
            raise InvalidArgumentError("routes: the call was submitted without return_routes=True")
        self._call.wait()
        ids, weights = (self._kind.deliver(buffer[0], self._like) for buffer in routes)
        if self._gradient_sources:
            self._kind.refuse_backward(weights, self._gradient_sources)
        return ids, weights


class Client:
    """Calls the servers behind `target`: HOST:PORT or unix:PATH, or a list of them.

    It connects at the first call. It is thread-safe, and calls release the GIL. A deep copy is the
    client itself.

    Args:
        timeout: Seconds for each call, its retries included.
        connect_timeout: Seconds that a call waits while no ready server can run its layer.
        fingerprint: Servers with another checkpoint are ignored. By default, the first seen.
        digests: As `ModelInfo.digests`. Servers whose weights differ in any byte are ignored. By
            default, those first seen.
        tls_cert, tls_key, tls_ca: The PEM files of mutual TLS: all three, or none for plaintext.
        tls_server_name: What servers' certificates must be valid for. By default, the host.
    """

    def __init__(
        self,
        target: str | Sequence[str] = "127.0.0.1:50051",
        *,
        timeout: float = 60.0,
        connect_timeout: float = 2.0,
        fingerprint: str = "",
        digests: Mapping[int, str] | Mapping[str, str] | None = None,
        tls_cert: str | os.PathLike[str] = "",
        tls_key: str | os.PathLike[str] = "",
        tls_ca: str | os.PathLike[str] = "",
        tls_server_name: str = "",
    ) -> None:
        self._native = _native.Client(
            _joined(target),
            _milliseconds("timeout", timeout),
            _milliseconds("connect_timeout", connect_timeout),
            fingerprint,
            os.fspath(tls_cert),
            os.fspath(tls_key),
            os.fspath(tls_ca),
            tls_server_name,
            {int(layer): digest for layer, digest in (digests or {}).items()},
        )
        self._connection = Connection(self._native)

    def __deepcopy__(self, _memo: object) -> Client:
        return self

    def describe(self) -> ModelInfo:
        """What the servers hold. It succeeds if any is ready."""
        fields = self._native.describe()
        servers = [ServerInfo(**server) for server in fields.pop("servers")]
        return ModelInfo(**fields, servers=servers)

    def forward(
        self,
        layer: int,
        hidden_states: T,
        *,
        router_input: Values | None = None,
        router_logits: Values | None = None,
        topk_ids: Values | None = None,
        topk_weights: Values | None = None,
        hidden_scales: Values | None = None,
        routed_only: bool = False,
        allow_partial: bool = False,
        output_dtype: OutputDType | None = None,
        out: T | None = None,
    ) -> T:
        """Runs a layer on `hidden_states`, [..., H], and returns a result like it, on its device.

        The arguments are the fields of `expertd.v1.ForwardRequest`, which says how they combine.
        All leading dimensions count tokens. The result goes into `out`, if that is given. If
        an input requires a gradient, a backward pass through the result raises.

        It can be compiled, and captured in a CUDA graph. After a replay, call `check`.
        """
        kind = kind_of("hidden_states", hidden_states)
        inputs = (router_input, router_logits, topk_ids, topk_weights, hidden_scales)
        call = (layer, hidden_states, inputs, routed_only, allow_partial, output_dtype, out)
        output: T
        if kind.is_recorded(hidden_states):
            from . import _torch_ops

            output = _torch_ops.forward(self._connection, *call)
        else:
            output = _requests.forward(self._native, kind, *call)
        return output

    def enqueue(
        self,
        layer: int,
        hidden_states: torch.Tensor,
        *,
        router_input: torch.Tensor | None = None,
        router_logits: torch.Tensor | None = None,
        topk_ids: torch.Tensor | None = None,
        topk_weights: torch.Tensor | None = None,
        hidden_scales: torch.Tensor | None = None,
        routed_only: bool = False,
        allow_partial: bool = False,
        output_dtype: torch.dtype | None = None,
    ) -> torch.Tensor:
        """Queues what `forward` does on the current CUDA stream, and returns without waiting.

        A call that fails gives NaN, so call `check` before the result is used. With tensors on the
        CPU it blocks and raises, as `forward` does.
        """
        from . import _torch_ops

        inputs = (router_input, router_logits, topk_ids, topk_weights, hidden_scales)
        options = (routed_only, allow_partial, output_dtype)
        return _torch_ops.enqueue(
            self._connection, layer, hidden_states, inputs, *options, will_finish=False
        )

    def check(self) -> None:
        """Raises the first failure among the queued and replayed calls that have run.

        It does not wait, so synchronise the stream first. Until a failure has been raised, later
        calls give NaN too.
        """
        self._connection.check()

    def submit(
        self,
        layer: int,
        hidden_states: T,
        *,
        router_input: Values | None = None,
        router_logits: Values | None = None,
        topk_ids: Values | None = None,
        topk_weights: Values | None = None,
        hidden_scales: Values | None = None,
        routed_only: bool = False,
        allow_partial: bool = False,
        output_dtype: OutputDType | None = None,
        out: T | None = None,
        return_routes: bool = False,
    ) -> PendingCall[T]:
        """Starts what `forward` does. Until the call is done, leave its inputs and `out` alone."""
        kind = kind_of("hidden_states", hidden_states)
        inputs = (router_input, router_logits, topk_ids, topk_weights, hidden_scales)
        sources = kind.gradient_sources((hidden_states, *inputs), out)
        request = _requests.host_request(
            kind, layer, hidden_states, inputs, routed_only, allow_partial, output_dtype, out
        )
        if return_routes:
            shape = (*hidden_states.shape[:-1], self._top_k) if topk_ids is None else topk_ids.shape
            ids = kind.make(hidden_states, kind.own_dtypes[DType.int32], shape)
            weights = kind.make(hidden_states, kind.own_dtypes[DType.float32], shape)
            request = (*request[:6], (ids, weights))
        call = self._native.submit(request)
        if sources and out is not None:
            kind.refuse_backward(out, sources)  # The caller may use `out` and never `wait`.
        return PendingCall(call, request, kind, hidden_states, out, sources)

    @functools.cached_property
    def _top_k(self) -> int:
        # It cannot change, since a client keeps to one checkpoint.
        return self.describe().top_k


def _joined(target: str | Sequence[str]) -> str:
    try:
        return target if isinstance(target, str) else ",".join(target)
    except TypeError:
        raise InvalidArgumentError(
            f"target: expected HOST:PORT or a list of them, got {target!r}"
        ) from None


def _milliseconds(name: str, seconds: float) -> int:
    if not seconds >= 0:
        raise InvalidArgumentError(f"{name}: expected 0 or more seconds, got {seconds}")
    return math.ceil(min(seconds, _LONGEST_SECONDS) * 1000)
