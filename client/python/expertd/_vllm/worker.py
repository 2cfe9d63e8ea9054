"""Changes one of vLLM's workers so that its routed experts are remote."""

import contextlib
from typing import Any, NoReturn

from vllm.distributed import get_tensor_model_parallel_rank
from vllm.v1.worker.worker_base import WorkerBase

from .._client import Client
from .._identity import Identity, check_servers, identify
from . import loading, steps, support
from .caller import Caller
from .checkpoint import find_files
from .options import client_options


def attach(worker: Any, options: object) -> None:
    """`options` are from --additional-config. Raises ValueError if the engine cannot work."""
    support.check_config(worker.vllm_config)
    worker._client_options = client_options(options)
    # The class depends on the platform, and users can name their own.
    worker.__class__ = type(type(worker).__name__, (_RemoteExperts, type(worker)), {})


class _RemoteExperts(WorkerBase):  # type: ignore[misc]
    _client_options: dict[str, Any]
    _caller: Caller | None = None

    def load_model(self, **options: Any) -> None:
        config = self.vllm_config
        # Dummy weights have no identity, and no result is expected of them.
        files = None if config.load_config.load_format == "dummy" else find_files(config)
        identity = None
        if get_tensor_model_parallel_rank() == 0:
            identity = identify(files) if files else None
            self._caller = Caller(_client_for(identity, self._client_options))
        with (
            loading.remote_methods(config, self._caller),
            loading.local_weights(config, files) if files else contextlib.nullcontext(),
        ):
            super().load_model(**options)
        if self._caller:
            _check_model(config, self.model_runner.get_model(), self._caller.client, identity)
            steps.guard_steps(self.model_runner, self._caller)

    def compile_or_warm_up_model(self) -> Any:
        times = super().compile_or_warm_up_model()
        if self._caller:
            steps.wait_and_check(self._caller, self.device)
        return times

    def reload_weights(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ValueError(f"expertd does not support reload_weights: {support.FIXED_WEIGHTS}")

    def sleep(self, level: int = 1) -> None:
        if level > 1:
            raise ValueError(
                f"expertd does not support sleep at level {level}, after which weights are reloaded"
            )
        super().sleep(level)


def _client_for(identity: Identity | None, options: dict[str, Any]) -> Client:
    if identity is not None:
        options = {"fingerprint": identity.fingerprint, "digests": identity.digests} | options
    return Client(**options)


def _check_model(config: Any, model: Any, client: Client, identity: Identity | None) -> None:
    """Raises unless this pipeline stage's MoE layers are all remote, and the servers run them."""
    info = client.describe()
    layers = loading.remote_layers(model, info.num_experts)
    first, end = config.model_config.get_layers_start_end_indices(config.parallel_config)
    identity = identity or Identity(info.fingerprint, {}, frozenset())
    check_servers(client, identity, config.model_config.hf_config.to_json_string(), layers)
    expected = sorted(layer for layer in identity.digests or info.layers if first <= layer < end)
    if layers != expected:
        raise ValueError(
            f"the MoE layers are {expected}, but those that became remote in vLLM are {layers}"
        )
