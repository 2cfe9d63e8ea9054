"""The models and engine settings that work with remote experts. All others are refused."""

from typing import Any

# Those that leave to their MoE method just what a server computes: the weighted sum of the routed
# experts. Others read the experts' weights themselves, or repeat a step of the server's.
ARCHITECTURES = frozenset(
    {
        "AfmoeForCausalLM",
        "AXK1ForCausalLM",
        "Cohere2MoeForCausalLM",
        "DeepseekV2ForCausalLM",
        "DeepseekV32ForCausalLM",
        "DeepseekV3ForCausalLM",
        "ExaoneMoeForCausalLM",
        "FlexOlmoForCausalLM",
        "Gemma4ForCausalLM",
        "Gemma4ForConditionalGeneration",
        "Glm4MoeForCausalLM",
        "Glm4MoeLiteForCausalLM",
        "Glm4vMoeForConditionalGeneration",
        "GlmMoeDsaForCausalLM",
        "GptOssForCausalLM",
        "GraniteMoeForCausalLM",
        "GraniteMoeHybridForCausalLM",
        "GraniteMoeSharedForCausalLM",
        "GraniteMoeSWAForCausalLM",
        "HunYuanMoEV1ForCausalLM",
        "HYV3ForCausalLM",
        "Lfm2MoeForCausalLM",
        "Llama4ForCausalLM",
        "Llama4ForConditionalGeneration",
        "MellumForCausalLM",
        "MiniMaxM2ForCausalLM",
        "MixtralForCausalLM",
        "NemotronHForCausalLM",
        "OlmoeForCausalLM",
        "Qwen2MoeForCausalLM",
        "Qwen3_5MoeForCausalLM",
        "Qwen3_5MoeForConditionalGeneration",
        "Qwen3MoeForCausalLM",
        "Qwen3NextForCausalLM",
        "Qwen3VLMoeForConditionalGeneration",
    }
)
_LOAD_FORMATS = ("auto", "hf", "safetensors", "dummy")
FIXED_WEIGHTS = "the servers would keep their own experts; start new servers and a new engine"


def check_config(config: Any) -> None:
    """Raises ValueError unless an engine with this VllmConfig can have remote experts."""
    if (architecture := config.model_config.architecture) not in ARCHITECTURES:
        raise ValueError(
            f"expertd cannot run the experts of vLLM's {architecture}; it supports "
            f"{', '.join(sorted(ARCHITECTURES))}"
        )
    if refusal := _refused_parallelism(config.parallel_config) or _refused_feature(config):
        raise ValueError(f"expertd does not support {refusal}")


def _refused_parallelism(parallel: Any) -> str | None:
    if parallel.enable_expert_parallel or parallel.enable_eplb:
        return "--enable-expert-parallel or --enable-eplb: the servers place the experts"
    if parallel.data_parallel_size > 1:
        return "--data-parallel-size: run independent engines, whose calls the servers batch"
    if parallel.prefill_context_parallel_size > 1:
        return "--prefill-context-parallel-size"
    if parallel.use_ubatching:
        return "--enable-dbo or --ubatch-size"
    if parallel.distributed_executor_backend == "external_launcher" and parallel.world_size > 1:
        return "external_launcher: a rank that makes no calls would not learn that one failed"
    return None


def _refused_feature(config: Any) -> str | None:
    if (load_format := config.load_config.load_format) not in _LOAD_FORMATS:
        return f"--load-format {load_format}: it checks and loads only a checkpoint's safetensors"
    if config.weight_transfer_config is not None:
        return f"--weight-transfer-config: {FIXED_WEIGHTS}"
    if config.lora_config is not None:
        targets = config.lora_config.target_modules
        if targets is None or any("experts" in target.split(".") for target in targets):
            return "LoRA on experts: name the other modules in --lora-target-modules"
    # NIXL hands over a request's cache only after the step that made it has been checked.
    transfer = config.kv_transfer_config
    if (
        transfer is not None
        and transfer.is_kv_producer
        and transfer.kv_connector != "NixlConnector"
    ):
        return f"{transfer.kv_connector}: it could store the KV cache of a step that failed"
    return None
