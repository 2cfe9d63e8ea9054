"""Runs tiny models in vLLM, and holds their log-probabilities to transformers' in FP32."""

import contextlib
import copy
import gc
import os

import pytest
import torch
import vllm
from checkpoints import random_model
from programs import Server
from vllm.distributed import cleanup_dist_env_and_memory

ON_GPU = torch.cuda.is_available()
VOCABULARY = 256
PROMPTS = torch.randint(3, VOCABULARY, (3, 16), generator=torch.Generator().manual_seed(0)).tolist()
# For the median token. Any rounding sends the odd token's near tie to another expert.
TOLERANCE = 0.03
SMALL_ENGINE = {
    "gpu_memory_utilization": 0.01,
    "kv_cache_memory_bytes": 64 << 20,
    "language_model_only": True,
    "max_logprobs": VOCABULARY,
    "max_model_len": 128,
    "max_num_batched_tokens": 128,
    "max_num_seqs": 8,
    "skip_tokenizer_init": True,
}
if not ON_GPU:
    SMALL_ENGINE |= {"compilation_config": {"custom_ops": ["none"]}, "enforce_eager": True}
large = pytest.mark.skipif(
    "EXPERTD_LARGE_TESTS" not in os.environ, reason="EXPERTD_LARGE_TESTS is not set"
)


def save_model(folder, family, **overrides):
    """Gives the same model in FP32."""
    model = random_model(family, vocab_size=VOCABULARY, **overrides)
    model.save_pretrained(folder)
    model.set_experts_implementation("eager")
    return model.float().eval()


@contextlib.contextmanager
def engine(folder, expertd, **options):
    """`expertd` is a server, or the plugin's options."""
    given = {"target": expertd.target} if isinstance(expertd, Server) else expertd
    llm = None
    try:
        options = copy.deepcopy(SMALL_ENGINE) | {"additional_config": {"expertd": given}} | options
        llm = vllm.LLM(str(folder), **options)
        yield llm
    finally:
        if llm is not None:
            llm.llm_engine.engine_core.shutdown()
        cleanup_dist_env_and_memory()
        gc.collect()


def worker_of(llm):
    return llm.llm_engine.engine_core.engine_core.model_executor.driver_worker.worker


def sampling(**options):
    defaults = {"max_tokens": 3, "temperature": 0, "ignore_eos": True, "detokenize": False}
    return vllm.SamplingParams(**defaults | {"logprobs": VOCABULARY} | options)


def as_tensor(logprobs):
    return torch.tensor([[row[token].logprob for token in range(VOCABULARY)] for row in logprobs])


def generate(llm, prompts=PROMPTS, **options):
    """Each prompt and its answer, and the log-probabilities of all their tokens but the first."""
    inputs = [{"prompt_token_ids": prompt} for prompt in prompts]
    results = llm.generate(inputs, sampling(prompt_logprobs=VOCABULARY, **options), use_tqdm=False)
    tokens = [[*r.prompt_token_ids, *r.outputs[0].token_ids] for r in results]
    logprobs = [as_tensor(r.prompt_logprobs[1:] + r.outputs[0].logprobs) for r in results]
    return torch.tensor(tokens), torch.stack(logprobs)


@torch.no_grad()
def error(oracle, tokens, logprobs):
    """The median over tokens of the relative L2 error of their logits, which have a mean of 0."""
    expected = oracle(tokens[:, :-1], use_cache=False).logits
    actual, expected = (x - x.mean(-1, keepdim=True) for x in (logprobs, expected))
    return ((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).quantile(0.5).item()


@torch.no_grad()
def with_scaled_experts(oracle, factor):
    """Scales every other expert, since some models normalise away a factor that all share."""
    scaled = copy.deepcopy(oracle)
    weights = [p for name, p in scaled.named_parameters() if name.endswith("experts.down_proj")]
    assert weights
    for weight in weights:
        weight[:: 2 if factor else 1] *= factor
    return scaled


def check_logprobs(oracle, tokens, logprobs):
    """Also checks that the comparison would notice experts that were missing or wrongly scaled."""
    right = error(oracle, tokens, logprobs)
    wrong = [error(with_scaled_experts(oracle, factor), tokens, logprobs) for factor in (0, 1.5)]
    print(f"error {right:.4f}; with experts zeroed {wrong[0]:.4f}, or scaled {wrong[1]:.4f}")
    assert right < TOLERANCE < min(wrong)
