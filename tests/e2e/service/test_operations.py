"""Health, reflection, metrics and shutdown."""

import re
import signal
import subprocess
import time

import grpc
import pytest
from checkpoints import random_tokens
from generated import Requests, connect, wire
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)
from programs import ANY_PORTS, BIN, Server, eventually, refusal

SERVING, NOT_SERVING = HealthCheckResponse.SERVING, HealthCheckResponse.NOT_SERVING
# One thread takes a good part of a second over LARGE.
SLOW = ["--demo", "--device=cpu", "--cpu_threads=1", "--max_batch_tokens=65536", "--queue_mib=512"]
LARGE = {"layer": 0, "hidden_states": wire(random_tokens(1024, 256).repeat(64, 1))}
SMALL = {"layer": 1, "hidden_states": wire(random_tokens(2, 256))}


@pytest.fixture
def server():
    with Server("--demo", "--device=cpu") as server:
        yield server


def test_reflection_describes_the_service(server):
    with grpc.insecure_channel(server.target) as channel:
        database = ProtoReflectionDescriptorDatabase(channel)
        assert {"expertd.v1.Experts", "grpc.health.v1.Health"} <= set(database.get_services())
        service = database.FindFileContainingSymbol("expertd.v1.Experts").service[0]
        assert [m.name for m in service.method] == ["Describe", "Forward", "ForwardStream"]


def test_sigterm_finishes_queued_calls_and_exits_with_a_stream_and_a_watch_open(pb):
    with (
        Server(*SLOW) as server,
        connect(server) as stub,
        grpc.insecure_channel(server.target) as channel,
        Requests() as requests,
    ):
        watch = HealthStub(channel).Watch(HealthCheckRequest(), timeout=30)
        assert next(watch).status == SERVING
        idle = stub.ForwardStream(requests)
        requests.send(pb.ForwardRequest(**SMALL))
        assert next(idle).code == 0
        calls = [stub.Forward.future(pb.ForwardRequest(**LARGE)) for _ in range(2)]
        eventually(
            lambda: (
                (
                    server.metric("expertd_queue_bytes") >= 128 << 20
                    and server.metric("expertd_queue_requests") == 1
                )
                or all(call.done() for call in calls)
            )
        )
        server.process.terminate()
        assert next(watch).status == NOT_SERVING
        assert calls[0].result().output == calls[1].result().output
        with pytest.raises(grpc.RpcError, match="draining"):
            next(idle)
        assert server.process.wait(timeout=5) == 0


def test_requests_on_a_stream_expire_and_are_cancelled_one_by_one(pb):
    with Server(*SLOW) as server, connect(server) as stub, Requests() as requests:
        replies = stub.ForwardStream(requests)
        requests.send(pb.ForwardRequest(**LARGE, id=0))
        # Large ones too, which cannot overtake it.
        waiting = LARGE | {"hidden_states": wire(random_tokens(300, 256))}
        requests.send(pb.ForwardRequest(**waiting, id=1, timeout_seconds=1e-4))
        requests.send(pb.ForwardRequest(**waiting, id=2))
        requests.send(pb.ForwardRequest(id=2, cancel=True))
        requests.send(pb.ForwardRequest(**waiting, id=3))
        requests.close()
        assert sorted((r.id, r.code) for r in replies) == [(0, 0), (1, 4), (2, 1), (3, 0)]
        assert server.metric("expertd_batch_size_tokens_sum") == 65536 + 300


def test_a_batch_that_never_ends_fails_calls_and_health_and_the_process(pb):
    with (
        Server(*SLOW, "--batch_timeout=10ms") as server,
        connect(server) as stub,
        grpc.insecure_channel(server.target) as channel,
    ):
        watch = HealthStub(channel).Watch(HealthCheckRequest(service="liveness"), timeout=30)
        assert next(watch).status == SERVING
        with pytest.raises(grpc.RpcError, match="did not end within") as failure:
            stub.Forward(pb.ForwardRequest(**LARGE))
        assert failure.value.code() == grpc.StatusCode.INTERNAL
        assert next(watch).status == NOT_SERVING
        server.exit_status = 1
        assert server.process.wait(timeout=10) == 1
        assert "the device is lost" in server.log()


