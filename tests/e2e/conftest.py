import functools
import os

import generated
import pytest
import transformers
from checkpoints import random_model
from programs import Server

transformers.logging.disable_progress_bar()


@pytest.fixture(scope="session", autouse=True)
def _keep_digests_out_of_the_users_cache(tmp_path_factory):
    os.environ["EXPERTD_DIGEST_CACHE"] = str(tmp_path_factory.mktemp("digests"))


@functools.cache
def why_no_gpu():
    with Server("--demo") as server:
        return None if server.describe()["device"].startswith("cuda") else server.log()


@pytest.fixture(scope="session", params=["cpu", "cuda"])
def device(request):
    """The value of --device. With no GPU "cuda" skips, unless EXPERTD_REQUIRE_GPU is set."""
    if request.param == "cuda" and why_no_gpu():
        if "EXPERTD_REQUIRE_GPU" in os.environ:
            pytest.fail(why_no_gpu())
        pytest.skip("no supported GPU")
    return request.param


@pytest.fixture(scope="module")
def demo(device):
    """A server of the small demo model: 4 layers, H = 256, E = 16, K = 4."""
    with Server("--demo", f"--device={device}") as server:
        yield server


@pytest.fixture(scope="module")
def mixtral(tmp_path_factory):
    """A tiny checkpoint, and its server's address."""
    folder = tmp_path_factory.mktemp("mixtral")
    random_model("mixtral").save_pretrained(folder)
    with Server(f"--model={folder}", "--device=cpu") as server:
        yield folder, server.target


@pytest.fixture(scope="session")
def pb(tmp_path_factory):
    """The module of the service's messages."""
    return generated.compile_proto(tmp_path_factory.mktemp("stubs"))
