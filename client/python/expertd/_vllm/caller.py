"""A worker's calls to the servers."""

import threading

import torch

from .._client import Client
from .._errors import Error


class Caller:
    """Makes calls that never raise. One that fails gives zeros, and `check` raises from then on.

    A call in a CUDA graph cannot raise. Nor may one on the CPU, since the other ranks would wait
    for this one forever. From NaN, vLLM's second model runner samples a token that does not exist,
    and the next step, which may be queued already, trips an assertion on the GPU.
    """

    def __init__(self, client: Client) -> None:
        self.client = client
        client._connection.give_zeros_on_failure()
        self._failure: Error | None = None
        # Client.check reports a failure once. No thread may pass while another has just taken it.
        self._check_lock = threading.Lock()

    def run_experts(
        self, layer: int, x: torch.Tensor, topk_ids: torch.Tensor, topk_weights: torch.Tensor
    ) -> torch.Tensor:
        if self._failure is None:
            try:
                return self.client.enqueue(
                    layer, x, topk_ids=topk_ids, topk_weights=topk_weights, routed_only=True
                )
            except Error as error:
                self._failure = error
        return torch.zeros_like(x)

    def check(self) -> None:
        """Raises if any call that has run so far failed. It does not wait. Thread-safe."""
        with self._check_lock:
            if self._failure is None:
                try:
                    self.client.check()
                except Error as error:
                    self._failure = error
        if self._failure is not None:
            raise self._failure
