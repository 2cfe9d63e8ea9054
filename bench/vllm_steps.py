"""Times vLLM's decoding steps for a Qwen3-30B-A3B, with its own experts and with expertd's.

vLLM has dummy weights, its default CUDA graphs, 3 GiB of KV cache and uniformly random routes.

    stock     vLLM alone.
    shared    The experts are in an expertd with demo weights, on the same GPU.
    instant   No route has an expert, so a server on the CPU answers at once.
    estimate  For a server with a GPU of its own. It is not measured: to each call of `instant`, it
              adds what a call from host memory takes longer on the GPU's server than on the CPU's.

Engines start side by side and are timed in turn. It writes CSV to stdout.
"""

import argparse
import contextlib
import multiprocessing
import os
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import expertd
import torch
import transformers
from generate import QWEN3_30B_A3B, log, serve
from safetensors.torch import save_file

SIZES = QWEN3_30B_A3B | {"num_hidden_layers": 48}
BATCHES = (1, 8, 64)
PROMPT_TOKENS, WARM_UP_STEPS, STEPS = 128, 20, 100
ENGINE = {
    "enable_prefix_caching": False,
    "gpu_memory_utilization": 0.01,  # With the cache's size given, it is only checked to be free.
    "kv_cache_memory_bytes": 3 << 30,
    "load_format": "dummy",
    "max_model_len": 4096,
    "max_num_batched_tokens": 4096,
    "max_num_seqs": max(BATCHES),
    "skip_tokenizer_init": True,
}
ENVIRONMENT = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_LOGGING_STREAM": "ext://sys.stderr",
    "VLLM_NO_USAGE_STATS": "1",
}
BYTES_FOR_ALL_AT_ONCE = 135 << 30

_llm: Any = None  # In an engine's own process.


def start_engine(folder: Path, target: str | None, routed: bool) -> None:
    global _llm
    os.environ["VLLM_MOE_ROUTING_SIMULATION_STRATEGY"] = "uniform_random" if routed else "nowhere"
    import vllm
    from vllm.model_executor.layers.fused_moe.router import routing_simulator_router as routing

    class Nowhere(routing.DistributionBasedRouting):  # type: ignore[misc]
        def _sample_expert_ids(
            self, tokens: int, _: int, top_k: int, device: torch.device, dtype: torch.dtype
        ) -> torch.Tensor:
            return torch.full((tokens, top_k), -1, dtype=dtype, device=device)

    routing.RoutingSimulator.register_strategy("nowhere", Nowhere())
    additional = {"expertd": {"target": target}} if target else {}
    _llm = vllm.LLM(str(folder), additional_config=additional, **ENGINE)


def time_steps(batch: int) -> tuple[float, int, int]:
    """The mean seconds of a step, and the bytes that torch has allocated and reserved."""
    import vllm

    engine = _llm.llm_engine
    parameters = vllm.SamplingParams(
        max_tokens=2 * WARM_UP_STEPS + STEPS, temperature=0, ignore_eos=True, detokenize=False
    )
    prompts = torch.randint(SIZES["vocab_size"], (batch, PROMPT_TOKENS)).tolist()
    for index, prompt in enumerate(prompts):
        engine.add_request(f"{batch}-{index}", {"prompt_token_ids": prompt}, parameters)
    ends = []  # Of the steps that gave every request a token.
    while engine.has_unfinished_requests():
        if len(engine.step()) == batch:
            ends.append(time.perf_counter())
    seconds = (ends[WARM_UP_STEPS + STEPS] - ends[WARM_UP_STEPS]) / STEPS
    return seconds, torch.cuda.memory_allocated(), torch.cuda.memory_reserved()


def time_calls(target: str, batch: int, routed: bool) -> float:
    """The sum over the layers of a median call's seconds, from host memory."""
    client = expertd.Client(target)
    info = client.describe()
    x = torch.randn(batch, info.hidden_size, dtype=torch.bfloat16)
    weights = torch.ones(batch, info.top_k)
    ids = torch.randint(
        info.num_experts, (10 * len(info.layers), *weights.shape), dtype=torch.int32
    )
    times = []
    for layer, routes in zip(10 * info.layers, ids if routed else ids.fill_(-1), strict=True):
        start = time.perf_counter()
        client.forward(layer, x, topk_ids=routes, topk_weights=weights, routed_only=True)
        times.append(time.perf_counter() - start)
    return statistics.median(times) * len(info.layers)


