"""The vLLM plugin, which runs a model's routed experts on expertd servers.

vLLM calls `register` in each of its processes. Only an engine with the key "expertd" in its
--additional-config is changed, and only in its workers.
"""

import functools
from typing import Any

CONFIG_KEY = "expertd"
# The plugin replaces private functions of vLLM, which change from one release to the next.
TESTED_VERSIONS = ("0.26", "0.36")


def register() -> None:
    from vllm.v1.worker.worker_base import WorkerWrapperBase

    # A worker loads its plugins inside init_worker, so this is the first step that they can change.
    init_device = WorkerWrapperBase.init_device

    @functools.wraps(init_device)
    def attach_and_init_device(wrapper: Any) -> Any:
        additional = getattr(wrapper.vllm_config, "additional_config", None)
        if isinstance(additional, dict) and CONFIG_KEY in additional:
            _check_version()
            from .worker import attach

            attach(wrapper.worker, additional[CONFIG_KEY])
        return init_device(wrapper)

    WorkerWrapperBase.init_device = attach_and_init_device


def _check_version() -> None:
    import vllm

    if ".".join(vllm.__version__.split(".")[:2]) not in TESTED_VERSIONS:
        raise ValueError(
            f"expertd works with vLLM {' and '.join(TESTED_VERSIONS)}, not {vllm.__version__}"
        )
