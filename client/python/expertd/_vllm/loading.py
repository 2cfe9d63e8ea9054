"""Has vLLM build and load its model without the routed experts."""

import contextlib
import time
from collections.abc import Iterator
from typing import Any
from unittest import mock

from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.model_loader import BaseModelLoader, DefaultModelLoader
from vllm.model_executor.models.utils import extract_layer_index

from .._checkpoint_files import CheckpointFiles
from .caller import Caller
from .checkpoint import local_tensors
from .method import RemoteMethod


@contextlib.contextmanager
def remote_methods(config: Any, caller: Caller | None) -> Iterator[None]:
    """Gives a RemoteMethod to each MoE layer of the VllmConfig's own model, if it is loaded here.

    Draft models and multi-token prediction are loaded under another ModelConfig, and stay local.
    """
    load_model = BaseModelLoader.load_model

    def remote_method(_: Any, prefix: str, quant_config: Any, moe: Any) -> RemoteMethod:
        return RemoteMethod(moe, extract_layer_index(prefix), caller)

    def load(loader: Any, vllm_config: Any, model_config: Any, **options: Any) -> Any:
        with contextlib.ExitStack() as stack:
            if model_config is config.model_config:
                # vLLM's public registry of layers matches class names, and so misses subclasses.
                patch = mock.patch.object(RoutedExperts, "_get_quant_method", remote_method)
                stack.enter_context(patch)
            return load_model(loader, vllm_config, model_config, **options)

    with mock.patch.object(BaseModelLoader, "load_model", load):
        yield


@contextlib.contextmanager
def local_weights(config: Any, files: CheckpointFiles) -> Iterator[None]:
    """Has the VllmConfig's model, and its blocks for multi-token prediction, load from `files`."""
    get_all_weights = DefaultModelLoader.get_all_weights
    speculative = config.speculative_config
    predictor = None
    if speculative is not None and speculative.method == "mtp":
        predictor = speculative.draft_model_config

    def get_weights(loader: Any, model_config: Any, model: Any) -> Any:
        in_files = model_config is predictor and predictor.model == config.model_config.model
        if in_files or model_config is config.model_config:
            loader.counter_before_loading_weights = time.perf_counter()  # For vLLM's log.
            return local_tensors(files)
        return get_all_weights(loader, model_config, model)

    with mock.patch.object(DefaultModelLoader, "get_all_weights", get_weights):
        yield
    files.check_unchanged()


def remote_layers(model: Any, num_experts: int) -> list[int]:
    """The model's MoE layers. Raises unless each sends the servers the ids of their own experts."""
    layers = []
    for experts in (module for module in model.modules() if isinstance(module, RoutedExperts)):
        if not isinstance(experts.quant_method, RemoteMethod):
            raise ValueError(
                f"{experts.layer_name} did not become remote: vLLM runs it with "
                f"{type(experts.quant_method).__name__}"
            )
        moe = experts.moe_config
        counts = {moe.num_experts, moe.num_local_experts, moe.num_logical_experts}
        if counts != {num_experts} or experts.expert_map_manager.num_fused_shared_experts:
            raise ValueError(
                f"{experts.layer_name}: vLLM adds to the servers' {num_experts} experts, or "
                "numbers them in another way, as it does for pruned experts and fused shared ones"
            )
        layers.append(experts.quant_method.layer_index)
    return sorted(layers)
