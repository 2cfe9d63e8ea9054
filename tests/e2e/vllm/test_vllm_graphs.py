"""vLLM's default mode on a GPU, in which the calls are replayed from CUDA graphs."""

from unittest import mock

import expertd
import pytest
import torch
from engines import ON_GPU, PROMPTS, as_tensor, check_logprobs, engine, generate, sampling

pytestmark = pytest.mark.skipif(not ON_GPU, reason="EXPERTD_REQUIRE_GPU is not set")
# Each step then has a size that vLLM captures, so padding makes no difference to other kernels.
BATCHES, PROMPT_TOKENS, STEPS = (1, 2, 4, 8) * 3, 2, 90


def sample(llm):
    """The logits of every token of every step, with tokens drawn at random."""
    logits = []
    for seed, batch in enumerate(BATCHES):
        prompts = [{"prompt_token_ids": PROMPTS[0][i : i + PROMPT_TOKENS]} for i in range(batch)]
        draws = [sampling(max_tokens=STEPS, temperature=1, seed=8 * seed + i) for i in range(batch)]
        results = llm.generate(prompts, draws, use_tqdm=False)
        logits += [as_tensor(result.outputs[0].logprobs) for result in results]
    return torch.stack(logits)


def spy_on(owner, name):
    return mock.patch.object(owner, name, autospec=True, side_effect=getattr(owner, name))


def test_graphs_match_transformers(qwen):
    with engine(qwen.folder, qwen.server) as llm:
        check_logprobs(qwen.oracle, *generate(llm, max_tokens=40))


def test_logits_are_the_same_with_graphs_and_without(qwen):
    options = {"logprobs_mode": "raw_logits", "enable_prefix_caching": False}
    no_graphs = {"cudagraph_mode": "NONE"}
    with engine(qwen.folder, qwen.server, compilation_config=no_graphs, **options) as llm:
        expected = sample(llm)
    with (
        engine(qwen.folder, qwen.server, **options) as llm,
        spy_on(torch.cuda.CUDAGraph, "replay") as replay,
        spy_on(expertd.Client, "enqueue") as enqueue,
    ):
        actual = sample(llm)
    same = (actual == expected).all(-1)
    print(f"{replay.call_count} replays; {same.sum()} of {same.numel()} rows are the same")
    assert replay.call_count >= 1000
    assert not enqueue.called
    assert len(expected.flatten(0, 1).unique(dim=0)) > 1000
    assert same.all(), f"the first rows differ by {(actual - expected)[:, :2].abs().max()}"
