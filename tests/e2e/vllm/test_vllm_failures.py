"""An engine whose servers die or restart. On a GPU, its calls are in CUDA graphs."""

import time
from concurrent.futures import ThreadPoolExecutor

import expertd
import pytest
import tokenizers
import torch
import transformers
from engines import ON_GPU, PROMPTS, engine, generate, sampling
from remote_models import serve
from tools import free_ports
from vllm.v1.worker.gpu.async_utils import AsyncOutput

ANSWER_TOKENS = 8


def decode(llm):
    """Yields the answer so far, each time that the engine gives out more of it."""
    parameters = sampling(max_tokens=ANSWER_TOKENS, logprobs=None)
    llm.llm_engine.add_request(str(time.time_ns()), {"prompt_token_ids": PROMPTS[0]}, parameters)
    while llm.llm_engine.has_unfinished_requests():
        yield from (list(result.outputs[0].token_ids) for result in llm.llm_engine.step())


def test_a_lost_replica_and_a_restart_change_no_token(qwen):
    addresses = [f"127.0.0.1:{port}" for port in free_ports(2)]

    def start(address, after=0):
        time.sleep(after)
        return serve(qwen.folder, f"--listen={address}")

    with (
        start(addresses[0]) as first,
        start(addresses[1]) as second,
        engine(qwen.folder, {"target": ",".join(addresses)}, enable_prefix_caching=False) as llm,
        ThreadPoolExecutor() as pool,
    ):
        *_, expected = decode(llm)
        answers = decode(llm)
        next(answers)
        first.kill()
        next(answers)
        next(answers)
        second.kill()
        # For longer than a client waits unless it is told to.
        restarted = pool.submit(start, addresses[1], after=3)
        try:
            assert list(answers)[-1] == expected
            assert restarted.done()
        finally:
            restarted.result().__exit__()


@pytest.mark.parametrize("async_scheduling", [False, True] if ON_GPU else [False])
def test_past_the_deadline_a_step_fails_and_gives_no_token(qwen, async_scheduling):
    options = {"async_scheduling": async_scheduling, "enable_prefix_caching": False}
    with (
        serve(qwen.folder) as server,
        engine(qwen.folder, {"target": server.target, "timeout": 2}, **options) as llm,
    ):
        *_, expected = decode(llm)
        answers = decode(llm)
        given = [next(answers), next(answers)]
        server.kill()
        killed = time.monotonic()
        with pytest.raises(expertd.Error, match=server.target) as failure:
            given.extend(answers)
        print(f"{time.monotonic() - killed:.2f} s after the kill: {failure.value}")
        assert time.monotonic() - killed < 2 + 3
        # A step may have been ahead of the host.
        assert len(given[-1]) <= 2 + async_scheduling
        assert given[-1] == expected[: len(given[-1])]
        with serve(qwen.folder, f"--listen={server.target}"), pytest.raises(expertd.Error):
            generate(llm)
        if ON_GPU:
            torch.cuda.synchronize()


@pytest.mark.skipif(ON_GPU, reason="it imitates a GPU")
def test_a_failure_that_shows_only_once_the_tokens_are_on_the_host(qwen, monkeypatch):
    get_output, failures = AsyncOutput.get_output, []

    def wait_for_the_gpu(output):
        failures.append(expertd.UnavailableError("planted"))
        return get_output(output)

    def check(_):
        if failures:
            raise failures.pop()

    with engine(qwen.folder, qwen.server) as llm:
        monkeypatch.setattr(AsyncOutput, "get_output", wait_for_the_gpu)
        monkeypatch.setattr(expertd.Client, "check", check)
        with pytest.raises(expertd.UnavailableError, match="planted"):
            next(decode(llm))


@pytest.mark.skipif(ON_GPU, reason="it depends on no device")
def test_a_failed_step_gives_no_embedding(qwen, tmp_path):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0}, unk_token="?"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path)
    options = {"runner": "pooling", "skip_tokenizer_init": False, "tokenizer": str(tmp_path)}
    prompt = {"prompt_token_ids": PROMPTS[0]}
    with (
        serve(qwen.folder) as server,
        engine(qwen.folder, {"target": server.target, "timeout": 1}, **options) as llm,
    ):
        (result,) = llm.embed(prompt, use_tqdm=False)
        expected = qwen.oracle.model(torch.tensor(PROMPTS[:1])).last_hidden_state[0, -1]
        assert torch.cosine_similarity(torch.tensor(result.outputs.embedding), expected, 0) > 0.99
        server.kill()
        with pytest.raises(expertd.Error, match=server.target):
            llm.embed(prompt, use_tqdm=False)
