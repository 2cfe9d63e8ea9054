"""These tests run in an environment of their own, since vLLM pins another torch."""

import importlib.metadata
import os
import sys
import tempfile
import tomllib
import types
from pathlib import Path

import huggingface_hub
import pytest
from programs import ROOT, Server

ON_GPU = "EXPERTD_REQUIRE_GPU" in os.environ
ENVIRONMENT = {
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # Each new process would import vLLM again.
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_USE_DEEP_GEMM": "0",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
}
WITHOUT_GPU = {
    "CUDA_VISIBLE_DEVICES": "",
    "TRITON_INTERPRET": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_MLA_DISABLE": "1",  # Plain attention gives the same result.
    "VLLM_TARGET_DEVICE": "cpu",
}


def install_plugins(site):
    """The package in the build folder has no metadata, so this writes what pip would."""
    groups = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]
    if not ON_GPU:
        groups["vllm.general_plugins"]["cpu_kernels"] = "cpu_kernels:register"
        groups["vllm.platform_plugins"] = {"cpu_platform": "cpu_kernels:platform"}
    (metadata := site / "expertd-0.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: expertd\nVersion: 0\n")
    with (metadata / "entry_points.txt").open("w") as file:
        for group, points in groups.items():
            print(f"[{group}]", *map("=".join, points.items()), sep="\n", file=file)
    sys.path.append(str(site))
    os.environ["PYTHONPATH"] = os.pathsep.join(sys.path)


# Not in a fixture, since importing vLLM settles its platform.
if list(importlib.metadata.distributions(name="vllm")):
    scratch = tempfile.TemporaryDirectory()
    install_plugins(Path(scratch.name))
    os.environ |= ENVIRONMENT if ON_GPU else ENVIRONMENT | WITHOUT_GPU
    huggingface_hub.constants.HF_HUB_OFFLINE = True  # It has read the environment already.
    os.environ["VLLM_CACHE_ROOT"] = scratch.name
    # The others depend on no device, or would need two.
    collect_ignore = [
        "test_vllm_architectures.py",
        "test_vllm_loading.py",
        "test_vllm_serve.py",
    ] * ON_GPU
else:
    collect_ignore_glob = ["*"]


@pytest.fixture(scope="session")
def qwen(tmp_path_factory):
    """A tiny qwen3_moe with two MoE layers: its folder, its oracle and a server."""
    from engines import save_model

    folder = tmp_path_factory.mktemp("qwen")
    oracle = save_model(folder, "qwen3_moe", mlp_only_layers=[], head_dim=128)
    with Server(f"--model={folder}", "--device=cpu") as server:
        yield types.SimpleNamespace(folder=folder, oracle=oracle, server=server)
