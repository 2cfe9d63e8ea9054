"""`vllm serve` with several workers, through its OpenAI-compatible API."""

import contextlib
import json
import re
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests
import torch
from engines import PROMPTS, SMALL_ENGINE, VOCABULARY, check_logprobs, large
from programs import eventually
from remote_models import serve
from tools import free_ports


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextlib.contextmanager
def vllm_serve(folder, options, parallelism, log):
    """Yields the process, and the URL of its completions."""
    (port,) = free_ports(1)
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", folder, parallelism]
    command += ["--host=127.0.0.1", f"--port={port}", "--return-tokens-as-token-ids"]
    for name, value in (SMALL_ENGINE | {"additional_config": {"expertd": options}}).items():
        flag = f"--{name.replace('_', '-')}"
        command += [flag] if value is True else [flag, json.dumps(value)]
    with log.open("w") as file, subprocess.Popen(command, stdout=file, stderr=file) as process:
        try:
            eventually(lambda: is_listening(port) or process.poll() is not None, 600)
            assert process.poll() is None, log.read_text()
            yield process, f"http://127.0.0.1:{port}/v1/completions"
        finally:
            process.terminate()


def complete(url, prompt):
    request = {"prompt": prompt, "max_tokens": 3, "temperature": 0, "ignore_eos": True}
    options = {"prompt_logprobs": VOCABULARY, "return_token_ids": True}
    return requests.post(url, json=request | options, timeout=120)


@pytest.mark.parametrize(
    "parallelism",
    ["--tensor-parallel-size=2", pytest.param("--pipeline-parallel-size=2", marks=large)],
)
def test_it_matches_transformers_and_ends_when_a_call_fails(qwen, parallelism, tmp_path):
    log = tmp_path / "log"
    with (
        serve(qwen.folder, "--layers=0") as first,
        serve(qwen.folder, "--layers=1") as second,
        vllm_serve(
            qwen.folder,
            {"target": f"{first.target},{second.target}", "timeout": 3},
            parallelism,
            log,
        ) as (process, url),
        ThreadPoolExecutor() as pool,
    ):
        replies = list(pool.map(lambda prompt: complete(url, prompt), PROMPTS))
        assert all(reply.ok for reply in replies), log.read_text()
        logprobs = [
            [[row[str(token)]["logprob"] for token in range(VOCABULARY)] for row in rows[1:]]
            for rows in (reply.json()["choices"][0]["prompt_logprobs"] for reply in replies)
        ]
        check_logprobs(qwen.oracle, torch.tensor(PROMPTS), torch.tensor(logprobs))

        first.kill()  # In a pipeline, its caller is not the stage that samples.
        killed = time.monotonic()
        reply = complete(url, PROMPTS[0])
        assert reply.status_code == 500
        assert "choices" not in reply.json()
        assert time.monotonic() - killed < 3 + 30
        process.wait(timeout=60)
        assert re.search(f"(UNAVAILABLE|DEADLINE_EXCEEDED): .*{first.target}", log.read_text())
