"""--local_listen, and the target unix:PATH."""

import os
import signal
import socket
import stat
import tempfile
from pathlib import Path

import expertd
import numpy as np
import pytest
import torch
from checkpoints import random_tokens
from programs import ANY_PORTS, Load, Server, eventually, refusal

DEMO = ["--demo", "--device=cpu", "--cpu_threads=1"]
SHARED = "expertd_shared_memory_requests_total"
CHECKED = ["--callers=4", "--tokens=1,8,64,700", "--walk", "--check"]


@pytest.fixture
def path():
    """Short enough for a socket, and with the characters that a URI would misread."""
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder, "a %41?#.sock")


def until_shared(server, call):
    """The result of a call that went through shared memory, as the first ones do not."""

    def attempt():
        before = server.metric(SHARED)
        result = call()
        return server.metric(SHARED) > before and [result]

    return eventually(attempt)[0]


def test_python_gets_the_bits_of_tcp_in_every_form(path, device):
    with Server("--demo", f"--device={device}", f"--local_listen={path}") as server:
        local, remote = expertd.Client(f"unix:{path}"), expertd.Client(server.target)
        x = random_tokens(37, 256)
        ids, weights = remote.submit(0, x, return_routes=True).routes()
        for given in ({}, {"topk_ids": ids, "topk_weights": weights}, {"router_logits": x[:, :16]}):
            output = until_shared(server, lambda given=given: local.forward(0, x, **given))
            assert torch.equal(output, remote.forward(0, x, **given))
        routes = until_shared(server, lambda: local.submit(0, x, return_routes=True).routes())
        assert torch.equal(routes[0], ids)
        assert torch.equal(routes[1], weights)
        assert local.forward(0, x[:0]).shape == (0, 256)
        with pytest.raises(expertd.InvalidArgumentError, match="expected the shape"):
            local.forward(0, x[:, :100])

        for own in (x, x.float().numpy()):
            shared, out = expertd.shared_like(own), expertd.shared_like(own)
            shared[:] = own
            for _ in range(5):
                out[:] = 0
                assert (local.forward(0, shared, out=out) == remote.forward(0, own)).all()
        assert expertd.shared_like(np.empty((0, 3), np.float16)).shape == (0, 3)


def test_an_expert_shard_on_this_host_adds_to_one_on_another(path):
    x = random_tokens(600, 256)
    with (
        Server(*DEMO, "--experts=0-7", f"--local_listen={path}") as first,
        Server(*DEMO, "--experts=8-15") as second,
    ):
        mixed = expertd.Client([f"unix:{path}", second.target])
        expected = expertd.Client([first.target, second.target]).forward(1, x)
        assert torch.equal(until_shared(first, lambda: mixed.forward(1, x)), expected)


def test_calls_fail_over_to_tcp_and_come_back_with_the_same_bits(path):
    with Server(*DEMO) as spare, Server(*DEMO, f"--local_listen={path}") as first:
        flags = [f"--target=unix:{path},{spare.target}", "--shared_buffers", "--duration=10m"]
        with Load(*CHECKED, *flags) as load:
            eventually(lambda: first.metric(SHARED) > 100)
            first.kill()
            with Server(*DEMO, f"--local_listen={path}") as second:
                eventually(lambda: second.metric(SHARED) > 100)
            assert not path.exists()
            load.interrupt()
            assert sum(row["retries"] for row in load.finish()) > 0


def test_a_caller_that_stalls_or_dies_harms_nobody_and_leaves_nothing(path):
    with Server(*DEMO, f"--local_listen={path}") as server:
        target = f"--target=unix:{path}"
        with Load(target, *CHECKED, "--duration=10m") as doomed:
            eventually(lambda: server.metric(SHARED) > 100)
            doomed.process.send_signal(signal.SIGSTOP)
            with Load(target, *CHECKED, "--duration=500ms") as other:
                assert all(row["calls"] > 0 for row in other.finish())
        eventually(lambda: server.metric("expertd_shared_memory_bytes") == 0)


def test_the_socket_is_its_owners_alone_and_replaces_nothing_in_use(path):
    flags = [*DEMO, *ANY_PORTS, f"--local_listen={path}"]
    umask = os.umask(0)
    try:
        with Server(*flags):
            assert stat.S_IMODE(path.stat().st_mode) == 0o600
            assert "a live server" in refusal("expertd", *flags)
            with socket.socket(socket.AF_UNIX) as caller:
                caller.connect(str(path))
    finally:
        os.umask(umask)
    path.write_text("kept")
    assert "a file" in refusal("expertd", *flags)
    assert path.read_text() == "kept"
    assert "at most 107 bytes" in refusal("expertd", *DEMO, f"--local_listen=/{'x' * 200}")
