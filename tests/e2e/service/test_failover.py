"""Several server processes, and what becomes of calls when they die, stop or come and go."""

import contextlib
import itertools
import os
import signal
import time
from pathlib import Path

import expertd
import pytest
import torch
from checkpoints import random_tokens
from programs import Load, Server, eventually, refusal, resident_bytes, run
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
    assert "missing_layers:     none\n" in described
    assert "missing_layers:     2-3\n" in run("expertctl", "describe", targets(*shards[:2])).stdout
    shards[2].kill()
    assert shards[2].target in refusal("expertctl", *arguments, targets(*shards))
    assert shards[2].target in refusal("expertctl", "describe", targets(*shards))


def test_a_client_keeps_to_its_split_and_moves_to_any_other_that_is_complete(start):
    x = random_tokens(40, 256, torch.float32)
    halves = [start(f"--experts={experts}") for experts in ("0-7", "8-15")]
    later = [f"127.0.0.1:{port}" for port in free_ports(2)]
    client = expertd.Client(",".join([*(half.target for half in halves), *later]))
    of_halves = client.forward(0, x)

    whole = start(f"--listen={later[0]}")
    start(f"--listen={later[1]}", "--experts=4-11")  # It is of no use to either set.
    eventually(lambda: not any(server.error for server in client.describe().servers))
    of_whole = whole.forward(0, hidden_states=x)["output"]
    assert not torch.equal(of_whole, of_halves)
    assert torch.equal(client.forward(0, x), of_halves)
    newcomer = expertd.Client([halves[0].target, halves[1].target, *later])
    assert torch.equal(newcomer.forward(0, x), of_whole)

    halves[1].kill()
    assert torch.equal(client.forward(0, x), of_whole)
    assert client.describe().missing_layers == []
    whole.kill()
    eventually(lambda: client.describe().missing_layers == [0, 1, 2, 3])
    with pytest.raises(expertd.UnavailableError, match="overlap"):
        expertd.Client([halves[0].target, *later], connect_timeout=0.1).forward(0, x)


def test_a_kill_and_a_rolling_restart_lose_no_call_and_change_no_bit(start):
    listen = [f"--listen=127.0.0.1:{port}" for port in free_ports(2)]
    replicas = [start(flag) for flag in listen]
    with Load(targets(*replicas), *CHECKED, "--duration=10m") as load:
        for index, gracefully in [(0, False), (1, True), (0, True)]:
            await_traffic(replicas[index])
            if gracefully:
                replicas[index].process.terminate()
                assert replicas[index].process.wait(timeout=20) == 0
            else:
                replicas[index].process.send_signal(signal.SIGSTOP)
                time.sleep(1.1)  # So that the kill surely finds calls on it.
                replicas[index].kill()
            replicas[index] = start(listen[index])
            await_traffic(replicas[index])
        load.interrupt()
        assert sum(row["retries"] for row in load.finish()) > 0


def test_calls_leave_a_silent_replica_within_their_deadline(start):
    silent, other = start(), start()
    with Load(targets(silent, other), *CHECKED, "--duration=10m", "--timeout=5s") as load:
        await_traffic(silent)
        silent.process.send_signal(signal.SIGSTOP)
        try:
            time.sleep(1.1)  # By then every caller has turned to it.
            load.interrupt()
            assert sum(row["retries"] for row in load.finish()) > 0
        finally:
            silent.process.send_signal(signal.SIGCONT)
    eventually(lambda: silent.metric("expertd_queue_bytes") == 0)


@pytest.fixture
def name(tmp_path):
    """Sets the addresses of experts.test, and gives the environment in which it has them."""
    resolver = next(Path("/usr/lib").glob("*/libnss_wrapper.so"), None) or lacking("nss_wrapper")
    hosts, versions = tmp_path / "hosts", itertools.count(1)

    def point_at(*addresses):
        hosts.write_text("".join(f"{address} experts.test\n" for address in addresses))
        os.utime(hosts, (0, next(versions)))  # The wrapper tells a change by whole seconds.
        return os.environ | {"LD_PRELOAD": str(resolver), "NSS_WRAPPER_HOSTS": str(hosts)}

    return point_at


def test_a_new_address_behind_a_name_gets_traffic_within_ten_seconds(start, name):
    (port,) = free_ports(1)
    old, new = start(f"--listen=127.0.0.1:{port}"), start(f"--listen=127.0.0.2:{port}")
    flags = [f"--target=experts.test:{port}", "--pause=1ms", "--duration=1m"]
    with Load(*flags, env=name("127.0.0.1")):
        await_traffic(old)
        assert new.metric("expertd_tokens_total") == 0
        name("127.0.0.1", "127.0.0.2")
        await_traffic(new, seconds=10)


def test_a_stalled_connection_keeps_no_backlog_of_dead_calls(start):
    server = start()
    flags = ["--tokens=500", "--rate=500", "--timeout=200ms", "--duration=10m"]
    with Load(targets(server), *flags) as load:
        await_traffic(server)
        server.process.send_signal(signal.SIGSTOP)
        try:
            time.sleep(0.5)
            before = resident_bytes(load.process)
            time.sleep(1.2)  # 150 MB of requests.
            assert resident_bytes(load.process) < before + (75 << 20)
        finally:
            server.process.send_signal(signal.SIGCONT)