def save_config(folder: Path, **changes: int) -> None:
    config = transformers.AutoConfig.for_model("qwen3_moe", norm_topk_prob=True, **SIZES | changes)
    config.architectures, config.dtype = ["Qwen3MoeForCausalLM"], torch.bfloat16
    config.save_pretrained(folder)


def save_narrow_model(folder: Path) -> None:
    """Its experts are never run, so they are as small as can be."""
    save_config(folder, moe_intermediate_size=1)
    experts, hidden = SIZES["num_experts"], SIZES["hidden_size"]
    shapes = {
        "gate.weight": (experts, hidden),
        "experts.gate_up_proj": (experts, 2, hidden),
        "experts.down_proj": (experts, hidden, 1),
    }
    tensors = {
        f"model.layers.{layer}.mlp.{name}": torch.zeros(shape, dtype=torch.bfloat16)
        for layer in range(SIZES["num_hidden_layers"])
        for name, shape in shapes.items()
    }
    save_file(tensors, folder / "model.safetensors")


def start_server(variant: str, program: str, folder: Path) -> Any:
    """Fills the variant's folder. The result is a context, which gives the server's address."""
    if variant == "instant":
        save_narrow_model(folder)
        flags = [f"--model={folder}", "--device=cpu", "--cpu_threads=1"]
        # It polls, as a server with a GPU does.
        return serve(["env", "EXPERTD_POLL=1", program, *flags], folder / "log")
    save_config(folder)
    if variant == "stock":
        return contextlib.nullcontext()
    return serve([program, "--demo=qwen3-30b-a3b", "--device=cuda"], folder / "log")


def measure(variant: str, engine: ProcessPoolExecutor, target: str | None) -> dict[int, Any]:
    """By batch, the seconds of a step, and of its calls when they are made from host memory."""
    results = {}
    for batch in BATCHES:
        step, allocated, reserved = engine.submit(time_steps, batch).result()
        calls = time_calls(target, batch, variant != "instant") if target else 0
        results[batch] = step, calls
        memory = f"{allocated / 2**30:.2f},{reserved / 2**30:.2f}"
        print(
            f"{variant},{batch},{1 / step:.1f},{step * 1e3:.2f},{calls * 1e3:.2f},{memory}",
            flush=True,
        )
    return results


def run_together(variants: list[str], program: str) -> dict[str, dict[int, Any]]:
    with contextlib.ExitStack() as stack:
        engines, targets, starts = {}, {}, []
        for variant in variants:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            targets[variant] = stack.enter_context(start_server(variant, program, folder))
            pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
            engines[variant] = stack.enter_context(pool)
            starts.append(pool.submit(start_engine, folder, targets[variant], variant != "instant"))
        for variant, start in zip(variants, starts, strict=True):
            start.result()
            log(f"{variant} is ready")
        return {name: measure(name, engines[name], targets[name]) for name in variants}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--expertd", default="build/bin/expertd", help="the server's program")
    flags = parser.parse_args()
    os.environ.update(ENVIRONMENT)
    gpu = torch.cuda.get_device_properties(0)
    log(gpu.name)
    groups = [["stock", "instant"], ["shared"]]
    if gpu.total_memory >= BYTES_FOR_ALL_AT_ONCE:
        groups = [["stock", "instant", "shared"]]
    print("variant,batch,steps_per_s,step_ms,host_calls_ms,allocated_gib,reserved_gib", flush=True)
    results: dict[str, dict[int, Any]] = {}
    for group in groups:
        results |= run_together(group, flags.expertd)
    for batch in BATCHES:
        (step, instant_calls), (_, calls) = results["instant"][batch], results["shared"][batch]
        step += calls - instant_calls
        print(f"estimate,{batch},{1 / step:.1f},{step * 1e3:.2f},,,")


if __name__ == "__main__":
    main()