def test_the_health_port_is_alive_through_the_load_and_serves_nothing_else():
    flags = ["--demo=qwen3-30b-a3b", "--layers=0-1", "--device=cpu", "--health_listen=127.0.0.1:0"]
    command = [BIN / "expertd", *ANY_PORTS, *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            lines = (re.search(r"health on (\S+)", line) for line in process.stderr)
            with grpc.insecure_channel(next(filter(None, lines))[1]) as channel:
                health = HealthStub(channel)
                readiness = health.Watch(HealthCheckRequest(), timeout=100)
                assert next(readiness).status == NOT_SERVING
                assert health.Check(HealthCheckRequest(service="liveness")).status == SERVING
                assert next(readiness).status == SERVING
                for method in (
                    "/expertd.v1.Experts/Describe",
                    "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo",
                ):
                    with pytest.raises(grpc.RpcError) as failure:
                        channel.unary_unary(method)(b"")
                    assert failure.value.code() == grpc.StatusCode.UNIMPLEMENTED
        finally:
            process.send_signal(signal.SIGINT)
        assert process.wait(timeout=20) == 0


def test_a_stream_that_never_reads_holds_bounded_memory_and_harms_nobody(pb):
    request = pb.ForwardRequest(layer=0, hidden_states=wire(random_tokens(256, 256)))
    with Server("--demo", "--device=cpu", "--queue_mib=32") as server, connect(server) as stub:
        unread = stub.ForwardStream(request for _ in range(100_000))
        refused = ("expertd_rejections_total", "queue_full")
        eventually(lambda: server.metric(*refused) > 500)
        server.forward(0, hidden_states=random_tokens(2000, 256))
        assert server.metric("expertd_queue_bytes") <= 16 << 20

        def has_stopped_reading():
            before = server.metric(*refused)
            time.sleep(0.5)
            return server.metric(*refused) == before

        eventually(has_stopped_reading)
        assert server.metric(*refused) < 10_000
        unread.cancel()
        eventually(lambda: server.metric("expertd_queue_bytes") == 0)


def test_metrics_count_calls(server, pb):
    server.forward(0, hidden_states=random_tokens(5, 256))
    with connect(server) as stub, pytest.raises(grpc.RpcError):
        stub.Forward(pb.ForwardRequest(**SMALL | {"layer": 9}))
    values = server.metrics()
    assert all(name.startswith("expertd_") for name, *_ in values)
    assert values["expertd_requests_total", "OK"] == 1
    assert values["expertd_requests_total", "NOT_FOUND"] == 1
    assert values["expertd_rejections_total", "not_held"] == 1
    assert values["expertd_tokens_total",] == values["expertd_batch_size_tokens_sum",] == 5
    assert values["expertd_layer_batches_total", "0"] == values["expertd_ready",] == 1
    busy = values["expertd_device_busy_seconds_total",]
    assert values["expertd_layer_busy_seconds_total", "0"] == busy > 0
    assert values["expertd_resident_bytes",] > 4 * 16 * 3 * 256 * 128 * 2
    assert not any(name == "expertd_expert_tokens_total" for name, *_ in values)
    for stage in ("request", "queue", "compute"):
        name = f"expertd_{stage}_duration_seconds"
        assert (values[f"{name}_count", "1-8"], values[f"{name}_count", "9-64"]) == (1, 0)
        assert values[f"{name}_bucket", "1-8", "2.5e-05"] <= 1


def test_slow_calls_are_logged_sparingly():
    with Server("--demo", "--device=cpu", "--slow_call=0s") as server:
        for _ in range(3):
            server.forward(2, hidden_states=random_tokens(5, 256))
        (line,) = (line for line in server.log().splitlines() if "slow call" in line)
    assert re.search(r"from ipv4:127.0.0.1:\d+: layer 2, 5 tokens, OK .*queue .*compute", line)


def test_a_second_server_cannot_share_a_port(server):
    metrics = server.metrics_url.split("/")[2]
    for grpc_address, http_address in ((server.target, "127.0.0.1:0"), ("127.0.0.1:0", metrics)):
        flags = [f"--listen={grpc_address}", f"--metrics_listen={http_address}"]
        line = refusal("expertd", "--demo", "--device=cpu", *flags)
        assert server.target in line or metrics in line
