"""Several server processes, and what becomes of calls when they die, stop or come and go."""

import contextlib
import os
import signal
from pathlib import Path

import pytest
import torch
from checkpoints import random_tokens
from programs import Load, Server, eventually, refusal, run
from safetensors.torch import load_file
from tools import free_ports, lacking

DEMO = ["--demo", "--device=cpu", "--cpu_threads=1"]
CHECKED = ["--callers=6", "--tokens=1,8,700", "--walk", "--check"]


def targets(*servers):
    return "--target=" + ",".join(server.target for server in servers)


def await_traffic(server, seconds=30):
    before = server.metric("expertd_requests_total", "OK")
    eventually(lambda: server.metric("expertd_requests_total", "OK") > before + 30, seconds)


@pytest.fixture
def start():
    """Starts servers that last until the end of the test."""
    with contextlib.ExitStack() as stack:
        yield lambda *flags: stack.enter_context(Server(*DEMO, *flags))


def test_shards_give_the_bits_of_a_whole_server_and_a_missing_one_is_named(start):
    whole, shards = start(), [start(f"--shard={i}/3") for i in range(3)]
    described = run("expertctl", "describe", targets(*shards)).stdout
    for shard, layers in zip(shards, ["0", "1", "2-3"], strict=True):
        assert f"{shard.target} holds layers {layers}, experts 0-15" in described
    x = random_tokens(5, 256)
    for layer in range(4):
        expected = whole.forward(layer, hidden_states=x)["output"].clone()
        arguments = whole.forward_arguments(layer, {"hidden_states": x})
        assert run("expertctl", *arguments, targets(*shards)).returncode == 0
        assert torch.equal(load_file(whole.folder / "out")["output"], expected)

    assert "no server holds layer 3" in refusal("expertctl", *arguments, targets(*shards[:2]))
    shards[2].kill()
    assert shards[2].target in refusal("expertctl", *arguments, targets(*shards))
    assert shards[2].target in refusal("expertctl", "describe", targets(*shards))


def test_a_kill_and_a_rolling_restart_lose_no_call_and_change_no_bit(start):
    listen = [f"--listen=127.0.0.1:{port}" for port in free_ports(2)]
    replicas = [start(flag) for flag in listen]
    with Load(targets(*replicas), *CHECKED, "--duration=10s") as load:
        for index, gracefully in [(0, False), (1, True), (0, True)]:
            await_traffic(replicas[index])
            if gracefully:
                replicas[index].process.terminate()
                assert replicas[index].process.wait(timeout=20) == 0
            else:
                replicas[index].kill()
            replicas[index] = start(listen[index])
            await_traffic(replicas[index])
        assert load.running()
        assert sum(row["retries"] for row in load.finish()) > 0


def test_calls_leave_a_silent_replica_within_their_deadline(start):
    silent, other = start(), start()
    with Load(targets(silent, other), *CHECKED, "--duration=5s", "--timeout=5s") as load:
        await_traffic(silent)
        silent.process.send_signal(signal.SIGSTOP)
        try:
            assert sum(row["retries"] for row in load.finish()) > 0
        finally:
            silent.process.send_signal(signal.SIGCONT)
    eventually(lambda: silent.metric("expertd_queue_bytes") == 0)


def test_a_new_address_behind_a_name_gets_traffic_within_ten_seconds(start, tmp_path):
    resolver = next(Path("/usr/lib").glob("*/libnss_wrapper.so"), None) or lacking("nss_wrapper")
    (port,) = free_ports(1)
    old, new = start(f"--listen=127.0.0.1:{port}"), start(f"--listen=127.0.0.2:{port}")
    hosts = tmp_path / "hosts"
    hosts.write_text("127.0.0.1 experts.test\n")
    os.utime(hosts, (1, 1))  # The wrapper tells a change by whole seconds.
    env = os.environ | {
        "LD_PRELOAD": str(resolver),
        "NSS_WRAPPER_HOSTS": str(hosts),
    }
    with Load(f"--target=experts.test:{port}", "--pause=1ms", "--duration=1m", env=env):
        await_traffic(old)
        assert new.metric("expertd_tokens_total") == 0
        hosts.write_text("127.0.0.1 experts.test\n127.0.0.2 experts.test\n")
        await_traffic(new, seconds=10)
