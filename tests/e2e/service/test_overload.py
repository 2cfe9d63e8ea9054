"""Too many calls, bad neighbours and bad networks."""

import contextlib
import re

import expertd
import grpc
import pytest
import torch
from checkpoints import random_tokens
from forwarder import Forwarder
from generated import connect, wire
from programs import Load, Server, eventually

DEMO = ["--demo", "--device=cpu", "--cpu_threads=1"]


@pytest.fixture
def server():
    with Server(*DEMO) as server:
        yield server


def request_of(pb, tokens):
    return pb.ForwardRequest(layer=0, hidden_states=wire(random_tokens(tokens, 256)))


def test_an_overloaded_device_runs_only_what_is_answered_in_time(server):
    flags = [f"--target={server.target}", "--callers=4", "--tokens=200,2000"]
    with Load(*flags, "--duration=500ms") as load:
        capacity = sum(row["tokens_per_s"] for row in load.finish())
    before = server.metric("expertd_batch_size_tokens_sum")
    flags += [f"--rate={3 * capacity / 1100}", "--timeout=300ms", "--duration=3s"]
    with Load(*flags) as load:
        rows = load.finish(may_fail_with=["DEADLINE_EXCEEDED"])
    assert all(row["calls"] > 0 for row in rows)
    assert sum(row["failed"] for row in rows) > 0
    # The table leaves out the warm-up, which is a sixth of the run.
    answered = sum(row["calls"] * row["tokens"] for row in rows) * 6 / 5
    assert answered > 0.75 * (server.metric("expertd_batch_size_tokens_sum") - before)


def test_a_large_call_gets_into_a_queue_that_small_ones_keep_full(pb):
    flood = ["--callers=64", "--tokens=200", "--retry=false", "--pause=2ms", "--duration=1m"]
    with (
        Server(*DEMO, "--queue_mib=8") as server,
        Load(f"--target={server.target}", *flood),
        connect(server) as stub,
    ):
        eventually(lambda: server.metric("expertd_rejections_total", "queue_full") > 100)
        large = request_of(pb, 2048)

        def is_answered():
            return stub.Forward.future(large).code() == grpc.StatusCode.OK

        eventually(is_answered)
        assert sum(is_answered() for _ in range(10)) >= 8


def test_a_busy_server_says_when_to_come_back(pb, server):
    slow = request_of(pb, 20_000)
    with connect(server) as stub:
        stub.Forward(slow)
        running = [stub.Forward.future(slow) for _ in range(3)]
        eventually(lambda: server.metric("expertd_queue_requests") > 1)
        hurried = request_of(pb, 1000)
        hurried.timeout_seconds = 1e-3
        refusal = stub.Forward.future(hurried)
        assert refusal.code() == grpc.StatusCode.DEADLINE_EXCEEDED
        assert "overloaded" in refusal.details()
        assert int(dict(refusal.trailing_metadata())["grpc-retry-pushback-ms"]) > 1
        assert all(call.code() == grpc.StatusCode.OK for call in running)
    assert server.metric("expertd_rejections_total", "overloaded") == 1


def test_streams_that_never_read_lose_their_replies_and_others_go_on(pb):
    request = request_of(pb, 256)
    with Server(*DEMO, "--queue_mib=16") as server, contextlib.ExitStack() as stack:
        small_window = ("grpc.http2.bdp_probe", 0)  # Or gRPC would read megabytes ahead.
        stubs = [stack.enter_context(connect(server, small_window)) for _ in range(10)]
        unread = [stub.ForwardStream(request for _ in range(100)) for stub in stubs]
        eventually(lambda: server.metric("expertd_queue_bytes") > 8 << 20)
        server.forward(0, "--timeout=10s", hidden_states=random_tokens(4000, 256))
        eventually(lambda: server.metric("expertd_queue_bytes") < 4 << 20, seconds=10)
        assert server.metric("expertd_dropped_replies_total") > 0
        with pytest.raises(grpc.RpcError):
            [list(stream) for stream in unread]


def test_a_flattened_tensor_fails_alone(server):
    client = expertd.Client(server.target)
    x, flattened = random_tokens(3000, 256), torch.zeros(138_000_000, dtype=torch.bfloat16)
    expected = client.forward(0, x)
    neighbours = [client.submit(0, x[:tokens]) for tokens in (3000, 3000, *[8] * 6)]
    with pytest.raises(expertd.InvalidArgumentError, match="one token's values"):
        client.forward(0, flattened)
    for call in neighbours:
        assert torch.equal(call.wait(), expected[: len(call.wait())])


@pytest.mark.parametrize("lost", [1, 4])
def test_calls_leave_connections_that_fall_silent(server, lost):
    x = random_tokens(4096, 256)
    with Forwarder(server.target) as proxy:
        client = expertd.Client(proxy.target, timeout=10)
        expected = client.forward(0, x)
        for connection in proxy.connections[-lost:]:  # The first carries the health watch.
            connection.silent = True
        call = client.submit(0, x)
        assert torch.equal(call.wait(), expected)
        assert call.stats().retries > 0


def test_a_slow_link_is_not_taken_for_a_silent_one(server):
    with Forwarder(server.target, bytes_per_second=1e6) as proxy:
        call = expertd.Client(proxy.target).submit(0, random_tokens(6000, 256))
        assert call.stats().retries == 0


def test_a_slow_call_is_logged_once_as_a_whole_with_its_id():
    with Server(*DEMO, "--slow_call=0s") as server:
        stats = expertd.Client(server.target).submit(1, random_tokens(5000, 256)).stats()
        assert server.metric("expertd_requests_total", "OK") > 1
        (line,) = eventually(lambda: re.findall("slow call.*", server.log()))
    assert "layer 1, 5000 tokens, OK" in line
    assert f"id {stats.call_id}; 0 more" in line
